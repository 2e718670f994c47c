"""Random depthwise convolutions, between random neighbours, forward and backward."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_fused, param, rand

LAYOUTS = {1: [None], 2: [None, torch.channels_last], 3: [None, torch.channels_last_3d]}
BEFORE = [lambda x: x, F.silu, lambda x: x.flip(-1), lambda x: F.pad(x, (1, 2), value=0.5)]
AFTER = [
    lambda y: y,
    F.gelu,
    lambda y: y[..., 1:] * 2,
    lambda y: y.softmax(1),
    lambda y: (y, y.sum([0, *range(2, y.dim())])),
]


@pytest.mark.sampled(24)
@pytest.mark.parametrize("seed", range(48))
def test_a_random_convolution(seed):
    rng = random.Random(seed)
    rank, channels = rng.choice([1, 2, 2, 2, 3]), rng.choice([2, 5, 8])
    window = [rng.randint(1, 7 - 2 * (rank - 1) + 2 * (rank == 2)) for _ in range(rank)]
    step, dilation, padding = ([rng.choice(own) for _ in window] for own in ([1, 1, 2, 3], [1, 1, 1, 2], [0, 1, 2, 3]))
    sizes = [(taps - 1) * gap + rng.randint(1, 10 - 2 * rank) for taps, gap in zip(window, dilation, strict=True)]
    before, after, dtype = rng.choice(BEFORE), rng.choice(AFTER), rng.choice([torch.float32, torch.bfloat16])
    x = rand(rng.choice([1, 2]), channels, *sizes, dtype=dtype)
    x = x.contiguous(memory_format=rng.choice(LAYOUTS[rank]) or torch.contiguous_format).requires_grad_()

    def fn(x, weight, bias):
        return after(getattr(F, f"conv{rank}d")(before(x), weight, bias, step, padding, dilation, channels))

    weights = param(channels, 1, *window, dtype=dtype), param(channels, dtype=dtype)
    products = rng.choice(["generated", "generated", "auto"])
    if rng.random() < 0.1:
        check_fused(fn, (x, *weights), products=products)
    else:
        check(fn, x, *weights, products=products)
