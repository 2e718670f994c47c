"""What only a GPU can show of other GPUs: the driver compiles an older card's PTX for this one, which then runs it."""

import ctypes
import threading
from dataclasses import replace
from weakref import WeakValueDictionary

import exported_cases
import pytest
import torch
import torch.nn.functional as F
from harness import check, compare, ids, param, rand
from sanitize_workloads import complaint, reduced
from test_moved_bits import assert_same_bits, moves, odd_bits
from test_other_gpus import (
    LAYOUT_CHANGES,
    around_each_code,
    assert_equal_but_for_payloads,
    misjudged,  # noqa: F401
    transposed,
)

import tfuse
from perf.gate.cards import CARDS, planning_for
from perf.suites.workloads import WORKLOADS
from tfuse.planning import tuning
from tfuse.runtime import cuda_driver, launchable, torch_cuda, triton_compiler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def loads(monkeypatch):
    """Each binary that is loaded from now on. None of an earlier test serves."""
    binaries = []
    monkeypatch.setattr(launchable, "_kernels", WeakValueDictionary())
    monkeypatch.setattr(launchable, "loaded", lambda own, *more: binaries.append(own) or cuda_driver.loaded(own, *more))
    return binaries


@pytest.fixture(params=["T4", "A100", "RTX 3090", "RTX 4090"])
def older_card(request, loads, monkeypatch):
    card, present, binary = CARDS[request.param], torch_cuda.describe(torch.device("cuda")), triton_compiler.binary
    if present.architecture < card.architecture or present.shared_bytes < card.shared_bytes:
        pytest.skip("this GPU cannot stand in for that card")
    monkeypatch.setattr(torch_cuda, "architecture", lambda index: card.architecture)
    monkeypatch.setattr(triton_compiler, "binary", lambda own: binary(own)._replace(cubin=own.ptx.encode()))
    with planning_for(card):
        yield card
    assert loads
    assert all(f".target sm_{card.architecture}\n".encode() in own.cubin for own in loads)
    assert all(own.shared <= card.shared_bytes for own in loads)


def assert_casts_as_eager_does(architecture):
    narrow = [torch.float8_e5m2, torch.bfloat16, torch.float16] + [torch.float8_e4m3fn] * (architecture >= 89)

    def casts(x, *others):
        return [own.to(dtype) for dtype in narrow for own in (x, *others)] + [x.to(dtype).float() for dtype in narrow]

    x, codes = around_each_code(torch.bfloat16), torch.arange(1 << 16).cuda()
    sources = [x, x.double() * (1 + 2**-30), codes * 3 - 70000, codes.int(), codes.to(torch.int8), codes % 3 == 0]
    sources += [codes.short().view(dtype) for dtype in (torch.bfloat16, torch.float16)]
    sources += [codes.byte().view(torch.float8_e5m2)]
    for pair in zip(torch.compile(casts, backend="tfuse")(*sources), casts(*sources), strict=True):
        assert_equal_but_for_payloads(*pair)


def test_this_gpu_casts_as_eager_does():
    assert_casts_as_eager_does(torch_cuda.architecture(0))


def test_an_older_card_casts_as_eager_does(older_card):
    assert_casts_as_eager_does(older_card.architecture)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2])
def test_an_older_card_moves_every_bit(older_card, dtype):
    x, y, rows = odd_bits(dtype, 64, 64), odd_bits(dtype, 64, 64), torch.tensor([6, 0, 3, 1]).cuda()
    assert_same_bits(moves, x, y, ids(2, 64, 64) == 0, rows)


def test_an_older_card_changes_layouts(older_card):
    for fn, like in LAYOUT_CHANGES:
        check(fn, rand(*like.shape, dtype=like.dtype))


def test_an_older_card_trains(older_card):
    def fn(x, table, rows):
        h = F.layer_norm(F.gelu(x) + table[rows], x.shape[1:], table[0], table[1])
        return F.cross_entropy(h, rows), h.float().cumsum(1)

    check(fn, param(4096, 4096, dtype=torch.bfloat16), param(1000, 4096, dtype=torch.bfloat16), ids(1000, 4096))


def test_an_older_card_folds_long_rows_and_keeps_nan(older_card):
    x = rand(300, 131072)
    x[5, 77] = torch.nan
    check(lambda x: (x.softmax(1), x.amax(1), x.argmin(0), x[:9].clamp(0, 1), (x > 4).any(1)), x)


@pytest.mark.long
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_an_older_card_computes_each_workload(older_card, workload):
    assert not complaint(reduced(workload, 16))


def test_a_kernel_that_does_not_fit_is_never_loaded(loads, misjudged):  # noqa: F811
    compare(torch.compile(transposed, backend="tfuse"), transposed, rand(512, 512))
    assert misjudged[0] > 1024 >= max(own.shared for own in loads)


def test_misaligned_pointers_stay_within_shared_memory(loads, monkeypatch):
    def fn(x, y):
        return x.copy_(x.softmax(1) + y)

    copied, on_copies = [], launchable.on_aligned_copies
    monkeypatch.setattr(launchable, "on_aligned_copies", lambda *args: copied.append(1) or on_copies(*args))
    with planning_for(replace(torch_cuda.describe(torch.device("cuda")), shared_bytes=256)):
        compiled = torch.compile(fn, backend="tfuse")
        for offset in (0, 1, 1):
            compare(compiled, fn, rand(512 * 4096 + offset)[offset:].view(512, 4096), rand(512, 4096))
    assert len(copied) == 2
    assert max(own.shared for own in loads) <= 256


def test_an_exported_file_serves_a_gpu_with_less_shared_memory(tmp_path):
    fn, like = LAYOUT_CHANGES[0]
    tfuse.fuse(fn).plan(x := rand(*like.shape)).export(tmp_path / "layout.py")
    for limit in (torch_cuda.describe(x.device).shared_bytes, CARDS["T4"].shared_bytes):
        exported = exported_cases.load(tmp_path / "layout.py")
        exported._shared_bytes = lambda limit=limit: limit
        assert torch.equal(exported.fused(x), x)
        kernels = [value.__self__ for name, value in vars(exported).items() if name.startswith("tfuse_")]
        assert max(own.metadata.shared for kernel in kernels for own in kernel.binaries.values()) <= limit


def test_the_callers_context_stays_current(loads):
    def current():
        found = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(found)) == 0
        return found.value

    def doubles():
        y = compiled(x)
        # The two contexts have a default stream each.
        assert driver.cuCtxSynchronize() == 0
        return y

    driver, own = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    x, compiled = rand(1000), torch.compile(lambda x: x * 2, backend="tfuse")
    wanted, primary = (x * 2).cpu(), current()
    assert driver.cuCtxCreate_v2(ctypes.byref(own), 0, torch.cuda.current_device()) == 0
    try:
        inside = doubles()
        assert current() == own.value != primary
    finally:
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    results = [inside, doubles()]
    assert current() == primary
    thread = threading.Thread(target=lambda: results.append(doubles()))  # It starts with no context.
    thread.start()
    thread.join()
    assert [torch.equal(result.cpu(), wanted) for result in results] == [True] * 3
    assert driver.cuCtxDestroy_v2(own) == 0


def test_a_kernel_may_be_loaded_while_a_graph_is_captured(loads):
    x, graph, compiled = rand(2000), torch.cuda.CUDAGraph(), torch.compile(torch.neg, backend="tfuse")
    compiled(x[:1000])
    with torch.cuda.graph(graph):
        y = compiled(x[1:1001])  # A misaligned pointer has a binary of its own.
    x.normal_()
    graph.replay()
    assert len(loads) == 2
    assert torch.equal(y, -x[1:1001])


def test_deterministic_mode_gives_the_untuned_bits_whatever_was_tuned_before(monkeypatch):
    x = rand(8192, 3000)
    untuned = torch.compile(lambda x: x.sum(0), backend="tfuse")(x)
    # The last candidate wins.
    monkeypatch.setattr(tuning, "seconds", lambda own, *_: [1.0] * (len(own) - 1) + [0.1])
    compiled = torch.compile(lambda x: x.sum(0), backend="tfuse", options={"autotune": True})
    compiled(x)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(compiled(x), untuned)
    finally:
        torch.use_deterministic_algorithms(False)
