"""The instructions whose result follows from the operands of one thread."""

import operator

import numpy as np

from ptx.numbers import halves, is_float, joined, low, read, width, written

_ROUNDINGS = "rz", "rm", "rp", "rna"
_TO_INTEGERS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_RELATIONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}


def _exact(function, *operands):
    """In Python's integers."""
    return (function(*(own.astype(object) for own in operands)) % 2**64).astype(np.uint64)


def _quotient(a, b):
    return a / b if a.dtype == np.float64 else (a - np.fmod(a, b)) // b


# Operands and result have the instruction's one type.
PLAIN = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": _quotient, "rem": np.fmod,
    "neg": operator.neg, "abs": abs, "min": np.fmin, "max": np.fmax, "fma": lambda a, b, c: a * np.longdouble(b) + c,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.inv,
    "ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a),
    "tanh": np.tanh, "sin": np.sin, "cos": np.cos, "copysign": lambda a, b: np.copysign(b, a),
}  # fmt: skip


def plain(instruction, *operands, kind=None):
    kind = kind or instruction.types[0]
    if kind.endswith("x2"):
        pairs = zip(*(halves(own, kind) for own in operands), strict=True)
        return joined([plain(instruction, *own, kind=kind[:-2]) for own in pairs], width(kind) // 2)
    numbers, function = [read(own, kind) for own in operands], PLAIN[instruction.name]
    if instruction.has("NaN"):
        function = np.minimum if instruction.name == "min" else np.maximum
    result = function(*numbers[:2]) if instruction.name in ("min", "max") else function(*numbers)
    if instruction.name in ("min", "max") and numbers[2:]:
        result = function(result, numbers[2])
    if instruction.has("sat", "relu"):
        result = np.fmin(np.fmax(result, 0), 1) if instruction.has("sat") else np.maximum(result, 0)
    return written(result, kind, instruction.has(*_ROUNDINGS))


def product(instruction, a, b, c=0):
    kind = instruction.types[0]
    if is_float(kind):
        return plain(instruction, a, b)
    a, b, count = read(a, kind), read(b, kind), width(kind)
    if instruction.has("hi"):
        whole = _exact(lambda a, b: a * b >> 64, a, b) if count == 64 else a * b >> count
    else:
        whole = a * b
    return low(whole.astype(np.uint64) + c, 2 * count if instruction.has("wide") else count)


def shift(instruction, x, count):
    kind = instruction.types[0]
    x, count = read(x, kind), np.minimum(low(count, 32), 64)
    return written((operator.lshift if instruction.name == "shl" else operator.rshift)(x, count.astype(x.dtype)), kind)


def funnel_shift(instruction, a, b, count):
    both, count = joined([a, b], 32), count & 31 if instruction.has("wrap") else np.minimum(low(count, 32), 32)
    return low(both << count >> 32 if instruction.has("l") else both >> count, 32)


def bit_field(instruction, x, start, count):
    kind, start, count = instruction.types[0], low(start, 8), low(count, 8)
    field = read(x, kind) >> start.astype(read(x, kind).dtype)
    spare = (64 - count).astype(field.dtype)
    return written(field << spare >> spare, kind)


def inserted(instruction, field, x, start, count):
    mask = ((np.uint64(1) << low(count, 8)) - 1) << low(start, 8)
    return written(x & ~mask | field << low(start, 8) & mask, instruction.types[0])


def permuted(instruction, a, b, choices):
    picked = [(joined([a, b], 32) >> (choices >> 4 * n & 7) * 8 & 255, choices >> 4 * n & 8) for n in range(4)]
    return joined([np.where(is_a_sign, (byte >> 7) * 255, byte) for byte, is_a_sign in picked], 8)


def looked_up(instruction, a, b, c, table):
    rows = ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in range(8))
    return low(sum(row * (table >> n & 1) for n, row in enumerate(rows)), 32)


def compared(instruction, a, b, other=None, kind=None):
    kind, relation = kind or instruction.types[0], instruction.suffixes[0]
    if kind.endswith("x2"):
        return [
            compared(instruction, *own, kind=kind[:-2]) for own in zip(halves(a, kind), halves(b, kind), strict=True)
        ]
    a, b = read(a, kind), read(b, kind)
    is_nan = (a != a) | (b != b)
    if relation in ("nan", "num"):
        holds = is_nan == (relation == "nan")
    else:
        holds = np.where(is_nan, relation[2:] == "u", _RELATIONS[relation[:2]](a, b))
    holds = holds.astype(np.uint64)
    return holds if other is None else PLAIN[instruction.has("and", "or", "xor")](holds, other)


def converted(instruction, *operands, kinds=None):
    new, old = kinds or instruction.types
    if new.endswith("x2"):
        parts = halves(operands[0], old) if old.endswith("x2") else operands[::-1]
        kinds = new[:-2], old.removesuffix("x2")
        return joined([converted(instruction, own, kinds=kinds) for own in parts], width(new) // 2)
    x = read(operands[0], old)
    if rounding := instruction.has(*_TO_INTEGERS):
        x = _TO_INTEGERS[rounding](x)
    if is_float(new):
        x = x if is_float(old) else x.astype(np.longdouble)
        x = np.fmin(np.fmax(x, 0), 1) if instruction.has("sat") else np.maximum(x, 0) if instruction.has("relu") else x
        return written(x, new, instruction.has(*_ROUNDINGS))
    if is_float(old) or instruction.has("sat"):
        limits = np.iinfo(f"{'i' if new[0] == 's' else 'u'}{width(new) // 8}")
        x = np.nan_to_num(x.astype(np.longdouble)).clip(limits.min, limits.max).astype(limits.dtype)
    return read(x.astype(np.uint64), new).astype(np.uint64)  # A wider register gets the sign.


def _counting(function):
    def count(instruction, x):
        kind = instruction.types[0]
        return np.array([function(f"{own:0{width(kind)}b}") for own in read(x, kind).tolist()], np.uint64)

    return count


def short_dot(instruction, a, b, c):
    count, (first, second) = 4 if instruction.name == "dp4a" else 2, (own[0] for own in instruction.types)
    b, step = b >> 16 * bool(instruction.has("hi")), 32 // count
    terms = (
        read(a >> step * n, f"{first}{step}").astype(int) * read(b >> 8 * n, f"{second}8").astype(int)
        for n in range(count)
    )
    return low(sum(terms).astype(np.uint64) + c, 32)


ARITHMETIC = dict.fromkeys(PLAIN, plain) | {
    "mul": product, "mad": product, "shl": shift, "shr": shift, "shf": funnel_shift, "bfe": bit_field, "bfi": inserted,
    "prmt": permuted, "lop3": looked_up, "setp": compared, "cvt": converted, "dp2a": short_dot, "dp4a": short_dot,
    "selp": lambda _, a, b, holds: np.where(holds, a, b),
    "popc": _counting(lambda digits: digits.count("1")),
    "clz": _counting(lambda digits: (digits + "1").index("1")),
    "brev": _counting(lambda digits: int(digits[::-1], 2)),
}  # fmt: skip
