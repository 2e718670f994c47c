"""Decompositions of pooling. Backward gathers from the few windows that hold an input, and needs no atomics."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.custom_ops import max_pool
from tfuse.frontend.ops.lowering import decomposes, wide
from tfuse.frontend.ops.windows import (
    Filter,
    Spatial,
    Window,
    add_up,
    along,
    gathered,
    padded,
    positions,
    repeated,
    summed,
    taps,
)

aten = torch.ops.aten
Ints = Sequence[int]

# Up to 5 x 5 and 3 x 3 x 3, a window is written out. A larger one is folded.
MAX_TAPS = 27


def _windows(rank: int, size: Ints, step: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> list[Window]:
    each = (list(numbers) * (rank // len(numbers)) for numbers in (size, step or size, padding, dilation))
    return [Window(k, s, p, p + (s - 1) * ceil_mode, d) for k, s, p, d in zip(*each, strict=True)]


def _tiles(sizes: Ints, counts: Ints) -> list[Window] | None:
    """Adaptive windows, if they are all alike."""
    if not all(count > 0 and size % count == 0 for size, count in zip(sizes, counts, strict=True)):
        return None
    return [Window(size // count, size // count) for size, count in zip(sizes, counts, strict=True)]


def _are_tiles(windows: Sequence[Window]) -> bool:
    return all(w.size == w.span == w.step and not w.after for w in windows)


def _tiled(x: Tensor, dims: Ints, windows: Sequence[Window], counts: Ints) -> Tensor:
    """Each dimension as (window, place in it)."""
    for dim, w, count in zip(dims, windows, counts, strict=True):
        x = x.narrow(dim, 0, count * w.size).unflatten(dim, (count, w.size))
    return x


def _few(windows: Sequence[Window]) -> bool:
    return all(isinstance(w.size, int) for w in windows) and math.prod(w.size for w in windows) <= MAX_TAPS


def _counts(sizes: Ints, windows: Sequence[Window], ceil_mode: bool) -> list[int]:
    """With `ceil_mode`, the last window still starts inside the input."""
    return [
        (n + w.before + (min(w.after, w.span - 1) if ceil_mode else w.after) - w.span) // w.step + 1
        for n, w in zip(sizes, windows, strict=True)
    ]


def _covering(x: Tensor, dims: Ints, windows: Sequence[Window], sizes: Ints, fill: float) -> list[Tensor]:
    """Of the outputs `x`, those that may read each input. A dimension of inputs is seen as (steps, place in a step)."""
    steps = [(n + w.step - 1) // w.step for n, w in zip(sizes, windows, strict=True)]
    found = taps(x, dims, [w.transposed() for w in windows], steps, fill)
    return [reduce(torch.unsqueeze, dims, tap) for tap in found]


def _paired(dims: Ints) -> list[int]:
    """Where the second of each pair lies, once each dimension has become two."""
    return [dim - (len(dims) - 1 - n) for n, dim in enumerate(dims)]


def _unpaired(x: Tensor, dims: Ints, sizes: Ints) -> Tensor:
    for dim, size in reversed(list(zip(dims, sizes, strict=True))):
        x = x.flatten(dim - 1, dim).narrow(dim, 0, size)
    return x


# Maxima


def _pitches(sizes: Ints) -> list[int]:
    return [math.prod(sizes[n + 1 :]) for n in range(len(sizes))]


def _flat(coordinates: Sequence[Tensor], dims: Ints, sizes: Ints) -> Tensor:
    """The row-major positions in a plane of `sizes`."""
    dtype = torch.int32 if math.prod(sizes) < 2**30 else torch.int64
    places = zip(coordinates, dims, _pitches(sizes), strict=True)
    return add_up(along(at.to(dtype) * pitch, dim) for at, dim, pitch in places)


def _by_steps(like: Tensor, dims: Ints, windows: Sequence[Window], steps: Ints, sizes: Ints) -> Tensor:
    """The inputs' positions in their plane, with each dimension seen as (steps, place in a step)."""
    own = [positions(n * w.step, like).view(n, w.step) for n, w in zip(steps, windows, strict=True)]
    return _flat(own, _paired(dims), sizes)


def _starts(windows: Sequence[Window], counts: Ints, like: Tensor) -> list[Tensor]:
    return [positions(count, like) * w.step - w.before for w, count in zip(windows, counts, strict=True)]


def _lowest(x: Tensor) -> float:
    return -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min


def _largest(windows: Tensor, at: Tensor, dims: Ints) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its position. As in eager, that is the last NaN's, or else the first of equals."""
    inner = _paired(dims)
    best = windows.amax(inner, keepdim=True)
    key = torch.where(windows.isnan(), ~at, torch.where(windows == best, at, torch.iinfo(at.dtype).max)).amin(inner)
    return best.squeeze(inner), torch.where(key < 0, ~key, key)


def _largest_among(x: Tensor, dims: Ints, places: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`places` gives, for each dimension, the coordinates in each window. They may repeat."""
    at = _flat(places, _paired(dims), [x.shape[dim] for dim in dims])
    for dim, index in zip(dims, places, strict=True):
        x = gathered(x, dim, index)
    return _largest(x, at, dims)


def _largest_in_windows(x: Tensor, dims: Ints, windows: Sequence[Window], counts: Ints) -> tuple[Tensor, Tensor]:
    """The maxima, and their positions less those of their windows' corners."""
    sizes, starts = [x.shape[dim] for dim in dims], _starts(windows, counts, x)
    # How many of each window's places lie in the padding before the input.
    skipped = [(-start).clamp(min=0) for start in starts]
    skipped = [
        k if w.dilation == 1 else (k + w.dilation - 1) // w.dilation for k, w in zip(skipped, windows, strict=True)
    ]
    if _few(windows):
        found = taps(x, dims, windows, counts, _lowest(x))
        best = reduce(torch.maximum, found)
        steps = (range(0, w.span, w.dilation) for w in windows)
        offsets = [sum(k * p for k, p in zip(ks, _pitches(sizes), strict=True)) for ks in itertools.product(*steps)]
        first = offset = _flat([k * w.dilation for k, w in zip(skipped, windows, strict=True)], dims, sizes)
        for tap, own in reversed(list(zip(found, offsets, strict=True))):
            offset = torch.where(tap == best, own, offset)
        if any(w.before for w in windows):
            offset = torch.where(best == _lowest(x), first, offset)
        for tap, own in zip(found, offsets, strict=True) if x.is_floating_point() else ():
            offset = torch.where(tap.isnan(), own, offset)
        return best, offset
    if _are_tiles(windows):
        best, at = _largest(_tiled(x, dims, windows, counts), _by_steps(x, dims, windows, counts, sizes), dims)
    else:
        places = []
        for w, size, start, least in zip(windows, sizes, starts, skipped, strict=True):
            k = positions(w.size, x).clamp(least[:, None], (size - 1 - start[:, None]) // w.dilation)
            places.append(start[:, None] + k * w.dilation)
        best, at = _largest_among(x, dims, places)
    return best, at - _flat(starts, dims, sizes)


@decomposes(torch.ops.tfuse.max_pool)
def _max_pool(x: Tensor, rank: int, size: Ints, step: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Any:
    space, windows = Spatial(x, rank), _windows(rank, size, step, padding, dilation, ceil_mode)
    counts = _counts(x.shape[-rank:], windows, ceil_mode)
    return tuple(map(space.leave, _largest_in_windows(space.enter(x), space.dims, windows, counts)))


def max_pool_with_indices(
    rank: int, x: Tensor, size: Ints, step: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), ceil: bool = False
) -> tuple[Tensor, Tensor]:
    """Runs before the graph is split, so that forward saves short offsets, and not indices of 64 bits."""
    best, offsets = max_pool(x, rank, size, step, padding, dilation, ceil)
    starts = _starts(_windows(rank, size, step, padding, dilation, ceil), best.shape[-rank:], x)
    return best, (offsets + _flat(starts, range(-rank, 0), x.shape[-rank:])).long()


def _adaptive_range(o: Tensor, size: int, count: int) -> tuple[Tensor, Tensor]:
    """The first input of each window, and the one after its last."""
    o = o if (size + 2) * (count + 2) < 2**30 else o.long()
    return o * size // count, ((o + 1) * size + count - 1) // count


def _adaptive_max_pool(rank: int, x: Tensor, counts: Ints) -> list[Tensor]:
    space, sizes = Spatial(x, rank), x.shape[-rank:]
    if windows := _tiles(sizes, counts):
        best, offsets = _largest_in_windows(space.enter(x), space.dims, windows, counts)
        return [space.leave(best), space.leave(offsets + _flat(_starts(windows, counts, x), space.dims, sizes))]
    places = []
    for size, count in zip(sizes, counts, strict=True):
        start, end = _adaptive_range(positions(count, x)[:, None], size, max(count, 1))
        places.append(torch.minimum(start + positions((size - 1) // max(count, 1) + 2, x), end - 1))
    return [space.leave(result) for result in _largest_among(space.enter(x), space.dims, places)]


def _fractional_max_pool(rank: int, x: Tensor, size: Ints, counts: Ints, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Each plane has its own windows. In two dimensions, the first sample is for the last one."""
    sizes, planes = x.shape[-rank:], x.shape[:-rank]
    samples = (samples if x.dim() == rank + 2 else samples[0]).flip([-1] if rank == 2 else [])
    coordinates = []
    for n, (extent, k, count) in enumerate(zip(sizes, size, counts, strict=True)):
        o, sample, alpha = positions(count, x), wide(samples[..., n, None]), (extent - k) / max(count - 1, 1)
        start = torch.where(o == count - 1, extent - k, ((o + sample) * alpha).int() - (sample * alpha).int())
        pairs = [*[1, 1] * n, count, k, *[1, 1] * (rank - 1 - n)]
        coordinates.append((start[..., None] + positions(k, x)).reshape(*planes, *pairs))
    at = _flat(coordinates, [-1] * rank, sizes)
    return _largest(x.flatten(-rank).gather(-1, at.flatten(-2 * rank).long()).view(at.shape), at, range(-rank, 0))


def _routed(rank: int, gradient: Tensor, x: Tensor, indices: Tensor, windows: Sequence[Window] | None) -> Tensor:
    """Each output's gradient, added to the input that it came from."""
    if not windows or not all(isinstance(w.size, int) for w in windows) or not _few([w.transposed() for w in windows]):
        planes = gradient.new_zeros(x.shape).flatten(-rank)
        return planes.scatter_add(-1, indices.flatten(-rank), gradient.flatten(-rank)).view(x.shape)
    space, sizes = Spatial(x, rank), x.shape[-rank:]
    steps = [(n + w.step - 1) // w.step for n, w in zip(sizes, windows, strict=True)]
    at = _by_steps(x, space.dims, windows, steps, sizes)
    chosen = _covering(space.enter(indices).to(at.dtype), space.dims, windows, sizes, -1)
    given = _covering(wide(space.enter(gradient)), space.dims, windows, sizes, 0)
    total = add_up(torch.where(index == at, value, 0) for index, value in zip(chosen, given, strict=True))
    return space.leave(_unpaired(total, space.dims, sizes))


def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
    return _routed(rank, gradient, x, args[-1], _windows(rank, *args[:-1]))


def _adaptive_max_pool_backward(rank: int, gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    return _routed(rank, gradient, x, indices, _tiles(x.shape[-rank:], gradient.shape[-rank:]))


def _fractional_max_pool_backward(rank: int, gradient: Tensor, x: Tensor, size: Ints, _: Ints, at: Tensor) -> Tensor:
    return _routed(rank, gradient, x, at, None)


# Averages


def _box(w: Window) -> Filter:
    def holds(o: Tensor, i: Tensor) -> Tensor:
        place = i + w.before - o * w.step
        return (place >= 0) & (place < w.size)

    readers = (w.size + w.step - 1) // w.step
    return Filter(
        holds, lambda o: o * w.step - w.before, w.size, lambda i: (i + w.before) // w.step - readers + 1, readers
    )


def _adaptive_box(size: int, count: int) -> Filter:
    def holds(o: Tensor, i: Tensor) -> Tensor:
        start, end = _adaptive_range(o, size, count)
        return (start <= i) & (i < end)

    def first(own: int, other: int) -> Callable[[Tensor], Tensor]:
        return lambda at: _adaptive_range(at, other, own)[0]

    return Filter(holds, first(count, size), (size - 1) // count + 2, first(size, count), (count - 1) // size + 2)


def _window_sums(x: Tensor, dims: Ints, windows: Sequence[Window], counts: Ints) -> Tensor:
    if _few(windows):
        return add_up(taps(x, dims, windows, counts, 0))
    if _are_tiles(windows):
        return _tiled(x, dims, windows, counts).sum(_paired(dims))
    for dim, w, count in zip(dims, windows, counts, strict=True):
        x = _box(w).apply(x, dim, count)
    return x


def _spread(x: Tensor, dims: Ints, windows: Sequence[Window], sizes: Ints) -> Tensor:
    """The transpose of `_window_sums`."""
    if _are_tiles(windows):
        for dim, w, size in zip(dims, windows, sizes, strict=True):
            x = padded(repeated(x, dim, w.size), dim, 0, size - x.shape[dim] * w.size)
        return x
    transposed = [w.transposed() for w in windows]
    if not _few(transposed):
        for dim, w, size in zip(dims, windows, sizes, strict=True):
            x = _box(w).apply_transposed(x, dim, size)
        return x
    terms = _covering(x, dims, windows, sizes, 0)
    for n, places in enumerate(itertools.product(*(range(-t.before, t.size - t.before) for t in transposed))):
        for dim, w, j in zip(_paired(dims), windows, places, strict=True):
            # The window `j` steps on holds the inputs of this step from `first` up to `first + size`.
            first, own = j * w.step - w.before, along(positions(w.step, x), dim)
            if first > 0 or first + w.size < w.step:
                terms[n] = torch.where((own >= first) & (own < first + w.size), terms[n], 0)
    total = add_up(terms)
    shape = list(total.shape)
    for dim, w in zip(_paired(dims), windows, strict=True):
        shape[dim] = w.step
    total = total.expand(shape)
    return _unpaired(total, dims, sizes)


@decomposes(aten.unfold_backward)
def _unfold_backward(gradient: Tensor, shape: Ints, dim: int, size: int, step: int) -> Tensor:
    """Each input gathers its place from each window that may hold it."""
    if not shape or not gradient.numel():
        return gradient.sum() + gradient.new_zeros(shape)
    dim = dim % len(shape) - len(shape)
    count, box = gradient.shape[dim - 1], _box(Window(size, step))
    i = positions(shape[dim], gradient)[:, None]
    o = box.first_output(i) + positions(box.outputs, gradient)
    held = box.weight(o, i) & (o >= 0) & (o < count)
    places = wide(gradient).movedim(-1, dim).flatten(dim - 1, dim)
    terms = gathered(places, dim, torch.where(held, o * (size - step) + i, 0))
    return summed(torch.where(along(held, dim), terms, 0), dim)


def _divisor(x: Tensor, dims: Ints, windows: Sequence[Window], sizes: Ints, padding_counts: bool) -> Any:
    """How many elements each of the outputs `x` is the mean of."""
    counts = []
    for dim, w, size, start in zip(dims, windows, sizes, _starts(windows, [x.shape[d] for d in dims], x), strict=True):
        margin = w.before * padding_counts
        inside = (start + w.size).clamp(max=size + margin) - start.clamp(min=-margin)
        counts.append(w.size if w.after <= margin else along(inside, dim))
    return math.prod(counts)


def _avg_pool(
    rank: int,
    x: Tensor,
    size: Ints,
    step: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    padding_counts: bool = True,
    divisor: int | None = None,
) -> Tensor:
    space, windows, sizes = Spatial(x, rank), _windows(rank, size, step, padding, [1], ceil_mode), x.shape[-rank:]
    total = _window_sums(wide(space.enter(x)), space.dims, windows, _counts(sizes, windows, ceil_mode))
    count = divisor or _divisor(total, space.dims, windows, sizes, padding_counts)
    return space.leave(total.div(count, rounding_mode=None if x.is_floating_point() else "trunc"))


def _avg_pool_backward(
    rank: int, gradient: Tensor, x: Tensor, size: Ints, step: Ints, padding: Ints, *rest: Any
) -> Any:
    ceil_mode, padding_counts, divisor = rest
    space, windows, sizes = Spatial(x, rank), _windows(rank, size, step, padding, [1], ceil_mode), x.shape[-rank:]
    gradient = wide(space.enter(gradient))
    count = divisor or _divisor(gradient, space.dims, windows, sizes, padding_counts)
    if isinstance(count, Tensor):
        return space.leave(_spread(gradient / count, space.dims, windows, sizes))
    return space.leave(_spread(gradient, space.dims, windows, sizes) / count)


def _adaptive_divisor(x: Tensor, dims: Ints, sizes: Ints) -> Any:
    ranges = (_adaptive_range(positions(x.shape[d], x), n, x.shape[d]) for d, n in zip(dims, sizes, strict=True))
    return math.prod(along(end - start, dim) for (start, end), dim in zip(ranges, dims, strict=True))


def _adaptive_avg_pool(rank: int, x: Tensor, counts: Ints) -> Tensor:
    if 0 in counts:
        return x.new_empty((*x.shape[:-rank], *counts))
    space, sizes = Spatial(x, rank), x.shape[-rank:]
    x = wide(space.enter(x))
    if windows := _tiles(sizes, counts):
        return space.leave(_window_sums(x, space.dims, windows, counts) / math.prod(w.size for w in windows))
    for dim, size, count in zip(space.dims, sizes, counts, strict=True):
        x = _adaptive_box(size, count).apply(x, dim, count)
    return space.leave(x / _adaptive_divisor(x, space.dims, sizes))


def _adaptive_avg_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    space, sizes, counts = Spatial(x, rank), x.shape[-rank:], gradient.shape[-rank:]
    if 0 in counts:
        return torch.zeros_like(x)
    share = wide(space.enter(gradient))
    if windows := _tiles(sizes, counts):
        return space.leave(_spread(share / math.prod(w.size for w in windows), space.dims, windows, sizes))
    share = share / _adaptive_divisor(share, space.dims, sizes)
    for dim, size, count in zip(space.dims, sizes, counts, strict=True):
        share = _adaptive_box(size, count).apply_transposed(share, dim, size)
    return space.leave(share)


_BY_RANK: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "fractional_max_pool{}d": _fractional_max_pool,
    "fractional_max_pool{}d_backward": _fractional_max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _name, _function in _BY_RANK.items():
    for _rank in (2, 3):
        decomposes(getattr(aten, _name.format(_rank)))(partial(_function, _rank))
