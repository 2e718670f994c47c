"""A plan with symbolic sizes also serves those that come after the first."""

import pytest
import torch
from harness import check_fused, meta, param, rand
from torch.utils._python_dispatch import TorchDispatchMode

import tfuse
from tfuse.sched.device import H100
from tfuse.segment import steps
from tfuse.segment.pricing import Pricer, predicted_seconds


def norm_rope(x, weight, cos, sin):
    h = x * x.square().mean(-1, keepdim=True).rsqrt() * weight
    low, high = h.transpose(1, 2).chunk(2, -1)
    return torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin


@pytest.mark.long
def test_a_tiny_first_call_is_cut_as_a_large_one_is():
    def cuts(batch, length):
        x, weight = (meta(*shape, dtype=torch.float32, grad=True) for shape in ((batch, length, 32, 128), (128,)))
        table = meta(length, 128, dtype=torch.float32)
        plans = tfuse.explain(tfuse.fuse(norm_rope), x, weight, table, table).plans
        return [[segment.ops for segment in plan.segments if segment.launches] for plan in plans]

    assert cuts(2, 3) == cuts(4, 4096)


def both_ways(x):
    return (x.softmax(0) * x.softmax(1)).cumsum(1)


def test_a_kernel_that_serves_a_later_size_badly_is_cut_again():
    plan = tfuse.fuse(both_ways).plan(meta(4, 24))
    (step,) = (own.step for own in plan._program.entries if own.key)
    price = Pricer(H100, {symbol: classify(8192) for symbol, classify in plan._program.planner.classify.items()})
    found = steps.variant_steps(
        plan._program.graph, step, price, plan._program.planner.steering.directions, lambda part, _: part
    )
    whole = predicted_seconds([price(part.fragment) for part in step.scheduled], H100)
    assert sum(predicted_seconds(own.scheduled, H100) for own in found) < whole / 1.2


def test_what_is_cut_again_gives_the_same_result(monkeypatch):
    monkeypatch.setattr(steps, "FAR_FROM_THE_FLOOR", 0)
    monkeypatch.setattr(steps, "AT_THE_FLOOR", 1e-3)
    check_fused(both_ways, (rand(4, 24),), (rand(70, 9),))


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op in (torch.ops.aten.copy_.default, torch.ops.aten.clone.default) and args[0].dim() == 3
        return op(*args, **(kwargs or {}))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("fn", [lambda x: x.sin().transpose(0, 1), lambda x: x.sin()[..., :2].transpose(0, 1)])
@pytest.mark.parametrize("entry", [tfuse.fuse, lambda fn: torch.compile(fn, backend="tfuse", dynamic=True)])
def test_a_gradient_in_its_outputs_order_is_not_copied_and_any_other_is_right(fn, entry):
    compiled = entry(fn)
    for shape in ((3, 5, 4), (6, 7, 4)):
        x = param(*shape)
        own = torch.randn_like(fn(x))
        for gradient, copies in ((own, 0), (own.contiguous(), 1), (own[:1, :1].expand_as(own), 1)):
            result = compiled(x)
            with Copies() as seen:
                actual = torch.autograd.grad(result, x, gradient)
            torch.testing.assert_close(actual, torch.autograd.grad(fn(x), x, gradient))
            assert seen.count == copies
