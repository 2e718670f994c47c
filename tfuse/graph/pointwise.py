"""The pointwise ops. Each is defined once, by its row: ATen name, Triton expression, cost."""

from typing import NamedTuple

import torch

NARROW_FLOATS = frozenset([torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
INTEGERS = frozenset([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
DTYPES = NARROW_FLOATS | INTEGERS | {torch.bool, torch.float32, torch.float64}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Floats narrower than 32 bits are computed in float32."""
    return torch.float32 if dtype in NARROW_FLOATS else dtype


class Op(NamedTuple):
    """Expressions by the operands' dtype; an empty one means that the op is not defined there.

    Names without a module are functions of `triton_gen.prelude`.
    """

    floats: str = ""
    cost: int = 1  # instructions an element; a special-function instruction counts 4
    integers: str = ""
    bools: str = ""
    doubles: str = ""  # where float64 needs another expression
    predicate: bool = False  # the result is a bool
    jumps: bool = False  # not continuous, so narrow floats are rounded first and it decides as eager does

    def expression(self, dtype: torch.dtype) -> str:
        if dtype.is_floating_point:
            return self.doubles if dtype == torch.float64 and self.doubles else self.floats
        return self.bools if dtype == torch.bool else self.integers


def _libdevice(name: str, cost: int, operands: str = "{0}", jumps: bool = False) -> Op:
    return Op(f"libdevice.{name}({operands})", cost, jumps=jumps)


def _comparison(symbol: str) -> Op:
    plain = f"{{0}} {symbol} {{1}}"
    return Op(plain, 1, plain, f"{{0}}.to(tl.int8) {symbol} {{1}}.to(tl.int8)", predicate=True, jumps=True)


def _rounding(name: str) -> Op:
    return Op(f"libdevice.{name}({{0}})", 4, "{0}", "{0}", jumps=True)


def _extreme(name: str, bools: str) -> Op:
    return Op(f"tl.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)", 1, f"tl.{name}({{0}}, {{1}})", bools)


_WHERE = "tl.where({0}, {1}, {2})"
_LOG2_E = 1.4426950408889634
_FIRST_CHEBYSHEV = {"t": "{}", "u": "2 * {}", "v": "2 * {} - 1", "w": "2 * {} + 1"}  # each kind, at degree 1

OPS = {
    "add": Op("{0} + {1}", 1, "{0} + {1}", "{0} | {1}"),
    "sub": Op("{0} - {1}", 1, "{0} - {1}"),
    "mul": Op("{0} * {1}", 1, "{0} * {1}", "{0} & {1}"),
    "div": Op("{0} / {1}", 6),
    "reciprocal": Op("1.0 / {0}", 6),
    # Triton's `-x` is `0 - x`, which loses the sign of zero.
    "neg": Op("{0} * -1.0", 0, "-{0}"),
    "abs": Op("tl.abs({0})", 0, "tl.abs({0})", "{0}"),
    # Triton fails to compile an integer division by a constant 0, and any other by 0 is undefined to LLVM.
    "floor_divide": Op("floor_divide_floats({0}, {1})", 60, "floor_divide_integers({0}, nonzero({1}))", jumps=True),
    "trunc_divide": Op("libdevice.trunc(libdevice.div_rn({0}, {1}))", 20, "{0} // nonzero({1})", jumps=True),
    "fmod": Op("libdevice.fmod({0}, {1})", 30, "{0} % nonzero({1})", jumps=True),
    "remainder": Op(
        "signed_like(libdevice.fmod({0}, {1}), {1})", 34, "signed_like({0} % nonzero({1}), {1})", jumps=True
    ),
    "pow": Op("libdevice.pow({0}, {1})", 60, "integer_power({0}, {1})"),
    "maximum": _extreme("maximum", "{0} | {1}"),
    "minimum": _extreme("minimum", "{0} & {1}"),
    "where": Op(_WHERE, 1, _WHERE, _WHERE),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "signbit": Op("sign_bit({0})", 1, "{0} < 0", "{0} != {0}", predicate=True),
    "bitwise_and": Op("", 1, "{0} & {1}", "{0} & {1}"),
    "bitwise_or": Op("", 1, "{0} | {1}", "{0} | {1}"),
    "bitwise_xor": Op("", 1, "{0} ^ {1}", "{0} ^ {1}"),
    "bitwise_not": Op("", 1, "~{0}", "{0} == 0"),
    "bitwise_left_shift": Op("", 3, "shift_left({0}, {1})"),
    "bitwise_right_shift": Op("", 3, "shift_right({0}, {1})"),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "trunc": _rounding("trunc"),
    "round": _rounding("nearbyint"),
    "sqrt": Op("tl.sqrt_rn({0})", 10, doubles="tl.sqrt({0})"),
    "rsqrt": Op("libdevice.rsqrt({0})", 7, doubles="1.0 / tl.sqrt({0})"),
    "sigmoid": Op("1.0 / (1.0 + libdevice.exp({0} * -1.0))", 18),
    "logaddexp": Op("log_add_exp({0}, {1})", 40),
    "exp": _libdevice("exp", 11),
    "exp2": _libdevice("exp2", 6),
    "expm1": _libdevice("expm1", 22),
    "log": _libdevice("log", 22),
    "log2": _libdevice("log2", 22),
    "log10": _libdevice("log10", 22),
    "log1p": _libdevice("log1p", 24),
    "sin": _libdevice("sin", 30),
    "cos": _libdevice("cos", 30),
    "tan": _libdevice("tan", 40),
    "asin": _libdevice("asin", 26),
    "acos": _libdevice("acos", 26),
    "atan": _libdevice("atan", 26),
    "sinh": _libdevice("sinh", 30),
    "cosh": _libdevice("cosh", 20),
    "tanh": _libdevice("tanh", 22),
    "asinh": _libdevice("asinh", 50),
    "acosh": _libdevice("acosh", 50),
    "atanh": _libdevice("atanh", 40),
    "erf": _libdevice("erf", 26),
    "erfc": _libdevice("erfc", 50),
    "erfinv": _libdevice("erfinv", 40),
    "lgamma": _libdevice("lgamma", 100),
    "i0": _libdevice("cyl_bessel_i0", 50),
    "special_i1": _libdevice("cyl_bessel_i1", 50),
    "special_bessel_j0": _libdevice("j0", 80),
    "special_bessel_j1": _libdevice("j1", 80),
    "special_bessel_y0": _libdevice("y0", 100),
    "special_bessel_y1": _libdevice("y1", 100),
    "special_erfcx": _libdevice("erfcx", 50),
    "special_ndtri": _libdevice("normcdfinv", 60),
    "atan2": _libdevice("atan2", 50, "{0}, {1}"),
    "hypot": _libdevice("hypot", 24, "{0}, {1}"),
    "nextafter": _libdevice("nextafter", 12, "{0}, {1}"),
    "copysign": _libdevice("copysign", 1, "{0}, {1}"),
    "gcd": Op("", 600, "euclid({0}, {1})"),
    "special_zeta": Op("hurwitz_zeta({0}, {1})", 800, jumps=True),
    "igamma": Op("incomplete_gamma({0}, {1}, False)", 1500),
    "igammac": Op("incomplete_gamma({0}, {1}, True)", 1500),
    "special_hermite_polynomial_h": Op("hermite({0}, {1}, True)", 60, jumps=True),
    "special_hermite_polynomial_he": Op("hermite({0}, {1}, False)", 60, jumps=True),
    "special_laguerre_polynomial_l": Op("laguerre({0}, {1})", 150, jumps=True),
    "special_legendre_polynomial_p": Op("legendre({0}, {1})", 150, jumps=True),
    **{
        f"special_{shifted}chebyshev_polynomial_{kind}": Op(
            f"chebyshev({x}, {{1}}, {first.format(x)})", 180, jumps=True
        )
        for shifted, x in (("", "{0}"), ("shifted_", "(2 * {0} - 1)"))
        for kind, first in _FIRST_CHEBYSHEV.items()
    },
    # Rows from here on have no ATen name. The fast forms are good to about 2**-19, and flush subnormal results.
    "fast_exp": Op(f"fast_exp2({{0}} * {_LOG2_E})", 5, doubles="libdevice.exp({0})"),
    "fast_sigmoid": Op(
        f"fast_reciprocal(1.0 + fast_exp2({{0}} * -{_LOG2_E}))", 12, doubles="1.0 / (1.0 + libdevice.exp({0} * -1.0))"
    ),
    "fast_normal": Op("fast_normal({0})", 15),  # the normal distribution's function
    "rough_tanh": Op("rough_tanh({0})", 4),  # good to 2**-11
    "plus_product": Op("{2} + {0} * {1}", 2),
    "within": Op("{3}", 0),  # which a softmax may take for -inf unless {1} <= {0} <= {2}
    "logb": _libdevice("logb", 10, jumps=True),
    "exact_div": Op("libdevice.div_rn({0}, {1})", 12),
    "reaches": Op("({0} == {1}) | ({0} != {0})", 2, "{0} == {1}", predicate=True),
    "random": Op("", 24, "random_bits({0}, {1})"),
    "random_half": Op("", 11, "random_half({0}, {1} >> 1, {1} & 1)"),
}

# Maps that only change the dtype. `copy` rounds nothing until it is stored, and `cast` always rounds.
# `factor` is a copy that tensor cores may round to its source's dtype, or from float32 to TF32.
CONVERSIONS = frozenset(["copy", "cast", "factor"])
