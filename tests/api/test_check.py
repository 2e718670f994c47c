"""`tfuse.check`, on functions that are right and on faults that are planted in the compiler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, param, rand
from torch import nn

import tfuse
from tfuse.api.reference import mismatch
from tfuse.graph.pointwise import OPS


def test_it_leaves_tensors_modules_and_the_random_state_alone():
    module = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5)).to(DEVICE)
    counter, scale = torch.zeros(2, device=DEVICE), param(6)

    def fn(x, total, power):
        counter.add_(1), total.add_(x.detach().sum(0))
        return {"y": module(x * scale) * power + torch.rand_like(x), "label": "text"}

    x, total = param(6, 5).t(), rand(9)[3:]
    before = copy.deepcopy([module.state_dict(), counter, total, torch.get_rng_state()])
    assert tfuse.check(fn, x, total, 2.0) is None
    torch.testing.assert_close([module.state_dict(), counter, total, torch.get_rng_state()], before, rtol=0, atol=0)
    assert [p.grad for p in (scale, *module.parameters())] == [None] * 3


def test_a_fused_module_in_a_narrow_float_with_casts_of_its_own():
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return F.layer_norm(x.float(), (8,), self.weight.float(), self.bias.float()).to(x.dtype).softmax(1)

    fused, x = tfuse.fuse(Norm(8).to(DEVICE, torch.bfloat16)), param(3, 8, dtype=torch.bfloat16)
    with tfuse.record() as plans:
        tfuse.check(fused, x)
    assert plans == tfuse.explain(fused, x).plans


def stages(x, w):
    first = tfuse.cut(x.exp())
    second = (first @ w).sin()
    third = tfuse.cut(second).softmax(1)
    return third


@pytest.mark.parametrize(
    ("op", "message"),
    [
        ("sin", r"(?s)result is wrong in .*diverges is forward \d, whose \w+ is wrong.*second = \(first @ w\).sin\(\)"),
        ("cos", r"(?s)eager:\n  the gradient of x is wrong.*gradient of w.*diverges is backward \d.*cos.*second = "),
    ],
    ids=["forward", "backward"],
)
def test_a_planted_fault_is_traced_to_its_segment(op, message, monkeypatch):
    monkeypatch.setitem(OPS, op, OPS[op]._replace(floats=f"({OPS[op].floats} * 1.001)"))
    with pytest.raises(tfuse.MismatchError, match=message):
        tfuse.check(tfuse.fuse(stages), param(3, 4), param(4, 5))


def test_a_planted_fault_in_an_update(monkeypatch):
    monkeypatch.setitem(OPS, "tanh", OPS["sinh"])
    with pytest.raises(tfuse.MismatchError, match=r"(?s)x after the call is wrong.*diverges is forward 0"):
        tfuse.check(lambda x: x.tanh_().shape[0], rand(5))


def test_the_rule():
    exact = torch.tensor([1.0, 100.0, torch.inf, torch.nan], dtype=torch.float64)
    eager, off = exact.float() + 1e-3, torch.tensor([1.0, 0, 0, 0])
    assert mismatch(exact.float() - 2.0e-3 * off, eager, exact) is None
    assert "1 of 4 elements: [0]" in mismatch(exact.float() - 2.2e-3 * off, eager, exact)
    assert "2 of 4 elements: [2]" in mismatch(eager.nan_to_num(), eager, exact)
    assert "[1] is nan" in mismatch(eager.index_fill(0, torch.tensor(1), torch.nan), eager, exact)
    assert "is torch.float16 (4,), but torch.float32 (4,)" in mismatch(eager.half(), eager, exact)
    assert "[] is 3, but 4 in eager" in mismatch(torch.tensor(3), torch.tensor(4), torch.tensor(4))
    assert mismatch(3, 4, 4) == "is 3, but 4 in eager"


@torch.compiler.nested_compile_region
def layer(x):
    return x.float().sin()


WITH_BODIES = {
    "cond": lambda x: torch.cond(x.abs().sum() > 0, lambda t: t.float().sin(), lambda t: t.float() * 2, (x,)),
    "random": lambda x: torch.cond(x.abs().sum() > 0, lambda t: t.sin() * torch.rand_like(t), lambda t: t * 2, (x,)),
    "loop": lambda x: torch.while_loop(lambda n, t: n < 2, lambda n, t: (n + 1, t.sin()), (x.new_zeros(()).long(), x)),
    "region": lambda x: layer(layer(x)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("fn", WITH_BODIES.values(), ids=WITH_BODIES)
def test_branches_and_loops(fn, monkeypatch):
    assert tfuse.check(fn, param(3, 4)) is None
    monkeypatch.setitem(OPS, "sin", OPS["sin"]._replace(floats=f"({OPS['sin'].floats} * 1.001)"))
    with pytest.raises(tfuse.MismatchError, match=r"result\S* is wrong"):
        tfuse.check(fn, rand(3, 5))
