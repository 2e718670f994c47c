"""Faults that random programs found, each cut down to what it needs."""

import re
from contextlib import nullcontext

import pytest
import sympy
import torch
from harness import DEVICE, check, check_fused, compile_for_the_gpu, ids, param, rand

import tfuse
from tfuse.runtime.launchable import Launchable
from tfuse.runtime.support import execute
from tfuse.triton_gen.torch_sympy import python


def instructions(plan):
    (kernel,) = (value for value in execute(plan.segments[0].source).values() if isinstance(value, Launchable))
    return kernel.compile(90).ptx


@pytest.mark.parametrize("view", [lambda x: x[:, None].expand(-1, 3, -1), lambda x: x.unfold(1, 3, 1)])
def test_the_gradient_of_an_output_that_overlaps_itself(view):
    check(lambda x: view(x * 2), param(4, 5))


@pytest.mark.parametrize("fn", [lambda x, w: x.chunk(3, 0)[-1] * w, lambda x, w: x.detach().flatten().sin() * w])
def test_backward_is_given_sizes_that_its_tensors_do_not_determine(fn):
    check_fused(fn, (param(5, 4), param()), (param(8, 3), param()))


def test_two_merged_axes_of_one_element_keep_the_mask_of_either():
    def schedule(segment):
        own = segment.schedule.reset()
        if "j" in own.axes and "index_add" in segment.ops:
            return own.peel("j").merge("i", "j.edge").split("i*j.edge", 8).parallelize("i*j.edge.inner", "lane")

    check(lambda x, i, y: x.index_add_(0, i, y), rand(2, 13), ids(2, 1), rand(1, 13), schedule=schedule)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("dim", [0, 1])
def test_masked_logits_weigh_nothing(mask, dim, any_device):
    def fn(x, y, both):
        weights = x.softmax(dim)
        return [(weights * u).sum(dim) for u in (y.log_softmax(dim), both.log_softmax(dim), both)]

    x, y, both = (rand(100, 2) if dim == 0 else rand(2, 100) for _ in range(3))
    for masked, count in ((x, 70), (both, 50)):
        masked.narrow(dim, 0, count).fill_(mask)
    y -= 3
    both -= 3
    check(fn, x, y, both)


def test_a_scatter_into_an_expanded_tensor_keeps_its_order():
    check(lambda x: x.expand(3, -1, -1).select_scatter(x * 2, 0, 1), rand(4, 5).t())


SCATTERS = {
    "select": lambda x: x.select_scatter(x[:, 0] * 2, 1, -1),
    "slice": lambda x: x.slice_scatter(x[:1] * 2, 0, 0, 1),
    "diagonal": lambda x: x.diagonal_scatter(x.diagonal() * 2),
    "as_strided": lambda x: x.as_strided_scatter(x[0, 0] * 2, x.shape[2:], (1,), 1),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scatter", SCATTERS.values(), ids=SCATTERS)
def test_a_scatter_into_an_expanded_tensor_has_memory_of_its_own(scatter):
    def update_a_part(x):
        y = scatter(x.expand(3, -1, -1))
        y[1] += 1
        return y

    check(update_a_part, rand(2, 4))
    check_fused(lambda x: scatter(x.expand(3, -1, -1)).neg_().view(-1), (rand(2, 4),), (rand(5, 7),))


def test_unrolled_additions_that_are_alike_all_count():
    def fn(x, index, source):
        return x.index_add(0, index.expand(3), source.expand(3, -1))

    def unrolled(segment):
        own = segment.schedule.reset()
        return own.parallelize("i", "unroll") if own.axes["i"] == 3 else None

    check(fn, rand(5, 4), ids(5, 1), rand(1, 4), schedule=unrolled)


def test_an_index_into_a_view_of_one_element_is_checked():
    def fn(x, index):
        return x.unsqueeze(0).index_fill_(0, index, 1)

    (plan,) = check(fn, rand(12), ids(1, 5))
    assert "device_assert" in plan.source


def test_the_variance_of_an_infinity_is_nan_wherever_it_lies():
    x = rand(6, 6).masked_fill(torch.eye(6, dtype=torch.bool, device=DEVICE), torch.inf)
    check(lambda x: x.var(1), x, schedule=lambda segment: segment.schedule.reset())


def test_integers_are_cropped_with_any_value_but_not_padded_with_infinity():
    check(lambda x: torch.nn.functional.pad(x, (-1, 0), value=-torch.inf), ids(9, 3, 4))
    with pytest.raises(RuntimeError, match="without overflow"):
        tfuse.fuse(lambda x: torch.nn.functional.pad(x, (1, 0), value=-torch.inf))(ids(9, 3, 4))


def test_a_view_of_an_updated_input_with_gaps_has_its_strides():
    def fn(x):
        column = x[:, 0].zero_()
        x.neg_()
        return column.chunk(4)[-1]

    x = rand(7, 16)[1:, ::2]
    actual, expected = tfuse.fuse(fn)(x), fn(x)
    assert (actual.data_ptr(), actual.stride()) == (expected.data_ptr(), expected.stride())


def test_an_infinite_factor_meets_each_weight_of_a_softmax():
    logits, factor = (torch.tensor(rows, device=DEVICE) for rows in ([[0, -torch.inf], [0, 1]], [[torch.inf]] * 2))
    check(lambda x, factor: (x.softmax(1) * factor).sum(1), logits, factor)


def test_a_roll_has_eagers_strides():
    check(lambda x: x.roll(-1, 1), rand(2, 4, 5, 3).permute(0, 3, 1, 2))


def test_a_scatter_into_overlapping_windows_is_left_to_pytorch():
    def fn(x):
        return x.unfold(0, 4, 1).select_scatter(x[:3] * 2, 1, -1)

    check(fn, rand(6), fallbacks=["aten.select_scatter.default"])


def test_subnormal_numbers_are_not_taken_for_zero():
    def fn(x):
        return x.abs().log(), x.floor(), x.abs().sqrt() * 1e20, x.abs().rsqrt() / 1e20

    (plan,) = check(fn, rand(64) * 1e-40)
    # The interpreter never flushes, so without a GPU only the instructions can tell.
    assert not re.findall(r"\b(?:cvt|fma|r?sqrt)[\w.]*\.ftz", instructions(plan))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("elements", [1, 2, 4, 8])
def test_a_cast_to_float8_with_few_elements_a_thread(dtype, elements):
    def schedule(segment):
        return segment.schedule.reset().parallelize("i", "lane").warps(4)

    x, cast = (
        rand(128 * elements) * 30,
        torch.compile(lambda x: x.to(dtype), backend="tfuse", options={"schedule": schedule}),
    )
    with tfuse.record() as plans:
        assert torch.equal(cast(x).view(torch.uint8), x.to(dtype).view(torch.uint8))
    # ptxas 12 folds such a move into the conversion, even if the other half is computed from the conversion's result.
    ptx = instructions(*plans)
    pairs = set(re.findall(r"cvt\.rn\.satfinite\S+\s+(%rs\d+)", ptx))
    upper_bytes = {upper for upper, pair in re.findall(r"shr\.u16\s+(%rs\d+), (%rs\d+)", ptx) if pair in pairs}
    assert pairs
    assert not upper_bytes & set(re.findall(r"mov\.b32\s+%r\d+, \{%rs\d+, (%rs\d+)", ptx))


@pytest.mark.parametrize("descending", [False, True])
def test_a_nan_of_either_sign_sorts_as_on_its_device(descending):
    def fn(x):
        return x.sort(descending=descending, stable=True).indices

    x = torch.tensor([[1, -torch.nan, -torch.inf, torch.nan, torch.inf]], dtype=torch.float64)
    assert x.signbit()[0, 1]
    assert torch.equal(torch.compile(fn, backend="tfuse")(x.to(DEVICE)), fn(x.to(DEVICE)))


def test_a_detached_view_of_a_result_does_not_require_grad():
    def fn(x):
        y = x.cumsum(0)
        return y[1:], y.detach()[:, -1]

    assert [result.requires_grad for result in tfuse.fuse(fn)(param(4, 4))] == [True, False]


def test_an_extent_whose_floor_is_known_to_be_exact_stays_an_int():
    n = sympy.Symbol("n", integer=True, nonnegative=True)
    extent = 3 * sympy.Max(1, sympy.floor(sympy.Max(0, sympy.Min(30, 4 * n - 16 * (n // 4))) / 2))
    values = [eval(python(extent), {"n": value}) for value in range(9)]
    assert values == [extent.subs(n, value) for value in range(9)]
    assert set(map(type, values)) == {int}


@pytest.mark.parametrize("compiler", [tfuse.fuse, torch.compile(backend="tfuse")])
def test_an_update_at_a_storage_offset_counts_from_the_storage(compiler):
    def fn(x):
        x.as_strided((2,), (1,), 4).mul_(2)

    compiled = compiler(fn)
    for start in (0, 2):
        ours, theirs = torch.arange(10.0, device=DEVICE), torch.arange(10.0, device=DEVICE)
        compiled(ours[start : start + 8])
        fn(theirs[start : start + 8])
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x: x.sum(-1, True).cumsum(1) * x, (64, 16, 8)),
        (lambda x: x[:, :, :1].cumsum(1) * x, (2, 9, 6)),
        (lambda x: (v := x.cummax(1).values).select_scatter(v[:, :, 0] * 2, 2, -1), (2, 9, 6)),
        (lambda x: x[:, :, :2].cumsum(1).sum(-1, True) * x, (8, 16, 256)),
        (lambda x: x[:, :, :2].cumsum(2).amax(-1, True) * x, (8, 16, 256)),
    ],
)
def test_a_scan_beside_a_wider_tile_compiles(fn, shape):
    (plan,) = check(fn, rand(*shape))
    assert plan.launches == 1


def test_an_infinite_gradient_of_a_layer_norm_follows_the_formula():
    x = torch.tensor([[3.0, -1.0, 0.0, 2.0]], device=DEVICE, requires_grad=True)
    result = tfuse.fuse(lambda x: torch.layer_norm(x, (4,)))(x)
    (gradient,) = torch.autograd.grad(result, x, torch.tensor([[torch.inf, 0, 0, 0]], device=DEVICE))
    assert gradient.isnan().tolist() == [[True, True, True, False]]
    assert gradient[0, 3] == -torch.inf


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize(
    "divide", [torch.remainder, torch.fmod, torch.floor_divide, lambda a, b: a.div(b, rounding_mode="trunc")]
)
def test_an_integer_divided_by_a_constant_zero_compiles(divide, dtype):
    fused = tfuse.fuse(lambda x: x + divide(torch.zeros_like(x), torch.zeros_like(x)))
    as_eager = pytest.raises(RuntimeError, match="ZeroDivisionError") if DEVICE == "cpu" else nullcontext()
    with tfuse.record() as plans, as_eager:
        assert fused(torch.ones(5, dtype=dtype, device=DEVICE)).dtype == dtype
    assert not plans[0].fallbacks
    compile_for_the_gpu(plans)


def test_the_gradient_of_a_product_with_an_empty_vector():
    check(lambda matrix, vector: (matrix @ vector).sin(), param(4, 0), param(0))


def test_a_product_that_ignores_a_computed_addend():
    def fn(x, a, b):
        return torch.addmm(x.sum(0).cummin(0).indices.to(a.dtype), a, b, beta=0, alpha=-1)

    check(fn, rand(31, 15), rand(37, 31, dtype=torch.float16), rand(31, 15, dtype=torch.float16), products="generated")
