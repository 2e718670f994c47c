"""Ordinary pieces of real models on which the cost model once chose badly. Each stands for its kind."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, float32

from ..workload import Function, Workload
from .inputs import Maker, arguments, channels_last, data, leaf

EPSILON = 1e-5


def channel_statistics(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(x.float(), dim=(0, 2, 3), correction=0, keepdim=True)
    normed = (x - mean) * torch.rsqrt(variance + EPSILON) * weight[:, None, None] + bias[:, None, None]
    return F.hardswish(normed.to(x.dtype)), mean, variance


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x.float(), dim=-1, correction=0, keepdim=True)
    return ((x.float() - mean) * torch.rsqrt(variance + EPSILON) * weight + bias).to(x.dtype)


def two_norms_into_windows(images: Tensor, *affine: Tensor) -> tuple[Tensor, ...]:
    normed = _layer_norm(_layer_norm(images.permute(0, 2, 3, 1), *affine[:2]), *affine[2:])
    return normed, normed.view(-1, 8, 7, 8, 7, 128).transpose(2, 3).reshape(-1, 128)


def prepend_token_and_norm(patches: Tensor, token: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """The token's float32 spreads to the sequence, and the norm's result has the patches' dtype."""
    sequence = torch.cat([token.expand(len(patches), 1, -1), patches.flatten(2).mT], dim=1)
    return sequence, _layer_norm(sequence, weight, bias).to(patches.dtype)


def merge_heads_and_sum(heads: Tensor, divisor: Tensor) -> tuple[Tensor, ...]:
    merged = (heads / divisor).mT.unflatten(0, (8, 24)).transpose(1, 2).reshape(4096, 1536)
    return merged, merged.sum(dim=0, dtype=float32)


def excite_and_pool(gate: Tensor, x: Tensor, shortcut: Tensor) -> tuple[Tensor, ...]:
    excited = F.silu(x * gate.sigmoid() * 0.4 + shortcut)
    return excited, F.avg_pool2d(excited, 2)


def norm_and_unpatch(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    patches = _layer_norm(x + residual, weight, bias).view(128, 4, 16, 240).permute(0, 3, 2, 1)
    return patches.reshape(-1, 4, 2, 2).transpose(1, 2).reshape(128, 240, 8, 8)


def norm_over_channels(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(dim=1, keepdim=True)
    deviation = torch.sqrt(centred.square().mean(dim=1, keepdim=True) + 1e-6)
    return centred / deviation * weight[:, None, None] + bias[:, None, None]


def route(logits: Tensor) -> tuple[Tensor, ...]:
    shares, experts = logits.float().softmax(dim=-1).topk(8)
    return shares / shares.sum(dim=-1, keepdim=True), experts


def _affine(width: int) -> list[Maker]:
    return [data(width, dtype=float32)] * 2


def _cliff(name: str, fn: Function, *makers: Maker) -> Workload:
    return Workload(name, fn, arguments(*makers), family="cliff", train=name.endswith("_train"))


WORKLOADS = [
    _cliff("channel_statistics_7x7", channel_statistics, channels_last(512, 960, 7, 7), *_affine(960)),
    _cliff("two_norms_into_windows", two_norms_into_windows, channels_last(128, 128, 56, 56), *[data(128)] * 4),
    _cliff(
        "prepend_token_and_norm",
        prepend_token_and_norm,
        channels_last(128, 768, 14, 14),
        data(1, 1, 768, dtype=float32),
        *_affine(768),
    ),
    _cliff("merge_heads_and_sum", merge_heads_and_sum, data(192, 64, 512), data()),
    _cliff("excite_and_pool", excite_and_pool, data(128, 1536, 1, 1), *[channels_last(128, 1536, 14, 14)] * 2),
    _cliff("norm_and_unpatch", norm_and_unpatch, *[data(512, 16, 240)] * 2, *_affine(240)),
    _cliff("norm_over_channels_train", norm_over_channels, leaf(64, 192, 56, 56), leaf(192), leaf(192)),
    _cliff("route_8_of_128", route, data(65536, 128, dtype=float32)),
]
