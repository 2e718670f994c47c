"""A sum of float32 products keeps its digits in the code that Triton makes of it."""

import pytest
import torch
from harness import check, ids, rand
from ptx.run import simulating


def in_one_tile(segment):
    schedule = segment.schedule.reset()
    for name, extent in schedule.axes.items():
        schedule = schedule.parallelize(name, "lane")
        schedule = schedule.dot(name) if extent == 32 else schedule
    return schedule


def after_a_dot(q, k, v):
    return ((q @ k.mT).to(v.dtype)[:, :, None] * v).sum(1)


def test_beside_a_dot():
    q, k = ids(2, 2, 16, 32).bfloat16()
    with simulating():
        check(after_a_dot, q.clone(), k.clone(), rand(16, 16), products="generated", schedule=in_one_tile)


@pytest.mark.parametrize("dims", [(2, 0), (0, 2)])
def test_of_other_sums(dims):
    def fn(x):
        return torch.mul(*(x.sum(dim, keepdim=True) for dim in dims)).sum(1)

    with simulating():
        check(fn, rand(16, 16, 16), schedule=in_one_tile, products="generated")


def in_tall_tiles(segment):
    schedule = segment.schedule.reset().split("i", 256).split("k", 32)
    schedule = schedule.reorder("i.outer", "k.outer", "i.inner", "k.inner", "j").parallelize("i.outer", "grid")
    for name in ("i.inner", "k.inner", "j"):
        schedule = schedule.parallelize(name, "lane")
    return schedule.dot("k.inner").warps(4)


@pytest.mark.parametrize("fold", [torch.sum, torch.amax, lambda g, dim: (g * 1.0).sum(dim)])
def test_of_a_dots_own_operand(fold):
    def fn(g, x):
        return g.T.to(x.dtype) @ x, fold(g, 0)

    g, x = ids(256, 64, 257).float()[:, :256], ids(2, 64, 16).bfloat16()
    with simulating():
        check(fn, g, x, products="generated", schedule=in_tall_tiles)


def test_that_is_used_twice_after_its_loop():
    def fn(x, w):
        total = x.sum(-1, keepdim=True)
        return (x.to(w.dtype) @ w) / total, total

    with simulating():
        check(fn, ids(2, 256, 512).float(), ids(2, 512, 64).bfloat16())
