"""Lowerings of gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tfuse.frontend.ops.lowering import Context, Unsupported, lowers, wrap_dim
from tfuse.frontend.ops.pointwise import Operand, apply, held
from tfuse.graph.build import Scalar, broadcast_shape
from tfuse.graph.extents import Shape
from tfuse.graph.node import Indexing, Node
from tfuse.graph.pointwise import compute_dtype

aten = torch.ops.aten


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
    if torch.are_deterministic_algorithms_enabled() and (how.combine is None or base.dtype.is_floating_point):
        raise Unsupported("deterministic algorithms are on, and updates of one element would race")
    if how.combine is None:
        return c.scatter(base, source, indices, how)
    # Sums are kept wider than 16 bits, which round at every step or have no atomic add.
    dtype = compute_dtype(base.dtype) if base.dtype.is_floating_point or base.dtype.itemsize >= 4 else torch.int32
    return c.scatter(c.convert(base, dtype), c.convert(source, dtype), indices, how)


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


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce, elementwise=False)
def _scatter(c: Context, x: Node, dim: int, index: Node, source: Operand, reduce: str | None = None) -> Node:
    if reduce not in (None, "add"):
        raise Unsupported(f"there is no atomic {reduce}")
    if 0 in index.shape:
        return x
    x, index, source = _with_a_dim(c, x), _with_a_dim(c, index), held(c, source)
    dim, how = wrap_dim(dim, x), _along(wrap_dim(dim, x), len(x.shape), reduce)
    for d, extent in enumerate(index.shape if source.shape else ()):
        source = c.slice(source, d, 0, extent)
    if index.shape == (*x.shape[:dim], 1, *x.shape[dim + 1 :]):
        # One index for each slice needs no scatter. Looking it up in an iota keeps the check of its range.
        checked = c.gather(c.iota((x.shape[dim],)), [index], Indexing((None,), wrap=False), index.shape)
        hit = c.map("eq", c.iota_along(x.shape, dim), checked)
        return c.reshape(c.map("where", hit, c.map("add", x, source) if reduce else source, x), c.shape)
    return c.reshape(_update(c, x, c.expand(source, index.shape), [index], how), c.shape)


lowers(aten.scatter_add.default, elementwise=False)(
    lambda c, x, dim, index, src: _scatter(c, x, dim, index, src, "add")
)


@lowers(aten.scatter_reduce.two, elementwise=False)
def _scatter_reduce(
    c: Context, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    if reduce != "sum" or not include_self:
        raise Unsupported("only a sum that includes the target has an atomic form")
    return _scatter(c, x, dim, index, source, "add")
