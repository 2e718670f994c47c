"""A sum of exponentials that is written out takes one sweep over a long row."""

import math

import pytest
import torch
from harness import check, meta, rand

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
