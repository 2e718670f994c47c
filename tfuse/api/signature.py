"""What a trace assumes of a tensor argument, and the fake tensor that stands for all that agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tfuse.frontend.torch_shapes import Shapes

# How a stride is known: as a constant, as the product of a dimension's stride and size, or not at all.
Stride = int | tuple[int] | None


class TensorKey(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool  # autograd forbids updating a leaf in place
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
    return TensorKey(tensor.dtype, tensor.device, tensor.requires_grad, tensor.is_leaf, *layout)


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


def symbolic_fakes(
    tensors: Sequence[torch.Tensor], keys: Sequence[TensorKey], declared: Sequence[Sequence[int | str]], shapes: Shapes
) -> list[torch.Tensor]:
    """Each size and stride that the keys leave open is a symbol of its own, unless `declared` names or fixes it."""
    sizes: dict[str, Any] = {}

    def size(name: str | int, value: int) -> Any:
        if isinstance(name, str) and name not in sizes:
            sizes[name] = shapes.size(name, value)
        return sizes[name] if isinstance(name, str) else name

    def fake(n: int, key: TensorKey, tensor: torch.Tensor) -> torch.Tensor:
        names = declared[n] if n < len(declared) else [f"size_{n}_{dim}" for dim in range(tensor.dim())]
        extents = [
            size(names[dim], tensor.size(dim)) if known is None else known for dim, known in enumerate(key.sizes)
        ]
        return fake_tensor(key, extents, lambda dim: size(f"stride_{n}_{dim}", tensor.stride(dim)))

    with shapes.mode:
        return list(map(fake, range(len(keys)), keys, tensors))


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
    return blank(sizes, layout, key)


def static_fake(real: torch.Tensor) -> torch.Tensor:
    return fake_tensor(tensor_key(real, static=True), real.shape, real.stride)


def blank(sizes: Sequence[Any], strides: Sequence[Any], like: TensorKey | torch.Tensor) -> torch.Tensor:
    """Call under the fake mode."""
    with torch.inference_mode(False), torch.enable_grad():
        fake = torch.empty_strided(sizes, strides, dtype=like.dtype, device=planned_device(like.device))
        if like.is_leaf:
            return fake.requires_grad_(like.requires_grad)
        result: torch.Tensor = _Computed.apply(fake.requires_grad_())  # type: ignore[no-untyped-call]
        return result


class _Computed(torch.autograd.Function):
    """Gives a tensor of any strides a history, so that it is no leaf."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.new_empty_strided(x.shape, x.stride())
