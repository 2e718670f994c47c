"""Sums that algebra makes cheaper, where that loses nothing."""

import math
from functools import partial

import pytest
import torch
from harness import DEVICE, check, meta, rand

import tfuse
from tfuse.sched import sums


def log_sum(x):
    highest = x.amax(-1, keepdim=True)
    return (x - highest).exp().sum(-1, keepdim=True).log() + highest


def guarded(x):
    return (x - x.amax(-1, keepdim=True).nan_to_num(0, 0, 0)).exp().sum(-1)


def normalized(x):
    return ((x - x.logsumexp(-1, keepdim=True)).exp() * x.flip(0).sin()).sum(-1)


def expectation(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return (weights * x.flip(0)).sum(-1) / weights.sum(-1)


@pytest.mark.parametrize("fn", [log_sum, guarded, normalized, expectation])
def test_a_long_row_is_loaded_once(fn):
    (plan,) = tfuse.explain(fn, meta(2048, 262144, dtype=torch.float32)).plans
    assert plan.source.count(" in tl.range(") == 1


@pytest.mark.parametrize("fn", [log_sum, guarded, normalized, expectation])
def test_rows_with_infinities_give_what_eager_gives(fn, monkeypatch):
    monkeypatch.setattr(sums, "LONGEST_HELD", 0)
    x = rand(12, 70) * 5
    x[0], x[1, :20], x[2, 25], x[3, 7], x[4] = -math.inf, -math.inf, math.inf, math.nan, torch.finfo(x.dtype).min
    assert "fast_exp" in check(fn, x)[0].source


def test_an_infinite_score_keeps_its_sum_infinite():
    def fn(q, k, bias):
        return guarded((q @ k.mT).float() + bias).isposinf()

    bias = torch.zeros_like(rand(48, 200))
    bias[3, 70] = math.inf
    check(fn, rand(48, 16).bfloat16(), rand(200, 16).bfloat16(), bias, products="generated")


def test_an_infinite_weight_keeps_its_product_infinite():
    def fn(q, k, v, bias):
        scores = (q @ k.mT).float() + bias
        return ((scores - scores.amax(-1, keepdim=True).nan_to_num(0, 0, 0)).exp().to(v.dtype) @ v).isinf()

    bias = torch.zeros_like(rand(48, 200))
    bias[3, 70] = math.inf
    check(fn, *(rand(n, 16).bfloat16() for n in (48, 200, 200)), bias, products="generated")


def variance(p, v):
    return (p * (v - (p * v).sum(-1, keepdim=True)) ** 2).sum(-1)


def covariance(p, v):
    return (p * (v - (p * v).sum(-1, keepdim=True)) * v.sin()).sum(-1)


def below_the_highest(p, v):
    return (p * (v - v.amax(-1, keepdim=True))).sum(-1)


def written_out(x):
    weights = (x - x.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


@pytest.mark.parametrize("statistic", [variance, covariance, below_the_highest])
@pytest.mark.parametrize("softmax", [partial(torch.softmax, dim=-1), written_out], ids=["called", "written out"])
def test_an_offset_of_the_weighted_values_costs_no_digits(softmax, statistic, monkeypatch):
    monkeypatch.setattr(sums, "LONGEST_HELD", 0)
    x, v = rand(64, 70), rand(64, 70) + 1e3
    found = tfuse.fuse(lambda x, v: statistic(softmax(x), v))(x, v)
    exact = statistic(softmax(x.double()), v.double())
    assert (found - exact).abs().max() <= 3 * (statistic(softmax(x), v) - exact).abs().max() + 1e-5


def test_over_a_long_row_an_infinite_value_meets_its_weight_of_0_and_a_masked_one_is_lost():
    x, v = rand(2, 40000), rand(2, 40000)
    x[0, 30000], v[0, 3] = 200, math.inf
    x[1, :30000], v[1, :30000] = -1e9, torch.finfo(v.dtype).min
    check(lambda x, v: (x.softmax(-1) * v).sum(-1), x, v)


@pytest.mark.parametrize("rows", [1, 48])
def test_masked_scores_as_a_factor_of_the_weights(rows):
    def fn(q, k, v):
        scores = (q @ k.mT).float().masked_fill(k[:, 0] > 8, torch.finfo(torch.bfloat16).min)
        return (scores.softmax(-1) * scores).to(v.dtype) @ v

    q, k, v = (rand(n, 16).bfloat16() for n in (rows, 2000, 2000))
    k[:1500, 0] = 9
    check(fn, q, k, v.abs(), products="generated")


def test_smoothed_labels_are_summed_without_a_loop():
    def fn(labels, size):
        return (0.25 + torch.where(torch.arange(size.size(0), device=labels.device) == labels[:, None], 2.0, 0)).sum(-1)

    labels = torch.tensor([3, -1, 49999, 50000], device=DEVICE)
    assert "tl.sum" not in check(fn, labels, rand(50000))[0].source
    check(fn, labels, rand(7), dynamic=True)
