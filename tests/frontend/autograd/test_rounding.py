"""A narrow float has one value for all its readers."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, GENERATED, check, kernels, rand

import tfuse

BF16 = torch.bfloat16


def softmax(s, top):
    e = (s - top).exp()
    return e / e.sum(-1, keepdim=True)


# Each gives NaN if one reader of `s` sees it rounded and another does not.
READERS = {
    "max": lambda s: softmax(s, s.max(-1, keepdim=True)[0]),
    "detached_max": lambda s: softmax(s, s.detach().max(-1, keepdim=True)[0]),
    "detached_amax": lambda s: softmax(s, s.detach().amax(-1, keepdim=True)),
    "returned_max": lambda s: (softmax(s, top := s.amax(-1, keepdim=True)), top),
    "max_and_position": lambda s: (softmax(s, (top := s.max(-1, keepdim=True))[0]), top[1]),
    "cast_value": lambda s: softmax(s.float(), s.amax(-1, keepdim=True)),
    "cast_max": lambda s: softmax(s, s.amax(-1, keepdim=True).float()),
    "min": lambda s: (s - s.min(-1, keepdim=True)[0]).sqrt(),
    "largest_magnitude": lambda s: ((s / (top := s.abs().amax(-1, keepdim=True))).acos(), top),
    "clamped": lambda s: (s.clamp(min=0).float() - s).sqrt(),
    "fraction": lambda s: (s * 16 - (s * 16).floor()).sqrt(),
    "guarded": lambda s: torch.where(s >= 0.75, (s - 0.75).sqrt(), 0),
}


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.sampled(3))])
@pytest.mark.parametrize("name", READERS)
def test_an_order_that_holds_in_eager_holds_in_a_kernel(name, grad):
    x = rand(64, 64, dtype=BF16, grad=grad and "max" in name)
    hidden = (torch.arange(64, device=DEVICE) < 8)[:, None].to(BF16)
    check(lambda x, hidden: READERS[name](x * 0.333 + hidden * -1e9), x, hidden)


@pytest.mark.parametrize("name", ["max", "detached_max", "detached_amax"])
def test_a_row_of_scores_under_a_large_mask_stays_finite(name):
    def attend(q, k, v, hidden):
        return READERS[name](q @ k.mT / 4 + hidden * -1e9) @ v

    q, k, v = (rand(2, 64, 16, dtype=BF16, grad=True) for _ in "qkv")
    check(attend, q, k, v, (torch.arange(64, device=DEVICE) < 8)[:, None].to(BF16), **GENERATED)


def test_a_maximum_that_stays_in_its_kernel_rounds_nothing():
    (plan,) = check(lambda x: READERS["max"](x * 0.3), rand(8, 64, dtype=BF16))
    assert "round" not in kernels(plan)[0].source


@pytest.mark.parametrize(
    "after", [torch.floor, torch.acos, lambda q: q.int(), lambda q: q >= 1, lambda q: (1 - q * q).sqrt(), torch.exp]
)
def test_a_quotient_that_decides_something_is_exact(after):
    x = torch.arange(1.0, 1000, device=DEVICE)
    (plan,) = check(lambda a, b: after(a / b), x, x.clone())
    assert ("div_rn" in kernels(plan)[0].source) == (after is not torch.exp)


@pytest.mark.parametrize(
    "decide",
    [lambda s: s > 1, lambda s: s.floor(), lambda s: s.int(), lambda s: s.argmax(-1), lambda s: s == s.amax(-1, True)],
)
def test_a_chain_of_narrow_ops_decides_as_in_eager(decide):
    def fn(x, y):
        return decide((x * 0.333 + y) * 1.7 + 0.875)

    x, y = (rand(512, 32, dtype=BF16) for _ in "xy")
    assert torch.equal(torch.compile(fn, backend="tfuse")(x, y), fn(x, y))


def test_a_clamp_passes_the_gradients_that_it_passes_in_eager():
    def fn(x, y):
        return ((x * 0.333 + y) * 1.7).clamp(min=-1)

    x, y = (rand(512, 32, dtype=BF16, grad=True) for _ in "xy")
    passed = (torch.autograd.grad(own(x, y).sum(), y)[0] != 0 for own in (fn, torch.compile(fn, backend="tfuse")))
    assert torch.equal(*passed)


def test_logits_that_backward_computes_again_fit_the_sums_of_forward():
    def loss(h, w, y):
        return F.cross_entropy(h @ w.T, y, reduction="sum")

    w, certain = rand(480, 272, dtype=BF16, grad=True), torch.arange(16, device=DEVICE)
    h = (w.detach()[certain] / 4).requires_grad_()
    fused = tfuse.fuse(loss, recipe=tfuse.Recipe({}, join=["mm.product_0"]), products="library")
    with tfuse.record() as plans, torch._functorch.config.patch(activation_memory_budget=0.9):
        (gradient,) = torch.autograd.grad(fused(h, w, certain), h)
    assert [any(own.kind == "product" for own in plan.segments) for plan in plans] == [True, False]
    assert gradient.abs().max() < 1e-4
