"""Decompositions of interpolation. Each mode is a filter along one dimension at a time, and backward its transpose."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.custom_ops import MODES, interpolate
from tfuse.frontend.ops.lowering import Unsupported, decomposes, wide
from tfuse.frontend.ops.windows import Filter, Spatial, gathered, positions, repeated, summed
from tfuse.frontend.torch_tracing import is_autocast
from tfuse.graph.pointwise import compute_dtype

aten = torch.ops.aten

# Eager finds the nearest input with a float32 reciprocal. Up to here that never falls short of a whole quotient.
MAX_EXACT_FACTOR = 16


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp(min=0)


def cubic(a: float, distance: Tensor) -> Tensor:
    """Keys's kernel, in a factored form that does not cancel."""
    d = distance.abs().clamp(max=2)
    return (d - 1) * torch.where(d < 1, ((a + 2) * d - 1) * d - 1, a * (d - 2) * (d - 2))


def _scale(size: int, count: int, factor: float, aligned: bool) -> float:
    """Inputs for each output."""
    if aligned:
        return (size - 1) / (count - 1) if count > 1 else 0.0
    return 1 / factor if factor > 0 else size / count


def _nearest(mode: str, size: int, scale: float) -> Filter:
    shift = 0.5 * (mode == "nearest-exact")

    def source(o: Tensor) -> Tensor:
        return ((o.float() + shift) * scale).to(o.dtype).clamp(max=size - 1)

    def first_output(i: Tensor) -> Tensor:
        """Early by up to one, as the count is high by one, in case float32 rounds the other way."""
        return (i.double() / scale - shift - 0.5).ceil().to(i.dtype)

    return Filter(lambda o, i: source(o) == i, source, 1, first_output, int(math.ceil(1 / scale)) + 1)  # noqa: RUF046


def _smooth(mode: str, size: int, count: int, scale: float, aligned: bool, dtype: torch.dtype) -> Filter:
    """Output `o` is centred on the input position `(o + half) * scale - half`."""
    antialiased, is_cubic = mode.endswith("antialiased"), mode.startswith("cubic")
    shape = partial(cubic, -0.5 if antialiased else -0.75) if is_cubic else _triangle
    stretch = scale if antialiased and scale > 1 else 1
    reach, half = (2 if is_cubic else 1) * stretch, 0.0 if aligned and not antialiased else 0.5
    inputs = int(math.ceil(2 * reach))  # noqa: RUF046 - a traced count is made a constant

    def centre(o: Tensor) -> Tensor:
        at = (o.to(dtype) + half) * scale - half
        return at.clamp(0, size - 1) if mode == "linear" else at

    def first_input(o: Tensor) -> Tensor:
        return (centre(o) - reach).floor().to(o.dtype) + 1

    def weight(o: Tensor, i: Tensor) -> Tensor:
        if not antialiased:
            return shape(centre(o) - i)
        near = first_input(o)[..., None] + positions(inputs, o)
        total = torch.where((near >= 0) & (near < size), shape((centre(o)[..., None] - near) / stretch), 0).sum(-1)
        return shape((centre(o) - i) / stretch) / torch.where(total == 0, 1, total)

    def first_output(i: Tensor) -> Tensor:
        return ((i.double() - reach + half) / scale - half).floor().to(i.dtype) + 1

    margin, tabled = 2 if mode == "cubic" else 0, mode != "linear"
    if scale == 0:
        return Filter(weight, first_input, inputs, torch.zeros_like, count, margin, tabled)
    return Filter(weight, first_input, inputs, first_output, int(math.ceil(2 * reach / scale)), margin, tabled)  # noqa: RUF046


def _whole_factor(mode: str, size: int, count: int, factor: float) -> int | None:
    """How many times each input is repeated, if that is all there is to do."""
    if size == count and factor in (0, 1):
        return 1
    if mode.startswith("nearest") and count % size == 0 and count <= size * MAX_EXACT_FACTOR:
        return times if factor in (0, times := int(count // size)) else None
    return None


def _may_be_ignored(mode: str, size: int, count: int, factor: float) -> bool:
    """Some of eager's kernels ignore a factor that only just misses 1 or 2. Which do depends on device and layout."""
    if factor in (0, 1, 2) or (mode == "nearest-exact" and not 1 < factor < 2):
        return False
    return bool(count == size or (mode == "nearest" and 2 < factor < 3 and count == 2 * size))


def _refuse_ignored_factors(mode: str, sizes: Sequence[int], counts: Sequence[int], factors: Sequence[float]) -> None:
    if any(map(partial(_may_be_ignored, mode), sizes, counts, factors)):
        raise Unsupported("whether its factor is ignored depends on which of PyTorch's kernels runs")


@decomposes(torch.ops.tfuse.interpolate)
def _interpolate(x: Tensor, counts: Sequence[int], factors: Sequence[float], mode: str, aligned: bool) -> Tensor:
    space, nearest = Spatial(x, len(counts)), mode.startswith("nearest")
    if not nearest and not x.is_floating_point():
        raise Unsupported("eager blends integers in fixed point, which differs between devices")
    if mode.startswith(("linear", "cubic-")) and list(x.shape[2:]) == list(counts):
        if mode == "linear" or x.is_cpu:  # On CUDA, antialiasing follows the factors even then.
            return x.clone()
    else:
        _refuse_ignored_factors(mode, x.shape[2:], counts, factors)
    x = space.enter(x if nearest else wide(x))
    for dim, count, factor in reversed(list(zip(space.dims, counts, factors, strict=True))):
        size = x.shape[dim]
        scale = _scale(size, count, factor, aligned)
        if times := _whole_factor(mode, size, count, factor):
            x = repeated(x, dim, times)
        elif nearest:
            x = gathered(x, dim, _nearest(mode, size, scale).first_input(positions(count, x)))
        else:
            x = _smooth(mode, size, count, scale, aligned, x.dtype).apply(x, dim, count)
    return space.leave(x)


@decomposes(torch.ops.tfuse.interpolate_backward)
def _interpolate_backward(
    gradient: Tensor, sizes: Sequence[int], factors: Sequence[float], mode: str, aligned: bool
) -> Tensor:
    space, dtype = Spatial(gradient, len(sizes)), compute_dtype(gradient.dtype)
    _refuse_ignored_factors(mode, sizes, gradient.shape[2:], factors)
    x = wide(space.enter(gradient))
    for dim, size, factor in zip(space.dims, sizes, factors, strict=True):
        count = x.shape[dim]
        scale = _scale(size, count, factor, aligned)
        if times := _whole_factor(mode, size, count, factor):
            x = summed(x.unflatten(dim, (size, times)), dim)
        elif mode.startswith("nearest"):
            x = _nearest(mode, size, scale).apply_transposed(x, dim, size)
        else:
            x = _smooth(mode, size, count, scale, aligned, dtype).apply_transposed(x, dim, size)
    return space.leave(x)


def _settings(mode: str, rank: int, args: Sequence[Any]) -> tuple[list[float], str, bool]:
    """From the last arguments of an ATen op. A factor that is not given is 0."""
    aligned, *factors = (False, *args) if mode.startswith("nearest") else args
    return [factor or 0.0 for factor in (*factors, *[None] * rank)][:rank], mode, aligned


def _forward(mode: str, x: Tensor, counts: Sequence[int], *args: Any) -> Tensor:
    return _interpolate(x, counts, *_settings(mode, len(counts), args))


def _backward(mode: str, gradient: Tensor, counts: Sequence[int], shape: Sequence[int], *args: Any) -> Tensor:
    factors, _, aligned = _settings(mode, len(counts), args)
    overshoots = any(f > 0 and count > size * f for size, count, f in zip(shape[2:], counts, factors, strict=True))
    if overshoots and not mode.endswith("antialiased"):  # Any number of outputs would read the last input.
        raise Unsupported("its scales reach beyond the input")
    return _interpolate_backward(gradient, shape[2:], factors, mode, aligned)


for _name, _mode in MODES.items():
    decomposes(getattr(aten, _name).default)(partial(_forward, _mode))
    decomposes(getattr(aten, f"{_name}_backward").default)(partial(_backward, _mode))


def kept_whole(name: str, applies: Callable[[Tensor], bool], usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for torch's decomposition of an op of `F.interpolate` above autograd."""

    def whole(x: Tensor, counts: Sequence[int] | None, *args: Any) -> Any:
        *aligned, factors = args
        if not applies(x) or (counts is None) == (factors is None) or len(counts or factors) != x.dim() - 2:
            return NotImplemented
        if is_autocast(getattr(aten, name).default, x):
            x = wide(x)
        scaled = zip(x.shape[2:], factors or (), strict=False)
        counts = counts or [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in scaled]
        if not all(n > 0 for n in (*x.shape[1:], *counts)):
            return NotImplemented
        return interpolate(x, counts, *_settings(MODES[name], len(counts), [*aligned, *(factors or ())]))

    result = NotImplemented if kwargs else whole(*args)
    return usual(*args, **kwargs) if result is NotImplemented else result
