"""What only a GPU can show: timing schedules, CUDA graphs, streams and threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_fused, compare, ids, param, rand

import tfuse
from tfuse.frontend.autograd import program_cache
from tfuse.planning import tuning
from tfuse.planning.stopwatch import Stopwatch
from tfuse.segment import rivals

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def replays(call):
    with torch.profiler.profile() as profiler:
        call()
    return sum("cudaGraphLaunch" in event.name for event in profiler.events())


def test_tuning_disturbs_nothing_and_is_remembered(monkeypatch):
    def fn(x, table, rows):
        return F.layer_norm(x.add_(1) + table[rows - 5], (1000,))

    args = rand(4096, 1000), rand(50, 1000), ids(50, 4096, low=5)
    state = torch.cuda.get_rng_state()
    timed, seconds = [], tuning.seconds
    monkeypatch.setattr(tuning, "seconds", lambda *a: timed.append(1) or seconds(*a))
    (first,) = check_fused(fn, args, autotune=True)
    count = len(timed)
    (second,) = check_fused(fn, args, autotune=True)
    assert len(timed) == count > 0
    assert first.source == second.source
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_the_forms_of_a_product_are_timed_and_remembered(monkeypatch):
    def fn(table, rows, w, bias):
        return F.linear(table[rows - 5], w, bias).relu()

    table, w, bias = (rand(*shape, dtype=torch.bfloat16) for shape in ((50, 1024), (4096, 1024), (4096,)))
    args, state = (table, ids(55, 4096, low=5), w, bias), torch.cuda.get_rng_state()
    timed, measured = [], Stopwatch._measured
    monkeypatch.setattr(rivals, "DOUBT", 4)
    monkeypatch.setattr(tuning, "CANDIDATES", 4)
    monkeypatch.setattr(Stopwatch, "_measured", lambda *a: timed.append(measured(*a)) or timed[-1])
    (first,) = check_fused(fn, args, autotune=True)
    assert any("when timed" in segment.reason for segment in first.segments), str(first)
    assert all(2e-5 < seconds < 2e-2 for times in timed for seconds in times), timed
    count = len(timed)
    monkeypatch.setattr(program_cache, "kept", lambda *a: a[-1]())
    (second,) = check_fused(fn, args, autotune=True)
    (pasted,) = check_fused(fn, args, recipe=eval(first.recipe))
    assert len(timed) == count
    assert first.source == second.source
    assert [own.kind for own in pasted.segments] == [own.kind for own in first.segments]
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_each_class_of_sizes_is_tuned():
    check_fused(lambda x: x.softmax(1), (param(300, 1001),), (param(7, 70001),), autotune=True)
    check(lambda x: x.sum(0), rand(4096, 300), autotune=True)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_training_replays_and_updates_buffers(mode):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32), torch.nn.GELU()).cuda()
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend="tfuse", mode=mode)

    def step(module, x):
        module.zero_grad()
        module(x).square().sum().backward()

    for rows in (8, 8, 8, 8, 12, 12, 12, 20, 8, 8, 8):
        x = rand(rows, 16)
        step(model, x), step(compiled, x)
        torch.testing.assert_close(twin.state_dict(), model.state_dict())
        torch.testing.assert_close(twin[0].weight.grad, model[0].weight.grad, atol=1e-4, rtol=1e-4)
    assert replays(lambda: step(compiled, x)) == 2


def test_each_replay_draws_new_random_numbers():
    compiled = torch.compile(lambda x: F.dropout(x, 0.5), backend="tfuse", mode="reduce-overhead")
    x = torch.ones(4096, device="cuda")
    draws = [compiled(x).clone() for _ in range(5)]
    assert len({tuple(draw.tolist()) for draw in draws}) == 5
    assert replays(lambda: compiled(x)) == 1


def test_an_input_that_is_updated_stays_right_under_cuda_graphs():
    compiled = torch.compile(lambda x: x.add_(1) * 2, backend="tfuse", mode="reduce-overhead")
    for _ in range(4):
        x = torch.zeros(8, device="cuda")
        assert (compiled(x).tolist(), x.tolist()) == ([2] * 8, [1] * 8)


def test_a_graph_that_reads_a_number_on_the_host_is_not_replayed():
    def fn(x, scale):
        return x * scale

    compiled = torch.compile(fn, backend="tfuse", mode="reduce-overhead")
    for scale in (1.0, 2.0, 3.0, 4.0, 5.0):
        compare(compiled, fn, rand(8), torch.tensor(scale))


def test_a_fused_module_replays():
    module = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16)).cuda()
    fused = tfuse.fuse(module, cudagraphs=True)
    with torch.no_grad():
        for rows in (4, 4, 4, 9, 9, 9, 4):
            module[0].weight.add_(0.1)
            x = rand(rows, 16)
            torch.testing.assert_close(fused(x), module(x), atol=1e-4, rtol=1e-4)
        assert replays(lambda: fused(x)) == 1


def test_users_can_capture_a_fused_function():
    fused, x = tfuse.fuse(lambda x: x.softmax(1).sum(0)), rand(300, 70)
    fused(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = fused(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x.softmax(1).sum(0))


def test_threads_with_streams_of_their_own_share_a_function():
    fused = tfuse.fuse(lambda x: x.softmax(1))
    fused(rand(64, 100))

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            xs = [rand(64, 100) for _ in range(200)]
            return all(torch.allclose(y, x.softmax(1), atol=1e-6) for x, y in zip(xs, [*map(fused, xs)], strict=True))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_misaligned_pointer_after_an_aligned_call():
    fused, x = tfuse.fuse(lambda x: x * 2), rand(4097)
    for view in (x[:-1], x[1:]):
        assert torch.equal(fused(view), view * 2)
