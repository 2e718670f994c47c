"""The decomposition of `grid_sample`: interpolation at positions that a tensor gives. Backward is left to PyTorch."""

from __future__ import annotations

import math
from functools import reduce

import torch
from torch import Tensor

from tfuse.frontend.ops.interpolation import cubic
from tfuse.frontend.ops.lowering import Unsupported, decomposes, wide
from tfuse.frontend.ops.windows import add_up, positions, summed

aten = torch.ops.aten
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _brought_inside(at: Tensor, size: int, padding: int, aligned: bool) -> Tensor:
    if padding == REFLECTION and (span := size - int(aligned)) > 0:
        low = 0 if aligned else -0.5
        phase = (at - low).abs().fmod(2 * span)
        at = torch.where(phase < span, phase, 2 * span - phase) + low
    return at if padding == ZEROS else at.clamp(0, size - 1)


def _tap(grid: Tensor, k: Tensor, size: int, mode: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Along one dimension, the position and the weight of the `k`th of the inputs that an output blends."""
    at = (grid + 1) * ((size - int(aligned)) / 2) - (0 if aligned else 0.5)
    if mode == CUBIC:
        own = at.floor() + (k - 1)
        return _brought_inside(own, size, padding, aligned), cubic(-0.75, at - own)
    at = _brought_inside(at, size, padding, aligned)
    if mode == NEAREST:
        return at.round(), torch.ones_like(at)
    low = at.floor()
    return low + k, torch.where(k == 0, low + 1 - at, at - low)


@decomposes(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    """Tensors here are indexed by (sample, channel, corner, output)."""
    if not x.numel() or not grid.numel():
        raise Unsupported("it has nothing to sample")
    width, sizes = {NEAREST: 1, LINEAR: 2, CUBIC: 4}[mode], x.shape[:1:-1]  # A grid lists the innermost first.
    corner = positions(width ** len(sizes), x)[:, None]
    coordinates = wide(grid).flatten(1, -2)[:, None, None].unbind(-1)
    taps = [
        _tap(values, (corner >> n * (width // 2)) & (width - 1), size, mode, padding, aligned)
        for n, (values, size) in enumerate(zip(coordinates, sizes, strict=True))
    ]
    inside = reduce(torch.logical_and, ((at >= 0) & (at < size) for (at, _), size in zip(taps, sizes, strict=True)))
    position = torch.where(inside, add_up(at.long() * math.prod(sizes[:n]) for n, (at, _) in enumerate(taps)), 0)
    planes = wide(x).flatten(2).unsqueeze(2).expand(-1, -1, position.shape[2], -1)
    terms = planes.gather(3, position.expand(-1, x.shape[1], -1, -1)) * reduce(torch.mul, (w for _, w in taps))
    return torch.unflatten(summed(torch.where(inside, terms, 0), -2), 2, grid.shape[1:-1])
