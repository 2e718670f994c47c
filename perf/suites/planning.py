"""Pairs of graphs, of which one is ten times the other, to see how planning scales. They are planned and never run."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Graph = tuple[Callable[..., Any], list[Tensor]]
WIDTH = 1024


def layers(count: int) -> Graph:
    """A transformer, forward and backward. Its layers are equal."""
    blocks = (nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0.0, "gelu", batch_first=True) for _ in range(count))
    return nn.Sequential(*blocks).bfloat16(), [torch.empty(8, 512, WIDTH, dtype=torch.bfloat16)]


# Each takes two earlier values, a weight and a number, and is this many ops.
_STEPS: list[tuple[int, Callable[[Tensor, Tensor, Tensor, float], Tensor]]] = [
    (2, lambda a, b, w, c: a * c + b),
    (2, lambda a, b, w, c: (a - c) * b),
    (2, lambda a, b, w, c: (a * c).tanh()),
    (2, lambda a, b, w, c: torch.maximum(a, b + c)),
    (3, lambda a, b, w, c: a - b.mean(1, keepdim=True) * c),
    (3, lambda a, b, w, c: a + b.amax(0) * c),
    (2, lambda a, b, w, c: (a * c).softmax(1)),
    (2, lambda a, b, w, c: (a @ w) * c),
]


def distinct(count: int) -> Graph:
    """Maps, reductions and products in a random order. No two have the same constant, so nothing is planned once."""
    draw, program = random.Random(0), []
    while count > 0:
        ops, step = draw.choice(_STEPS)
        program.append((step, draw.random(), draw.random() < 0.5))
        count -= ops

    def fn(x: Tensor, w: Tensor) -> Tensor:
        a = b = x
        for step, constant, moves_on in program:
            a, b = step(a, b, w, constant), a if moves_on else b
        return a

    return fn, [torch.empty(4096, WIDTH), torch.empty(WIDTH, WIDTH)]


# By family and size. They are built on the meta device.
GRAPHS: dict[tuple[str, int], Callable[[], Graph]] = {
    (family, size): partial(build, size)
    for family, build, sizes in (("layers", layers, (4, 40)), ("distinct_ops", distinct, (1000, 10000)))
    for size in sizes
}
