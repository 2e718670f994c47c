"""The functions that the suites time, written as a model's author would and with no thought for a compiler."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

DROPOUT = 0.1
FP8_MAX = 448


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def swiglu(packed: Tensor) -> Tensor:
    gate, value = torch.chunk(packed, 2, -1)
    return F.silu(gate) * value


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x * scale + shift).relu()


def adamw(weights: list[Tensor], gradients: list[Tensor], firsts: list[Tensor], seconds: list[Tensor]) -> None:
    for weight, gradient, first, second in zip(weights, gradients, firsts, seconds, strict=True):
        first.lerp_(gradient, 0.1)
        second.mul_(0.999)
        second.addcmul_(gradient, gradient, value=0.001)
        weight.mul_(0.9999)
        weight.addcdiv_(first, second.sqrt() + 1e-8, value=-0.001)


def sum_rows(x: Tensor) -> Tensor:
    return x.sum(dim=1)


def sum_columns(x: Tensor) -> Tensor:
    return x.sum(dim=0)


def sum_of_squares(x: Tensor) -> Tensor:
    return x.float().square().sum()


def row_and_column_max(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.abs().amax(dim=0), x.abs().amax(dim=1)


def argmax(logits: Tensor) -> Tensor:
    return logits.argmax(dim=-1)


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    squares = [gradient.square().sum() for gradient in gradients]
    return torch.stack(squares).sum().sqrt()


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, (x.shape[-1],), weight, bias)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    mean_square = wide.square().mean(dim=-1, keepdim=True)
    return weight * (wide * (mean_square + 1e-6).rsqrt()).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    stream = x + residual
    return rms_norm(stream, weight), stream


def dropout_add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(F.dropout(x, DROPOUT) + residual, weight, bias)


def replay_dropout(outputs: list[Tensor], gradients: list[Tensor]) -> Callable[..., Tensor]:
    """`dropout_add_layer_norm` with the mask that a call drew, which shows as the zeros in the gradient of `x`."""
    kept = gradients[0] != 0
    dropped = 1 - kept.sum().item() / kept.numel()
    if abs(dropped - DROPOUT) > 0.001 + 2 / kept.numel() ** 0.5:
        raise ValueError(f"dropout with p = {DROPOUT} dropped {dropped:.4f} of the elements")
    return lambda x, residual, weight, bias: layer_norm(x * kept / (1 - DROPOUT) + residual, weight, bias)


def modulated_layer_norm(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return layer_norm(x) * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


def group_norm_silu(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.silu(F.group_norm(images, 32, weight, bias))


def batch_norm_relu(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.batch_norm(images, None, None, weight, bias, training=True).relu()


def softmax(x: Tensor) -> Tensor:
    return x.softmax(dim=-1)


def causal_softmax(scores: Tensor) -> Tensor:
    length = scores.size(-1)
    past = torch.ones((length, length), dtype=torch.bool, device=scores.device).tril()
    return softmax((scores * 0.125).masked_fill(~past, -torch.inf))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels)


def distillation(student: Tensor, teacher: Tensor) -> Tensor:
    target = F.log_softmax(teacher.float() / 2, dim=-1)
    guess = F.log_softmax(student.float() / 2, dim=-1)
    return (target.exp() * (target - guess)).sum(dim=-1).mean()


def entropy(logits: Tensor) -> Tensor:
    logs = F.log_softmax(logits.float(), dim=-1)
    return -(logs.exp() * logs).sum(dim=-1)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    front, back = torch.chunk(x, 2, -1)
    return x * cos + torch.cat([-back, front], -1) * sin


def qkv_rope(packed: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    heads = packed.unflatten(-1, (48, 128)).transpose(1, 2)
    query, key, value = torch.split(heads, [32, 8, 8], 1)
    return rope(query, cos, sin), rope(key, cos, sin), value.contiguous()


def interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = x[..., ::2], x[..., 1::2]
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(-2)


def slice_add_pad(a: Tensor, b: Tensor) -> Tensor:
    return F.pad(a[1:] + b, (0, 1))


def cat_activations(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.cat([a.relu(), b.tanh(), c * 2], dim=1)


def transpose_add(a: Tensor, b: Tensor) -> Tensor:
    return torch.relu(a + b.t())


def image_to_planar(pixels: Tensor) -> Tensor:
    planes = pixels.permute(0, 3, 1, 2).to(torch.bfloat16)
    return (planes / 255).contiguous()


def patch_merge(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    merged = torch.cat([x[:, ::2, ::2], x[:, 1::2, ::2], x[:, ::2, 1::2], x[:, 1::2, 1::2]], -1)
    return layer_norm(merged, weight, bias)


def block_quantize(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    blocks = x.unflatten(-1, (-1, block))
    scales = blocks.abs().amax(dim=-1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return (blocks.float() / scales).to(torch.float8_e4m3fn), scales


def swiglu_block_quantize(packed: Tensor) -> tuple[Tensor, Tensor]:
    return block_quantize(swiglu(packed), 128)


def rms_norm_block_quantize(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return block_quantize(rms_norm(x, weight), 128)


def quantize_both_ways(x: Tensor) -> tuple[Tensor, ...]:
    return block_quantize(x, 32) + block_quantize(x.t().contiguous(), 32)


def embed_layer_norm(tokens: Tensor, table: Tensor, positions: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(F.embedding(tokens, table) + positions, weight, bias)


def combine_experts(results: Tensor, slots: Tensor, gates: Tensor) -> Tensor:
    return (results[slots] * gates.unsqueeze(-1)).sum(dim=1)


def cumsum_rows(x: Tensor) -> Tensor:
    return x.exp().cumsum(dim=-1)


def cumsum_columns(x: Tensor) -> Tensor:
    return x.cumsum(dim=1)
