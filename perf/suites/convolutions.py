"""One convolution in PyTorch's default layout, plain or transposed, and a few ops after it."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..workload import Function, Workload
from .inputs import data

BF16, F32 = torch.bfloat16, torch.float32
_PLAIN, _TRANSPOSED = (F.conv1d, F.conv2d, F.conv3d), (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


def _program(
    name: str,
    shape: tuple[int, ...],
    channels: int,
    dtype: torch.dtype,
    after: Function,
    is_transposed: bool = False,
    taps: int = 3,
    **options: int,
) -> Workload:
    """`after` takes the convolution's result, and a vector that broadcasts along its channels."""
    rank = len(shape) - 2
    convolve = (_TRANSPOSED if is_transposed else _PLAIN)[rank - 1]
    filters = (*((shape[1], channels) if is_transposed else (channels, shape[1])), *[taps] * rank)

    def fn(x: Tensor, weight: Tensor, bias: Tensor, vector: Tensor) -> Tensor:
        result: Tensor = after(convolve(x, weight, bias, **options), vector)
        return result

    def inputs() -> list[Tensor]:
        x, weight, *vectors = (
            data(*own, dtype=dtype)() for own in (shape, filters, [channels], [channels, *[1] * rank])
        )
        return [x, weight / math.sqrt(shape[1] * taps**rank), *vectors]

    return Workload(name, fn, inputs, family="convolution")


_plain, _transposed = _program, partial(_program, is_transposed=True)
_doubling = partial(_transposed, stride=2, padding=1, output_padding=1)

WORKLOADS = [
    _plain("conv_relu_shift", (64, 64, 128, 128), 128, F32, lambda y, v: y.relu() + v),
    _plain("conv_mish_mish", (32, 64, 128, 128), 128, BF16, lambda y, v: F.mish(F.mish(y))),
    _plain("conv_of_rgb_hardswish", (128, 3, 224, 224), 32, BF16, lambda y, v: F.hardswish(y), stride=2, padding=1),
    _plain("conv_tanh_max_pool", (128, 8, 128, 128), 64, BF16, lambda y, v: F.max_pool2d(y.tanh() * 2 + v, 4)),
    _plain("conv_group_norm_silu", (32, 128, 64, 64), 256, BF16, lambda y, v: F.silu(F.group_norm(y, 32)), padding=1),
    _plain("conv_instance_norm", (64, 64, 96, 96), 128, F32, lambda y, v: F.instance_norm(y) / 2),
    _plain("conv_least_channel", (128, 16, 128, 128), 64, F32, lambda y, v: (y * 2).amin(1, keepdim=True).tanh()),
    _plain("conv_gelu_mean", (128, 64, 56, 56), 256, BF16, lambda y, v: F.gelu(y).mean((2, 3)), padding=1),
    _plain("conv_1x1_gate", (64, 256, 56, 56), 64, BF16, lambda y, v: y * (y + v).sigmoid(), taps=1),
    _plain("conv_1d_gelu", (32, 256, 3000), 512, BF16, lambda y, v: F.gelu(y) * v, padding=1),
    _plain("conv_3d_softmax", (32, 8, 16, 64, 64), 32, F32, lambda y, v: F.max_pool3d(y.softmax(1), 2)),
    _plain("conv_3d_clamp", (16, 32, 16, 56, 56), 64, BF16, lambda y, v: (F.leaky_relu(y) + v).clamp(-1, 1)),
    _doubling("up_shift_clamp", (32, 64, 64, 64), 64, F32, lambda y, v: (y + v).clamp(0, 1) * 2),
    _doubling("up_softmax_sigmoid", (64, 64, 48, 48), 128, BF16, lambda y, v: (y.softmax(1) + v).sigmoid()),
    _doubling("up_mean", (16, 64, 128, 128), 128, F32, lambda y, v: (y * 0.5).mean((2, 3), keepdim=True)),
    _transposed("up_to_rgb", (64, 64, 64, 64), 3, BF16, lambda y, v: y.tanh(), taps=4, stride=2, padding=1),
    _transposed("up_gelu_group_norm", (32, 64, 128, 128), 64, BF16, lambda y, v: F.group_norm(F.gelu(y), 8)),
    _transposed("up_pool_hardtanh", (64, 64, 96, 96), 64, F32, lambda y, v: F.hardtanh(F.avg_pool2d(y, 2)), padding=1),
    _doubling("up_3d_layer_norm", (8, 32, 16, 32, 32), 64, F32, lambda y, v: F.gelu(F.layer_norm(y, y.shape[-1:]))),
    _doubling("up_3d_log_sum_exp", (16, 16, 16, 32, 32), 32, BF16, lambda y, v: F.hardswish(y.logsumexp(1))),
]
