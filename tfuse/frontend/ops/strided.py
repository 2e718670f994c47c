"""Views that are given by strides, and the scatters into them.

A view that has no lowering is still no fallback: it is taken of a buffer on the host, and launches nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import Context, Unsupported, decomposes, lowers, wrap_dim
from tfuse.frontend.ops.windows import add_up, along, padded
from tfuse.frontend.torch_shapes import hint_of
from tfuse.graph.extents import (
    Extent,
    canonical,
    dense_strides,
    exact_quotient,
    floor_divide,
    hint,
    known_le,
    maximum,
    product,
)
from tfuse.graph.node import VIEWS, Node

aten = torch.ops.aten


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@lowers(aten.diagonal.default)
def _diagonal(c: Context, x: Node, offset: Extent = 0, first: int = 0, second: int = 1) -> Node:
    pair = [wrap_dim(first, x), wrap_dim(second, x)]
    x = c.permute(x, [*(dim for dim in range(len(x.shape)) if dim not in pair), *pair])
    *others, rows, columns = x.shape
    start = maximum(offset, 0) + maximum(-offset, 0) * columns
    flat = c.reshape(x, (*others, product([rows, columns])))
    return c.slice(flat, len(others), start, c.shape[-1], canonical(columns + 1))


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    x = x.movedim((first, second), (-2, -1))
    rows, columns = (torch.arange(n, device=x.device) for n in x.shape[-2:])
    if source.numel():
        by_column = padded(source, -1, max(offset, 0), x.shape[-1] - max(offset, 0) - source.shape[-1])
        x = torch.where(columns - rows[:, None] == offset, aten.copy(x, by_column.unsqueeze(-2)), x)
    return x.movedim((-2, -1), (first, second))


@lowers(aten.unfold.default)
def _unfold(c: Context, x: Node, dim: int, size: Extent, step: Extent) -> Node:
    if size != step or not x.shape:
        raise Unsupported("its windows do not tile the dimension")
    dim = wrap_dim(dim, x)
    x = c.slice(x, dim, 0, product([c.shape[dim], size]))
    x = c.reshape(x, (*c.shape[: dim + 1], size, *c.shape[dim + 1 : -1]))
    return c.permute(x, [*(d for d in range(len(x.shape)) if d != dim + 1), dim + 1])


@lowers(aten.as_strided.default)
def _as_strided(c: Context, x: Node, _: object, strides: Sequence[Extent], offset: Extent | None = None) -> Node:
    """Rows of rows of a dense buffer that the graph computes. Where an input starts in its storage is not known."""
    while x.op in VIEWS and offset is not None:
        x = x.args[0]
    order = sorted(range(len(x.shape)), key=lambda dim: -hint(x.layout[dim]))
    dense = all(n == 1 or a == b for n, a, b in zip(x.shape, x.layout, dense_strides(x.shape, order), strict=True))
    if x.op not in ("map", "scatter") or x.strides is None or not dense or 0 in c.shape:
        raise Unsupported("it is no view of a dense buffer")
    moving = [dim for dim, n in enumerate(c.shape) if n != 1 and strides[dim] != 0]
    moving.sort(key=lambda dim: -hint(strides[dim]))
    view, start = c.reshape(c.permute(x, order), (product(x.shape),)), offset or 0
    for level, dim in enumerate(moving):
        rows, first = exact_quotient(view.shape[-1], strides[dim]), floor_divide(start, strides[dim])
        if rows is None or not known_le(first + c.shape[dim], rows):
            raise Unsupported("its rows do not nest")
        view = c.slice(c.reshape(view, (*view.shape[:-1], rows, strides[dim])), level, first, c.shape[dim])
        start = canonical(start - first * strides[dim])
    view = c.permute(c.slice(view, len(moving), start, 1), [*_inverse(moving), len(moving)])
    return c.expand(c.reshape(view, tuple(n if dim in moving else 1 for dim, n in enumerate(c.shape))), c.shape)


@decomposes(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Tensor, source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    order = sorted(range(x.dim()), key=lambda dim: -hint_of(x.stride(dim)))
    memory = x.permute(order)
    if not memory.is_contiguous() or x.storage_offset() != 0:
        raise Unsupported("its result keeps storage that lies outside the tensor")
    if not source.numel():
        return x
    moving = sorted((dim for dim, n in enumerate(shape) if n != 1), key=lambda dim: -hint_of(strides[dim]))
    source = aten.copy(x.new_empty(shape), source).permute(
        [*moving, *(d for d in range(len(shape)) if d not in moving)]
    )
    source = source.reshape([shape[dim] for dim in moving])
    updated = _laid_into(memory.reshape(-1), source, [strides[dim] for dim in moving], offset or 0)
    return updated.view(memory.shape).permute(_inverse(order))


def _laid_into(memory: Tensor, source: Tensor, strides: Sequence[int], start: int) -> Tensor:
    """Into the last dimension of `memory` go the last dimensions of `source`, which have these falling strides."""
    if not strides:
        return memory.select_scatter(source, -1, start)
    (pitch, *inner), counts = strides, source.shape[-len(strides) :]
    span = sum((n - 1) * stride for n, stride in zip(counts[1:], inner, strict=True))
    if pitch > 0 and memory.shape[-1] % pitch == 0 and start % pitch + span < pitch:
        rows, first = memory.unflatten(-1, (memory.shape[-1] // pitch, pitch)), start // pitch
        changed = _laid_into(rows.narrow(-2, first, counts[0]), source, inner, start % pitch)
        return torch.slice_scatter(rows, changed, -2, first, first + counts[0]).flatten(-2)
    steps = zip(counts, strides, range(-len(strides), 0), strict=True)
    at = add_up(along(torch.arange(n, device=memory.device) * stride, dim) for n, stride, dim in steps) + start
    result: Tensor = aten.index_put(memory, [*[None] * (memory.dim() - 1), at], source)
    return result
