"""Each limit in docs/limits.md: what lies within it works, and what lies past it is refused with a reason."""

import gc
import inspect
import linecache
import random
import re
import sys
import tracemalloc
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ROOT, check_fused, compare, rand

import tfuse
from tfuse.planning.planner import Planner
from tfuse.runtime import cache
from tfuse.runtime.support import execute
from tfuse.sched import axes, domain, schedule
from tfuse.segment import pricing

CHAINS = {
    "maps": lambda x, n: x + 1 if n % 2 else -x,
    "views": lambda x, n: x.t(),
    "views of the host's": lambda x, n: x.unfold(0, 3, 1)[0].t() if n % 2 else x[:],
    "flips": lambda x, n: x.flip(n % 2),
    "transposing reshapes": lambda x, n: x.view(4, 3).t() if n % 2 == 0 else x.contiguous(),
    "updates": lambda x, n: x.add_(1),
}


def check_chain(name, length, grad):
    def fn(x):
        x = x * 2
        for n in range(length):
            x = CHAINS[name](x, n)
        return x * 2

    compare(tfuse.fuse(fn), fn, torch.arange(12.0, device=DEVICE).view(3, 4).requires_grad_(grad))


@contextmanager
def stack_of(frames):
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "grad"), [("views", True), ("views of the host's", False), ("transposing reshapes", False)]
)
def test_a_chain_needs_no_frame_for_each_op(name, grad):
    check_chain(name, 2, grad)  # Torch's lazy imports go deeper than a compilation does.
    with stack_of(170):
        check_chain(name, 180, grad)


def test_a_chain_of_free_ops_that_no_kernel_holds_is_halved(monkeypatch):
    monkeypatch.setattr(pricing, "MAX_NODES", 12)
    with tfuse.record() as plans:
        check_chain("flips", 40, grad=False)
    assert 4 <= plans[0].launches <= 6


@pytest.mark.long
@pytest.mark.parametrize(("name", "grad"), [("maps", False), ("views", True), ("flips", False), ("updates", False)])
def test_a_chain_of_ten_thousand_ops(name, grad):
    check_chain(name, 10_000, grad)


@pytest.mark.long
@pytest.mark.parametrize("count", [150, pytest.param(1000, marks=pytest.mark.long)])
def test_distinct_shapes_leave_few_variants_and_no_garbage(count, monkeypatch):
    def run(shapes):
        for shape in shapes:
            x = rand(*shape)
            torch.testing.assert_close(fused(x), x - x.amax(1, keepdim=True))

    planned, launcher = [], Planner.launcher
    monkeypatch.setattr(Planner, "launcher", lambda *args: planned.append(1) or launcher(*args))
    fused = tfuse.fuse(lambda x: x - x.amax(1, keepdim=True))
    shapes = random.Random(0).sample([(m, n) for m in range(9, 17, 2) for n in range(257, 1025)], count)
    with tfuse.record() as plans:
        run(shapes)
    assert len(plans) == 1
    assert len(planned) <= 12  # two powers of two, each itself and with five divisors below it

    fresh = [(m, n) for m in range(9, 17, 2) for n in range(515, 1024, 2) if (m, n) not in shapes][: count // 2]
    tracemalloc.start()
    run(fresh)
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 2000 * min(len(fresh), 1024) + 200_000


@pytest.mark.long
def test_the_source_of_a_plan_goes_with_it():
    def sources():
        gc.collect()
        return {name for name in linecache.cache if name.startswith("<tfuse ")}

    before = sources()
    segment = tfuse.fuse(lambda x: x * 3.25).plan(rand(5)).segments[0]
    first, second = (execute(segment.source) for _ in range(2))
    assert len(own := sources() - before) == 1
    del first
    assert own <= sources()
    del second
    assert not own & sources()


def test_offsets_beyond_32_bits():
    """Only a few pages of the storage are touched."""
    x = torch.empty(2**31 + 2**20 + 8, dtype=torch.int8, device=DEVICE).as_strided((3, 8), (2**30 + 2**19, 1))
    x.copy_(rand(3, 8, dtype=torch.int8))

    def fn(x):
        return x + 1, x.sum(0), x[x[0, :2].long() % 3]

    for compiled in (tfuse.fuse(fn), torch.compile(fn, backend="tfuse")):
        torch.testing.assert_close(compiled(x), fn(x))


def test_a_stencil_too_wide_for_one_kernel_is_cut():
    def fn(x):
        for n in range(9):
            x = x + F.pad(x, (2**n, -(2**n)))
        return x

    (made,) = check_fused(fn, (rand(300).round(),))
    assert made.launches > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.split("i", 2**20 + 1).parallelize("i.inner", "lane"), "over 1048576; split it first"),
        (lambda s: s.split("i", 65).parallelize("i.inner", "unroll"), "over 64; split it first"),
        (lambda s: s.pipeline("i", 17), "from 1 to 16"),
        (lambda s: s.warps(64), "up to 32"),
    ],
)
def test_a_schedule_past_a_limit_is_refused(change, message):
    with pytest.raises(tfuse.ScheduleError, match=message):
        tfuse.fuse(abs, schedule=lambda segment: change(segment.schedule.reset()))(rand(9))


def test_the_page_states_the_limits_that_the_code_has():
    stated = {int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", (ROOT / "docs/limits.md").read_text())}
    limits = pricing.MAX_NODES, axes.MAX_POINTS, domain.MAX_FOLD_KINDS, cache.MOST_BYTES >> 20
    assert stated >= {*limits, schedule.MAX_LANES, schedule.MAX_UNROLL, schedule.MAX_STAGES}
