"""Lowerings of pointwise ops, casts and fills."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import sympy
import torch

from tfuse.frontend.custom_ops import checked
from tfuse.frontend.ops.lowering import Context, Unsupported, decomposes, lowers, wide
from tfuse.frontend.torch_private import fma
from tfuse.graph.build import Scalar
from tfuse.graph.node import VIEWS, Node
from tfuse.graph.pointwise import INTEGERS, NARROW_FLOATS, OPS, compute_dtype

aten, prims = torch.ops.aten, torch.ops.prims
Operand: TypeAlias = Node | Scalar


def common_dtype(*operands: Operand) -> torch.dtype:
    """Eager's promotion, in which a 0-d tensor yields to one with dimensions, and a number to both."""

    def stand_in(x: Operand) -> Any:
        if isinstance(x, Node):
            return torch.empty((1,) * bool(x.shape), dtype=x.dtype, device="meta")
        return (1 if x.is_integer else 1.0) if isinstance(x, sympy.Basic) else x

    return torch.result_type(*map(stand_in, operands)) if len(operands) > 1 else stand_in(operands[0]).dtype


def apply(c: Context, op: str, *operands: Operand, dtype: torch.dtype | None = None) -> Node:
    """A row of `OPS` on operands converted to `dtype`, by default that of the result."""
    dtype = dtype or (common_dtype(*operands) if OPS[op].predicate else c.dtype)
    if not OPS[op].expression(dtype):
        raise Unsupported(f"{op} is not defined for {dtype}")
    # Arithmetic on narrow floats keeps a number's float32 digits, as eager's does.
    exact = compute_dtype(dtype) if not OPS[op].predicate else dtype
    return c.map(op, *(_promoted(c, x, dtype) if isinstance(x, Node) else c.convert(x, exact) for x in operands))


def _promoted(c: Context, x: Node, dtype: torch.dtype) -> Node:
    """A wider result would show the digits that eager's product has lost."""
    source = x
    while source.op in VIEWS:
        source = source.args[0]
    is_a_product = source.op == "result" and source.args[0].pattern is not None and x.dtype in NARROW_FLOATS
    return c.cast(x, dtype) if is_a_product and dtype.itemsize > x.dtype.itemsize else c.convert(x, dtype)


def _divided(op: str, c: Context, a: Operand, b: Operand) -> Node:
    """Only on the CPU does eager refuse to divide an integer by 0."""
    if c.device.type == "cpu" and c.dtype in INTEGERS and not (isinstance(b, int) and 0 < abs(b) < 2**7):
        b = c.convert(b, c.dtype)
        b = c.checked(b, c.map("ne", b, 0), "ZeroDivisionError")
    if op in ("remainder", "fmod") and c.dtype in NARROW_FLOATS:  # These round a number to the dtype.
        a, b = held(c, a), held(c, b)
    return apply(c, op, a, b)


def _plain(op: str) -> Callable[..., Node]:
    if op in ("floor_divide", "remainder", "fmod"):
        return partial(_divided, op)
    return lambda c, *operands: apply(c, op, *operands)


for _name in OPS:
    if _name not in ("add", "sub", "div", "pow", "where", "round", "nextafter", "igamma", "igammac", "random"):
        lowers(*(getattr(space, _name) for space in (aten, prims) if hasattr(space, _name)))(_plain(_name))
lowers(aten.__lshift__)(_plain("bitwise_left_shift"))
lowers(aten.__rshift__)(_plain("bitwise_right_shift"))
lowers(aten.round.default, prims.round)(_plain("round"))
lowers(aten.special_modified_bessel_i0)(_plain("i0"))
lowers(aten.special_modified_bessel_i1)(_plain("special_i1"))
lowers(prims.erfcx)(_plain("special_erfcx"))
lowers(torch.ops.tfuse.fast_exp)(_plain("fast_exp"))
lowers(torch.ops.tfuse.within)(lambda c, *operands: c.map("within", *operands))


@lowers(aten.exp.default, prims.exp)
def _exp(c: Context, x: Node) -> Node:
    return apply(c, "fast_exp" if c.coarse else "exp", x)


@lowers(aten.sigmoid.default)
def _sigmoid(c: Context, x: Node) -> Node:
    return apply(c, "fast_sigmoid" if c.coarse else "sigmoid", x)


def _scaled(c: Context, x: Operand, alpha: Scalar) -> Operand:
    return x if alpha == 1 else apply(c, "mul", x, alpha)


@lowers(aten.add, prims.add)
def _add(c: Context, a: Operand, b: Operand, alpha: Scalar = 1) -> Node:
    return apply(c, "add", a, _scaled(c, b, alpha))


@lowers(aten.sub, prims.sub)
def _sub(c: Context, a: Operand, b: Operand, alpha: Scalar = 1) -> Node:
    return apply(c, "sub", a, _scaled(c, b, alpha))


@lowers(fma)
def _fma(c: Context, a: Operand, b: Operand, addend: Operand) -> Node:
    """Dynamo writes `addcmul_` and its like so."""
    return apply(c, "add", apply(c, "mul", a, b), addend)


@lowers(aten.rsub)
def _rsub(c: Context, a: Operand, b: Operand, alpha: Scalar = 1) -> Node:
    return _sub(c, b, a, alpha)


@lowers(aten.div)
def _div(c: Context, a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    return _divided(f"{rounding_mode}_divide", c, a, b) if rounding_mode else apply(c, "div", a, b)


@lowers(prims.div)
def _prims_div(c: Context, a: Operand, b: Operand) -> Node:
    return _div(c, a, b, None if c.dtype.is_floating_point else "trunc")


@lowers(aten.pow, prims.pow)
def _pow(c: Context, base: Operand, exponent: Operand) -> Node:
    if not isinstance(base, Node) or not isinstance(exponent, int | float):
        return apply(c, "pow", base, exponent)
    x = c.convert(base, c.dtype)
    if exponent in (0.5, -0.5):
        return c.map("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent not in (-2, -1, 0, 1, 2, 3, 4):
        return apply(c, "pow", x, exponent)
    result = x if exponent else c.constant(1, c.dtype)
    for _ in range(abs(int(exponent)) - 1):
        result = c.map("mul", result, x)
    return apply(c, "reciprocal", result) if exponent < 0 else result


def held(c: Context, value: Operand, dtype: torch.dtype | None = None) -> Node:
    """What a tensor of `dtype` holds once the value is put into it."""
    dtype = dtype or c.dtype
    if isinstance(value, float) and dtype in INTEGERS and not math.isfinite(value):
        raise Unsupported(f"{dtype} cannot hold {value}")
    node = value if isinstance(value, Node) else c.constant(value, compute_dtype(dtype))
    return c.cast(node, dtype) if dtype in NARROW_FLOATS and node.dtype != dtype else c.convert(node, dtype)


@lowers(aten.where.self, prims.where)
def _where(c: Context, condition: Node, a: Operand, b: Operand) -> Node:
    return c.map("where", c.convert(condition, torch.bool), held(c, a), held(c, b))


def fitting(c: Context, value: Operand) -> Operand:
    """For the ops that read a 0-d tensor as a number, which must then fit their dtype."""
    if not isinstance(value, Node) or c.dtype in (value.dtype, torch.bool, torch.float64) or value.dtype == torch.bool:
        return value
    limits = torch.finfo(c.dtype) if c.dtype.is_floating_point else torch.iinfo(c.dtype)
    x = c.cast(value, torch.float64)
    if c.dtype.is_floating_point:
        holds = c.map("bitwise_not", c.map("gt", c.map("abs", x), limits.max))
        holds = c.map("bitwise_or", holds, c.map("eq", c.map("abs", x), math.inf))
    else:
        least = -limits.max if c.dtype == torch.uint8 and value.dtype in INTEGERS else limits.min
        holds = c.map("bitwise_and", c.map("ge", x, least), c.map("le", x, limits.max))
    return c.checked(value, holds, f"value cannot be converted to type {c.dtype} without overflow")


@lowers(aten.masked_fill)
def _masked_fill(c: Context, x: Node, mask: Node, value: Operand) -> Node:
    return _where(c, mask, fitting(c, value), x)


lowers(torch.ops.tfuse.checked)(lambda c, x, holds, complaint: c.checked(x, holds, complaint))


def as_probabilities(x: torch.Tensor, complaint: str) -> torch.Tensor:
    result: torch.Tensor = checked(x, (x >= 0) & (x <= 1), complaint)
    return result


@decomposes(aten.binary_cross_entropy.default)
def _binary_cross_entropy(x: torch.Tensor, target: torch.Tensor, weight: Any = None, reduction: int = 1) -> Any:
    x = as_probabilities(wide(x), "all elements of input should be between 0 and 1")
    target = as_probabilities(wide(target), "all elements of target should be between 0 and 1")
    loss = (target - 1) * torch.log1p(-x).clamp(min=-100) - target * x.log().clamp(min=-100)
    loss = loss if weight is None else loss * weight
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()


def _may_overflow(bound: Operand | None, dtype: torch.dtype) -> bool:
    if isinstance(bound, sympy.Basic):
        return dtype.itemsize < 4
    return isinstance(bound, int) and not torch.iinfo(dtype).min <= bound <= torch.iinfo(dtype).max


@lowers(aten.clamp, aten.clamp_min)
def _clamp(c: Context, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if c.dtype in INTEGERS and (_may_overflow(min, c.dtype) or _may_overflow(max, c.dtype)):
        raise Unsupported("a bound that its dtype cannot hold is wrapped, ignored or refused, by release of PyTorch")
    x = x if min is None else apply(c, "maximum", x, min)
    return x if max is None else apply(c, "minimum", x, max)


@lowers(aten.nextafter)
def _nextafter(c: Context, a: Node, b: Node) -> Node:
    if c.dtype in NARROW_FLOATS:
        raise Unsupported("narrow floats are computed in float32, whose steps are others")
    return apply(c, "nextafter", a, b)


def _incomplete_gamma(op: str, c: Context, a: Node, x: Node) -> Node:
    if c.dtype == torch.float64:
        raise Unsupported("it is computed in a wider float than its result, and float64 has none")
    return apply(c, op, a, x)


for _name in ("igamma", "igammac"):
    lowers(getattr(aten, _name), getattr(prims, _name))(partial(_incomplete_gamma, _name))


@lowers(aten.lcm)
def _lcm(c: Context, a: Node, b: Node) -> Node:
    divisor = apply(c, "gcd", a, b)
    divisor = c.map("where", c.map("eq", divisor, 0), 1, divisor)
    dtype = torch.promote_types(c.dtype, torch.int32)  # Eager takes the magnitude before it narrows the product.
    a, b, divisor = (c.cast(c.cast(x, c.dtype), dtype) for x in (a, b, divisor))
    return c.map("abs", c.map("mul", c.map("trunc_divide", a, divisor), b))


@lowers(aten.frexp.Tensor)
def _frexp(c: Context, x: Node) -> list[Node]:
    x = c.cast(x, compute_dtype(x.dtype))
    exponent = c.map("add", c.map("logb", x), 1)
    exponent = c.map("where", c.map("lt", c.map("abs", exponent), math.inf), exponent, 0)
    # In two steps, since the whole power of two may not exist.
    half = c.map("floor", c.map("mul", exponent, -0.5))
    scaled = c.map("mul", x, c.map("exp2", half))
    return [c.map("mul", scaled, c.map("exp2", c.map("neg", c.map("add", exponent, half)))), exponent]


def _ignoring_nan(op: str, c: Context, a: Node, b: Node) -> Node:
    a, b = held(c, a), held(c, b)
    return c.map("where", c.map("ne", a, a), b, c.map("where", c.map("ne", b, b), a, c.map(op, a, b)))


lowers(aten.fmax)(partial(_ignoring_nan, "maximum"))
lowers(aten.fmin)(partial(_ignoring_nan, "minimum"))
lowers(aten.clamp_max)(lambda c, x, most: _clamp(c, x, None, most))
lowers(aten.relu)(lambda c, x: _clamp(c, x, 0))
lowers(aten.isnan)(lambda c, x: c.map("ne", x, x))
lowers(aten.logical_not)(lambda c, x: c.map("eq", x, 0))
for _name in ("and", "or", "xor"):
    lowers(getattr(aten, f"logical_{_name}"))(
        lambda c, a, b, op=f"bitwise_{_name}": apply(c, op, a, b, dtype=torch.bool)
    )


@lowers(aten.isinf)
def _isinf(c: Context, x: Node) -> Node:
    return c.map("eq", c.map("abs", x), math.inf) if x.dtype.is_floating_point else c.constant(False, torch.bool)


@lowers(aten.sign, aten.sgn, prims.sign)
def _sign(c: Context, x: Node) -> Node:
    if x.dtype == torch.bool:
        return x
    return c.map("sub", c.convert(c.map("gt", x, 0), x.dtype), c.convert(c.map("lt", x, 0), x.dtype))


@decomposes(aten.soft_margin_loss_backward)
def _soft_margin_loss_backward(gradient: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    """Torch's takes `sigmoid(u) - 1`, which cancels."""
    slope = -wide(target) * torch.sigmoid(-wide(target) * x) * gradient
    return slope / x.numel() if reduction == 1 else slope


_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def normal(c: Context, x: Any) -> Node:
    return c.map("add", c.map("mul", c.map("erf", c.map("mul", x, math.sqrt(0.5))), 0.5), 0.5)


def _gelu_gate(c: Context, x: Node, approximate: str) -> Node:
    if approximate == "none":
        return c.map("fast_normal", x) if c.coarse else normal(c, x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel where x is negative.
    slope = c.map("add", c.map("mul", c.map("mul", x, x), _GELU_SCALE * _GELU_CUBIC), _GELU_SCALE)
    return _sigmoid(c, c.map("mul", x, slope))


@lowers(aten.gelu)
def _gelu(c: Context, x: Node, approximate: str = "none") -> Node:
    return c.map("mul", x, _gelu_gate(c, x, approximate))


@lowers(aten.gelu_backward)
def _gelu_backward(c: Context, gradient: Node, x: Node, approximate: str = "none") -> Node:
    x = c.convert(x, c.dtype)
    gate, square = _gelu_gate(c, x, approximate), c.map("mul", x, x)
    if approximate == "none":
        density = c.map("mul", _exp(c, c.map("mul", square, -0.5)), 1 / math.sqrt(2 * math.pi))
    else:
        slope = c.map("add", c.map("mul", square, 3 * _GELU_SCALE * _GELU_CUBIC), _GELU_SCALE)
        density = c.map("mul", c.map("mul", gate, c.map("sub", 1, gate)), slope)
    return apply(c, "mul", gradient, c.map("add", gate, c.map("mul", x, density)))


# Casts and fills


@lowers(aten._to_copy)
def _to_copy(c: Context, x: Node, **_: Any) -> Node:
    return x if x.dtype == c.dtype else c.cast(x, c.dtype)


@lowers(prims.convert_element_type, aten.clone, prims.clone, aten.lift_fresh_copy)
def _copy_of(c: Context, x: Node, *_: Any, **__: Any) -> Node:
    return x


@lowers(aten.copy.default)
def _copy(c: Context, target: Node, source: Node, non_blocking: bool = False) -> Node:
    return _to_copy(c, c.reshape(source, source.shape[max(len(source.shape) - len(c.shape), 0) :]))


@lowers(torch.ops.tfuse.cut, elementwise=False)
def _cut(c: Context, x: Node) -> Node:
    return c.node("cut", [x], None, x.shape)


_EMPTY = (aten.empty.memory_format, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty)
lowers(
    *_EMPTY, aten.new_empty_strided, aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor
)(lambda c, *_, **__: held(c, 0))
lowers(aten.ones, aten.ones_like, aten.new_ones)(lambda c, *_, **__: held(c, 1))
lowers(aten.scalar_tensor)(lambda c, value, **_: held(c, value))
lowers(aten.full, aten.full_like, aten.fill)(lambda c, _, value, **__: held(c, value))
lowers(aten.new_full)(lambda c, _, __, value, **___: held(c, value))


@lowers(aten.arange)
def _arange(c: Context, *numbers: Scalar, **_: Any) -> Node:
    start, step = (numbers[0] if len(numbers) > 1 else 0), (numbers[2] if len(numbers) > 2 else 1)
    return _progression(c, None, start=start, step=step)


@lowers(prims.iota)
def _progression(c: Context, length: Any, *, start: Scalar, step: Scalar, **_: Any) -> Node:
    exact = all(isinstance(n, int) or getattr(n, "is_integer", False) is True for n in (start, step))
    value = c.convert(c.iota(c.shape), torch.int64 if exact or not c.dtype.is_floating_point else torch.float64)
    value = value if step == 1 else c.map("mul", value, step)
    return held(c, value if start == 0 else c.map("add", value, start))


@lowers(torch.ops.tfuse.random_bits)
def _random_bits(c: Context, seed: Node, size: Any, is_half: bool = False) -> Node:
    return c.map("random_half" if is_half else "random", seed, c.iota(c.shape))
