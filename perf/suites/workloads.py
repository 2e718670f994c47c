"""The 50 workloads that tfuse's speed is judged on. Tensors are bfloat16 unless they say otherwise."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32

from ..workload import Function, Workload
from . import functions as f
from .inputs import Maker, arguments, channels_last_leaf, data, integers, leaf

# The parameters of a GPT-2 of four layers.
_MATRICES = [(2304, 768), (2304,), (768, 768), (768,), (3072, 768), (3072,), (768, 3072)]
_GPT2_SHAPES: list[tuple[int, ...]] = [(50257, 768), (1024, 768), *[*_MATRICES, *[(768,)] * 5] * 4]
_GPT2_BYTES = 4 * sum(map(math.prod, _GPT2_SHAPES))
# 65536 draws from a vocabulary of 50257 hit about this many different rows.
_DISTINCT_TOKENS = 36600


def _gpt2() -> list[Tensor]:
    return [torch.randn(shape) for shape in _GPT2_SHAPES]


def _gpt2_positive() -> list[Tensor]:
    return [tensor.abs() for tensor in _gpt2()]


def _slots() -> Tensor:
    return torch.randperm(32768).view(4096, 8)


def _affine(width: int, dtype: torch.dtype = torch.bfloat16) -> tuple[Maker, Maker]:
    return leaf(width, dtype=dtype), leaf(width, dtype=dtype)


def _workload(family: str, name: str, fn: Function, *makers: Maker, **options: Any) -> Workload:
    train, dynamic = name.endswith("_train"), family == "dynamic"
    return Workload(name, fn, arguments(*makers), family=family, train=train, dynamic=dynamic, **options)


pointwise = partial(_workload, "pointwise")
reduction = partial(_workload, "reduction")
norm = partial(_workload, "norm")
softmax = partial(_workload, "softmax")
layout = partial(_workload, "layout")
quantize = partial(_workload, "quantize")
index = partial(_workload, "index")
dynamic = partial(_workload, "dynamic")

WORKLOADS = [
    pointwise("bias_gelu", f.bias_gelu, data(16384, 4096), data(4096)),
    pointwise("bias_gelu_train", f.bias_gelu, leaf(16384, 4096), leaf(4096)),
    pointwise("swiglu_train", f.swiglu, leaf(8192, 28672)),
    pointwise("scale_shift_odd", f.scale_shift, data(8191, 8193), data(8193), data(8191, 1)),
    # It reads all four lists and writes three.
    pointwise("adamw_50_tensors", f.adamw, _gpt2, _gpt2, _gpt2, _gpt2_positive, bytes=7 * _GPT2_BYTES),
    reduction("sum_rows", f.sum_rows, data(16384, 8192)),
    reduction("sum_columns", f.sum_columns, data(131072, 1024)),
    reduction("sum_all", f.sum_of_squares, data(8192, 8192)),
    reduction("sum_short_rows", f.sum_rows, data(2**23, 6, dtype=float32)),
    reduction("row_and_column_max", f.row_and_column_max, data(16384, 8192)),
    reduction("argmax_vocab", f.argmax, data(32, 151936, dtype=float32)),
    reduction("grad_norm_50_tensors", f.gradient_norm, _gpt2),
    norm("layer_norm", f.layer_norm, data(16384, 4096), data(4096), data(4096)),
    norm("layer_norm_768_train", f.layer_norm, leaf(65536, 768), *_affine(768)),
    norm("layer_norm_4096_train", f.layer_norm, leaf(16384, 4096), *_affine(4096)),
    norm("layer_norm_12288_train", f.layer_norm, leaf(8192, 12288), *_affine(12288)),
    # In the next two, forward and backward each move four full-size tensors.
    norm("add_rms_norm_train", f.add_rms_norm, *[leaf(16384, 5120)] * 2, leaf(5120), bytes=8 * 2 * 16384 * 5120),
    norm(
        "dropout_add_layer_norm_train",
        f.dropout_add_layer_norm,
        *[leaf(32768, 1024)] * 2,
        *_affine(1024),
        bytes=8 * 2 * 32768 * 1024,
        replay=f.replay_dropout,
    ),
    norm("head_rms_norm_train", f.rms_norm, leaf(4, 4096, 32, 128), leaf(128)),
    norm("modulated_layer_norm_train", f.modulated_layer_norm, leaf(16, 4096, 1152), *[leaf(16, 1152)] * 2),
    norm("group_norm_nchw", f.group_norm_silu, data(2, 128, 512, 512), data(128), data(128)),
    norm("group_norm_nhwc_train", f.group_norm_silu, channels_last_leaf(32, 320, 64, 64), *_affine(320)),
    norm("batch_norm_nhwc_train", f.batch_norm_relu, channels_last_leaf(128, 256, 56, 56), *_affine(256, float32)),
    softmax("softmax_4096", f.softmax, data(16384, 4096)),
    softmax("softmax_32768", f.softmax, data(4096, 32768)),
    softmax("softmax_131072", f.softmax, data(1024, 131072)),
    softmax("softmax_few_rows", f.softmax, data(8, 151936, dtype=float32)),
    softmax("causal_softmax_train", f.causal_softmax, leaf(8, 12, 1024, 1024)),
    softmax("cross_entropy_128256_train", f.cross_entropy, leaf(4096, 128256), integers(4096, below=128256)),
    softmax("cross_entropy_50257_train", f.cross_entropy, leaf(8192, 50257), integers(8192, below=50257)),
    softmax("distillation_train", f.distillation, leaf(2048, 128256), data(2048, 128256)),
    softmax("entropy", f.entropy, data(2048, 151936)),
    layout("qkv_rope_train", f.qkv_rope, leaf(2, 8192, 6144), *[data(8192, 128)] * 2, linear=True),
    layout("interleaved_rope", f.interleaved_rope, data(2, 8192, 32, 128), *[data(8192, 1, 64)] * 2),
    layout("slice_add_pad", f.slice_add_pad, data(8193, 8192), data(8192, 8192)),
    layout("cat_activations", f.cat_activations, data(16384, 2048), data(16384, 1000), data(16384, 24)),
    layout("transpose_add", f.transpose_add, *[data(8192, 8192)] * 2),
    layout("image_to_planar", f.image_to_planar, integers(64, 512, 512, 3, below=256, dtype=torch.uint8)),
    layout("patch_merge_train", f.patch_merge, leaf(128, 56, 56, 96), *_affine(384)),
    quantize("swiglu_block_quantize", f.swiglu_block_quantize, data(8192, 14336)),
    quantize("rms_norm_block_quantize", f.rms_norm_block_quantize, data(16384, 7168), data(7168)),
    quantize("quantize_both_ways", f.quantize_both_ways, data(16384, 8192)),
    index(
        "embed_layer_norm",
        f.embed_layer_norm,
        integers(64, 1024, below=50257),
        data(50257, 1024),
        data(1024, 1024),
        *[data(1024)] * 2,
        bytes=(_DISTINCT_TOKENS + 64 * 1024) * 1024 * 2,
    ),
    index("combine_experts", f.combine_experts, data(32768, 4096), _slots, data(4096, 8)),
    index("cumsum_rows", f.cumsum_rows, data(2048, 32768, dtype=float32)),
    index("cumsum_columns", f.cumsum_columns, data(8, 4096, 2048, dtype=float32)),
    dynamic("bias_gelu_dynamic", f.bias_gelu, data(16383, 4096), data(4096)),
    dynamic("layer_norm_dynamic_train", f.layer_norm, leaf(16383, 1024), *_affine(1024)),
    dynamic("softmax_dynamic", f.softmax, data(96, 1000, 1000)),
    dynamic("rope_dynamic", f.rope, data(4, 32, 4000, 128), *[data(4000, 128)] * 2),
]
