"""Where an op changes its formula at a number, each element takes the side that eager takes on its device."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, observe

LIMITS = 0.3, 0.7  # In bfloat16, one rounds up and the other down.
HINGES = {
    "threshold": lambda x, limit: F.threshold(x, limit, 5.0),
    "hardtanh": lambda x, limit: F.hardtanh(x, limit, 2) + F.hardtanh(x, -2, limit),
    "hardshrink": F.hardshrink,
    "remainder": lambda x, limit: x % limit,
    "fmod": lambda x, limit: x.fmod(limit),
}


def assert_same(fn, *args):
    torch.testing.assert_close(observe(torch.compile(fn, backend="tfuse"), args), observe(fn, args), equal_nan=True)


@pytest.mark.parametrize("name", HINGES)
def test_a_limit_is_rounded_just_where_eager_rounds_it(name):
    x = torch.tensor([*LIMITS, 0.6, 1.4], dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    assert_same(lambda x: [HINGES[name](x, limit) for limit in LIMITS], x)


@pytest.mark.parametrize("fn", [lambda x: x.logit(0.1), lambda x: F.smooth_l1_loss(x, x.detach() * 0.5, beta=0.25)])
def test_a_nan_reaches_the_gradient(fn):
    x = torch.tensor([torch.nan, 0.05, 0.4, 2], device=DEVICE, requires_grad=True)
    actual, expected = (observe(run, [x])["gradient 0"] for run in (torch.compile(fn, backend="tfuse"), fn))
    assert actual[0].isnan()
    torch.testing.assert_close(actual[1:], expected[1:])


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("length", "stable"), [(8, False), (8, True), (40, False), (200, False)])
@pytest.mark.parametrize("descending", [False, True])
def test_a_nan_with_its_sign_set_is_sorted_as_on_its_device(length, stable, descending):
    x = torch.randn(length)
    x[2], x[5], x[6] = -torch.nan, torch.nan, -torch.inf
    assert_same(lambda x: x.sort(stable=stable, descending=descending).values, x.to(DEVICE))
