import math

import pytest
import torch
import torch.nn.functional as F
from harness import check, check_fused, ids, kernels, param, rand

import tfuse

pytestmark = pytest.mark.usefixtures("any_device")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
def test_folds_over_any_axes(dims):
    check(lambda x: (x.sum(dims), x.amax(dims, keepdim=True), x.var(dims), x.logsumexp(dims)), param(5, 9, 43))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dim", [0, 1, None])
def test_positions_of_extremes_with_ties_and_nans(dim):
    x = ids(4, 37, 45).float()
    x[3, 40] = x[20, 7] = x[3, 44] = math.nan
    x[5] = -math.inf
    check(lambda x: (x.argmax(dim), x.argmin(dim), *(x.max(dim) if dim is not None else [x.max()])), x)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.float16, torch.float64])
def test_folds_of_each_kind_of_dtype(dtype):
    check(lambda x: (x.sum(1), x.amin(0), x.any(1), x.all(), x[:, :2].prod(1)), rand(11, 70, dtype=dtype))


@pytest.mark.sampled(2)
def test_statistics():
    def fn(x):
        return x.mean(1), *torch.std_mean(x, 0, correction=0), x.norm(dim=1), x.min(1).values, F.normalize(x)

    check(fn, param(7, 50))


def test_lanes_of_one_extent_that_share_a_dimension_stay_distinct():
    def schedule(segment):
        lanes = segment.schedule.reset()
        for axis in lanes.axes:
            lanes = lanes.parallelize(axis, "lane")
        return lanes

    (plan,) = check(lambda x, a, b: x * a.sum() + b.amax() * x, rand(16), rand(4), rand(4), schedule=schedule)
    assert plan.launches


def test_variance_far_from_zero():
    check(lambda x: (x.var(0), x.var(1)), rand(40, 70) + 1000)


def test_the_gradient_of_a_maximum_finds_it_in_bfloat16():
    a, b = param(9, 70, dtype=torch.bfloat16), param(9, 70, dtype=torch.bfloat16)
    torch.compile(lambda a, b: ((a + b) * a).amax(1), backend="tfuse")(a, b).sum().backward()
    assert b.grad.isfinite().all()
    assert (b.grad != 0).any(1).all()


NESTED = {
    "row_fold_inside_column_fold": lambda x: (x * x.sum(1, keepdim=True)).sum(0),
    "sum_along_the_other_axis": lambda x: x + x.sum(1),
    "rows_and_columns": lambda x: (x.amax(0), x.sum(1)),
    "whole_and_part": lambda x: x / x.abs().sum() - x.mean(0),
    "three_dependent_folds": lambda x: (x - x.mean(1, keepdim=True)).softmax(1).square().sum(1),
    "blocks_both_ways": lambda x: (x.view(36, 9, 4).amax(-1), x.t().reshape(36, 6, 6).amin(-1)),
    "fold_of_padding": lambda x: F.pad(x.exp().sum(1, keepdim=True), (2, 1, 1, 0)) + 1,
    "fold_of_a_broadcast": lambda x: x[:, :1].expand(-1, 50).sum(1) + x[0, :1].expand(36, 7).amax(),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", NESTED)
def test_folds_that_meet_in_one_kernel(name):
    check(NESTED[name], param(36, 36))


def batch_norm(x, w, b):
    mean, variance = torch.zeros_like(w), torch.ones_like(w)
    return F.batch_norm(x, mean, variance, w, b, training=True).relu(), mean, variance


NORMS = {
    "softmax": lambda x, w, b: (x * w + b).softmax(-1),
    "log_softmax_across_rows": lambda x, w, b: (x * w + b).log_softmax(0),
    "layer_norm": lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b),
    "rms_norm": lambda x, w, b: F.rms_norm(x, x.shape[-1:], w, 1e-5) + b,
    "group_norm": lambda x, w, b: F.silu(F.group_norm(x.transpose(1, 2), 4, w, b)),
    "instance_norm": lambda x, w, b: F.instance_norm(x.transpose(1, 2).contiguous(), weight=w, bias=b),
    "batch_norm": lambda x, w, b: batch_norm(x.transpose(1, 2), w, b),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
@pytest.mark.parametrize("name", NORMS)
def test_norms(name, dtype, dynamic):
    check(NORMS[name], param(2, 5, 40, dtype=dtype), param(40, dtype=dtype), param(40, dtype=dtype), dynamic=dynamic)


def divergence(x, y):
    p, q = (x / 2).log_softmax(-1), (y / 2).log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


WEIGHTED = {
    "entropy": lambda x, y: -(x.log_softmax(-1).exp() * x.log_softmax(-1)).sum(-1),
    "divergence": divergence,
    "expectation": lambda x, y: (x.softmax(-1) * y * (y - 1) / 3).sum(-1),
    "collision": lambda x, y: x.softmax(-1).square().sum(-1),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (20, 0), (3, 500)])
@pytest.mark.parametrize("name", WEIGHTED)
def test_sums_weighted_by_a_softmax(name, scale, offset):
    check(WEIGHTED[name], rand(6, 150) * scale + offset, rand(6, 150) * scale + offset * 1.01)


@pytest.mark.sampled(3)
def test_masked_logits_under_a_weighted_sum():
    x, y = rand(4, 150), rand(4, 150)
    x[0, :100], x[1, 70], x[2] = torch.finfo(x.dtype).min, -math.inf, -math.inf
    check(lambda x, y: [fn(x, y) for fn in WEIGHTED.values()], x, y)


def test_softmax_of_infinities():
    x = rand(5, 70)
    x[0], x[1, 1:], x[2, 50], x[3, :69] = -math.inf, -math.inf, math.inf, torch.finfo(x.dtype).min
    check(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)), x)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1}])
def test_cross_entropy(options):
    def fn(x, labels, weight):
        return F.cross_entropy(x, labels, **options), F.cross_entropy(x * 2, labels, weight, **options)

    labels = ids(53, 9)
    labels[4] = -100
    check(fn, param(9, 53), labels, rand(53).abs())


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dim", [0, 1])
def test_scans(dim):
    def fn(x, y):
        return x.cumsum(dim), (y > 0).cumsum(dim), (y / 9 + 1).cumprod(dim), y.logcumsumexp(dim), *y.round().cummax(dim)

    check(fn, param(37, 45), rand(37, 45))


def test_scans_that_are_read_out_of_order():
    check(
        lambda x: (x.cumsum(1).flip(1) + 1, x.flatten().cumsum(0).view(9, -1) * 2, x.cumsum(0)[-1].exp()), rand(6, 45)
    )


@pytest.mark.sampled(2)
def test_one_trace_serves_rows_of_any_length():
    sizes = [(3, 2), (2, 9), (5, 64), (4, 100), (70, 3), (2, 700)]
    check_fused(lambda x, w: F.layer_norm(x, x.shape[-1:], w).softmax(-1), *[(param(m, n), param(n)) for m, n in sizes])


@pytest.mark.sampled(2)
def test_folds_over_nothing():
    calls = [(rand(4, n),) for n in (9, 3, 2, 0)]
    check_fused(lambda x: (x[:, 3:].sum(1), x[:, 3:].mean(1), x[:, 3:] + 1, x[:, 3:].prod(1)), *calls)


@pytest.mark.sampled(3)
def test_results_are_the_same_bits_every_time():
    x, fn = rand(90, 40), torch.compile(lambda x: (x.sum(0), x.sum()), backend="tfuse")
    assert all(torch.equal(a, b) for _ in range(3) for a, b in zip(fn(x), fn(x), strict=True))


def test_the_tiny_device_loops_and_splits(request):
    (plan,) = check(lambda x: x.sum(), rand(5000))
    roles = set(kernels(plan)[0].schedule.roles.values())
    if request.node.callspec.params["any_device"] == "tiny":
        assert plan.launches == 2
        assert roles == {"grid", "loop", "lane"}
    else:
        assert plan.launches == 1


def test_a_reduction_is_not_rounded_between_kernels(any_device):
    a = rand(40, dtype=torch.bfloat16) + 4
    b = torch.cat([a, a[:1] * 0 + 0.25])
    assert tfuse.fuse(lambda a, b: b.sum() - a.sum())(a, b) == 0.25
