"""Streams and events order and place work as they do in eager."""

import gc

import pytest
import torch
from harness import DEVICE, param, rand
from torch._dynamo import graph_bytecode_inputs

import tfuse

needs_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
both_ways = pytest.mark.parametrize("fullgraph", [False, True])
DELAY = 100_000_000  # cycles, which outlast the host's work in any of these calls


def compiled(fn, fullgraph):
    return torch.compile(fn, backend="tfuse", fullgraph=fullgraph)


seen = []


@torch.library.custom_op("tests::on_stream", mutates_args=[])
def on_stream(x: torch.Tensor, delay: int) -> torch.Tensor:
    """Notes the stream, and holds it up. So does its backward."""
    seen.append(torch.cuda.current_stream().stream_id)
    torch.cuda._sleep(delay)
    return x.clone()


on_stream.register_fake(lambda x, delay: torch.empty_like(x))
on_stream.register_autograd(lambda context, gradient: (on_stream(gradient, DELAY), None))


def scaled(x):
    return x.sin() * 2


@both_ways
def test_a_block_gives_eagers_values_and_gradients(fullgraph):
    side, x = torch.Stream(DEVICE), param(5)

    def fn(x):
        h = x.exp()
        side.wait_stream(torch.accelerator.current_stream()) if DEVICE == "cuda" else None
        with side:
            y = scaled(h)
        torch.accelerator.current_stream().wait_stream(side) if DEVICE == "cuda" else None
        return y + h

    with tfuse.record() as plans:
        actual = compiled(fn, fullgraph)(x)
    torch.testing.assert_close(actual, fn(x))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, fn(x))))
    assert len(plans) == (not fullgraph), "only a function that it calls is compiled"


def test_a_fused_function_with_a_block_runs_in_pieces_and_has_no_plan():
    side, x = torch.Stream(DEVICE), rand(5)

    @tfuse.fuse
    def fn(x):
        with side:
            return scaled(x)

    torch.accelerator.synchronize() if DEVICE == "cuda" else None
    with tfuse.record() as plans:
        actual = fn(x)
    side.synchronize() if DEVICE == "cuda" else None
    torch.testing.assert_close(actual, scaled(x))
    assert len(plans) == 1
    with pytest.raises(tfuse.TraceError, match="stream or an event"):
        fn.plan(x)


def test_a_stream_that_is_only_passed_along_stops_no_fusion():
    with tfuse.record() as plans:
        compiled(lambda x, stream: scaled(x) if stream is not None else x, True)(rand(5), torch.Stream(DEVICE))
    assert plans


@pytest.mark.sampled(2)
@both_ways
def test_a_stream_outlives_dynamos_weak_reference_to_it(fullgraph):
    def fn(x, side):
        with side:
            return x * 2

    compiled(fn, fullgraph)(rand(5), torch.Stream(DEVICE))
    torch._dynamo.reset()
    gc.collect()
    table = graph_bytecode_inputs.index_to_external_object_weakref
    assert table
    assert all(isinstance(table[n](), torch.Stream) for n in range(len(table)))


WAITS = {
    "event.wait": lambda event, side: event.wait(),
    "wait_event": lambda event, side: torch.cuda.current_stream().wait_event(event),
    "wait_stream": lambda event, side: torch.cuda.current_stream().wait_stream(side),
    "event.synchronize": lambda event, side: event.synchronize(),
    "stream.synchronize": lambda event, side: side.synchronize(),
    "accelerator.synchronize": lambda event, side: torch.accelerator.synchronize(),
}


@needs_a_gpu
@both_ways
@pytest.mark.parametrize("name", WAITS)
def test_nothing_is_read_before_a_wait(name, fullgraph):
    def fn(x, y, event, side):
        h = x.sin()
        WAITS[name](event, side)
        return h, y * 2

    fast, x = compiled(fn, fullgraph), rand(8)
    for _ in range(3):
        y, event, side = torch.zeros_like(x), torch.cuda.Event(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY)
            y.fill_(1)
            event.record()
        assert fast(x, y, event, side)[1].tolist() == [2] * 8


@needs_a_gpu
@both_ways
def test_a_result_is_stored_before_the_event_that_follows_it(fullgraph):
    def fn(x, event):
        early = x + 1
        event.record()
        return early, early * on_stream(x, DELAY)

    fast, event, side = compiled(fn, fullgraph), torch.cuda.Event(), torch.cuda.Stream()
    for n in range(3):
        early, _ = fast(torch.full((8,), float(n), device=DEVICE), event)
        with torch.cuda.stream(side):
            event.wait()
            assert early.tolist() == [n + 1] * 8


@needs_a_gpu
@both_ways
@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_block_runs_on_its_stream_in_both_passes_and_keeps_its_operands(is_made_inside, fullgraph):
    outer = torch.cuda.Stream()

    def fn(x):
        side = torch.cuda.Stream() if is_made_inside else outer
        h = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = on_stream(h, DELAY) * 3
        other = x - 5  # It would take the memory of `h`, were that freed at its last use.
        torch.cuda.current_stream().wait_stream(side)
        return y + other

    fast, x = compiled(fn, fullgraph), param(8)
    for _ in range(3):
        seen.clear()
        y = fast(x)
        torch.testing.assert_close(y, 4 * x - 2)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [4] * 8
        assert seen[0] == seen[1] != torch.cuda.current_stream().stream_id == torch.cuda.default_stream().stream_id


@needs_a_gpu
@both_ways
def test_a_recorded_stream_keeps_memory_past_the_call(fullgraph):
    side = torch.cuda.Stream()

    def fn(x):
        h = x + 1
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = on_stream(h, DELAY)
        h.record_stream(side)
        return y

    fast, x = compiled(fn, fullgraph), rand(8)
    for _ in range(3):
        y = fast(x)
        _others = [torch.zeros_like(x) for _ in range(64)]
        torch.cuda.synchronize()
        torch.testing.assert_close(y, x + 1)


@needs_a_gpu
def test_a_query_is_answered_in_each_call():
    def fn(x, event):
        return x + event.query()

    fast, x, event = compiled(fn, False), torch.zeros(1, device=DEVICE), torch.cuda.Event()
    assert fast(x, event).item() == 1
    assert fast(x, event).item() == 1
    torch.cuda._sleep(10 * DELAY)
    event.record()
    assert fast(x, event).item() == fn(x, torch.cuda.Event()).item() - 1
