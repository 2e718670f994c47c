"""Small sorts, selections and histograms, by counting. That is a fold, so it fuses with its neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from tfuse.frontend import torch_tracing
from tfuse.frontend.ops.lowering import Unsupported, decomposes
from tfuse.frontend.ops.windows import positions

aten = torch.ops.aten

# Ranking compares every pair. In rows this short, that takes about as long as reading them does.
SHORT_ROW = 16
# PyTorch sorts rows up to this length in one launch, and longer ones in several.
ONE_LAUNCH_ROW = 4096
KERNEL_ROWS = 32, 128  # the lengths past which it takes another kernel
# An H100 ranks 1.4 million pairs a microsecond. PyTorch sorts 4,096 elements in 47 us, and 16,384 in 91.
MAX_PAIRS, MAX_PAIRS_IN_LONG_ROWS = 2**25, 2**26
MAX_SELECTED_ROW = 256
MAX_BINS = 64
BLOCK = 64  # of a vector that is sorted by counting


def _less(a: Tensor, b: Tensor) -> Tensor:
    """A NaN is greater than any number."""
    return ~(a >= b) & ~a.isnan() if a.is_floating_point() else a < b


def _less_by_bits(a: Tensor, b: Tensor) -> Tensor:
    """A NaN whose sign bit is set is less than any number."""
    is_least, other_is_least = (x.isnan() & x.signbit() for x in (a, b))
    return (is_least | _less(a, b)) & ~other_is_least


@cache
def _sorts_by_bits(device: torch.device, length: int, stable: bool) -> bool:
    """Some of PyTorch's CUDA kernels are radix sorts. Which of them runs depends on the build."""
    with torch_tracing.untraced():
        row = torch.tensor([-math.nan] + [0.0] * (length - 1), dtype=torch.float32, device=device)
        return bool(row.sort(stable=stable).values[0].isnan())


def _in_order(
    x: Tensor, dim: int, descending: bool, count: int | None = None, less: Callable[..., Tensor] = _less
) -> tuple[Tensor, Tensor]:
    """The first `count` elements of each row in order, and their positions. Equal elements keep their order."""
    if not x.dim() or not x.numel():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    rows, length = x.movedim(dim, -1), x.shape[dim]
    if length > SHORT_ROW and x.numel() * length > (MAX_PAIRS if length <= ONE_LAUNCH_ROW else MAX_PAIRS_IN_LONG_ROWS):
        raise Unsupported("its rows are too long to rank by comparing every pair")
    at, own, other = positions(length, x), rows.unsqueeze(-1), rows.unsqueeze(-2)
    first, second = (own, other) if descending else (other, own)
    precedes = torch.where(at < at[:, None], ~less(second, first), less(first, second))
    ranks = precedes.sum(-1, dtype=at.dtype)
    if count is None and length > MAX_SELECTED_ROW:
        order = torch.zeros_like(ranks).scatter(-1, ranks.long(), at.expand(ranks.shape))
    else:
        wanted = positions(length if count is None else count, x)[:, None]
        order = torch.where(ranks.unsqueeze(-2) == wanted, at, 0).sum(-1, dtype=at.dtype)
    return rows.gather(-1, order.long()).movedim(-1, dim), order.movedim(-1, dim)


@decomposes(aten.sort.default, aten.sort.stable)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    if x.dtype == torch.bool:
        raise Unsupported("booleans are nearly all ties, which PyTorch's kernel orders its own way")
    if x.is_cuda and x.is_floating_point() and x.dim() and torch.cuda.is_available():
        length = next((most for most in KERNEL_ROWS if x.shape[dim] <= most), ONE_LAUNCH_ROW)
        if _sorts_by_bits(x.device, length, bool(stable)):
            return _in_order(x, dim, descending, less=_less_by_bits)
    return _in_order(x, dim, descending)


@decomposes(torch.ops.tfuse.sort_positions)
def _sort_positions(x: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """An element follows all smaller ones, and its equals in earlier blocks and in its own."""
    count = x.shape[0]
    blocks = (count + BLOCK - 1) // BLOCK
    keys = torch.constant_pad_nd(x.int(), [0, blocks * BLOCK - count], bound).view(blocks, BLOCK)
    sizes = (keys == positions(bound, x)[:, None, None]).sum(2, dtype=torch.int32).view(-1)
    starts = sizes.cumsum(0, dtype=torch.int32) - sizes
    at = positions(BLOCK, x)
    ahead = ((keys[:, :, None] == keys[:, None]) & (at < at[:, None])).sum(2, dtype=torch.int32).view(-1)[:count]
    own = torch.arange(count, device=x.device)
    places = (starts[x * blocks + own // BLOCK] + ahead).long()
    return torch.empty_like(x).scatter(0, places, x), torch.empty_like(own).scatter(0, places, own)


@decomposes(aten.topk.default)
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    if x.dim() and x.shape[dim] > MAX_SELECTED_ROW:
        raise Unsupported("its rows are too long to rank by comparing every pair")
    if not sorted or k == 0:
        raise Unsupported("the order of its result is that of PyTorch's kernel")
    return _in_order(x, dim, largest, k)


@decomposes(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if bins > MAX_BINS or not min < max or x.dtype.itemsize < 4:
        raise Unsupported("it is counted bin by bin only for few bins, a given range and a dtype of 32 bits or more")
    x = x.reshape(-1)
    low, high = (min, max) if x.is_floating_point() else (int(min), int(max))
    x = x if x.is_floating_point() else x.long()
    found = ((x - low) * bins).div(high - low, rounding_mode="trunc").clamp(max=bins - 1).int()
    found = torch.where((x >= low) & (x <= high), found, -1)
    return (found == positions(bins, x)[:, None]).sum(1, dtype=torch.int32 if x.numel() < 2**31 else torch.int64)
