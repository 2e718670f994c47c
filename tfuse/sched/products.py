"""Products in a domain: which folds tensor cores can take, and the algebra that makes one cheaper."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tfuse.graph.extents import hint
from tfuse.graph.index import Axis
from tfuse.graph.invariance import IN_ORDER
from tfuse.sched import values
from tfuse.sched.values import LOOK_BACK, Value, apply

LEAST_GROUP = 16  # elements that share a scale; tensor cores add no fewer in one step
# Floats near this one are whole numbers, so a small integer is added to it by adding to its bits.
_WHOLE, _WHOLE_BITS = 1.5 * 2**23, 0x4B400000


class Matrices(NamedTuple):
    """The axes of a sum of `a * b`."""

    rows: frozenset[Axis]  # that only `a` varies along
    columns: frozenset[Axis]  # that only `b` does
    depth: frozenset[Axis]  # that are summed


def matrices(fold: Value) -> Matrices | None:
    """If the fold multiplies two factors of which one has an axis that the other lacks, or needs tensor cores.

    In a sum that a softmax weights, the first factor goes with the weight.
    """
    if fold.op != "fold" or fold.arg not in ("add", "weighted", IN_ORDER) or not has_factors(fold.sources[-1]):
        return None
    a, b = (source.axes for source in fold.sources[-1].sources)
    a |= fold.sources[0].axes if fold.arg == "weighted" else a
    found = Matrices(a - b - fold.over, b - a - fold.over, fold.over)
    return found if (any(found[:2]) and fold.over & a & b) or (fold.arg == IN_ORDER and fold.over) else None


def has_a_products_digits(value: Value) -> bool:
    """Whether it is made of a product that adds in any order, and is not rounded: it lacks eager's bits anyway."""
    products = (own for own in values.in_order([value]) if own.arg != IN_ORDER and matrices(own))
    return not values.fits(value, torch.bfloat16) and any(products)


def factor_dtype(product: Value) -> torch.dtype:
    return product.sources[-1].sources[0].arg_as(torch.dtype)


def flops_of(product: Value) -> int:
    return 2 * math.prod(hint(axis.extent) for axis in product.axes | product.over)


def has_factors(term: Value) -> bool:
    return term.op == "map" and term.arg == "mul" and all(source.op == "factor" for source in term.sources)


def _suits_tensor_cores(term: Value, over: frozenset[Axis]) -> bool:
    """A matrix times a vector does only if it is made of codes. Plain loads serve any other as well."""
    found = matrices(Value("fold", term.dtype, "add", (term,), over=over))
    codes = (_scaled(own.sources[0])[0] for own in term.sources)
    return found is not None and (all(found) or any(_is_a_code(code, LOOK_BACK) for code in codes))


def simpler_product(term: Value, over: frozenset[Axis]) -> Value | None:
    """The sum of a product of two factors, with the scales of quantized ones moved out of it.

    sum(x * (code * scale[group]), over groups and members)   ->   sum(sum(x * code, over members) * scale, over groups)
    """
    if not has_factors(term):
        return None
    for position, factor in enumerate(term.sources):
        code, scale = _scaled(factor.sources[0])
        members = over - scale.axes
        # Without tensor cores, threads would have to exchange the sum of each group.
        pays = members == over or _suits_tensor_cores(term, over)
        if scale is not code and pays and math.prod(hint(axis.extent) for axis in members) >= LEAST_GROUP:
            sources = list(term.sources)
            sources[position] = Value("factor", factor.dtype, factor.arg, (code,))
            inner = simpler_product(apply("mul", *sources), members)
            return inner and _sum(apply("mul", inner, scale), over - members)
    plain = [_decoded(own.sources[0]) for own in term.sources]
    marked = (Value("factor", own.dtype, own.arg, (new,)) for own, new in zip(term.sources, plain, strict=True))
    return _sum(apply("mul", *(marked if _suits_tensor_cores(term, over) else plain)), over)


def _decoded(value: Value) -> Value:
    """A byte less a whole number, in two plain instructions. A conversion issues at an eighth of their rate."""
    code, scale = _scaled(value)
    if scale is not code:
        return apply("mul", _decoded(code), scale)
    zero = 0.0
    if value.op == "map" and value.arg == "sub" and isinstance(number := value.sources[1].arg, float):
        code, zero = value.sources[0], number
    is_a_byte = code.op == "convert" and code.sources[0].dtype in (torch.int8, torch.uint8)
    if not (is_a_byte and code.dtype == torch.float32 and zero.is_integer() and abs(zero) <= 256):
        return value
    bits = apply("add", _as_a_word(code.sources[0], LOOK_BACK), values.const(_WHOLE_BITS, torch.int32))
    return apply("sub", Value("bitcast", code.dtype, None, (bits,)), values.const(_WHOLE + zero, code.dtype))


def _as_a_word(byte: Value, depth: int) -> Value:
    """Unpacked in 32 bits. The compiler would pack bytes into words again after each op."""
    if not depth or byte.op != "map" or byte.arg not in ("bitwise_and", "bitwise_right_shift", "where"):
        return values.convert(byte, torch.int32)
    is_plain = byte.arg == "bitwise_right_shift" and any(values.is_const(byte.sources[1], n) for n in range(8))
    return apply(
        "shift_down" if is_plain else byte.name,
        *byte.sources[:-2],
        *(_as_a_word(own, depth - 1) for own in byte.sources[-2:]),
    )


def _sum(term: Value, over: frozenset[Axis]) -> Value:
    return values.part(Value("fold", term.dtype, "add", (term,), over=over), 0) if over else term


def _scaled(value: Value) -> tuple[Value, Value]:
    """A code and its scale, or else the value twice."""
    if value.op == "map" and value.arg == "mul" and value.dtype.is_floating_point:
        for code, scale in (value.sources, value.sources[::-1]):
            if scale.axes < code.axes and _is_a_code(code, LOOK_BACK):
                return code, scale
    return value, value


def _is_a_code(value: Value, depth: int) -> bool:
    """Whether it was held in a byte or less, so that no narrow float overflows on it."""
    if value.op == "load":
        return value.buffer.dtype.itemsize == 1
    if value.op == "map" and value.arg == "bitwise_and" and value.sources[1].op == "const":
        return isinstance(mask := value.sources[1].arg, int) and 0 <= mask < 256
    if not depth or value.op not in ("map", "convert", "round"):
        return False
    if value.op != "map" or value.arg in ("sub", "bitwise_right_shift"):
        return _is_a_code(value.sources[0], depth - 1)
    return value.arg == "where" and all(_is_a_code(source, depth - 1) for source in value.sources[1:])
