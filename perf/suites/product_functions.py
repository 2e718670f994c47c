"""Functions with matrix products in them, written as a model's author would."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .functions import layer_norm, rms_norm, rope

INT4_GROUP = 128  # weights that share a scale


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    hidden = F.linear(x, weight, bias)
    return F.gelu(hidden, approximate="tanh")


def gelu_mlp(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
    hidden = linear_gelu(x, up, up_bias)
    return x + F.linear(hidden, down, down_bias)


def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    opening = F.silu(F.linear(x, gate))
    return opening * F.linear(x, up)


def norm_gated(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    normed = rms_norm(x, gain)
    return gated(normed, gate, up)


def gated_mlp(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.linear(norm_gated(x, gain, gate, up), down)


def project_norm_rotate(x: Tensor, weight: Tensor, gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = F.linear(x, weight).view(len(x), -1, len(gain))
    return rope(rms_norm(heads, gain), cos, sin)


def project_add_norm(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return layer_norm(F.linear(x, weight, bias) + residual, gain, shift)


def low_rank_adapter(x: Tensor, frozen: Tensor, down: Tensor, up: Tensor) -> Tensor:
    base, narrow = F.linear(x, frozen), F.linear(x, down)
    return base + F.linear(narrow, up) * 2


def narrow_mlp(x: Tensor, *weights: Tensor) -> Tensor:
    for weight in weights[:-1]:
        x = F.relu(F.linear(x, weight))
    return torch.sigmoid(F.linear(x, weights[-1]))


def int8_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """One scale for each output channel."""
    unscaled = F.linear(x, codes.to(x.dtype))
    return unscaled * scales


def int4_linear(x: Tensor, pairs: Tensor, scales: Tensor) -> Tensor:
    """A byte holds two neighbouring weights, the first in its low bits, each offset by 8."""
    channels = len(pairs)
    codes = torch.stack([pairs & 0xF, pairs >> 4], dim=2).view(channels, -1)
    groups = (codes.to(x.dtype) - 8).view(channels, -1, INT4_GROUP)
    return F.linear(x, (groups * scales.unsqueeze(2)).view(channels, -1))


def chosen_experts(x: Tensor, experts: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    return torch.einsum("enk,k,e->n", experts[chosen], x, shares)


def cached_attention(query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
    """One token of each sequence. Several heads of the query share each head of the cache."""
    batch, heads, capacity, width = keys.shape
    logits = query.view(batch, heads, -1, width) @ keys.mT * width**-0.5
    is_unused = torch.arange(capacity, device=keys.device) >= lengths.view(batch, 1, 1, 1)
    weights = torch.softmax(logits.masked_fill(is_unused, -torch.inf), -1, dtype=torch.float32)
    return weights.to(values.dtype) @ values


def linear_cross_entropy(hidden: Tensor, vocabulary: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(hidden, vocabulary)
    return F.cross_entropy(logits.float(), targets)


def token_log_probs(hidden: Tensor, vocabulary: Tensor, tokens: Tensor) -> Tensor:
    logits = F.linear(hidden, vocabulary)
    return torch.gather(F.log_softmax(logits.float(), dim=1), 1, tokens.unsqueeze(1))


def contrastive(images: Tensor, texts: Tensor) -> Tensor:
    cosines = F.normalize(images) @ F.normalize(texts).t()
    logits, matches = 20 * cosines.float(), torch.arange(len(images), device=images.device)
    return F.cross_entropy(logits, matches) + F.cross_entropy(logits.t(), matches)


def nearest_centroid(points: Tensor, centroids: Tensor) -> Tensor:
    """The least squared distance, less the point's own squared length."""
    lengths = centroids.float().square().sum(dim=1)
    distances = lengths - 2 * (points @ centroids.t()).float()
    return distances.min(dim=1).values


def late_interaction(queries: Tensor, documents: Tensor) -> Tensor:
    similarities = torch.einsum("ash,bth->abst", queries, documents)
    return similarities.amax(dim=3).sum(dim=2, dtype=torch.float32)
