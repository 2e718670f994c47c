"""A convolution of each channel by itself, and its gradients, as folds over windows that slide."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import Context, decomposes, lowers, wide, wrap_dim
from tfuse.frontend.ops.windows import Spatial, Window, padded
from tfuse.graph.extents import Extent
from tfuse.graph.node import Node, Slide

Ints = Sequence[int]
FEW_TAPS = 4  # More are worth a kernel that lays the weights out by tap, so that those of a tile load as vectors.


@lowers(torch.ops.tfuse.sliding.default, elementwise=False)
def _sliding(c: Context, x: Node, dim: int, count: Extent, size: Extent, *slide: int) -> Node:
    return c.window(x, c.constant(0, x.dtype), Slide(wrap_dim(dim, x), *slide), count, size)


def _windows(weight: Tensor, step: Ints, padding: Ints, dilation: Ints) -> list[Window]:
    sizes = weight.shape[2:]
    each = (list(numbers) * (len(sizes) // len(numbers)) for numbers in (step, padding, dilation))
    return [Window(k, s, p, p, d) for k, s, p, d in zip(sizes, *each, strict=True)]


def _slid(x: Tensor, spatial: Spatial, windows: Sequence[Window], counts: Ints) -> Tensor:
    """With a new first dimension for each one's taps."""
    for dim, window, count in reversed(list(zip(spatial.dims, windows, counts, strict=True))):
        x = torch.ops.tfuse.sliding(x, dim, count, window.size, window.step, window.before, window.dilation)
    return x


def _by_tap(weight: Tensor, spatial: Spatial) -> Tensor:
    """It broadcasts against the windows."""
    taps = wide(weight).squeeze(1).movedim(0, -1)
    taps = torch.ops.tfuse.cut(taps.contiguous()) if math.prod(taps.shape[:-1]) > FEW_TAPS else taps
    ones = [1] * len(spatial.dims)
    return taps.view(*taps.shape[:-1], 1, *([*ones, len(weight)] if spatial.moved else [len(weight), *ones]))


@decomposes(torch.ops.tfuse.depthwise)
def _depthwise(x: Tensor, weight: Tensor, step: Ints, padding: Ints, dilation: Ints) -> Tensor:
    spatial, windows = Spatial(x, x.dim() - 2), _windows(weight, step, padding, dilation)
    counts = [(n + 2 * w.before - w.span) // w.step + 1 for n, w in zip(x.shape[2:], windows, strict=True)]
    terms = _slid(spatial.enter(wide(x)), spatial, windows, counts) * _by_tap(weight, spatial)
    return spatial.leave(terms.sum(list(range(len(windows)))))


@decomposes(torch.ops.tfuse.depthwise_backward)
def _depthwise_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, step: Ints, padding: Ints, dilation: Ints, of_weight: bool
) -> Tensor:
    spatial, windows = Spatial(x, x.dim() - 2), _windows(weight, step, padding, dilation)
    given, taps = spatial.enter(wide(gradient)), list(range(len(windows)))
    if of_weight:
        terms = _slid(spatial.enter(wide(x)), spatial, windows, gradient.shape[2:]) * given
        return terms.sum([len(taps), *spatial.dims]).movedim(-1, 0).unsqueeze(1)
    mirrored = [Window(w.size, 1, w.span - 1 - w.before, dilation=w.dilation) for w in windows]

    def reaching(values: Tensor) -> Tensor:
        for dim, w in zip(spatial.dims, windows, strict=True):  # Zeros go between the steps.
            values = padded(values.unsqueeze(dim), dim, 0, w.step - 1).flatten(dim - 1, dim)
        return _slid(values, spatial, mirrored, x.shape[2:])

    terms = reaching(given) * _by_tap(weight.flip([2 + tap for tap in taps]), spatial)
    if any(w.step > 1 for w in windows):  # Selecting keeps an infinite weight from the inputs between its steps.
        terms = torch.where(reaching(torch.ones_like(given)) != 0, terms, 0)
    return spatial.leave(terms.sum(taps))
