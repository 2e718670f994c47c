"""Variants of attention, written out as in their papers. Tensors are batch, heads, tokens and width, in bfloat16."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..workload import Function, Workload
from .inputs import Maker, arguments, data, leaf

WINDOW, CAP = 1024, 50


def _logits(query: Tensor, key: Tensor) -> Tensor:
    return query @ key.mT * math.pow(query.shape[-1], -0.5)


def _weighted(logits: Tensor, value: Tensor) -> Tensor:
    return torch.softmax(logits, -1, dtype=torch.float32).to(value.dtype) @ value


def _ages(query: Tensor) -> Tensor:
    """Of each key at each query. The future's are negative."""
    times = torch.arange(query.shape[2], device=query.device)
    return times.unsqueeze(1) - times


def _causal_logits(query: Tensor, key: Tensor) -> Tensor:
    return _logits(query, key).masked_fill(_ages(query) < 0, -math.inf)


def causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _weighted(_causal_logits(query, key), value)


def softcap_window(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (torch.repeat_interleave(own, 2, dim=1) for own in (key, value))
    capped, ages = (_logits(query, key) / CAP).tanh() * CAP, _ages(query)
    return _weighted(capped.where((ages >= 0) & (ages < WINDOW), -math.inf), value)


def biased(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    return _weighted(_logits(query, key) + bias, value)


def pair_bias_gated(query: Tensor, key: Tensor, value: Tensor, gate: Tensor, bias: Tensor, present: Tensor) -> Tensor:
    penalty = 1e4 * (present[:, None, None, :] - 1)
    return _weighted(_logits(query, key) + bias + penalty, value) * torch.sigmoid(gate)


def packed_documents(query: Tensor, key: Tensor, value: Tensor, owners: Tensor) -> Tensor:
    is_visible = (owners.unsqueeze(1) == owners) & (_ages(query) >= 0)
    return _weighted(_logits(query, key).masked_fill(~is_visible, -math.inf), value)


def differential(query: Tensor, key: Tensor, other_query: Tensor, other_key: Tensor, value: Tensor) -> Tensor:
    signal, noise = _causal_logits(query, key).softmax(-1), _causal_logits(other_query, other_key).softmax(-1)
    return (signal - 0.4 * noise) @ value


def retention(query: Tensor, key: Tensor, value: Tensor, rates: Tensor) -> Tensor:
    ages = _ages(query)
    kept = torch.exp(ages.clamp(min=0) * rates.view(-1, 1, 1)).where(ages >= 0, 0)
    return (_logits(query, key) * kept.to(query.dtype)) @ value


def _workload(
    name: str, fn: Function, shape: tuple[int, ...], visible: float, *makers: Maker, alike: int = 3
) -> Workload:
    """Its first arguments are `alike`, of this shape. `visible` is the share of the pairs that no mask hides."""
    train = name.endswith("_train")
    flops = round(4 * math.prod(shape) * shape[2] * visible * (3 if train else 1))
    inputs = arguments(*[(leaf if train else data)(*shape)] * alike, *makers)
    return Workload(name, fn, inputs, family="attention", train=train, flops=flops)


WORKLOADS = [
    _workload("causal", causal, (1, 16, 4096, 128), 1 / 2),
    _workload("causal_train", causal, (16, 12, 1024, 64), 1 / 2),
    _workload(
        "softcap_window_train", softcap_window, (1, 16, 4096, 128), 7 / 32, *[leaf(1, 8, 4096, 128)] * 2, alike=1
    ),
    _workload("learned_bias_train", biased, (32, 12, 512, 64), 1, leaf(12, 512, 512)),
    _workload("windows_of_49_train", biased, (4096, 4, 49, 32), 1, leaf(4, 49, 49)),
    _workload(
        "pair_bias_gated",
        pair_bias_gated,
        (384, 4, 384, 32),
        1,
        data(4, 384, 384),
        lambda: (data(384, 384)() > -1).to(torch.bfloat16),
        alike=4,
    ),
    _workload("packed_documents", packed_documents, (1, 4, 8192, 128), 0.087, lambda: torch.arange(8192) // 1500),
    # Two narrow products of queries and keys cost what one wide one does.
    _workload(
        "differential",
        differential,
        (4, 8, 2048, 128),
        1 / 2,
        *[data(4, 8, 2048, 64)] * 4,
        data(4, 8, 2048, 128),
        alike=0,
    ),
    _workload("retention_train", retention, (4, 8, 2048, 64), 1 / 2, lambda: torch.rand(8) / -50),
]
