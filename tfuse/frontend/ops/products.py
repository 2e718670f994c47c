"""Matrix products as folds. Each is also a library call, and planning chooses between the two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tfuse.frontend.ops.lowering import Context, Function, Unsupported, entering
from tfuse.graph.extents import Extent, Shape, divisibility, known_le, product
from tfuse.graph.node import Node, Origin
from tfuse.graph.pointwise import INTEGERS, compute_dtype

aten = torch.ops.aten
PRODUCTS: dict[Any, Callable[..., Node]] = {}
_HALVES = torch.float16, torch.bfloat16


class Multiplier(Context):
    """Builds one product, and counts its arithmetic. A use that eager may refuse is left to the library, to raise."""

    def __init__(
        self, device: torch.device, origin: Origin, shape: Shape, dtype: torch.dtype, is_tf32: bool, monoid: str | None
    ) -> None:
        """With no `monoid`, it is a sum that tensor cores cannot take."""
        super().__init__(device, origin, [(shape, dtype)], False)  # type: ignore[list-item]
        self.is_tf32 = is_tf32  # whether float32 factors may be rounded
        self.monoid = monoid
        self.flops: Extent = 0
        self.multiplied = dtype  # the dtype that the library multiplies in

    def require(self, holds: bool) -> None:
        if not holds:
            raise Unsupported("only the library takes or refuses these arguments")

    def alike(self, *tensors: Node) -> None:
        """They have the result's dtype. CUDA also takes halves for a float32 result."""
        (dtype, *others), is_cuda = {own.dtype for own in tensors}, self.device.type == "cuda"
        self.require(not others and (dtype == self.dtype or (is_cuda and dtype in _HALVES)))
        self.require(dtype.is_floating_point or (dtype in INTEGERS and not is_cuda))

    def summed(self, a: Node, b: Node, dims: Sequence[int]) -> Node:
        """The sum of `a * b`, in the result's shape."""
        wide = compute_dtype(self.dtype)
        may_round = (self.is_tf32 and wide == torch.float32) if b.dtype == wide else self.monoid == "add"
        is_exact = not self.monoid or (a.dtype == wide and not may_round)
        term = self.map("mul", *(self.convert(own, wide) if is_exact else self.factor(own, wide) for own in (a, b)))
        monoid = self.monoid if self.monoid and not is_exact and len(dims) == 1 else "add"
        self.flops, self.multiplied = product([2, *term.shape]), a.dtype
        return self.reshape(self.fold(monoid, [term], [dim % len(term.shape) for dim in dims]), self.shape)

    def matrices(self, a: Node, b: Node, *more: int) -> Node:
        """`a @ b`, summed along `more` dimensions too."""
        rank = len(a.shape)
        b = self.permute(b, [*range(rank - 2), rank - 1, rank - 2])
        a, b = (self.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:])) for x, dim in ((a, -1), (b, -2)))
        return self.summed(a, b, [*more, -1])

    def added(self, bias: Node, total: Node, beta: Any, alpha: Any) -> Node:
        """A factor of 0 hides NaNs: always those of the bias, and those of the product on some devices."""
        kinds = (int, float) if total.dtype.is_floating_point else (int,)
        self.require(type(alpha) in kinds and type(beta) in kinds and 0 < abs(alpha) < 1e4 and abs(beta) < 1e4)
        self.require(bias.dtype == self.dtype and len(bias.shape) <= len(self.shape))
        self.require(all(n in (1, m) for n, m in zip(bias.shape[::-1], self.shape[::-1], strict=False)))
        total = self.map("mul", total, alpha)
        return self.map("add", total, self.map("mul", self.convert(bias, total.dtype), beta)) if beta else total


def _multiplies(*ops: Any) -> Callable[[Function], Function]:
    return entering(PRODUCTS, *ops)


@_multiplies(aten.mm, aten.bmm)
def _mm(c: Multiplier, a: Node, b: Node, out_dtype: torch.dtype | None = None) -> Node:
    c.alike(a, b)
    c.require(a.dtype == c.dtype or c.dtype == out_dtype == torch.float32)
    return c.matrices(a, b)


_multiplies(torch.ops.tfuse.wide_product.default)(Multiplier.matrices)


@_multiplies(aten.addmm.default, aten.baddbmm.default)
def _addmm(c: Multiplier, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    return c.added(bias, _mm(c, a, b), beta, alpha)


@_multiplies(aten.addbmm.default)
def _addbmm(c: Multiplier, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    c.alike(bias, a, b)
    return c.added(bias, c.matrices(a, b, 0), beta, alpha)


@_multiplies(aten.mv.default, aten.dot.default, aten.vdot.default)
def _mv(c: Multiplier, a: Node, b: Node) -> Node:
    c.alike(a, b)
    c.require(a.shape[-1:] == b.shape)
    return c.summed(a, b, [-1])


@_multiplies(aten.addmv.default)
def _addmv(c: Multiplier, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    return c.added(bias, _mv(c, a, b), beta, alpha)


@_multiplies(aten._int_mm.default)
def _int_mm(c: Multiplier, a: Node, b: Node) -> Node:
    c.require(a.dtype == b.dtype == torch.int8)
    if c.device.type == "cuda":
        c.require(known_le(17, a.shape[0]) and all(known_le(1, n) and divisibility(n) % 8 == 0 for n in b.shape))
    return c.matrices(a, b)


@_multiplies(aten._scaled_mm.default)
def _scaled_mm(
    c: Multiplier, a: Node, b: Node, scale_a: Node, scale_b: Node, bias: Node | None = None, *rest: Any, **named: Any
) -> Node:
    """With a scale for each operand, or for each row and column."""
    c.require(not any(isinstance(own, Node) for own in (*rest, *named.values())))
    c.require(
        {a.dtype, b.dtype} <= {torch.float8_e4m3fn, torch.float8_e5m2} and torch.float8_e4m3fn in (a.dtype, b.dtype)
    )
    c.require(scale_a.dtype == scale_b.dtype == torch.float32)
    if product(scale_a.shape) == product(scale_b.shape) == 1:
        c.require(c.dtype in _HALVES or (c.dtype == torch.float32 and bias is None))
        scale_a, scale_b = c.reshape(scale_a, ()), c.reshape(scale_b, ())
    else:
        c.require((scale_a.shape, scale_b.shape) == ((c.shape[0], 1), (1, c.shape[1])))
        c.require(c.device.type == "cuda" and (b.dtype, c.dtype) == (torch.float8_e4m3fn, torch.bfloat16))
    total = c.map("mul", c.map("mul", c.matrices(a, b), scale_a), scale_b)
    c.require(bias is None or bias.shape == c.shape[1:])
    return total if bias is None else c.added(bias, total, 1, 1)
