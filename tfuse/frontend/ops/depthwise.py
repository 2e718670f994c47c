"""A convolution of each channel by itself, and its gradients, as sums over the places of its window."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import decomposes, wide
from tfuse.frontend.ops.windows import Spatial, Window, add_up, padded, taps

Ints = Sequence[int]


def _windows(weight: Tensor, step: Ints, padding: Ints, dilation: Ints) -> list[Window]:
    sizes = weight.shape[2:]
    each = (list(numbers) * (len(sizes) // len(numbers)) for numbers in (step, padding, dilation))
    return [Window(k, s, p, p, d) for k, s, p, d in zip(sizes, *each, strict=True)]


def _factors(weight: Tensor, spatial: Spatial) -> Sequence[Tensor]:
    """For each place, the channels' weights."""
    return [spatial.enter(own.reshape(1, -1, *[1] * len(spatial.dims))) for own in wide(weight).flatten(1).unbind(1)]


@decomposes(torch.ops.tfuse.depthwise)
def _depthwise(x: Tensor, weight: Tensor, step: Ints, padding: Ints, dilation: Ints) -> Tensor:
    spatial, windows = Spatial(x, x.dim() - 2), _windows(weight, step, padding, dilation)
    counts = [(n + 2 * w.before - w.span) // w.step + 1 for n, w in zip(x.shape[2:], windows, strict=True)]
    places = taps(spatial.enter(wide(x)), spatial.dims, windows, counts, 0)
    return spatial.leave(add_up(a * b for a, b in zip(places, _factors(weight, spatial), strict=True))).to(x.dtype)


@decomposes(torch.ops.tfuse.depthwise_backward)
def _depthwise_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, step: Ints, padding: Ints, dilation: Ints, of_weight: bool
) -> Tensor:
    spatial, windows = Spatial(x, x.dim() - 2), _windows(weight, step, padding, dilation)
    given = spatial.enter(wide(gradient))
    if of_weight:
        places = taps(spatial.enter(wide(x)), spatial.dims, windows, gradient.shape[2:], 0)
        sums = [(own * given).sum([0, *spatial.dims]) for own in places]
        return torch.stack(sums, 1).view(weight.shape).to(weight.dtype)
    mirrored = [Window(w.size, 1, w.span - 1 - w.before, w.span + w.step, w.dilation) for w in windows]

    def reaching(values: Tensor) -> list[Tensor]:
        for dim, w in zip(spatial.dims, windows, strict=True):  # Zeros go between the steps.
            values = padded(values.unsqueeze(dim), dim, 0, w.step - 1).flatten(dim - 1, dim)
        return taps(values, spatial.dims, mirrored, x.shape[2:], 0)

    # Selecting keeps an infinite weight from the inputs that it never met.
    terms = zip(reaching(torch.ones_like(given)), reaching(given), reversed(_factors(weight, spatial)), strict=True)
    return spatial.leave(add_up(torch.where(met != 0, a * b, 0) for met, a, b in terms)).to(x.dtype)
