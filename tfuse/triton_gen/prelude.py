"""The Triton functions that generated kernels call. A kernel's module gets a copy of those it uses."""

import re

import torch

from tfuse.graph.pointwise import OPS
from tfuse.triton_gen import iterative

_HELPERS = """
def as_data(positions):
    # The same numbers, but Triton no longer sees that they count up. It would take those that follow from them for
    # never negative, and so give -64 to -61 one quotient by 32 (its #7749).
    return -1 - ~positions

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

def random_half(seed, pair, which):
    # Where one thread holds both of two neighbours, the compiler makes their one call once.
    bits = random_bits(seed, pair)
    return tl.where(which == 0, bits.to(tl.uint32), (bits >> 32).to(tl.uint32)).to(tl.int64)

def fast_exp2(x):
    # `tl.exp2` takes three more instructions, to keep subnormal results.
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def fast_reciprocal(x):
    # A division takes four more, to keep subnormal results.
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def fast_normal(x):
    # A fit to the logarithm of the tail, which errs by 2.3e-7 in the result and falls for ever.
    a = tl.abs(x)
    high = ((-1e-06 * a + 4.0288604e-05) * a - 0.00076352948) * a + 0.0079621247
    tail = fast_exp2((((high * a - 0.053144074) * a - 0.45900043) * a - 1.1511263) * a - 1.0)
    return tl.where(x < 0, tail, 1.0 - tail)

def rough_tanh(x):
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)

def rounded_to_bfloat16(x):
    if compiles_for(80):
        # Paired with a zero, the result is a float32 already. A lone conversion issues at a quarter of this rate.
        return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1)
    else:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return (tl.where(x != x, 0x7FC0, nearest) << 16).to(tl.float32, bitcast=True)

def rounded_to_tf32(x):
    # Tensor cores would cut the last 13 bits off, and so shrink every sum. The instruction keeps a NaN.
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

def widened_in_pairs(x):
    # Triton's cast takes two instructions for the upper half of a word.
    text: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    return tl.inline_asm_elementwise(text, "=r,=r,r", [x], tl.float32, True, 2)

def unpacked(x, shift: tl.constexpr, mask: tl.constexpr, flip: tl.constexpr, zero: tl.constexpr, dtype: tl.constexpr):
    # Each field becomes the low byte of a float whose last digit counts 1. Triton would take the bytes apart first.
    byte = x.to(tl.uint8, bitcast=True)
    if x.numel % 4 != 0 or (dtype == tl.bfloat16 and mask > 127):
        return ((byte >> shift & mask) ^ flip ^ 128).to(tl.int8, bitcast=True).to(dtype) - (zero - 128)
    else:
        high: tl.constexpr = 0x4B if dtype == tl.float32 else 0x43 if dtype == tl.bfloat16 else 0x64
        u8: tl.constexpr = tl.uint8
        args = (byte, tl.cast(shift, u8), tl.cast(mask, u8), tl.cast(flip, u8), tl.cast(high, u8))
        if dtype == tl.float32:
            raised = tl.inline_asm_elementwise(
                "shf.r.wrap.b32 $0, $4, $4, $5; lop3.b32 $0, $0, $6, $7, 0x6a; prmt.b32 $3, $0, $8, 0x4cc3; "
                "prmt.b32 $2, $0, $8, 0x4cc2; prmt.b32 $1, $0, $8, 0x4cc1; prmt.b32 $0, $0, $8, 0x4cc0;",
                "=r,=r,=r,=r,r,r,r,r,r", args, tl.float32, True, 4)
        else:
            raised = tl.inline_asm_elementwise(
                "shf.r.wrap.b32 $0, $2, $2, $3; lop3.b32 $0, $0, $4, $5, 0x6a; "
                "prmt.b32 $1, $0, $6, 0x4342; prmt.b32 $0, $0, $6, 0x4140;",
                "=r,=r,r,r,r,r,r", args, tl.float16 if high == 0x64 else tl.bfloat16, True, 4)
        return raised - (2.0**dtype.fp_mantissa_width + zero)

def float8_bits(x, dropped: tl.constexpr, bias: tl.constexpr, overflow: tl.constexpr):
    # Before sm_90 Triton's cast rounds twice, through float16. Before sm_89 it also takes ties upwards, and loses NaN.
    bits = x.to(tl.uint32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = (size - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + (size >> dropped & 1)) >> dropped
    # Floats near this addend are as far apart as the subnormal results, so the sum rounds to those.
    subnormal = (tl.abs(x) + 2.0 ** (dropped + 1 - bias)).to(tl.uint32, bitcast=True) & 15
    byte = tl.where(size < (128 - bias) << 23, subnormal, tl.minimum(normal, overflow))
    return (tl.where(size > 255 << 23, 0x7F, byte) | (bits >> 24 & 0x80)).to(tl.uint8)

def to_float8_e4m3fn(x):
    if compiles_for(90):
        # The instruction saturates, where eager gives NaN. This sum overflows just above 464, and costs no select.
        overflowing = tl.abs(x) * 2.0**119 + (3.0 * 2.0**123 - 2.0**104)
        return (x - overflowing * 0.0).to(tl.float8e4nv)
    else:
        return float8_bits(x, 20, 7, 0x7F).to(tl.float8e4nv, bitcast=True)

def saturated_to_float8_e4m3fn(x):
    return x.to(tl.float8e4nv) if compiles_for(90) else float8_bits(x, 20, 7, 0x7E).to(tl.float8e4nv, bitcast=True)

def to_float8_e5m2(x):
    if compiles_for(90):
        # The instruction saturates, where eager gives an infinity. ptxas 12 miscompiles integer ops on the bytes that
        # it gives, so this goes through float16, whose upper byte is the result.
        half = tl.where(tl.abs(x) >= 61440.0, x * 2.0, x.to(tl.float8e5).to(tl.float32)).to(tl.float16)
        return (half.to(tl.uint16, bitcast=True) >> 8).to(tl.uint8).to(tl.float8e5, bitcast=True)
    else:
        return float8_bits(x, 21, 15, 0x7C).to(tl.float8e5, bitcast=True)

def from_float8_e5m2(x):
    if compiles_for(89):
        return x.to(tl.float32)
    else:
        # Triton 3.6 picks this cast's instructions once in a process, for the first target that it meets.
        return (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
"""

_KINDS = {"floats": torch.float32, "integers": torch.int64, "bools": torch.bool}
FUNCTIONS = {text[4 : text.index("(")]: text for text in (_HELPERS + iterative.SOURCE).strip().split("\n\n")}
if torch.tensor(1e9, device="cpu").to(torch.float8_e4m3fn).float() == 448:  # Newer releases of torch saturate too.
    FUNCTIONS["to_float8_e4m3fn"] = FUNCTIONS["saturated_to_float8_e4m3fn"].replace("saturated_", "")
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
