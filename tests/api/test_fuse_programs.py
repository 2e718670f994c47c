"""What `torch.compile` captures whole, `fuse` does too, and for every size where PyTorch can trace that."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, as_in_eager, param, rand
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.attention.flex_attention import flex_attention

import tfuse


@pytest.fixture
def _is_one_graph(monkeypatch):
    monkeypatch.delattr("tfuse.api.traces.Traces._start_pieces")


def branches(x, weight):
    return torch.cond(x.sum() > 0, lambda x: (x * weight).sin(), lambda x: x * weight + 1, (x,))


def loops(x, weight):
    start = torch.zeros((), dtype=torch.int64, device=DEVICE)
    return torch.while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, (x * weight).tanh()), (start, x))[1]


def scans(x, weight):
    def step(state, row):
        state = (state * weight + row).tanh()
        return state, state * 2

    return scan(step, torch.zeros_like(weight), x)[1]


@pytest.mark.usefixtures("_is_one_graph")
@pytest.mark.parametrize("fn", [branches, loops, scans])
def test_control_flow_with_captures_and_gradients(fn):
    def story(wrap):
        weight = param(6)
        f, batches = wrap(lambda x: fn(x, weight)), [(sign * rand(n, 6).abs()) for sign, n in ((1, 3), (-1, 5))]
        return [(y := f(x.requires_grad_()), torch.autograd.grad(y.square().sum(), (x, weight))) for x in batches]

    as_in_eager(story)


@pytest.mark.usefixtures("_is_one_graph")
def test_flex_attention_with_a_captured_bias():
    learns = DEVICE == "cuda"  # PyTorch has no backward for the CPU.
    bias = rand(128, 128, grad=learns)
    fused = tfuse.fuse(lambda q: flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[i, j]) * 2)
    for batch in (2, 3):
        q = rand(batch, 2, 128, 16, grad=learns)
        seen = fused(q), ((q @ q.mT / 4 + bias).softmax(-1) @ q) * 2
        if learns:
            seen = [(y, torch.autograd.grad(y.sum(), (q, bias))) for y in seen]
        torch.testing.assert_close(*seen, rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("_is_one_graph")
def test_lazy_modules_draw_eagers_weights():
    as_in_eager(lambda wrap: [wrap(nn.LazyLinear(3, device=DEVICE))(rand(2, 4)) for _ in range(2)])


@pytest.mark.usefixtures("_is_one_graph")
def test_lazy_modules():
    x = rand(5, 6)
    for module in (nn.LazyLinear(3), nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())):
        fused = tfuse.fuse(module.to(DEVICE))
        with tfuse.record() as plans:
            first, second = fused(x), fused(x)
        torch.testing.assert_close((first, second), (module(x), module(x)), rtol=1e-4, atol=1e-4)
        assert plans


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("kind", "lengths"), [(nn.LSTM, (2, 3)), (nn.GRU, (2, 3)), (nn.LSTM, (40, 41))])
def test_a_recurrent_layer_is_fused_unless_it_has_many_steps(kind, lengths):
    def story(wrap):
        layer = kind(4, 3, bidirectional=True, device=DEVICE)
        f = wrap(layer)
        results = [f(rand(steps, 2, 4)) for steps in lengths]
        return results, torch.autograd.grad(results[1][0].sum(), list(layer.parameters()))

    with torch.backends.cudnn.flags(allow_tf32=False), tfuse.record() as plans:
        as_in_eager(story)
    assert bool(plans) == (lengths[0] < 32)


NEED_CONSTANTS = {
    "adaptive pooling": lambda x: F.adaptive_max_pool1d(x, 3),
    "tensordot": lambda x: torch.tensordot(x, x, dims=([1], [1])),
    "kron": lambda x: torch.kron(x, x),
    "diff": lambda x: torch.gradient(x, dim=1)[0],
    "cdist": lambda x: torch.cdist(x, x + 1),
}


@pytest.mark.usefixtures("_is_one_graph")
@pytest.mark.parametrize("fn", NEED_CONSTANTS.values(), ids=NEED_CONSTANTS)
def test_an_op_that_takes_no_symbolic_sizes_gets_constants(fn):
    fused = tfuse.fuse(fn)
    for x in (rand(3, 7), rand(4, 8)):
        torch.testing.assert_close(fused(x), fn(x), rtol=1e-4, atol=1e-4)


def test_numpys_numbers_steer_as_pythons_do():
    def story(wrap):
        layer = nn.Dropout(np.linspace(0, 0.2, 3)[1]).eval()
        f, x = wrap(lambda x, n: layer(x[:n]) * (2 if n > 2 else 3)), rand(5)
        return [f(x, n) for n in np.arange(2, 5)], wrap(lambda x, n: x[:n] * 2)(x, np.int32(2))

    as_in_eager(story)


def test_an_error_of_the_functions_own_is_raised_as_it_is():
    def fn(x):
        assert x.dim() == 2, "give a matrix"
        if x.shape[0] > 5:
            raise KeyError("too many rows")
        return x * 2

    fused = tfuse.fuse(fn)
    with pytest.raises(AssertionError, match=r"^give a matrix"):
        fused(rand(3))
    with pytest.raises(KeyError, match="too many rows"):
        fused(rand(6, 2))
    assert fused.plan(rand(3, 2)).launches == 1


def test_the_function_may_catch_a_failed_factoring():
    def factor(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + 3 * torch.eye(2, device=DEVICE))

    def story(wrap):
        f = wrap(factor)
        return [f(sign * torch.eye(2, device=DEVICE)) for sign in (1, -1)]

    as_in_eager(story)


def test_a_generator_is_refused():
    def steps(x):
        yield x * 2

    with pytest.raises(tfuse.TraceError, match="cannot pause"):
        tfuse.fuse(steps)


def test_an_op_that_reads_data_runs_between_graphs_and_the_log_says_so(monkeypatch):
    def fn(x):
        y = x.exp()
        return y.sin() if torch.equal(x, y) else y.cos()

    fused, x, records = tfuse.fuse(fn), rand(3, 7), []
    monkeypatch.setattr("tfuse.api.traces.log.handle", records.append)
    with tfuse.record() as plans:
        torch.testing.assert_close([fused(x), fused(x)], [fn(x)] * 2)
    assert (len(plans), len(records)) == (2, 1)
    assert "fn runs through torch.compile" in records[0].getMessage()
    with pytest.raises(tfuse.TraceError, match=r"one graph cannot hold.*\n.*torch.equal"):
        fused.plan(x)


def test_both_entries_may_compile_in_threads_at_once():
    def work(n):
        def fn(x):
            return (x * n).softmax(0)

        x = param(3 + n)
        fn.__code__ = fn.__code__.replace()
        # PyTorch keeps one flag for all threads, and so may take another's tracing for that of this call.
        with torch._dynamo.config.patch(error_on_nested_fx_trace=False):
            y = (tfuse.fuse(fn) if n % 2 else torch.compile(fn, backend="tfuse"))(x)
        return [(z, torch.autograd.grad(z[0], x)) for z in (y, fn(x))]

    def patched():
        owners = torch._functorch.partitioners, torch._subclasses.FakeTensorMode, torch.Tensor, torch.nn.Module
        functions = {(own, name): x for own in owners for name, x in vars(own).items() if callable(x)}
        return functions | {"is compiling": torch.compiler.is_compiling()}

    work(0), work(1)
    before = patched()
    with ThreadPoolExecutor(4) as pool:
        for actual, expected in pool.map(work, range(2, 8)):
            torch.testing.assert_close(actual, expected)
    assert patched() == before
