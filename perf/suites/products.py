"""Workloads whose matrix products belong inside a fused kernel. Tensors are bfloat16 unless they say otherwise."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..workload import Function, Workload
from . import product_functions as f
from .inputs import Maker, arguments, data, integers, leaf, weight

trained = partial(weight, requires_grad=True)


def _flops(rows: int, *matrices: tuple[int, int]) -> int:
    """Of multiplying so many rows by each of the matrices."""
    return sum(2 * rows * height * width for height, width in matrices)


def int8_weight(channels: int, depth: int) -> tuple[Maker, Maker]:
    return lambda: torch.randint(-128, 128, (channels, depth), dtype=torch.int8), lambda: data(channels)() / 4000


def int4_weight(channels: int, depth: int) -> tuple[Maker, Maker]:
    pairs = integers(channels, depth // 2, below=256, dtype=torch.uint8)
    return pairs, lambda: data(channels, depth // f.INT4_GROUP)() / 400


def _listed(*values: int) -> Maker:
    return partial(torch.tensor, values)


def _workload(family: str, name: str, fn: Function, *makers: Maker, **options: Any) -> Workload:
    return Workload(name, fn, arguments(*makers), family=family, train=name.endswith("_train"), **options)


layer = partial(_workload, "layer")
decode = partial(_workload, "decode")
reduced = partial(_workload, "reduced")

# Backward has two products for each of forward's, or one where the weight is frozen.
WORKLOADS = [
    layer(
        "linear_gelu", f.linear_gelu, data(16384, 768), weight(3072, 768), data(3072), flops=_flops(16384, (3072, 768))
    ),
    layer(
        "gelu_mlp_train",
        f.gelu_mlp,
        leaf(16384, 768),
        trained(3072, 768),
        leaf(3072),
        trained(768, 3072),
        leaf(768),
        flops=3 * _flops(16384, (3072, 768), (768, 3072)),
    ),
    layer("gated_4096", f.gated, data(4096, 4096), *[weight(14336, 4096)] * 2, flops=2 * _flops(4096, (14336, 4096))),
    layer(
        "gated_mlp_train",
        f.gated_mlp,
        leaf(8192, 1024),
        leaf(1024),
        *[trained(3072, 1024)] * 2,
        trained(1024, 3072),
        flops=3 * _flops(8192, (3072, 1024), (3072, 1024), (1024, 3072)),
    ),
    layer(
        "project_norm_rotate",
        f.project_norm_rotate,
        data(16384, 1024),
        weight(2048, 1024),
        data(128),
        *[data(16384, 1, 128)] * 2,
        flops=_flops(16384, (2048, 1024)),
    ),
    layer(
        "project_add_norm",
        f.project_add_norm,
        data(200704, 256),
        weight(256, 256),
        data(256),
        data(200704, 256),
        *[data(256)] * 2,
        flops=_flops(200704, (256, 256)),
    ),
    layer(
        "low_rank_adapter_train",
        f.low_rank_adapter,
        leaf(8192, 2048),
        weight(2048, 2048),
        trained(16, 2048),
        trained(2048, 16),
        flops=2 * _flops(8192, (2048, 2048)) + 3 * _flops(8192, (16, 2048), (2048, 16)),
    ),
    layer(
        "narrow_mlp",
        f.narrow_mlp,
        data(2**21, 32),
        weight(64, 32),
        weight(64, 64),
        weight(16, 64),
        flops=_flops(2**21, (64, 32), (64, 64), (16, 64)),
    ),
    decode("norm_gated_1", f.norm_gated, data(1, 4096), data(4096), *[weight(14336, 4096)] * 2),
    decode("int8_linear_8", f.int8_linear, data(8, 4096), *int8_weight(28672, 4096)),
    decode("int4_linear_1", f.int4_linear, data(1, 8192), *int4_weight(28672, 8192)),
    decode("int4_linear_16", f.int4_linear, data(16, 8192), *int4_weight(28672, 8192)),
    # It reads two of the eight experts.
    decode(
        "chosen_experts",
        f.chosen_experts,
        data(4096),
        weight(8, 14336, 4096),
        _listed(5, 2),
        data(2),
        bytes=2 * 14336 * 4096 * 2,
    ),
    decode(
        "cached_attention",
        f.cached_attention,
        data(4, 32, 128),
        *[data(4, 8, 8192, 128)] * 2,
        _listed(8192, 8100, 8000, 8190),
    ),
    reduced(
        "linear_cross_entropy_train",
        f.linear_cross_entropy,
        leaf(8192, 1024),
        trained(65536, 1024),
        integers(8192, below=65536),
        flops=3 * _flops(8192, (65536, 1024)),
    ),
    reduced(
        "token_log_probs",
        f.token_log_probs,
        data(8192, 1024),
        weight(65536, 1024),
        integers(8192, below=65536),
        flops=_flops(8192, (65536, 1024)),
    ),
    reduced("contrastive_train", f.contrastive, *[leaf(16384, 256)] * 2, flops=3 * _flops(16384, (16384, 256))),
    reduced(
        "nearest_centroid", f.nearest_centroid, data(262144, 128), data(2048, 128), flops=_flops(262144, (2048, 128))
    ),
    reduced(
        "late_interaction",
        f.late_interaction,
        data(64, 32, 128),
        data(1024, 180, 128),
        flops=_flops(64 * 32, (1024 * 180, 128)),
    ),
]
