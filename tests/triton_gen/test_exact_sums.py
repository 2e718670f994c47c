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
