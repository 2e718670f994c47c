"""Ops, and arguments of ops, that the OpInfo suite does not reach, and the faults that it found."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, ids, observe, param, rand

import tfuse


def transposed(x):
    return x.detach().mT.contiguous().mT.requires_grad_(x.requires_grad)


def test_foreach_ops_are_one_launch():
    def step(params, grads, squares):
        torch._foreach_mul_(squares, 0.99)
        torch._foreach_addcmul_(squares, grads, grads, 0.01)
        roots = torch._foreach_add(torch._foreach_sqrt(squares), [1e-3, 1e-2])
        torch._foreach_addcdiv_(params, torch._foreach_clamp_max(grads, 1.0), roots, -0.1)

    (plan,) = check(step, *([rand(5, 3).abs(), rand(7).abs()] for _ in range(3)))
    assert plan.launches == 1


@pytest.mark.parametrize("strides", [(2, 1), (0, 1), (12, 2)])
def test_an_allocation_with_gaps_or_overlap_keeps_its_strides(strides):
    compiled = torch.compile(lambda x: (x.new_empty_strided((5, 5), strides), x + 1), backend="tfuse", fullgraph=True)
    assert compiled(rand(3))[0].stride() == strides


def test_views_by_strides_fuse_with_their_producer():
    def fn(x):
        y = x.exp()
        return (
            y.as_strided((3, 2, 4), (1, 6, 0), 8) + y.diagonal(1).sum() + y.roll(-7, 1).unfold(1, 2, 2)[0, :, :, None]
        )

    (plan,) = check(fn, rand(4, 6))
    assert "no_op" not in [segment.kind for segment in plan.segments]


@pytest.mark.parametrize("view", [((2, 3), (1, 6), 7), ((2, 2), (7, 2), 1)], ids=["nested", "irregular"])
def test_as_strided_scatter(view):
    args = transposed(rand(6, 4)), rand(*view[0])
    check(lambda x, y: (x * 2).as_strided_scatter(y, *view), *args)
    check(lambda x, y: x.as_strided_scatter(y, *view[:2]), *args)


def test_a_widened_scatter_keeps_its_targets_layout():
    x, source = (transposed(rand(n, 5, dtype=torch.bfloat16)) for n in (10, 4))
    check(lambda x, index, source: x.scatter_add(0, index, source), x, transposed(ids(10, 4, 5)), source)


def test_a_scattered_extreme_keeps_a_nan_of_either_sign():
    x = torch.tensor([math.nan, -math.nan, 1.0, -1.0, -2.0], device=DEVICE)
    source = torch.tensor([3.0, -3.0, math.nan, -math.nan, -4.0, 5.0, 6.0], device=DEVICE)
    index = torch.tensor([0, 1, 2, 3, 4, 4, 2], device=DEVICE)
    check(lambda x, i, y: [x.scatter_reduce(0, i, y, how) for how in ("amax", "amin")], x, index, source)


@pytest.mark.parametrize("fn", [lambda x: F.pad(x, (1, 1, 1, 1), "reflect"), lambda x: F.glu(x, 1)], ids=["pad", "glu"])
def test_gradients_have_eagers_strides_where_tracing_gives_others(fn):
    x = rand(2, 4, 5, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    given = torch.ones_like(fn(x))
    (ours,), (eagers,) = (torch.autograd.grad(f(x), x, given) for f in (torch.compile(fn, backend="tfuse"), fn))
    assert ours.stride() == eagers.stride()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_batch_norms_gradient_is_laid_out_as_its_input(layout, dtype):
    x, given = rand(2, 8, 5, 9, dtype=dtype).contiguous(memory_format=layout), rand(2, 360, dtype=dtype)
    norm = torch.nn.BatchNorm2d(8).to(x)

    def fn(x):
        return norm(x).flatten(1) if layout == torch.channels_last else norm(x).permute(0, 2, 3, 1).flatten(1)

    x.requires_grad_()
    forms = torch.compile(fn, backend="tfuse"), fn
    (ours,), (eagers,) = (torch.autograd.grad(f(x), x, given) for f in forms)
    assert ours.stride() == eagers.stride()


def test_samples_of_a_permuted_grid_are_contiguous_under_symbolic_sizes():
    x, grid = rand(2, 3, 5, 7), rand(2, 4, 2, 6).permute(0, 3, 1, 2)
    sample = torch.compile(lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 0, False), backend="tfuse", dynamic=True)
    assert sample(x, grid).is_contiguous()


def test_results_have_eagers_strides_where_tracing_gives_others():
    def fn(x, column):
        scalar = column[0, 0, 0]
        return (
            torch.logical_or(column, x),
            x // scalar,
            x.copysign(scalar),
            F.channel_shuffle(x[None, None].permute(0, 3, 2, 1), 2),
        )

    check(fn, transposed(rand(4, 6)), rand(3, 1, 6))


def test_a_remainder_by_a_tiny_number():
    # With gaps, since eager's vectorized form on the CPU gives NaN here.
    check(torch.fmod, (rand(20) * 100)[::2], torch.full((10,), torch.finfo(torch.float32).tiny, device=DEVICE))


def test_the_soft_margin_gradient_does_not_cancel():
    check(F.soft_margin_loss, (param(3).detach() + 20).requires_grad_(), torch.ones(3, device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_special_functions_at_poles_and_far_out(dtype):
    def fn(x):
        return x.digamma(), torch.special.i0e(x), torch.special.i1e(x), *x.frexp()

    check(fn, torch.tensor([0.0, -0.0, -2.0, -2.25, 0.3, 1.5, 29.0, 31.0, -800.5, 1e30], dtype=dtype, device=DEVICE))


def test_distributions_drawn_by_inversion():
    def draw(x):
        draws = x.clone().exponential_(2), x.clone().geometric_(0.25), x.clone().log_normal_(1, 0.5).log()
        return *draws, x.clone().cauchy_(1, 2)

    with tfuse.record() as plans:
        exponential, geometric, normal, cauchy = torch.compile(draw, backend="tfuse")(rand(4096))
    assert not plans[0].fallbacks
    assert exponential.min() > 0
    found = [exponential.mean(), geometric.mean(), normal.mean(), normal.std(), (cauchy < 3).float().mean()]
    assert [value.item() for value in found] == pytest.approx([0.5, 4, 1, 0.5, 0.75], rel=0.07)


def test_a_decomposition_that_would_branch_on_data_leaves_its_op_whole():
    def fn(x, mask):
        kept = x[mask.nonzero()[:, 0]]
        return torch.searchsorted(kept[:, 0], x), torch.logical_or(kept.t(), kept.t() - 1)

    x, mask = torch.arange(12.0, device=DEVICE).view(4, 3), torch.tensor([True, False, True, True], device=DEVICE)
    check(fn, x, mask, fallbacks=["aten.nonzero.default", "aten.searchsorted.Tensor"])


@pytest.mark.long
def test_ranking_puts_nan_last_and_keeps_ties_in_order():
    def fn(x, experts):
        return x.sort(stable=True, descending=True), x.topk(2).values, experts.sort(stable=True), x.histc(4, -1, 2)

    x = rand(3, 8).round()
    x[0, 2] = x[0, 5] = math.nan
    check(fn, x, ids(4, 300))


@pytest.mark.long
def test_the_experts_that_a_router_picked_are_sorted_by_counting():
    def fn(scores):
        return scores[:, :6].topk(3).indices.reshape(-1).sort(stable=True)

    for plan in [*check(fn, rand(50, 8)), *check_fused(fn, (rand(50, 8),), (rand(64, 8),))]:
        assert "scan" in [segment.kind for segment in plan.segments]


def test_backward_decides_a_hinge_from_the_norms_that_forward_had():
    def fn(x, y):
        return (x.norm(dim=1) - y.norm(dim=1)).relu()

    x = param(64, 10, dtype=torch.bfloat16)
    y = (x * (1 + rand(64, 10) / 200)).bfloat16().detach().requires_grad_()
    got, exact = observe(tfuse.fuse(fn), (x, y)), observe(fn, (x, y), wide=True)
    torch.testing.assert_close(got["gradient 0"].double(), exact["gradient 0"], atol=0.02, rtol=0)
