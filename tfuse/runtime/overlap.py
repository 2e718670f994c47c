"""Finds tensors that share memory. Exported files get a copy, so this imports nothing of tfuse."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch


def overlapping(
    tensors: Sequence[torch.Tensor], written: Container[int], address: Callable[[Any], Any] = torch.Tensor.data_ptr
) -> tuple[int, int] | None:
    """The positions of two tensors that may share an element, one of which is among `written`."""
    spans = sorted((address(t), address(t) + _reach(t), n) for n, t in enumerate(tensors) if t.numel())
    for position, (first, end, a) in enumerate(spans):
        for later in range(position + 1, len(spans)):
            start, _, b = spans[later]
            if start >= end:
                break
            if (a in written or b in written) and not _interleaved(tensors[a], tensors[b], start - first):
                return min(a, b), max(a, b)
    return None


def _reach(tensor: torch.Tensor, pitch: int = 0) -> int:
    """In bytes, leaving out the dimensions that step by a multiple of `pitch`."""
    size = tensor.element_size()
    if not pitch and tensor.is_contiguous():
        return tensor.numel() * size
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return size + sum((n - 1) * stride * size for n, stride in steps if not pitch or stride * size % pitch)


def _interleaved(a: torch.Tensor, b: torch.Tensor, distance: int) -> bool:
    """Whether they take separate parts of each row, as the pieces of a `chunk` do."""
    pitches = (stride * a.element_size() for stride in a.stride() if stride)
    return any(_reach(a, p) <= distance % p <= p - _reach(b, p) for p in pitches)
