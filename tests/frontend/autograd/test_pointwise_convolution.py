"""Convolutions with one tap."""

import pytest
import torch
import torch.nn.functional as F
from harness import GENERATED, check, meta, param, rand

import tfuse

BF16 = torch.bfloat16


def last(x):
    return x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()


def block(x, w, b, u):
    return F.conv2d(F.batch_norm(F.conv2d(x, w), None, None, training=True).tanh(), u, b).sin()


def convolutions(plans):
    calls = (segment for plan in plans for segment in plan.segments if segment.kind == "library")
    return [segment for segment in calls if "convolution" in str(segment._step.call.attr.target)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("options", [{}, GENERATED], ids=["auto", "generated"])
@pytest.mark.parametrize("sizes", [(5, 4), (1, 1)])
def test_they_are_products_in_both_passes(sizes, options):
    w, u = last(rand(16, 8, 1, 1, dtype=BF16)), param(8, 16, 1, 1, dtype=BF16)
    plans = check(block, last(rand(6, 8, *sizes, dtype=BF16)), w, param(8, dtype=BF16), u, **options)
    assert not convolutions(plans)


def test_a_batch_may_be_symbolic():
    w = torch.nn.Parameter(rand(16, 8, 1, 1, dtype=BF16), requires_grad=False)

    def fn(x):
        return F.conv2d(x, w.to(x.dtype)).sin()

    assert not convolutions(check(fn, last(rand(3, 8, 5, 4, dtype=BF16)), dynamic=True))


@pytest.mark.parametrize(
    ("dtype", "settings"), [(torch.float32, {}), (BF16, {"stride": 2}), (BF16, {"padding": 1})], ids=str
)
def test_others_stay_convolutions(dtype, settings):
    x, w = last(rand(2, 8, 4, 4, dtype=dtype)), param(8, 8, 1, 1, dtype=dtype)
    assert convolutions(check(lambda x, w: F.conv2d(x, w, **settings), x, w))


def test_a_batch_norms_statistics_share_the_products_kernel():
    def normed(x, w):
        return F.batch_norm(F.conv2d(x, w), None, None, training=True)

    (plan,) = tfuse.explain(normed, meta(128, 56, 56, 64).permute(0, 3, 1, 2), meta(256, 64, 1, 1)).plans
    first = next(segment for segment in plan.segments if segment.launches)
    assert first.kind == "product"
    assert any("batch_norm" in op for op in first.ops)
    assert first.compile("sm_90").spills < 128


@pytest.mark.filterwarnings("error:.*recipe")
def test_a_printed_recipe_holds():
    def normed(x, w):
        return F.batch_norm(F.conv2d(x, w), None, None, training=True)

    args = meta(128, 56, 56, 64).permute(0, 3, 1, 2), meta(256, 64, 1, 1)
    (plan,) = tfuse.explain(normed, *args).plans
    assert tfuse.explain(normed, *args, recipe=eval(plan.recipe)).plans[0].source == plan.source
