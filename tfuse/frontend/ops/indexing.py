"""Lowerings of gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.custom_ops import checked
from tfuse.frontend.ops.lowering import Context, Unsupported, decomposes, lowers, wrap_dim
from tfuse.frontend.ops.pointwise import Operand, apply, fitting, held
from tfuse.frontend.torch_private import decompositions_of
from tfuse.graph.build import Scalar, broadcast_shape
from tfuse.graph.extents import Shape, product
from tfuse.graph.node import OUT_OF_RANGE, Indexing, Node
from tfuse.graph.pointwise import compute_dtype
from tfuse.sched.monoids import identity

aten = torch.ops.aten
_ATOMIC = {"sum": "add", "mean": "add", "amax": "maximum", "amin": "minimum"}


def _with_a_dim(c: Context, x: Node) -> Node:
    return c.reshape(x, x.shape or (1,))


def _along(dim: int, rank: int, combine: str | None = None) -> Indexing:
    return Indexing(tuple(None if d == dim else d for d in range(rank)), wrap=False, combine=combine)


def _advanced(c: Context, x: Node, indices: Sequence[Node | None]) -> tuple[list[Node], tuple[int | None, ...], Shape]:
    """NumPy's advanced indexing: the indices aligned with the result, what each dimension follows, and its shape."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("a mask selects a number of elements that depends on data")
    common = broadcast_shape([index.shape for index in given.values()])
    kept = [dim for dim in range(len(x.shape)) if dim not in given]
    at = min(given) if max(given) - min(given) + 1 == len(given) else 0
    shape = (*(x.shape[dim] for dim in kept[:at]), *common, *(x.shape[dim] for dim in kept[at:]))
    aligned = [c.reshape(index, index.shape + (1,) * (len(kept) - at)) for index in given.values()]
    follows = {dim: n if n < at else n + len(common) for n, dim in enumerate(kept)}
    return aligned, tuple(map(follows.get, range(len(x.shape)))), shape


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, elementwise=False)
def _index(c: Context, x: Node, indices: Sequence[Node | None], wrap: bool = True) -> Node:
    aligned, dims, shape = _advanced(c, x, indices)
    return c.gather(x, aligned, Indexing(dims, wrap), shape)


@lowers(aten.index_select.default, elementwise=False)
def _index_select(c: Context, x: Node, dim: int, index: Node) -> Node:
    return c.reshape(_index(c, _with_a_dim(c, x), [*[None] * wrap_dim(dim, x), index], wrap=False), c.shape)


@lowers(aten.take.default, elementwise=False)
def _take(c: Context, x: Node, index: Node) -> Node:
    return _index(c, c.reshape(x, (product(x.shape),)), [index])


@lowers(aten.embedding.default, elementwise=False)
def _embedding(c: Context, table: Node, ids: Node, *_: Any) -> Node:
    return _index(c, table, [ids], wrap=False)


@lowers(aten.gather.default, elementwise=False)
def _gather(c: Context, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if 0 in index.shape:
        return held(c, 0)
    x, index = _with_a_dim(c, x), _with_a_dim(c, index)
    return c.reshape(c.gather(x, [index], _along(wrap_dim(dim, x), len(x.shape)), index.shape), c.shape)


def _update(c: Context, base: Node, source: Node, indices: Sequence[Node], how: Indexing) -> Node:
    races = how.combine is None or (how.combine == "add" and base.dtype.is_floating_point)
    if races and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("deterministic algorithms are on, and updates of one element would race")
    if how.combine is None:
        return c.scatter(base, source, indices, how)
    # Sums are kept wider than 16 bits, which round at every step or have no atomic add.
    dtype = compute_dtype(base.dtype) if base.dtype.is_floating_point or base.dtype.itemsize >= 4 else torch.int32
    base, source = c.convert(base, dtype), c.convert(source, dtype)
    if how.combine != "add" and dtype.is_floating_point:
        # Atomics compare the bits of floats, so a NaN wins only if its sign points the right way.
        nan = c.map("copysign", c.constant(math.nan, dtype), 1 if how.combine == "maximum" else -1)
        base, source = (c.map("where", c.map("ne", x, x), nan, x) for x in (base, source))
    return c.scatter(base, source, indices, how)


@lowers(aten.index_put.default, aten._unsafe_index_put.default, elementwise=False)
def _index_put(c: Context, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    *before, mask = indices
    if mask is not None and mask.dtype == torch.bool and not any(before) and set(values.shape) <= {1}:
        mask = c.reshape(mask, mask.shape + (1,) * (len(x.shape) - len(before) - len(mask.shape)))
        value = held(c, c.reshape(values, ()))
        return c.map("where", mask, c.map("add", x, value) if accumulate else value, x)
    aligned, dims, shape = _advanced(c, x, indices)
    values = c.reshape(values, values.shape[max(len(values.shape) - len(shape), 0) :])
    return _update(c, x, c.expand(held(c, values), shape), aligned, Indexing(dims, True, "add" if accumulate else None))


@lowers(aten.index_add.default, elementwise=False)
def _index_add(c: Context, x: Node, dim: int, index: Node, source: Node, alpha: Scalar = 1) -> Node:
    x, source = _with_a_dim(c, x), _with_a_dim(c, source if alpha == 1 else apply(c, "mul", source, alpha))
    aligned, dims, _ = _advanced(c, x, [*[None] * wrap_dim(dim, x), _with_a_dim(c, index)])
    return c.reshape(_update(c, x, source, aligned, Indexing(dims, False, "add")), c.shape)


@lowers(aten.index_copy.default, elementwise=False)
def _index_copy(c: Context, x: Node, dim: int, index: Node, source: Node) -> Node:
    """Torch's decomposition would let a negative index count from the end."""
    x = _with_a_dim(c, x)
    aligned, dims, shape = _advanced(c, x, [*[None] * wrap_dim(dim, x), _with_a_dim(c, index)])
    return c.reshape(_update(c, x, c.reshape(source, shape), aligned, Indexing(dims, wrap=False)), c.shape)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor, elementwise=False)
def _index_fill(c: Context, x: Node, dim: int, index: Node, value: Operand) -> Node:
    """Writes of one value cannot race."""
    x, value = _with_a_dim(c, x), held(c, fitting(c, value))
    aligned, dims, shape = _advanced(c, x, [*[None] * wrap_dim(dim, x), index])
    return c.reshape(c.scatter(x, c.expand(value, shape), aligned, Indexing(dims, wrap=True)), c.shape)


def _as_large_as(c: Context, source: Node, index: Node) -> Node:
    for dim, extent in enumerate(index.shape if source.shape else ()):
        source = c.slice(source, dim, 0, extent)
    return c.expand(source, index.shape)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, elementwise=False)
def _scatter(c: Context, x: Node, dim: int, index: Node, source: Operand, reduce: str | None = None) -> Node:
    if reduce not in (None, "add"):
        raise Unsupported(f"there is no atomic {reduce}")
    if 0 in index.shape:
        return x
    x, index, source = _with_a_dim(c, x), _with_a_dim(c, index), held(c, source)
    source = _as_large_as(c, source, index) if source.shape else source
    dim, how = wrap_dim(dim, x), _along(wrap_dim(dim, x), len(x.shape), reduce)
    if index.shape == (*x.shape[:dim], 1, *x.shape[dim + 1 :]):
        # One index for each slice needs no scatter. Looking it up in an iota keeps the check of its range.
        checked = c.gather(c.iota((x.shape[dim],)), [index], Indexing((None,), wrap=False), index.shape)
        hit = c.map("eq", c.iota_along(x.shape, dim), checked)
        return c.reshape(c.map("where", hit, c.map("add", x, source) if reduce else source, x), c.shape)
    return c.reshape(_update(c, x, c.expand(source, index.shape), [index], how), c.shape)


lowers(aten.scatter_add.default, elementwise=False)(
    lambda c, x, dim, index, src: _scatter(c, x, dim, index, src, "add")
)


def _reduce_into(c: Context, x: Node, source: Node, indices: list[Node], how: Indexing, reduce: str, own: bool) -> Node:
    """Without `own`, an element that is hit leaves out its old value."""
    if reduce not in _ATOMIC:
        raise Unsupported("there is no atomic product")
    op = _ATOMIC[reduce]
    if not own:
        neutral = c.constant(identity(op, compute_dtype(x.dtype)).number, x.dtype)
        x = c.scatter(x, c.expand(neutral, source.shape), indices, how)
    result = _update(c, x, source, indices, how._replace(combine=op))
    if reduce == "mean":
        start, ones = (c.expand(c.constant(n, torch.int32), like.shape) for n, like in ((own, x), (1, source)))
        count = _update(c, start, ones, indices, how._replace(combine="add"))
        if not x.dtype.is_floating_point:  # Eager keeps the total and the count in the dtype, where both wrap around.
            result, count = c.cast(result, x.dtype), c.cast(count, x.dtype)
        count = c.map("where", c.map("eq", count, 0), 1, count)
        result = apply(c, "div" if x.dtype.is_floating_point else "floor_divide", result, count, dtype=result.dtype)
    return c.reshape(result, c.shape)


@lowers(aten.scatter_reduce.two, elementwise=False)
def _scatter_reduce(
    c: Context, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    if 0 in index.shape or (reduce == "sum" and include_self):
        return _scatter(c, x, dim, index, source, "add")
    x, index = _with_a_dim(c, x), _with_a_dim(c, index)
    how = _along(wrap_dim(dim, x), len(x.shape))
    return _reduce_into(c, x, _as_large_as(c, source, index), [index], how, reduce, include_self)


@lowers(aten.index_reduce.default, elementwise=False)
def _index_reduce(
    c: Context, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    x = _with_a_dim(c, x)
    aligned, dims, _ = _advanced(c, x, [*[None] * wrap_dim(dim, x), _with_a_dim(c, index)])
    return _reduce_into(c, x, _with_a_dim(c, source), aligned, Indexing(dims, wrap=False), reduce, include_self)


@decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


def _max_unpool(usual: Callable[..., Tensor], x: Tensor, index: Tensor, size: Sequence[int], *args: Any) -> Tensor:
    """Torch's would follow an index into another plane."""
    return usual(x, checked(index, (index >= 0) & (index < math.prod(size)), OUT_OF_RANGE), size, *args)


for _op, _usual in decompositions_of(aten.max_unpool2d.default, aten.max_unpool3d.default).items():
    decomposes(_op)(partial(_max_unpool, _usual))


def _ranks(mask: Tensor) -> Tensor:
    """How many true elements precede each. Rows are scanned side by side, and then their totals."""
    rows = mask.reshape(-1, mask.shape[-1] if mask.dim() else 1).to(
        torch.int32 if mask.numel() < 2**31 else torch.int64
    )
    totals = rows.sum(1, keepdim=True)
    return (totals.cumsum(0) - totals + (rows.cumsum(1, dtype=rows.dtype) - rows)).view(mask.shape)


@decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if not x.numel() or not source.numel():
        raise Unsupported("it has nothing to take, and only checks that the mask asks for nothing")
    return torch.where(mask, source.reshape(-1).take(torch.where(mask, _ranks(mask), 0)), x)


@decomposes(aten.masked_scatter_backward.default)
def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """What the mask leaves out goes to one more element, which is dropped."""
    mask, count = mask.expand(gradient.shape), math.prod(shape)
    if not mask.numel():
        return gradient.new_zeros(shape)
    return gradient.new_zeros(count + 1).put(torch.where(mask, _ranks(mask), count), gradient)[:-1].view(shape)


@decomposes(aten.searchsorted)
def _searchsorted(
    rows: Tensor, values: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    """A binary search, written out: from the highest, each bit of the result is kept if it passes only lesser ones."""
    if not isinstance(values, Tensor):
        values = rows.new_full((), values, dtype=torch.result_type(rows, values))
    rows, count = rows if sorter is None else rows.gather(-1, sorter), rows.shape[-1]
    found, step = torch.zeros_like(values, dtype=torch.int64), 1
    while step * 2 <= count:
        step *= 2
    while step and count > 0:
        at = (found + (step - 1)).clamp(max=count - 1)
        probe = rows.take(at) if rows.dim() == 1 else rows.gather(-1, at)
        beyond = probe > values if right or side == "right" else probe >= values
        found, step = torch.where(beyond, found, at + 1), step // 2
    return found


decomposes(aten.bucketize)(lambda values, boundaries, **options: _searchsorted(boundaries, values, **options))
