"""Describes a workload's arguments without allocating them."""

from __future__ import annotations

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


def arguments(*makers: Maker) -> Callable[[], tuple[Any, ...]]:
    return lambda: tuple(make() for make in makers)
