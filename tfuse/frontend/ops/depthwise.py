"""A convolution of each channel by itself, and its gradients, as folds over windows that slide."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import Context, decomposes, lowers, wide, wrap_dim
from tfuse.frontend.ops.windows import Spatial, Window, along, positions
from tfuse.graph.extents import Extent
from tfuse.graph.node import Node, Slide

aten = torch.ops.aten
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


def _terms(x: Tensor, factor: Tensor, spatial: Spatial, windows: Sequence[Window], counts: Ints) -> Tensor:
    """The windows times the factor. Padding gives no term, so that it makes no NaN of an infinite factor."""
    inside = _slid(x.new_ones((), dtype=torch.bool).expand(x.shape), spatial, windows, counts)
    return (_slid(x, spatial, windows, counts) * factor).where(inside, 0)


def _by_tap(taps: Tensor, spatial: Spatial) -> Tensor:
    """From channels in the last dimension, so that it broadcasts against the windows."""
    *sizes, channels = taps.shape
    taps = torch.ops.tfuse.cut(taps.contiguous()) if math.prod(sizes) > FEW_TAPS else taps
    ones = [1] * len(spatial.dims)
    return taps.view(*sizes, 1, *([*ones, channels] if spatial.moved else [channels, *ones]))


def _taps(weight: Tensor) -> Tensor:
    return wide(weight).squeeze(1).movedim(0, -1)


@decomposes(torch.ops.tfuse.depthwise)
def _depthwise(x: Tensor, weight: Tensor, step: Ints, padding: Ints, dilation: Ints) -> Tensor:
    spatial, windows = Spatial(x, x.dim() - 2), _windows(weight, step, padding, dilation)
    counts = [(n + 2 * w.before - w.span) // w.step + 1 for n, w in zip(x.shape[2:], windows, strict=True)]
    terms = _terms(spatial.enter(wide(x)), _by_tap(_taps(weight), spatial), spatial, windows, counts)
    return spatial.leave(terms.sum(list(range(len(windows)))))


@decomposes(torch.ops.tfuse.depthwise_backward)
def _depthwise_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, step: Ints, padding: Ints, dilation: Ints, of_weight: bool
) -> Tensor:
    spatial, windows = Spatial(x, x.dim() - 2), _windows(weight, step, padding, dilation)
    given, taps = spatial.enter(wide(gradient)), list(range(len(windows)))
    if of_weight:
        terms = _terms(spatial.enter(wide(x)), given, spatial, windows, gradient.shape[2:])
        return terms.sum([len(taps), *spatial.dims]).movedim(-1, 0).unsqueeze(1)
    if any(w.step > 1 for w in windows):
        return spatial.leave(_by_phase(given, _taps(weight), spatial, windows, x.shape[2:]))
    mirrored = [w._replace(before=w.span - 1 - w.before) for w in windows]
    terms = _terms(given, _by_tap(_taps(weight).flip(taps), spatial), spatial, mirrored, x.shape[2:])
    return spatial.leave(terms.sum(taps))


def _by_phase(gradient: Tensor, weights: Tensor, spatial: Spatial, windows: Sequence[Window], sizes: Ints) -> Tensor:
    """The input's gradient under a step. Each place within the step is a convolution with the taps that meet it."""
    rank, back = len(windows), [w.transposed() for w in windows]
    taps, met = [], gradient.new_ones((), dtype=torch.bool)
    for n, (w, own) in enumerate(zip(windows, back, strict=True)):
        phase, position = (
            along(positions(w.step, gradient), n - 2 * rank),
            along(positions(own.size, gradient), n - rank),
        )
        reach = phase + w.before + (own.before - position) * w.step
        met = met & (reach >= 0) & (reach < w.span) & (reach % w.dilation == 0)
        taps.append((reach // w.dilation).clamp(0, w.size - 1))
    counts = [(n + w.step - 1) // w.step for n, w in zip(sizes, windows, strict=True)]
    terms = _terms(gradient, _by_tap(aten.index(weights, taps), spatial), spatial, back, counts)
    total = terms.where(along(met, -1 - gradient.dim()), 0).sum(list(range(rank, 2 * rank)))
    for dim, size in zip(spatial.dims, sizes, strict=True):
        total = total.movedim(0, dim).flatten(dim - 1, dim).narrow(dim, 0, size)
    return total
