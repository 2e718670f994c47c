"""Decompositions of `grid_sample`: interpolation at positions that a tensor gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from tfuse.frontend.ops.interpolation import cubic
from tfuse.frontend.ops.lowering import Unsupported, decomposes, wide
from tfuse.frontend.ops.windows import add_up, positions, summed

aten = torch.ops.aten
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


class _Tap(NamedTuple):
    """Inputs along one dimension."""

    at: Tensor
    weight: Tensor
    slope: Tensor  # of the weight, by the grid's value


def _brought_inside(at: Tensor, size: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """The position under the padding mode, and its slope by the position before."""
    slope = torch.ones_like(at)
    if padding == REFLECTION and (span := size - int(aligned)) > 0:
        low = 0 if aligned else -0.5
        phase = (at - low).abs().fmod(2 * span)
        slope = torch.where((at < low) == (phase < span), -slope, slope)
        at = torch.where(phase < span, phase, 2 * span - phase) + low
    if padding != ZEROS:
        at, slope = at.clamp(0, size - 1), torch.where((at > 0) & (at < size - 1), slope, 0)
    return at, slope


def _taps(grid: Tensor, k: Tensor, size: int, mode: int, padding: int, aligned: bool) -> _Tap:
    """Along one dimension, the `k`th of the inputs that an output blends."""
    scale = (size - int(aligned)) / 2
    at = (grid + 1) * scale - (0 if aligned else 0.5)
    if mode == CUBIC:
        own = at.floor() + (k - 1)
        d = (at - own).abs()
        slope = torch.where(d < 1, (3.75 * d - 4.5) * d, -0.75 * (3 * d - 4) * (d - 2)) * scale
        return _Tap(_brought_inside(own, size, padding, aligned)[0], cubic(-0.75, d), torch.where(k > 1, -slope, slope))
    at, slope = _brought_inside(at, size, padding, aligned)
    if mode == NEAREST:
        return _Tap(at.round(), torch.ones_like(at), torch.zeros_like(at))
    low = at.floor()
    return _Tap(low + k, torch.where(k == 0, low + 1 - at, at - low), torch.where(k == 0, -slope, slope) * scale)


def _corners(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> tuple[list[_Tap], Tensor, Tensor]:
    """The taps of each of the grid's coordinates, whether an input exists there, and its position in a plane.

    All are indexed by (sample, channel, corner, output).
    """
    if not x.numel() or not grid.numel():
        raise Unsupported("it has nothing to sample")
    width, sizes = {NEAREST: 1, LINEAR: 2, CUBIC: 4}[mode], x.shape[:1:-1]  # A grid lists the innermost first.
    corner = positions(width ** len(sizes), x)[:, None]
    coordinates = wide(grid).flatten(1, -2)[:, None, None].unbind(-1)
    taps = [
        _taps(values, (corner >> n * (width // 2)) & (width - 1), size, mode, padding, aligned)
        for n, (values, size) in enumerate(zip(coordinates, sizes, strict=True))
    ]
    inside = reduce(torch.logical_and, ((t.at >= 0) & (t.at < size) for t, size in zip(taps, sizes, strict=True)))
    position = add_up(tap.at.long() * math.prod(sizes[:n]) for n, tap in enumerate(taps))
    return taps, inside, torch.where(inside, position, 0).expand(-1, x.shape[1], -1, -1)


def _read(x: Tensor, inside: Tensor, position: Tensor) -> Tensor:
    planes = wide(x).flatten(2).unsqueeze(2).expand(-1, -1, position.shape[2], -1)
    return torch.where(inside, planes.gather(3, position), 0)


@decomposes(aten.grid_sampler_2d, aten.grid_sampler_3d)
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    taps, inside, position = _corners(x, grid, mode, padding, aligned)
    weight = torch.where(inside, reduce(torch.mul, (tap.weight for tap in taps)), 0)
    return torch.unflatten(summed(_read(x, inside, position) * weight, -2), 2, grid.shape[1:-1])


@decomposes(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def _grid_sample_backward(
    gradient: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    taps, inside, position = _corners(x, grid, mode, padding, aligned)
    gradient = wide(gradient).flatten(2).unsqueeze(2)
    by_corner = (_read(x, inside, position) * gradient).sum(1, keepdim=True)
    slopes = [reduce(torch.mul, (tap.slope if tap is moved else tap.weight for tap in taps)) for moved in taps]
    by_grid = torch.stack([torch.where(inside, by_corner * slope, 0).sum(2) for slope in slopes], -1).view(grid.shape)
    if not wanted[0]:
        return None, by_grid
    shares = torch.where(inside, gradient * reduce(torch.mul, (tap.weight for tap in taps)), 0)
    by_input = gradient.new_zeros(x.shape).flatten(2).scatter_add(2, position.flatten(2), shares.flatten(2))
    return by_input.view(x.shape), by_grid
