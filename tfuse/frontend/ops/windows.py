"""What pooling, interpolation and padding are built from: windows along a dimension, and their transposes.

Dimensions are negative here, so that a new one leaves the numbers of those inside it unchanged.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from tfuse.frontend.torch_private import suggest_memory_format

aten = torch.ops.aten

# A sum of up to this many terms is written out, so that no thread waits for another's share of it.
MAX_UNROLLED_TERMS = 8


class Spatial:
    """The last `count` dimensions. Channels-last tensors are viewed in memory order, and so is all that they give."""

    def __init__(self, like: Tensor, count: int) -> None:
        self.moved = like.dim() == count + 2 and suggest_memory_format(like) != torch.contiguous_format
        self.dims = range(-count - self.moved, -self.moved)

    def enter(self, x: Tensor) -> Tensor:
        return x.movedim(1, -1) if self.moved else x

    def leave(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if self.moved else x


def along(values: Tensor, dim: int) -> Tensor:
    """With its last dimension at `dim`."""
    return values.reshape(*values.shape, *[1] * (-dim - 1))


def positions(count: int, like: Tensor) -> Tensor:
    """In 32 bits where the sum of two fits."""
    return torch.arange(count, dtype=torch.int32 if count < 2**30 else torch.int64, device=like.device)


def add_up(terms: Iterable[Tensor]) -> Tensor:
    total: Tensor = reduce(operator.add, terms)
    return total


def summed(terms: Tensor, dim: int) -> Tensor:
    count = terms.shape[dim]
    few = isinstance(count, int) and 0 < count <= MAX_UNROLLED_TERMS
    return add_up(terms.unbind(dim)) if few else terms.sum(dim)


def padded(x: Tensor, dim: int, before: int, after: int, fill: float = 0) -> Tensor:
    if all(isinstance(width, int) and width == 0 for width in (before, after)):
        return x
    result: Tensor = aten.constant_pad_nd(x, [*[0, 0] * (-dim - 1), before, after], fill)
    return result


def gathered(x: Tensor, dim: int, index: Tensor) -> Tensor:
    result: Tensor = aten.index(x, [*[None] * (x.dim() + dim), index])
    return result


def repeated(x: Tensor, dim: int, times: int) -> Tensor:
    """Each element `times` times in a row."""
    return x.unsqueeze(dim).expand(*x.shape[: x.dim() + dim + 1], times, *[-1] * (-dim - 1)).flatten(dim - 1, dim)


class Window(NamedTuple):
    """Output `o` reads the inputs `o * step - before + k * dilation`, for each `k` below `size`."""

    size: int
    step: int
    before: int = 0
    after: int = 0  # no window passes the end by more
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def transposed(self) -> Window:
        """Over the outputs: the windows that may hold one of the inputs from `o * step` to the next step."""
        behind, ahead = (self.span - 1 - self.before) // self.step, (self.step - 1 + self.before) // self.step
        return Window(behind + 1 + ahead, 1, behind, ahead - (-self.span // self.step))


def taps(x: Tensor, dims: Sequence[int], windows: Sequence[Window], counts: Sequence[int], fill: float) -> list[Tensor]:
    """For each place in a window, in row-major order, what all windows hold there: slices, so loads stay wide."""
    for dim, window, count in zip(dims, windows, counts, strict=True):
        overhang = (count - 1) * window.step + window.span - window.before - x.shape[dim]
        x = padded(x, dim, window.before, max(overhang, 0) if isinstance(overhang, int) else window.after, fill)
    found = [x]
    for dim, (size, step, _, _, dilation), count in zip(dims, windows, counts, strict=True):
        starts = range(0, size * dilation, dilation)
        found = [aten.slice(t, dim, start, start + (count - 1) * step + 1, step) for t in found for start in starts]
    return found


class Filter(NamedTuple):
    """A banded matrix from inputs to outputs, by rows and by columns. The functions take tensors of positions."""

    weight: Callable[[Tensor, Tensor], Tensor]  # of an output and an input; a bool or a float
    first_input: Callable[[Tensor], Tensor]
    inputs: int  # at most, for each output
    first_output: Callable[[Tensor], Tensor]
    outputs: int  # at most, for each input
    margin: int = 0  # inputs this far outside repeat the one at the edge; with none, they are left out
    tabled: bool = False  # whether the weights cost so much that a small kernel should work them out first

    def apply(self, x: Tensor, dim: int, count: int) -> Tensor:
        o = positions(count, x)[:, None]
        i = self.first_input(o) + positions(self.inputs, x)
        return self._weighted_sum(x, dim, i, self.weight(o, i), inside_only=not self.margin)

    def apply_transposed(self, gradient: Tensor, dim: int, count: int) -> Tensor:
        """Each input gathers from the outputs that read it, so there are no atomics."""
        i = positions(count, gradient)[:, None]
        o = self.first_output(i) + positions(self.outputs, gradient)
        if self.margin:
            near = i[..., None] + positions(2 * self.margin + 1, gradient) - self.margin
            weights = torch.where(near.clamp(0, count - 1) == i[..., None], self.weight(o[..., None], near), 0).sum(-1)
        else:
            weights = self.weight(o, i)
        return self._weighted_sum(gradient, dim, o, weights, inside_only=True)

    def _weighted_sum(self, x: Tensor, dim: int, index: Tensor, weights: Tensor, inside_only: bool) -> Tensor:
        clamped = index.clamp(0, x.shape[dim] - 1)
        weights = weights * (clamped == index) if inside_only else weights
        weights = along(torch.ops.tfuse.cut(weights) if self.tabled else weights, dim)
        terms = gathered(x, dim, clamped)
        if weights.dtype != torch.bool:
            terms = terms * weights
        # Selecting, where a weight of 0 would do, keeps an infinity from reaching its neighbours.
        return summed(torch.where(weights != 0, terms, 0) if inside_only else terms, dim)
