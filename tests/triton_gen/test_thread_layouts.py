"""How Triton deals the generated tiles to threads, read from their instructions."""

import torch
from harness import check, meta, rand

import tfuse
from tfuse.runtime.launchable import Launchable


def shuffles(fn, *args):
    def tiled(segment):
        schedule = segment.schedule.reset().split("i", 16).parallelize("i.outer", "grid")
        return schedule.parallelize("i.inner", "lane").parallelize("j", "lane").warps(4)

    (plan,) = tfuse.explain(fn, *args, schedule=tiled).plans
    (kernel,) = (own for own in plan._namespace.values() if isinstance(own, Launchable))
    return kernel.compile(90).ptx.count("shfl.sync")


def norm(x):
    return x * torch.rsqrt(x.float().square().mean(-1, keepdim=True))


def test_a_weight_between_two_norms_adds_no_shuffles():
    x, weight = meta(4096, 128), meta(128)
    weighted = shuffles(lambda x, w: norm(norm(x) * w).bfloat16(), x, weight)
    assert weighted == shuffles(lambda x: norm(norm(x) * 2).bfloat16(), x)


def test_a_small_load_goes_first_in_a_kernel_that_also_loops():
    def fn(x, weight, long):
        return (x * weight).sum(1) + long.sum(1)

    def schedule(segment):
        own = segment.schedule.reset()
        rows, *folded = own.axes
        short = min(folded, key=own.axes.get)
        own = own.split(rows, 8).parallelize(f"{rows}.outer", "grid").parallelize(f"{rows}.inner", "lane")
        return own.parallelize(short, "lane").warps(1)

    args = rand(16, 32), rand(32), rand(16, 40)
    (plan,) = check(fn, *args, schedule=schedule)
    assert plan.source.index("tl.load(in_weight") < plan.source.index("tl.load(in_x")


def test_a_pipelined_loop_keeps_the_layout_of_its_loads():
    def count(stages):
        def looped(segment):
            rows = segment.schedule.reset().split("i", 8).split("i.outer", 512).parallelize("i.outer.inner", "grid")
            return rows.parallelize("i.inner", "lane").parallelize("j", "lane").pipeline("i.outer.outer", stages)

        (plan,) = tfuse.explain(lambda x, w: norm(x * w).bfloat16(), meta(65536, 128), meta(128), schedule=looped).plans
        (kernel,) = (own for own in plan._namespace.values() if isinstance(own, Launchable))
        return kernel.compile(90).ptx.count("shfl.sync")

    assert count(3) == count(1)
