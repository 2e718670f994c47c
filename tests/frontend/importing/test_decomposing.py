"""A decomposition runs once for equal layers, and never stands in for one that differs."""

import torch
import torch.nn.functional as F
from harness import compare, rand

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
