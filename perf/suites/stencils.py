"""Depthwise convolutions with the ops around them, forward and backward."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from ..workload import Function, Workload
from .inputs import Maker, arguments, channels_last_leaf, leaf, weight


def depthwise_norm(images: Tensor, filters: Tensor, bias: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    mixed = F.conv2d(images, filters, bias, padding=3, groups=len(filters))
    return F.layer_norm(mixed.permute(0, 2, 3, 1), scale.shape, scale, shift)


def depthwise_silu(images: Tensor, filters: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    mixed = F.conv2d(images, filters, padding=2, groups=len(filters))
    return F.silu(F.batch_norm(mixed, None, None, scale, shift, training=True))


def short_convolution(tokens: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    mixed = F.conv1d(tokens.mT, filters, bias, padding=3, groups=len(filters))
    return F.silu(mixed[..., : tokens.shape[1]]).mT


def _stencil(name: str, fn: Function, x: Maker, channels: int, window: tuple[int, ...], vectors: int) -> Workload:
    makers = x, weight(channels, 1, *window, requires_grad=True), *[leaf(channels)] * vectors
    return Workload(name, fn, arguments(*makers), family="stencil", train=True)


WORKLOADS = [
    _stencil("depthwise_7_norm_train", depthwise_norm, channels_last_leaf(64, 96, 56, 56), 96, (7, 7), 3),
    _stencil("depthwise_5_silu_train", depthwise_silu, channels_last_leaf(128, 240, 28, 28), 240, (5, 5), 2),
    _stencil("short_convolution_train", short_convolution, leaf(4, 2048, 4096), 4096, (4,), 1),
]
