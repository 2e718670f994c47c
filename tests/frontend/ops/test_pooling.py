"""Pooling, interpolation and padding. The OpInfo suite covers their arguments; these cover each path and the plans."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, kernels, meta, param, rand

import tfuse


def channels_last(x):
    return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)


CASES = {
    "average_written_out": lambda x: F.avg_pool2d(x, (3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False),
    "average_of_large_windows": lambda x: F.avg_pool2d(x, (1, 29), 1, (0, 14)),
    "adaptive_average": lambda x: F.adaptive_avg_pool2d(x, (6, 3)),
    "nearest": lambda x: F.interpolate(x, scale_factor=(2, 1.7)),
    "bilinear": lambda x: F.interpolate(x, (6, 11), mode="bilinear"),
    "replicate": lambda x: F.pad(x, (2, -1, 0, 1), mode="replicate"),
    "reflect": lambda x: F.pad(x, (3, 2, 0, 0), mode="reflect"),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_matches_eager_with_no_atomics(name):
    # On CUDA, eager's gradient of an average in channels-last ignores the padding, so it is no reference.
    x = param(1, 2, 6, 7)
    plans = check(CASES[name], x if name.startswith("average") and DEVICE == "cuda" else channels_last(x))
    assert not any("atomic" in plan.source for plan in plans)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.max_pool2d(x, (3, 2), 2, 1, return_indices=True),
        lambda x: F.max_pool2d(x, (5, 6), 3, 2, ceil_mode=True, return_indices=True),
    ],
    ids=["written_out", "folded"],
)
def test_a_maximum_picks_eagers_position_among_ties_nans_and_padding(fn):
    x = rand(1, 3, 6, 7).round()
    x[0, 1] = -math.inf
    x[0, 2, ::2, 1:3] = math.nan
    check(fn, x.requires_grad_())


def test_max_pooling_saves_only_short_offsets():
    x = channels_last(meta(64, 64, 112, 112, grad=True))
    forward, backward = tfuse.explain(lambda x: F.max_pool2d(x, 3, 2, 1), x).plans
    for plan in (forward, backward):
        (kernel,) = kernels(plan)
        compiled = kernel.compile("sm_90")
        # The input or its gradient, and a quarter as many results and offsets.
        assert kernel.bytes <= 1.51 * x.nbytes
        assert (compiled.load_widths, compiled.spills) == ((16,), 0)


def test_interpolation_is_traced_as_usual_afterwards():
    graphs = []

    def remember(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    def fn(x):
        return F.interpolate(x, scale_factor=2.0)

    tfuse.explain(fn, meta(1, 2, 3, 3))
    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=remember)
    torch.compile(fn, backend=backend)(torch.ones(1, 2, 3, 3, device=DEVICE))
    assert graphs
    assert "tfuse" not in graphs[0]


def test_backward_is_given_a_size_that_a_traced_float_decided():
    def fn(x, factor):
        return F.interpolate(x, scale_factor=factor, recompute_scale_factor=True)

    check(fn, param(1, 1, 4), 1.7, dynamic=True)


def test_a_constant_that_tracing_folds():
    def fn(x):
        one = torch.tensor([[[1.5]]], device=x.device)
        return x + F.max_pool2d(one, 1) + F.interpolate(one, scale_factor=2.0)

    check(fn, rand(2))
