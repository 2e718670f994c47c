"""Lowerings of views, padding and concatenation. Their shapes are taken from tracing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tfuse.frontend.ops.lowering import Context, lowers, wrap_dim
from tfuse.frontend.ops.pointwise import held
from tfuse.graph.extents import Extent, canonical, floor_divide, known_le, maximum, minimum, product
from tfuse.graph.node import Node

aten, prims = torch.ops.aten, torch.ops.prims


@lowers(
    aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach
)
@lowers(aten.lift_fresh, prims.view_of, prims.squeeze, prims.split_dim, prims.collapse_view, prims.reshape)
def _reshape(c: Context, x: Node, *_: Any) -> Node:
    return c.reshape(x, c.shape)


@lowers(aten.permute, prims.transpose)
def _permute(c: Context, x: Node, dims: Sequence[int]) -> Node:
    return c.permute(x, [wrap_dim(dim, x) for dim in dims])


@lowers(aten.transpose.int, aten.t)
def _transpose(c: Context, x: Node, first: int = 0, second: int = -1) -> Node:
    swapped = {wrap_dim(first, x): wrap_dim(second, x), wrap_dim(second, x): wrap_dim(first, x)}
    return c.permute(x, [swapped.get(dim, dim) for dim in range(len(x.shape))])


@lowers(aten.expand)
def _expand(c: Context, x: Node, *_: Any, **__: Any) -> Node:
    return c.expand(x, c.shape)


@lowers(prims.broadcast_in_dim)
def _broadcast_in_dim(c: Context, x: Node, shape: Sequence[Extent], dims: Sequence[int]) -> Node:
    own = dict(zip(dims, x.shape, strict=True))
    return c.expand(c.reshape(x, tuple(own.get(dim, 1) for dim in range(len(shape)))), c.shape)


@lowers(aten.repeat)
def _repeat(c: Context, x: Node, counts: Sequence[Extent]) -> Node:
    shape = (1,) * (len(counts) - len(x.shape)) + x.shape
    spaced = c.reshape(x, tuple(n for extent in shape for n in (1, extent)))
    return c.reshape(c.expand(spaced, tuple(n for pair in zip(counts, shape, strict=True) for n in pair)), c.shape)


def _position(index: Extent | None, extent: Extent) -> Extent:
    """A slice's start: a negative one counts from the end, and either is clamped."""
    if index is None:
        return 0
    is_negative = minimum(maximum(canonical(-index), 0), 1)
    if is_negative == 1:
        return maximum(canonical(index + extent), 0)
    # A start past the end leaves the slice empty, so it needs no clamp.
    return index if is_negative == 0 else maximum(canonical(index + extent * is_negative), 0)


@lowers(aten.slice.Tensor)
def _slice(c: Context, x: Node, dim: int = 0, start: Extent | None = None, end: Any = None, step: Extent = 1) -> Node:
    dim = wrap_dim(dim, x)
    return c.slice(x, dim, _position(start, x.shape[dim]), c.shape[dim], step)


@lowers(aten.select.int)
def _select(c: Context, x: Node, dim: int, index: Extent) -> Node:
    dim = wrap_dim(dim, x)
    return c.reshape(c.slice(x, dim, _position(index, x.shape[dim]), 1), c.shape)


@lowers(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes)
def _split(c: Context, x: Node, sizes: Any, dim: int = 0) -> list[Node]:
    dim, pieces = wrap_dim(dim, x), []
    start: Extent = 0
    for result in c.results:
        pieces.append(c.slice(x, dim, start, result.shape[dim]))
        start = canonical(start + result.shape[dim])
    return pieces


@lowers(aten.unbind.int)
def _unbind(c: Context, x: Node, dim: int = 0) -> list[Node]:
    return [_select(c, x, dim, index) for index in range(len(c.results))]


@lowers(aten.flip, prims.rev)
def _flip(c: Context, x: Node, dims: Sequence[int]) -> Node:
    for dim in (wrap_dim(dim, x) for dim in dims if x.shape):
        x = c.slice(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers(aten.roll.default)
def _roll(c: Context, x: Node, shifts: Sequence[Extent], dims: Sequence[int] = ()) -> Node:
    """A slice of the tensor laid twice end to end, so it is only a view."""
    x = x if dims else c.reshape(x, (product(x.shape),))
    for shift, dim in zip(shifts, (wrap_dim(dim, x) for dim in dims or [0]), strict=True):
        before, (extent, *after) = x.shape[:dim], x.shape[dim:]
        twice = c.expand(c.reshape(x, (*before, 1, extent, *after)), (*before, 2, extent, *after))
        start = -shift - extent * floor_divide(-shift, extent)
        x = c.slice(c.reshape(twice, (*before, canonical(2 * extent), *after)), dim, start, extent)
    return c.reshape(x, c.shape)


@lowers(aten.cat.default, prims.cat)
def _cat(c: Context, pieces: Sequence[Node], dim: int = 0) -> Node:
    dim %= len(c.shape)
    kept = [held(c, piece) for piece in pieces if len(piece.shape) == len(c.shape) and piece.shape[dim] != 0]
    return c.cat(kept, dim) if kept else held(c, 0)


@lowers(aten.constant_pad_nd)
def _constant_pad(c: Context, x: Node, widths: Sequence[Extent], value: float = 0) -> Node:
    for number, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        dim = len(x.shape) - 1 - number
        if known_le(before, 0) and known_le(after, 0):  # It only crops, so the value need not fit the dtype.
            x = c.slice(x, dim, -before, c.shape[dim])
        else:
            x = c.pad(x, held(c, value), dim, before, c.shape[dim])
    return x


@lowers(aten.slice_scatter)
def _slice_scatter(
    c: Context, base: Node, x: Node, dim: int = 0, start: Extent | None = None, end: Any = None, step: Extent = 1
) -> Node:
    dim = wrap_dim(dim, x)
    return c.pad(held(c, x), base, dim, _position(start, c.shape[dim]), c.shape[dim], step)


@lowers(aten.select_scatter)
def _select_scatter(c: Context, base: Node, x: Node, dim: int, index: Extent) -> Node:
    dim %= len(c.shape)
    return _slice_scatter(c, base, c.reshape(x, (*c.shape[:dim], 1, *c.shape[dim + 1 :])), dim, index)


lowers(aten.slice_backward)(lambda c, x, _, *where: _slice_scatter(c, held(c, 0), x, *where))
lowers(aten.select_backward)(lambda c, x, _, *where: _select_scatter(c, held(c, 0), x, *where))
