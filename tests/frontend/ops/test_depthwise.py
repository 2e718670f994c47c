"""Convolutions of each channel by itself, over a small window."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, kernels, meta, param, rand

import tfuse


def has_a_call(plans):
    return any(segment.kind == "library" for plan in plans for segment in plan.segments)


def causal(x, w, b):
    return F.silu(F.conv1d(x.mT, w, b, padding=3, groups=6)[..., : x.shape[1]]).mT


def test_a_short_convolution_is_fused_with_its_activation():
    plans = check(causal, param(2, 9, 6), param(6, 1, 4), param(6))
    assert not has_a_call(plans)
    assert plans[0].launches == 1


@pytest.mark.long
def test_symbolic_sizes():
    calls = [(param(2, n, 6), param(6, 1, 4), param(6)) for n in (9, 2, 1)]
    assert not has_a_call(check_fused(causal, *calls))


def test_a_symbolic_length_that_is_little_more_than_the_window():
    check_fused(lambda x, w: F.conv1d(x, w, dilation=27, groups=4).relu(), (rand(2, 4, 60), rand(4, 1, 3)))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("shape", "window", "settings", "layout", "dtype"),
    [
        ((7, 8), (2, 2), {"stride": (2, 3), "padding": (1, 0)}, torch.channels_last, torch.float32),
        ((11,), (3,), {"stride": 2, "dilation": 3, "padding": 8}, torch.contiguous_format, torch.float32),
        ((10,), (1,), {"stride": 4}, torch.contiguous_format, torch.float64),
        ((9,), (4,), {"padding": "same"}, torch.contiguous_format, torch.bfloat16),
        ((6, 7), (3, 3), {"padding": 1, "stride": 2}, torch.contiguous_format, torch.float32),
        ((5, 5), (3, 3), {"padding": 1}, torch.channels_last, torch.float16),
        ((8, 7), (5, 5), {"padding": 2}, torch.channels_last, torch.bfloat16),
        ((8, 8), (5, 5), {"padding": 2, "stride": 2}, torch.channels_last, torch.float32),
        (
            (9, 12),
            (3, 4),
            {"padding": (0, 4), "stride": (1, 3), "dilation": (2, 1)},
            torch.channels_last,
            torch.float32,
        ),
        ((4, 4, 4), (3, 3, 3), {"padding": 1}, torch.channels_last_3d, torch.float32),
        ((4, 3, 5), (2, 1, 2), {"dilation": (2, 1, 1)}, torch.channels_last_3d, torch.float32),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_steps_padding_and_dilation(shape, window, settings, layout, dtype):
    def fn(x, w):
        return getattr(F, f"conv{len(shape)}d")(x, w, groups=3, **settings)

    x = rand(2, 3, *shape, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    assert not has_a_call(check(fn, x, param(3, 1, *window, dtype=dtype), products="generated"))


@pytest.mark.parametrize("weight", [(3, 1, 11), (6, 1, 2)], ids=["a long window", "two results a channel"])
def test_others_are_left_to_the_library(weight):
    assert has_a_call(check(lambda x, w: F.conv1d(x, w, groups=3), rand(2, 3, 16), rand(*weight)))


def test_an_infinite_weight_reaches_only_the_inputs_that_it_met():
    w = rand(4, 1, 2)
    w[0, 0, 0] = torch.inf
    check(lambda x, w: F.conv1d(x, w, groups=4, stride=2), param(1, 4, 6), w)


def test_an_infinite_gradient_reaches_only_the_inputs_that_it_met():
    scale = torch.ones(1, 4, 3, device=DEVICE).index_fill(2, torch.tensor(1, device=DEVICE), torch.inf)
    check(lambda x, w: F.conv1d(x, w, groups=4, stride=2, padding=1) * scale, param(1, 4, 6), rand(4, 1, 3))


def tap_by_tap(x, w, step):
    """With a padding of 1, which is never multiplied."""
    size = x.shape[-1]
    met = [[(at + tap - 1, tap) for tap in range(3) if 0 <= at + tap - 1 < size] for at in range(0, size, step)]
    sums = [sum(x[..., i, j] * w[:, 0, a, b] for i, a in rows for j, b in columns) for rows in met for columns in met]
    return torch.stack(sums, -1).unflatten(-1, (len(met), len(met)))


@pytest.mark.parametrize(("step", "layout"), [(1, torch.contiguous_format), (2, torch.channels_last)])
def test_padding_makes_no_nan_of_an_infinite_weight_or_gradient(step, layout):
    x, w = rand(1, 2, 4, 4).contiguous(memory_format=layout).requires_grad_(), rand(2, 1, 3, 3)
    w[0, 0, 0, 0] = torch.inf
    w.requires_grad_()
    compiled = torch.compile(lambda x, w: F.conv2d(x, w, None, step, 1, groups=2), backend="tfuse")
    ours, expected = compiled(x, w), tap_by_tap(x, w, step)
    given = rand(*ours.shape)
    given[0, 1, 0, 0] = torch.inf
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(own, (x, w), given) for own in (ours, expected)))


def test_a_sum_of_windows_is_not_chained_into_their_maximum():
    check(lambda x, w: F.conv2d(x, w, padding=1, groups=3).amax(2), rand(2, 3, 4, 5), rand(3, 1, 3, 3))


def test_neighbouring_windows_share_their_loads():
    x = meta(64, 56, 56, 96).permute(0, 3, 1, 2)
    (plan,) = tfuse.explain(lambda x, w: F.conv2d(x, w, padding=3, groups=96), x, meta(96, 1, 7, 7)).plans
    source = kernels(plan)[-1].source
    assert source.count("tl.store(") == 8
    assert source.count("tl.load(in_x") == 8 + 6


def test_the_library_keeps_only_the_gradient_of_a_long_windows_weights():
    x = rand(2, 4, 4, 8).permute(0, 3, 1, 2).requires_grad_()
    forward, backward = check(lambda x, w: F.conv2d(x, w, padding=2, groups=8), x, param(8, 1, 5, 5))
    assert not has_a_call([forward])
    assert (
        sorted(segment.kind for segment in backward.segments if "convolution_backward" in segment.ops)[0] == "library"
    )
    assert kernels(backward)


def test_mixed_dtypes_raise_as_in_eager():
    compiled = torch.compile(lambda x, w: F.conv1d(x, w, groups=4), backend="tfuse")
    with pytest.raises(RuntimeError, match="type"):
        compiled(rand(2, 4, 5), rand(4, 1, 2, dtype=torch.bfloat16))
