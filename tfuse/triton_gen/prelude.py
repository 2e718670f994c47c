"""The Triton functions that generated kernels call. A kernel's module gets a copy of those it uses."""

import re

import torch

from tfuse.graph.pointwise import OPS
from tfuse.triton_gen import iterative

_HELPERS = """
def signed_like(remainder, divisor):
    return tl.where((remainder != 0) & ((remainder < 0) != (divisor < 0)), remainder + divisor, remainder)

def nonzero(divisor):
    return divisor | (divisor == 0).to(divisor.dtype)

def floor_divide_integers(a, b):
    return a // b - ((a % b != 0) & ((a < 0) != (b < 0))).to(a.dtype)

def floor_divide_floats(a, b):
    remainder = libdevice.fmod(a, b)
    exact = libdevice.nearbyint(libdevice.div_rn(a - remainder, b))
    exact -= ((remainder != 0) & ((remainder < 0) != (b < 0))).to(a.dtype)
    plain = libdevice.div_rn(a, b)
    return tl.where(b == 0, plain, tl.where(exact == 0, libdevice.copysign(exact, plain), exact))

def integer_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result = tl.full(base.shape, 1, base.dtype)
    square = base
    rest = exponent
    for _ in tl.range(base.dtype.primitive_bitwidth):
        result = tl.where(rest & 1 != 0, result * square, result)
        square *= square
        rest >>= 1
    return tl.where((exponent < 0) & (base * base != 1), tl.zeros_like(result), result)

def shift_left(x, count):
    return tl.where((count < 0) | (count >= x.dtype.primitive_bitwidth), tl.zeros_like(x), x << count)

def shift_right(x, count):
    top: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return tl.where((count < 0) | (count > top), x >> top >> 1, x >> count)

def sign_bit(x):
    return libdevice.copysign(tl.full([], 1, x.dtype), x) < 0

def log_add_exp(a, b):
    high = tl.maximum(a, b, tl.PropagateNan.ALL)
    gap = tl.where(a == b, tl.zeros_like(high), tl.minimum(a, b) - high)
    return high + libdevice.log1p(libdevice.exp(gap))

def random_bits(seed, position):
    # Philox-2x32-10 (Salmon et al., 2011). Tiles have any layout, so each element needs a whole
    # call, and this takes half the instructions of the 4x32 form.
    key = seed.to(tl.uint32)
    low = position.to(tl.uint32)
    high = ((position >> 32) ^ (seed >> 32)).to(tl.uint32)
    for _ in tl.static_range(10):
        wide = low.to(tl.uint64) * 0xD256D193
        low, high = (wide >> 32).to(tl.uint32) ^ key ^ high, wide.to(tl.uint32)
        key += 0x9E3779B9
    return ((high.to(tl.uint64) << 32) | low.to(tl.uint64)).to(tl.int64)

def fast_exp2(x):
    # `tl.exp2` takes three more instructions, to keep subnormal results.
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def rounded_to_bfloat16(x):
    # Paired with a zero, the result is a float32 already. A lone conversion issues at a quarter of this rate.
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)

def to_float8_e4m3fn(x):
    # The instruction saturates, where eager gives NaN. This sum overflows just above 464, and is cheaper than a select.
    overflowing = tl.abs(x) * 2.0**119 + (3.0 * 2.0**123 - 2.0**104)
    return (x - overflowing * 0.0).to(tl.float8e4nv)

def to_float8_e5m2(x):
    # The instruction saturates, where eager gives an infinity. ptxas 12 miscompiles integer ops on the bytes that it
    # gives, so this goes through float16, whose upper byte is the result.
    half = tl.where(tl.abs(x) >= 61440.0, x * 2.0, x.to(tl.float8e5).to(tl.float32)).to(tl.float16)
    return (half.to(tl.uint16, bitcast=True) >> 8).to(tl.uint8).to(tl.float8e5, bitcast=True)
"""

_KINDS = {"floats": torch.float32, "integers": torch.int64, "bools": torch.bool}
FUNCTIONS = {text[4 : text.index("(")]: text for text in (_HELPERS + iterative.SOURCE).strip().split("\n\n")}
if torch.tensor(1e9, device="cpu").to(torch.float8_e4m3fn).float() == 448:  # Newer releases of torch saturate too.
    FUNCTIONS["to_float8_e4m3fn"] = "def to_float8_e4m3fn(x):\n    return x.to(tl.float8e4nv)"
FUNCTIONS |= {
    f"{op}_{kind}": f"def {op}_{kind}(a, b):\n    return {OPS[op].expression(dtype).format('a', 'b')}"
    for op in ("add", "mul", "maximum", "minimum", "logaddexp")
    for kind, dtype in _KINDS.items()
}


def combiner(op: str, dtype: torch.dtype) -> str:
    """The function that a reduction or a scan joins two elements with."""
    return f"{op}_{'floats' if dtype.is_floating_point else 'bools' if dtype == torch.bool else 'integers'}"


def definitions(source: str) -> list[str]:
    """The functions that the source needs, directly or not."""
    needed: dict[str, None] = {}
    pending = [source]
    while pending:
        for name in re.findall(r"(?<![\w.])\w+", pending.pop()):
            if name in FUNCTIONS and name not in needed:
                needed[name] = None
                pending.append(FUNCTIONS[name])
    return [f"@triton.jit\n{FUNCTIONS[name]}\n" for name in sorted(needed)]
