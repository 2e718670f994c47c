"""What only a GPU can show of addresses, races and faults. `tests/sanitize_workloads.py` is for the sanitizer."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, environment, ids, observe, param, rand

import tfuse

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def whole(*shape, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(-3, 4, shape, dtype=dtype, device=DEVICE)


def assert_equal(actual, expected):
    assert [torch.equal(a, b) for a, b in zip(actual, expected, strict=True)] == [True] * len(expected)


ROWS, COLUMNS = 2**16 + 3, 2**15 + 16
BEYOND_32_BITS = {
    "map": lambda x: [x + 1],
    "transpose": lambda x: [x.t().contiguous()],
    "folds": lambda x: [x.amax(0), x.amax(1), x.argmax()],
    "pad": lambda x: [F.pad(x[1:].flip(0), (1, 0))],
    "gather": lambda x: [x[-1 - x[0, :9].long().abs()]],
    "scatter": lambda x: [x.index_fill_(0, x[0, :1].long().abs() + (x.shape[0] - 4), 7)],
}


@pytest.mark.parametrize("name", BEYOND_32_BITS)
def test_more_than_two_billion_elements(name):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 14 << 30:
        pytest.skip("needs 14 GiB")
    fn, x = BEYOND_32_BITS[name], whole(ROWS, COLUMNS, dtype=torch.int8)
    x[-1, -5] = 9
    small, fused = x[:9, :48].contiguous(), tfuse.fuse(fn)
    assert_equal(fused(small.clone()), fn(small))
    expected = fn(x.clone())
    for compiled in (fused, torch.compile(fn, backend="tfuse", dynamic=False)):
        assert_equal(compiled(x.clone()), expected)


@pytest.mark.parametrize("long", range(3))
def test_more_than_65535_programs_along_any_axis(long):
    def fn(x, y):
        return [x * y]

    def schedule(segment):
        own = segment.schedule.reset()
        for axis in own.axes:
            own = own.parallelize(axis, "grid")
        return own

    shape = [70_001 if dim == long else 3 for dim in range(3)]
    x, y = whole(*shape), whole(*shape[::-1]).permute(2, 1, 0)
    with tfuse.record() as plans:
        assert_equal(tfuse.fuse(fn, schedule=schedule)(x, y), fn(x, y))
    assert set(plans[0].segments[0].schedule.roles.values()) == {"grid"}


@pytest.mark.parametrize("entry", [tfuse.fuse, lambda fn: torch.compile(fn, backend="tfuse", dynamic=False)])
@pytest.mark.parametrize("width", [256, 1001])
def test_each_pointer_may_lose_its_alignment(entry, width):
    def fn(x, y):
        return [x.add_(y).amax(1, keepdim=True) - y]

    compiled = entry(fn)
    for first, second in [(0, 0), (1, 0), (0, 3), (4, 1), (0, 0)]:
        ours, other = (whole(40 * width + 8, dtype=torch.bfloat16) for _ in range(2))
        theirs = ours.clone()
        starts = (ours, first), (theirs, first), (other, second)
        x, twin, y = (t[at : at + 40 * width].view(40, width) for t, at in starts)
        assert_equal([*compiled(x, y), ours], [*fn(twin, y), theirs])


def two_stages(x):
    """A fold over the grid needs a buffer between its launches."""
    return [x.sum(0), x - x.sum()]


def test_two_streams_do_not_share_or_overtake():
    fused, streams = tfuse.fuse(two_stages), [torch.cuda.Stream() for _ in range(2)]
    sources = [whole(2048, 512) for _ in streams]
    fused(sources[0])
    torch.cuda.synchronize()
    results = []
    for turn in range(20):
        for stream, source in zip(streams, sources, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(2_000_000)  # A kernel on any other stream would start before its input is made.
                results.append((source, turn, fused(source.roll(turn, 1))))
    torch.cuda.synchronize()
    for source, turn, actual in results:
        assert_equal(actual, two_stages(source.roll(turn, 1)))


def test_threads_share_a_function_from_its_first_call():
    fused, start = tfuse.fuse(two_stages), Barrier(6)

    def work(thread):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(30):
                x = whole(1000, (64, 100, 257)[(thread + turn) % 3])
                assert_equal(fused(x), two_stages(x))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


REPEATED = {
    "norm": lambda: (lambda x, w: F.layer_norm(x, w.shape, w, w), param(8191, 768), param(768)),
    "loss": lambda: (F.cross_entropy, param(64, 50257), ids(50257, 64)),
    "folds": lambda: (lambda x: (x.sum(), x.var(0), x.cumsum(1), x.argmax()), rand(3001, 1000)),
    "update": lambda: (lambda x, w: x.div_(x.abs().sum(1, keepdim=True)) * w.add_(1), rand(999, 24), rand(24)),
}


@pytest.mark.parametrize("name", REPEATED)
def test_a_hundred_repeats_give_the_same_bits(name):
    fn, *args = REPEATED[name]()
    fused = tfuse.fuse(fn)
    first = list(observe(fused, args).values())
    for _ in range(100):
        assert_equal(observe(fused, args).values(), first)


def test_running_out_of_memory_is_torchs_error_and_the_next_call_works():
    def fn(x, y):
        return [x[:, None] * y]

    fused, x = tfuse.fuse(fn), whole(2**20)
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            fused(x, x)
        assert_equal(fused(x[:64], x[:99]), fn(x[:64], x[:99]))


OUT_OF_RANGE = """
import torch, tfuse
fused, x = tfuse.fuse(lambda x, i: {}), torch.ones(9, 2, device="cuda")
fused(x, torch.tensor([1, 8], device="cuda"))
torch.cuda.synchronize()
print("in range", flush=True)
fused(x, torch.tensor([1, {}], device="cuda"))
torch.cuda.synchronize()
"""


def test_an_index_out_of_range_is_an_assertion_and_no_stray_access():
    def run(case):
        command = [sys.executable, "-c", OUT_OF_RANGE.format(*case)]
        return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)

    cases = [("x[i] + 1", 2**40), ("x.index_add(0, i, x[:2])", -1), ("x.index_put_((i,), x[0] * 2)", 9)]
    with ThreadPoolExecutor() as pool:
        for done in pool.map(run, cases):
            assert done.returncode
            assert "in range" in done.stdout
            assert "index out of range" in done.stdout + done.stderr
            assert "device-side assert" in done.stderr
            assert "illegal memory access" not in done.stderr
