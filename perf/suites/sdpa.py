"""Random calls of `scaled_dot_product_attention` in bfloat16, on which the choice of its form is fitted and judged."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch.nn.functional as F
from torch import Tensor

from ..workload import Workload
from .inputs import Maker, arguments, data, leaf

COUNT, SEEDS = 96, 16
MASKS = "none", "causal", "padding", "dense", "bias", "learned"
LEAST_PAIRS, MOST_PAIRS = 2**19, 2**27  # of a query and a key, in all heads
MOST_ELEMENTS = 2**25


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, is_causal: bool) -> Tensor:
    is_grouped = key.size(1) != query.size(1)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, enable_gqa=is_grouped)


def _masks(kind: str, batch: int, heads: int, queries: int, keys: int) -> list[Maker]:
    """None of the boolean ones lets a tile be skipped."""
    shape = {"padding": (batch, 1, 1, keys), "dense": (batch, 1, queries, keys)}.get(kind, (1, heads, queries, keys))
    if kind in ("padding", "dense"):
        return [lambda: data(*shape)() > -2]
    return [(leaf if kind == "learned" else data)(*shape)] * (kind in ("bias", "learned"))


def _lengths(rng: random.Random) -> tuple[int, int]:
    """Windows, decoding, cross-attention or whole sequences."""
    window, keys = rng.choice([16, 36, 49, 64, 77, 144, 197]), rng.choice([256, 384, 512, 1000, 1024, 2048, 4096])
    return rng.choices(
        [(window, window), (rng.choice([1, 1, 4]), 4 * keys), (keys, window), (keys, keys)], [2, 2, 1, 4]
    )[0]


def _workloads(rng: random.Random) -> Iterator[Workload]:
    while True:
        (queries, keys), kind = _lengths(rng), rng.choice(MASKS)
        batch, heads, width = (
            2 ** rng.randint(0, 11),
            rng.choice([4, 8, 16, 32]),
            rng.choice([32, 64, 64, 80, 128, 128, 256]),
        )
        shared = heads // rng.choice([1, 1, 4])
        train = kind == "learned" or (queries > 4 and rng.random() < 0.5)
        pairs, elements = batch * heads * queries * keys, batch * width * max(heads * queries, shared * keys)
        is_usual = (kind != "causal" or queries == keys) and (kind != "learned" or queries > 4)
        if is_usual and LEAST_PAIRS <= pairs * (16 if queries <= 4 else 1) <= MOST_PAIRS and elements <= MOST_ELEMENTS:
            made = leaf if train else data
            factors = made(batch, heads, queries, width), *[made(batch, shared, keys, width)] * 2
            yield Workload(
                f"{batch}x{heads}x{shared}x{queries}x{keys}x{width}_{kind}" + "_train" * train,
                partial(attend, is_causal=kind == "causal"),
                arguments(*factors, *_masks(kind, batch, heads, queries, keys)),
                family="sdpa",
                train=train,
                flops=4 * pairs * width * (3 if train else 1) // (2 if kind == "causal" else 1),
            )


def drawn(seed: int) -> list[Workload]:
    return list({own.name: own for own in islice(_workloads(random.Random(seed)), 2 * COUNT)}.values())[:COUNT]


WORKLOADS = drawn(0)
