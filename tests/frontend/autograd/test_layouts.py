"""Convolutions get channels-last tensors, and all that a user can see keeps eager's strides."""

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_fused, meta, param

import tfuse
from tfuse.frontend.autograd import layouts
from tfuse.graph.node import Call


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(layouts, "LEAST_BYTES", 0)
    # For so few channels cuDNN takes TF32 only in channels-last, and eager's error would then be no measure.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(layouts, "_is_on_tensor_cores", lambda dtype: True)


def conv(x, w):
    return F.conv2d(x, w, padding=1)


def residual(x, w):
    h = F.batch_norm(conv(x, w), None, None, training=True).relu()
    return F.max_pool2d(conv(h, w) + h, 2)


def viewed(x, w):
    h = conv(x, w).tanh()
    return h, h[:, 1:], h.view(2, -1).sum(1), conv(h, w).flatten(1), h.as_strided((3, 3), (7, 1))


def updated(x, w):
    h = conv(x * 1, w).mul_(2)
    h[:, 0] = 1
    return conv(h, w).relu_()


PROGRAMS = {
    "residual": residual,
    "viewed": viewed,
    "updated": updated,
    "transposed": lambda x, w: F.conv_transpose2d(x.sin(), w, w[:, 0, 0, 0], stride=2).sigmoid(),
    "joined": lambda x, w: conv(torch.cat(conv(x, w).chunk(2, 1)[::-1], 1), w).mean((2, 3)),
    "normed": lambda x, w: conv(F.interpolate(F.silu(F.group_norm(conv(x, w), 2)), scale_factor=2), w),
    "permuted": lambda x, w: conv(
        F.layer_norm(conv(x, w).permute(0, 2, 3, 1), [4]).permute(0, 3, 1, 2).contiguous(), w
    ),
    "pooled": lambda x, w: conv(F.avg_pool2d(F.pad(conv(x, w), (1, 1, 1, 1), "reflect"), 2), w).softmax(1),
    "gated": lambda x, w: (h := conv(x, w)) * F.conv2d(h.mean((2, 3), keepdim=True), w[..., :1, :1]).sigmoid(),
    "shuffled": lambda x, w: F.pixel_shuffle(F.conv2d(conv(x, w), w[:, :1], groups=4), 2),
}


def images(plans):
    """The strides of each convolution's first operand."""
    calls = [step.call for plan in plans for step in plan._program.cut if step.call]
    own = [(call, call.attr_as(Call).args[0]) for call in calls if "convolution" in str(call.attr_as(Call).target)]
    return [first.view[1] if first.view else call.args[first.position].layout for call, first in own]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients_are_eagers(name):
    plans = check(PROGRAMS[name], param(2, 4, 6, 4), param(4, 4, 3, 3))
    assert {strides[1] for strides in images(plans)} == {1}


@pytest.mark.long
def test_symbolic_sizes():
    plans = check_fused(residual, *((param(n, 4, 2 * n, 4), param(4, 4, 3, 3)) for n in (2, 3)))
    assert {strides[1] for strides in images(plans)} == {1}


def test_the_kernels_between_convolutions_move_no_more_than_in_channels_last():
    def deep(x, w):
        for _ in range(4):
            x = x + conv(x, w).relu()
        return x.mean((2, 3))

    x, w = meta(64, 64, 56, 56), meta(64, 64, 3, 3)
    plain, last = (
        sum(own.bytes for own in tfuse.explain(deep, x.to(memory_format=layout), w).plans[0].segments if own.launches)
        for layout in (torch.contiguous_format, torch.channels_last)
    )
    assert plain <= last + 2.1 * x.nbytes


def test_an_input_that_is_updated_before_backward_raises_as_in_eager():
    x, w = param(2, 4, 6, 4), param(4, 4, 3, 3)
    result = torch.compile(conv, backend="tfuse")(x, w)
    w.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    "options", [{"recipe": tfuse.Recipe(format=1)}, {"eager_rounding": True}, {"memory_limit": 1e9}]
)
def test_these_keep_eagers_layouts(options):
    plans = check(conv, param(2, 4, 6, 4), param(4, 4, 3, 3), **options)
    assert {strides[1] for strides in images(plans)} == {24}
