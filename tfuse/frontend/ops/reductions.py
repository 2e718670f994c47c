"""Lowerings of reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tfuse.frontend.ops.lowering import Context, Function, lowers, wrap_dim
from tfuse.frontend.ops.pointwise import held
from tfuse.graph.build import Scalar
from tfuse.graph.extents import Extent, known_le, product
from tfuse.graph.node import Node
from tfuse.graph.pointwise import compute_dtype

aten, prims = torch.ops.aten, torch.ops.prims
Dims = int | Sequence[int] | None
_NAN_KEY = 1 << 20  # above every position in a row that `topk` selects from


def _reduces(*ops: Any) -> Callable[[Function], Function]:
    return lowers(*ops, elementwise=False)


def _dims(x: Node, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    given = [dims] if isinstance(dims, int) else dims
    return sorted({wrap_dim(dim, x) for dim in given}) if given and x.shape else list(range(len(x.shape)))


def _count(x: Node, dims: Dims) -> Extent:
    return product(x.shape[dim] for dim in _dims(x, dims))


def _fold(c: Context, op: str, x: Node, dims: Dims) -> Node:
    """Narrow floats are joined in float32, and stay so until the op's end."""
    return c.fold(op, [c.convert(x, compute_dtype(x.dtype))], _dims(x, dims))


def _plain(op: str) -> Any:
    def lowering(c: Context, x: Node, dim: Dims = None, keepdim: bool = False, **_: Any) -> Node:
        return c.reshape(_fold(c, op, held(c, x), dim), c.shape)

    return lowering


_reduces(aten.sum.default, aten.sum.dim_IntList)(_plain("add"))
_reduces(aten.prod.default, aten.prod.dim_int)(_plain("mul"))
_reduces(aten.amax, aten.max.default)(_plain("maximum"))
_reduces(aten.amin, aten.min.default)(_plain("minimum"))


def _logical(op: str) -> Any:
    def lowering(c: Context, x: Node, dim: Dims = None, keepdim: bool = False) -> Node:
        truth = c.convert(x, torch.bool)
        return truth if dim in ([], ()) else c.reshape(_fold(c, op, truth, dim), c.shape)

    return lowering


_reduces(aten.any.default, aten.any.dim, aten.any.dims)(_logical("maximum"))
_reduces(aten.all.default, aten.all.dim, aten.all.dims)(_logical("minimum"))


@_reduces(aten.mean.default, aten.mean.dim)
def _mean(c: Context, x: Node, dim: Dims = None, keepdim: bool = False, **_: Any) -> Node:
    return c.reshape(c.map("div", _fold(c, "add", held(c, x), dim), _count(x, dim)), c.shape)


def _extreme(c: Context, monoid: str, x: Node, dim: int | None) -> list[Node]:
    x = c.convert(x, torch.uint8) if x.dtype == torch.bool else x
    # The position is the larger part of the work, so it is kept in 32 bits where it fits.
    dtype = torch.int32 if known_le(_count(x, dim), 2**31 - 2) else torch.int64
    position = c.iota(x.shape, dtype) if dim is None or not x.shape else c.iota_along(x.shape, wrap_dim(dim, x), dtype)
    both = c.fold(monoid, [x, position], _dims(x, dim))
    return [c.reshape(c.part(both, 0), c.shape), c.reshape(c.part(both, 1, dtype), c.shape)]


_reduces(aten.max.dim)(lambda c, x, dim, keepdim=False: _extreme(c, "argmax", x, dim))
_reduces(aten.min.dim)(lambda c, x, dim, keepdim=False: _extreme(c, "argmin", x, dim))
_reduces(aten.argmax)(lambda c, x, dim=None, keepdim=False: _extreme(c, "argmax", x, dim)[1])
_reduces(aten.argmin)(lambda c, x, dim=None, keepdim=False: _extreme(c, "argmin", x, dim)[1])


@_reduces(torch.ops.tfuse.selected.default)
def _selected(c: Context, x: Node, k: int, dim: int = -1, largest: bool = True) -> list[Node]:
    """The best that is left, `k` times. What is taken gets the worst value, and a key that loses every tie."""
    dim, own = wrap_dim(dim, x), c.convert(x, compute_dtype(x.dtype))
    keys, places = (c.iota_along(shape, dim, torch.int32) for shape in (x.shape, c.shape))
    limits = (
        (-math.inf, math.inf) if x.dtype.is_floating_point else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    )
    worst, is_nan_last = limits[not largest], x.dtype.is_floating_point and not largest
    if is_nan_last:
        is_nan = c.map("ne", own, own)
        own, keys = c.map("where", is_nan, worst, own), c.map("where", is_nan, c.map("add", keys, _NAN_KEY), keys)
    found: list[Node] = []
    for n in range(k):
        both = c.fold("argmax" if largest else "argmin", [own, keys], [dim])
        best = c.part(both, 0), c.part(both, 1, torch.int32)
        found = [c.map("where", c.map("eq", places, n), *pair) for pair in zip(best, found or best, strict=True)]
        is_taken = c.map("eq", keys, best[1])
        own, keys = c.map("where", is_taken, worst, own), c.map("where", is_taken, 2 * _NAN_KEY, keys)
    values, order = found
    if is_nan_last:
        return [
            c.map("where", c.map("lt", order, _NAN_KEY), values, math.nan),
            c.map("bitwise_and", order, _NAN_KEY - 1),
        ]
    return found


def _from_its_first(c: Context, x: Node, dims: Dims) -> Node:
    """Each slice less its first element. A running mean of that loses no digits to an offset that all share."""
    first = x
    for dim in _dims(x, dims):
        first = c.slice(first, dim, 0, 1)
    return c.map("sub", x, first)


@_reduces(aten.var_mean.correction)
def _var_mean(
    c: Context, x: Node, dim: Dims = None, correction: Scalar | None = None, keepdim: bool = False
) -> list[Node]:
    # A norm adds epsilon and rounds its result. A variance that the user asked for is owed all its digits.
    centred = c.origin.op.startswith(("var", "std")) and not c.coarse and _count(x, dim) != 0
    moments = _fold(c, "moments", _from_its_first(c, x, dim) if centred else x, dim)
    mean = c.map("div", _fold(c, "add", x, dim), _count(x, dim)) if centred else c.part(moments, 1)
    squares = c.part(moments, 2)
    count = c.constant(_count(x, dim), mean.dtype)
    correction = 1 if correction is None else correction
    freedom = count if correction == 0 else c.map("maximum", c.map("sub", count, correction), 0)
    if not centred and not known_le(1, _count(x, dim)):
        mean = c.map("where", c.map("eq", count, 0), math.nan, mean)
    return [c.reshape(c.map("div", squares, freedom), c.shape), c.reshape(mean, c.shape)]


@_reduces(aten.std_mean.correction)
def _std_mean(c: Context, *args: Any, **kwargs: Any) -> list[Node]:
    variance, mean = _var_mean(c, *args, **kwargs)
    return [c.map("sqrt", variance), mean]


_reduces(aten.var.correction)(lambda c, *args, **kwargs: _var_mean(c, *args, **kwargs)[0])
_reduces(aten.std.correction)(lambda c, *args, **kwargs: _std_mean(c, *args, **kwargs)[0])


@_reduces(torch.ops.tfuse.exponentials)
def _exponentials(c: Context, x: Node, dim: Dims) -> list[Node]:
    both = _fold(c, "exponentials", x, dim)
    return [c.part(both, 0), c.part(both, 1)]


@_reduces(aten.logsumexp.default)
def _logsumexp(c: Context, x: Node, dim: Dims, keepdim: bool = False) -> Node:
    shift, total = _exponentials(c, c.convert(x, c.dtype), dim)
    finite = c.map("add", shift, c.map("log", total))
    return c.reshape(c.map("where", c.map("eq", shift, math.inf), shift, finite), c.shape)


@_reduces(aten._softmax_backward_data)
def _softmax_backward(c: Context, gradient: Node, output: Node, dim: int, input_dtype: torch.dtype) -> Node:
    gradient, output = (c.convert(x, compute_dtype(x.dtype)) for x in (gradient, output))
    return c.map("mul", output, c.map("sub", gradient, _fold(c, "add", c.map("mul", gradient, output), dim)))


@_reduces(aten._log_softmax_backward_data)
def _log_softmax_backward(c: Context, gradient: Node, output: Node, dim: int, input_dtype: torch.dtype) -> Node:
    gradient, output = (c.convert(x, compute_dtype(x.dtype)) for x in (gradient, output))
    return c.map("sub", gradient, c.map("mul", c.map("fast_exp", output), _fold(c, "add", gradient, dim)))


def _scan(c: Context, op: str, x: Node, dim: int) -> Node:
    return c.scan(op, c.convert(x, compute_dtype(x.dtype)), wrap_dim(dim, x)) if x.shape else x


_reduces(aten.cumsum.default)(lambda c, x, dim, **_: _scan(c, "add", held(c, x), dim))
_reduces(aten.cumprod.default)(lambda c, x, dim, **_: _scan(c, "mul", held(c, x), dim))
_reduces(aten.logcumsumexp.default)(lambda c, x, dim: _scan(c, "logaddexp", x, dim))


def _running_extreme(c: Context, op: str, x: Node, dim: int) -> list[Node]:
    if not x.shape:
        return [x, c.constant(0, torch.int64)]
    x = c.convert(x, torch.uint8) if x.dtype == torch.bool else c.cast(x, compute_dtype(x.dtype))
    best = _scan(c, op, x, dim)
    last = c.map("where", c.map("reaches", x, best), c.iota_along(x.shape, wrap_dim(dim, x)), 0)
    return [best, _scan(c, "maximum", last, dim)]


_reduces(aten.cummax.default)(lambda c, x, dim: _running_extreme(c, "maximum", x, dim))
_reduces(aten.cummin.default)(lambda c, x, dim: _running_extreme(c, "minimum", x, dim))
