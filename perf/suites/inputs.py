"""Describes a workload's arguments without allocating them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Maker = Callable[[], Any]


def data(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Callable[[], Tensor]:
    return lambda: torch.randn(shape, dtype=dtype)


def leaf(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Maker:
    """Data that gets a gradient."""
    return lambda: torch.randn(shape, dtype=dtype, requires_grad=True)


def weight(*shape: int, requires_grad: bool = False) -> Maker:
    """Of a linear layer whose outputs are as large as its inputs."""
    return lambda: (data(*shape)() / shape[-1] ** 0.5).requires_grad_(requires_grad)


def channels_last(*shape: int) -> Maker:
    return lambda: data(*shape)().contiguous(memory_format=torch.channels_last)


def channels_last_leaf(*shape: int) -> Maker:
    return lambda: channels_last(*shape)().requires_grad_()


def integers(*shape: int, below: int, dtype: torch.dtype = torch.int64) -> Maker:
    return lambda: torch.randint(below, shape, dtype=dtype)


def positive(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Maker:
    """From 1 to 2."""
    return lambda: (torch.rand(shape) + 1).to(dtype)


def strided(make: Maker, strides: tuple[int, ...]) -> Maker:
    """A tensor of the same shape and kind of values. The strides may leave gaps, or be 0."""

    def laid_out() -> Any:
        x = make()
        reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
        return x.flatten().repeat(math.ceil(reach / x.numel())).as_strided(x.shape, strides)

    return laid_out


def arguments(*makers: Maker) -> Callable[[], tuple[Any, ...]]:
    return lambda: tuple(make() for make in makers)
