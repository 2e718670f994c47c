"""A decomposition runs once for equal layers, and never stands in for one that differs."""

import pytest
import torch
import torch.nn.functional as F
from harness import compare, rand

import tfuse
from tfuse.frontend import ops


def test_equal_calls_share_a_run_and_each_keeps_its_own_operands(monkeypatch):
    def fn(x, y, z):
        pairs = [(x, y), (y, z), (z, x), (x, x), (y, y), (x.t(), y), (x[1:], y[1:]), (x.double(), y.double())]
        return [F.huber_loss(a, b, "none", delta) for a, b in pairs for delta in (1.0, 0.25)]

    runs, op = [], torch.ops.aten.huber_loss.default
    original = ops.decompositions()[op]
    monkeypatch.setitem(ops.decompositions(), op, lambda *args: runs.append(1) or original(*args))
    compare(torch.compile(fn, backend="tfuse"), fn, rand(4, 4), rand(4, 4), rand(4, 4))
    assert len(runs) == 10


def norms(x, y):
    a, b = x.softmax(1), y.softmax(1)
    return F.huber_loss(a, b, "none"), F.layer_norm(x.t(), (4,)).log_softmax(0)


def test_norms_that_the_importer_takes_apart_keep_their_own_results_and_layouts():
    def fn(x, y):
        return *norms(x, y), torch.ops.aten._safe_softmax(x.t(), 1)[1:] @ y

    compare(torch.compile(fn, backend="tfuse"), fn, rand(4, 4), rand(4, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_is_planned_alike_whether_tracing_or_the_importer_takes_it_apart(dtype):
    def recipe(has_backward):
        x, y = torch.empty(2, 4, 4, dtype=dtype)
        weight = torch.ones((), requires_grad=has_backward)
        return tfuse.explain(lambda x, y: (*norms(x, y), weight * 2), x, y).plans[0].recipe

    assert recipe(False) == recipe(True)
