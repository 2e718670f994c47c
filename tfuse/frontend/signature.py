"""What a trace assumes of a tensor argument, and the fake tensor that stands for all that agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

# How a stride is known: as a constant, as the product of a dimension's stride and size, or not at all.
Stride = int | tuple[int] | None


class TensorKey(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    sizes: tuple[int | None, ...]  # None where a size is 2 or more
    strides: tuple[Stride, ...]


def planned_device(device: torch.device) -> torch.device:
    """Meta tensors are planned for the GPU, if there is one."""
    if device.type not in ("meta", "cuda") or device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def tensor_key(tensor: torch.Tensor, static: bool = False) -> TensorKey:
    shape, strides = tuple(tensor.shape), tensor.stride()
    layout = (shape, strides) if static else pattern(shape, strides)
    return TensorKey(tensor.dtype, tensor.device, tensor.requires_grad, *layout)


@lru_cache(maxsize=4096)
def pattern(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int | None, ...], tuple[Stride, ...]]:
    known: list[Stride] = [None] * len(shape)
    ends: dict[int, int] = {}  # for each stride that follows densely on a dimension, that dimension
    for dim in sorted(range(len(shape)), key=lambda d: (strides[d], -d)):
        stride = strides[dim]
        known[dim] = stride if stride <= 1 else (ends[stride],) if stride in ends else None
        if shape[dim] > 1 or stride not in ends:
            ends[stride * max(shape[dim], 1)] = dim
    return tuple(n if n <= 1 else None for n in shape), tuple(known)


def fake_tensor(key: TensorKey, sizes: Sequence[Any], free_stride: Callable[[int], Any]) -> torch.Tensor:
    """Call under the fake mode. `free_stride` gives the strides that the key leaves open."""
    strides: dict[int, Any] = {}

    def stride(dim: int) -> Any:
        if dim not in strides:
            known = key.strides[dim]
            if isinstance(known, tuple):
                strides[dim] = stride(known[0]) * (1 if key.sizes[known[0]] == 0 else sizes[known[0]])
            else:
                strides[dim] = free_stride(dim) if known is None else known
        return strides[dim]

    layout = [stride(dim) for dim in range(len(sizes))]
    fake = torch.empty_strided(sizes, layout, dtype=key.dtype, device=planned_device(key.device))
    return fake.requires_grad_(key.requires_grad)
