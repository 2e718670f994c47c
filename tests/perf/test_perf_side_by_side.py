"""`compare` on the CPU, with instruments that time nothing."""

import copy
import os

import pytest
import torch
from perf_support import CountingInstruments
from torch import nn

import tfuse
from perf import UsageError, compare
from perf.measure import gpu

OURS = ["eager", "tfuse"]


@pytest.fixture(autouse=True)
def instruments(monkeypatch):
    monkeypatch.setattr(gpu, "Cuda", CountingInstruments)


def statuses(comparison):
    return {name: result.message or result.status for name, result in comparison.results.items()}


def test_a_function_is_measured_forward_and_backward_and_leaves_no_trace():
    def scaled(x, total, *, by):
        total += 1
        return (x * by).sum(-1)

    x, total = (torch.randn(8, 4, requires_grad=True) * 2).t(), torch.zeros(1)
    before = dict(os.environ), torch.get_rng_state().tolist()
    comparison = compare(scaled, x, total, by=3.0, backends=OURS)
    assert (dict(os.environ), torch.get_rng_state().tolist()) == before
    assert total.item() == 0
    assert statuses(comparison) == {"eager": "ok", "tfuse": "ok"}
    title, columns, _, eager, ours, floor = (line.split() for line in str(comparison).splitlines())
    assert " ".join(title) == "scaled, forward and backward, on Test device"
    assert " ".join(columns) == "GPU us Over floor Host us Peak MB Compile s Error"
    assert (eager[:4], ours[:4]) == (["eager", "10.0", "1.00", "5.0"], ["tfuse", "10.0", "1.00", "5.0"])
    assert (len(eager), len(ours), floor) == (6, 7, ["floor", "10.0"])
    assert float(ours[-1]) < 1e-6
    assert max(map(len, str(comparison).splitlines())) <= 80


@pytest.mark.long
@pytest.mark.parametrize("entry", [lambda model: model, lambda model: model.forward, tfuse.fuse])
def test_a_model_keeps_its_state_and_its_products_set_the_floor(entry):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU()), torch.randn(8, 16)
    state = copy.deepcopy(model.state_dict())
    comparison = compare(entry(model), x, backends=OURS)
    assert statuses(comparison) == {"eager": "ok", "tfuse": "ok"}
    assert comparison.floor_us == pytest.approx(2 * (2 * 8 * 16 * 32) / 100)  # forward, and the weight's gradient
    torch.testing.assert_close(model.state_dict(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.no_grad():
        assert ", forward, " in compare(entry(model), x, backends=["eager"]).title


@pytest.mark.long
def test_inductor_is_among_the_defaults_a_graph_may_break_and_compiling_works_afterwards():
    def broken(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x + 1

    x = torch.randn(8)
    assert statuses(compare(broken, x)) == {"eager": "ok", "inductor": "ok", "tfuse": "ok"}
    for backend in ("inductor", "tfuse"):
        torch.testing.assert_close(torch.compile(broken, backend=backend)(x), broken(x))


@pytest.mark.long
def test_a_fused_function_keeps_its_options():
    x = torch.randn(16, 16)
    fused = tfuse.fuse(lambda a, b: (a @ b).relu(), products="generated")
    (segment,) = compare(fused, x, x, backends=OURS).results["tfuse"].segments
    assert (segment.ops, segment.launches) == (["mm", "relu"], 1)


@pytest.mark.long
def test_a_wrong_or_failed_backend_is_a_row_with_its_reason():
    wrong = compare(lambda x: x + (2 if torch.compiler.is_compiling() else 1), torch.ones(4), backends=OURS)
    assert "tfuse: output 0 errs" in str(wrong)
    failed = compare(lambda x: x.view(5 if torch.compiler.is_compiling() else 4), torch.ones(4), backends=OURS)
    assert [each.status for each in failed.results.values()] == ["ok", "failed"]
    assert "failed" in str(failed)


def test_the_error_of_a_random_function_is_not_taken_at_its_word():
    assert "random numbers" in str(compare(nn.functional.dropout, torch.ones(64), backends=["eager"]))


WEIGHT = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x: compare(x), "takes a function or a module, not Tensor"),
        (lambda x: compare(abs, 3), "no tensor among the arguments"),
        (lambda x: compare(abs, x.to("meta")), "are on meta"),
        (lambda x: compare(abs, x, backends=["xla"]), "any of tfuse"),
        (lambda x: compare(abs, x, backends="eager"), "give a list"),
        (lambda x: compare(abs, x, samples=1), "at least 5"),
        (lambda x: compare(torch.compile(lambda x: x, backend="eager"), x), "before torch.compile"),
        (lambda x: compare(lambda x: x.view(5), x), "fails in eager: RuntimeError"),
        (lambda x: compare(lambda x: x @ WEIGHT, x), "Pass every tensor and module"),
    ],
)
def test_bad_input_is_named(call, complaint):
    with pytest.raises(UsageError, match=complaint):
        call(torch.ones(4))


def test_without_a_gpu_it_says_what_works_instead(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UsageError, match=r"no CUDA GPU.*tfuse\.explain"):
        compare(abs, torch.ones(4))
