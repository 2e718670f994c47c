"""A maximum of a product's result, as in a softmax that is written out. Its gradient needs no scores in memory."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, meta, rand

import tfuse

INF = float("inf")
pytestmark = pytest.mark.usefixtures("long_rows")


def scores(q, k):
    behind = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)
    return (q @ k.mT / 4).masked_fill(behind < 0, -INF)


def exponentials(q, k):
    s = scores(q, k)
    return (s - s.amax(-1, keepdim=True)).exp()


def divided_first(q, k, v):
    e = exponentials(q, k)
    return e / e.sum(-1, keepdim=True) @ v


def divided_last(q, k, v):
    e = exponentials(q, k)
    return torch.einsum("...ij,...jd->...id", e, v) / e.sum(-1).unsqueeze(-1)


def with_its_log_sum_exp(q, k, v):
    s = scores(q, k).float()
    highest = s.max(-1).values
    e = torch.exp(s - highest[..., None])
    total = e.sum(-1)
    return (e / total[:, :, :, None]).to(v.dtype) @ v, highest + total.log()


def with_a_sink(q, k, v):
    s, sink = scores(q, k), v[..., :1, :1].detach()
    highest = torch.maximum(s.amax(-1, keepdim=True), sink)
    e = (s - highest).exp()
    return e / (e.sum(-1, keepdim=True) + (sink - highest).exp()) @ v


def with_an_epsilon(q, k, v):
    e = exponentials(q, k)
    return e / (e.sum(-1, keepdim=True) + 0.5) @ v


def normalized(q, k, v):
    return F.normalize(exponentials(q, k), p=1, dim=-1) @ v


def without_nan(q, k, v):
    return scores(q, k).softmax(-1).nan_to_num() @ v


def above_a_floor(q, k, v):
    return torch.max(scores(q, k), v.new_full((), -3)).softmax(-1) @ v


def best_matches(q, k, v):
    return (q @ k.mT).amax(-1), (q @ v.mT).amin(-2, keepdim=True)


CANCELLING = divided_first, divided_last, with_its_log_sum_exp, with_a_sink
OTHERS = with_an_epsilon, normalized, without_nan, above_a_floor, best_matches


def planned(fn):
    return tfuse.explain(fn, *(meta(1, 16, 4096, 64, grad=True) for _ in "qkv")).plans


def heads(*lengths, scale=1):
    return [(rand(1, 2, n, 8, dtype=torch.bfloat16) * scale).requires_grad_() for n in lengths]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fn", CANCELLING)
def test_a_maximum_that_cancels_costs_no_sweep(fn):
    forward, backward = planned(fn)
    assert forward.source.count("tl.dot(") == 2
    assert backward.source.count("tl.dot(") <= (7 if fn is not with_its_log_sum_exp else 9)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fn", OTHERS)
def test_no_scores_are_stored(fn):
    assert max(plan.peak_bytes for plan in planned(fn)) < 60e6


@pytest.mark.sampled(5)
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize("fn", [*CANCELLING, *OTHERS])
def test_gradients(fn, scale):
    check(fn, *heads(70, 80, 80, scale=scale), products="generated")


@pytest.mark.parametrize("case", ["equal keys", "zeros", "nan", "infinite"])
def test_ties_share_the_gradient(case):
    q, k = (x.detach() for x in heads(70, 80))
    k[..., 40:, :] = k[..., :40, :]
    q[..., 5:9, 0] = {"nan": torch.nan, "infinite": INF}.get(case, 1)
    q[..., 20:30, :] *= case != "zeros"
    forward, _ = check(lambda q, k: (q @ k.mT).amax(-1), q.requires_grad_(), k.requires_grad_(), products="generated")
    assert (1, 2, 70, 80) not in forward.output_shapes


def test_a_maximum_is_found_though_backward_computes_other_bits(monkeypatch):
    """Here forward's maximum is out of every element's reach."""
    monkeypatch.setattr("tfuse.frontend.autograd.extremes.CLOSE", -1e-3)
    q, k = (torch.randn(1, 2, n, 8, device=DEVICE).bfloat16().requires_grad_() for n in (70, 80))
    best = tfuse.fuse(lambda q, k: (q @ k.mT).float().amax(-1), products="generated")(q, k)
    (gradient,) = torch.autograd.grad(best.sum(), q)
    chosen = (q @ k.mT).argmax(-1, keepdim=True).expand(-1, -1, -1, 8)
    torch.testing.assert_close(gradient, k.gather(-2, chosen))


@pytest.mark.parametrize("offset", [-1e5, 1e6])
def test_a_large_addend_makes_no_ties(offset):
    q, k = (rand(1, 2, n, 8, dtype=torch.int8).bfloat16().div(32).round().requires_grad_() for n in (70, 80))
    nudges = torch.arange(80, device=DEVICE) % 8 / 16
    check(lambda q, k, bias: ((q @ k.mT).float() + bias).amax(-1), q, k, offset + nudges, products="generated")


def test_scores_are_saved_for_a_maximum_over_several_dimensions():
    forward, _ = planned(lambda q, k, v: (q @ k.mT).amax((-1, -2)))
    assert (1, 16, 4096, 4096) in forward.output_shapes
