"""Decompositions of the backward of padding that reflects or repeats the edge. Torch's serve for forward."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import decomposes, wide
from tfuse.frontend.ops.windows import Spatial, padded, summed

aten = torch.ops.aten
# Of a margin and its dimension: what it adds to the input, and how far from the edge that starts.
Returned = Callable[[Tensor, int], tuple[Tensor, int]]


def _folded_back(returned: Returned, gradient: Tensor, x: Tensor, widths: Sequence[int]) -> Tensor:
    space = Spatial(gradient, len(widths) // 2)
    total = wide(space.enter(gradient))
    for dim, size, before, after in zip(space.dims[::-1], x.shape[::-1], widths[::2], widths[1::2], strict=False):
        whole = padded(total, dim, max(-before, 0), max(-after, 0))
        total = whole.narrow(dim, max(before, 0), size)
        if before > 0:
            piece, gap = returned(whole.narrow(dim, 0, before), dim)
            total = total + padded(piece, dim, gap, size - gap - piece.shape[dim])
        if after > 0:
            piece, gap = returned(whole.narrow(dim, max(before, 0) + size, after), dim)
            total = total + padded(piece, dim, size - gap - piece.shape[dim], gap)
    return space.leave(total)


decomposes(aten.reflection_pad1d_backward, aten.reflection_pad2d_backward, aten.reflection_pad3d_backward)(
    partial(_folded_back, lambda margin, dim: (margin.flip(dim), 1))
)
decomposes(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)(
    partial(_folded_back, lambda margin, dim: (summed(margin, dim).unsqueeze(dim), 0))
)
