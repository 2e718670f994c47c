"""Faults that other compilers have had around products, attention, control flow and their neighbours."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, GENERATED, check, ids, param, rand
from torch.nn.functional import scaled_dot_product_attention as attend

import tfuse
from tfuse.frontend.autograd import alignment


def whole(*shape, dtype, most=2):
    """Sums of their products are exact in any order."""
    return ids(most + 1, *shape, low=-most).to(dtype)


either_form = pytest.mark.parametrize("options", [{}, GENERATED], ids=["library", "generated"])
# Of these only bfloat16 goes to tensor cores.
each_form = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        pytest.param(torch.float32, {}, id="library"),
        pytest.param(torch.float32, GENERATED, id="generated", marks=pytest.mark.long),
        pytest.param(torch.bfloat16, GENERATED, id="dots", marks=pytest.mark.long),
    ],
)


def test_a_foreach_update_may_read_its_target_elsewhere():
    def fn(square, counts):
        torch._foreach_sub_([square, counts], [square.mT.clone(), counts.flip(0)], alpha=3)
        torch._foreach_lerp_([square], [square.roll(2, 1)], [0.125])
        return torch._foreach_pow(1.5, [square]), torch._foreach_add([counts], [counts * counts], alpha=-1)

    check(fn, rand(4, 4), ids(9, 6))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
@pytest.mark.parametrize("own", [False, True])
def test_the_total_of_a_mean_by_index_wraps_around(dtype, own):
    def fn(base, slots, values):
        return base.scatter_reduce(0, slots, values, "mean", include_self=own)

    values = (torch.iinfo(dtype).max - ids(40, 9)).to(dtype)
    check(fn, values[:4].clone(), torch.arange(9, device=DEVICE) % 3, values)


@pytest.mark.parametrize("counts_padding", [False, True])
def test_an_overhanging_window_averages_fewer_elements(counts_padding):
    check(lambda x: F.avg_pool2d(x, (3, 4), (3, 3), (1, 1), True, counts_padding), param(2, 1, 8, 9))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_antialiased_resize_to_the_same_size_is_a_copy_on_the_cpu_alone(mode):
    check(lambda x: F.interpolate(x, scale_factor=1.15, mode=mode, antialias=True), rand(1, 2, 5, 4))


@pytest.mark.parametrize(
    ("mode", "factors"), [("nearest", (1.2, 2.2)), ("bilinear", (1.5, 1.2)), ("bicubic", (1.2, 1.2))]
)
def test_a_factor_that_some_kernels_ignore_is_left_to_them(mode, factors):
    left = ["tfuse.interpolate.default", "tfuse.interpolate_backward.default"]
    check(lambda x: F.interpolate(x, scale_factor=factors, mode=mode), param(1, 2, 4, 4), fallbacks=left)


def test_a_loop_gives_a_captured_tensor_its_gradient():
    def fn(count, x, gain):
        return torch.while_loop(lambda n, _: n > 0, lambda n, h: (n - 1, (h * gain).sin()), (count, x.mT + 1))[1].sum()

    args = torch.tensor(2, device=DEVICE), param(2, 5), param(2)
    actual = torch.compile(fn, backend="tfuse", fullgraph=True)(*args)
    expected = (((args[1].mT + 1) * args[2]).sin() * args[2]).sin().sum()
    torch.testing.assert_close(*((y, torch.autograd.grad(y, args[1:])) for y in (actual, expected)))


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_that_scatters_is_differentiated(flag):
    def branches(x, rows):
        return x.index_add(0, rows, x.cos()), x * x

    def fn(flag, x, rows):
        return torch.cond(flag, lambda *args: branches(*args)[0], lambda *args: branches(*args)[1], (x, rows))

    x, rows = param(4, 2), ids(4, 4)
    actual = torch.compile(fn, backend="tfuse", fullgraph=True)(torch.tensor(flag, device=DEVICE), x, rows)
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (actual, branches(x, rows)[not flag])))


@either_form
@pytest.mark.parametrize("is_padded", [False, True])
def test_an_addend_with_a_factor_of_zero_is_not_read(is_padded, options, monkeypatch):
    if is_padded:
        monkeypatch.setattr(alignment, "WASTE_PER_BYTE", 0)

    def fn(addend, a, b):
        return torch.addmm(addend, a, b, beta=0, alpha=-2), torch.addmm(b[0], a, b, beta=2, alpha=0.5).relu()

    addend = torch.full((11,), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    check(fn, addend, whole(6, 8, dtype=torch.bfloat16), whole(8, 11, dtype=torch.bfloat16), **options)


@pytest.mark.long
@each_form
@pytest.mark.parametrize("rows", [3, 1])
def test_a_broadcast_addend_with_a_factor_of_zero_is_not_read_by_any_product(rows, dtype, options):
    def fn(bad, column, a, b):
        return (
            torch.addmm(bad, a, b, beta=0, alpha=2).relu(),
            torch.baddbmm(bad, a[None], b[None], beta=0) + 1,
            torch.addmv(bad[:1], a, b[:, 0], beta=0) * 2,
            torch.addmm(column, a, b, beta=-0.5, alpha=3).tanh(),
        )

    bad = torch.tensor([torch.nan, torch.inf, 1, 2], dtype=dtype, device=DEVICE, requires_grad=True)
    check(fn, bad, *(param(*shape, dtype=dtype) for shape in ((rows, 1), (rows, 5), (5, 4))), **options)


@each_form
@pytest.mark.parametrize("sizes", [(2, 0, 3), (0, 4, 3), (2, 4, 0), pytest.param((2, 1, 3), marks=pytest.mark.long)])
def test_a_product_may_have_an_empty_dimension(sizes, dtype, options):
    def fn(x, w, b):
        return torch.addmm(b, x.cos(), w).exp(), torch.baddbmm(b, x[None], w[None], beta=2).softmax(-1)

    rows, depth, columns = sizes
    check(fn, *(param(*shape, dtype=dtype) for shape in ((rows, depth), (depth, columns), (columns,))), **options)


@pytest.mark.long
@each_form
@pytest.mark.parametrize("depth", [5, 19])
def test_a_prologue_that_does_not_keep_zero_is_differentiated(depth, dtype, options):
    def fn(x, w):
        return x.sigmoid() @ (w + 1).reciprocal(), (x.log() @ w.cos()).softmax(-1), (x / x) @ w.exp()

    x, w = (torch.rand(shape, dtype=dtype, device=DEVICE) + 0.5 for shape in ((4, depth), (depth, 3)))
    check(fn, x.requires_grad_(), w.requires_grad_(), **options)


@either_form
def test_padding_comes_after_the_ops_that_do_not_keep_zero(options, monkeypatch):
    monkeypatch.setattr(alignment, "WASTE_PER_BYTE", 0)
    a, b = (2.0 ** whole(*shape, dtype=torch.bfloat16, most=1) for shape in ((3, 13), (13, 5)))
    check(lambda a, b: a.reciprocal() @ (b / b + b.log2()), a, b, **options)


@either_form
def test_products_meet_other_dtypes(options):
    def fn(x, codes, offset):
        return x @ codes.to(torch.bfloat16) + offset, torch._int_mm(x.to(torch.int8), codes) * offset

    check_args = whole(32, 8, dtype=torch.bfloat16), whole(16, 8, dtype=torch.int8, most=9).t(), rand(16)
    compiled = torch.compile(fn, backend="tfuse", fullgraph=True, options=options)
    torch.testing.assert_close(compiled(*check_args), fn(*check_args))


@each_form
def test_what_only_resembles_attention_is_computed_as_written(dtype, options):
    def fn(q, k, v):
        scores = q @ k.mT * 0.3
        return scores.softmax(0) @ v, scores.softmax(1) @ v, (weights := scores.softmax(2)) @ v, weights

    check(fn, *(param(2, 3, 4, dtype=dtype) for _ in range(3)), **options)


@each_form
def test_a_row_with_no_key_gives_what_its_own_formula_does(dtype, options):
    def fn(q, keep):
        scores = q @ q.mT
        return attend(q, q, q, keep), [torch.where(keep, scores, low).softmax(-1) @ q for low in (-3e38, -torch.inf)]

    check(fn, rand(1, 2, 4, 8, dtype=dtype), torch.ones(4, 4, dtype=torch.bool, device=DEVICE).triu(1), **options)


@each_form
def test_cross_entropy_weighs_the_classes_of_soft_labels(dtype, options):
    def fn(x, w, soft, by_class):
        return F.cross_entropy(x @ w, soft, by_class)

    soft, by_class = rand(5, 3, dtype=dtype).softmax(1), rand(3, dtype=dtype).abs()
    check(fn, param(5, 4, dtype=dtype), param(4, 3, dtype=dtype), soft, by_class, **options)


@torch.library.custom_op("tests::overwrite", mutates_args=["target"])
def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source)


FILLS = {
    "data": lambda mask, bias: mask.data.add_(bias),
    "foreach": lambda mask, bias: torch._foreach_copy_([mask], [bias]),
    "detached view": lambda mask, bias: mask.detach()[1:].data.copy_(bias[1:]),
    "view whose size is an input's": lambda mask, bias: torch._foreach_sub_([mask.view_as(bias)], [bias]),
    "one of several views": lambda mask, bias: mask.unbind()[2].data.add_(bias[0]),
    "out": lambda mask, bias: torch.mul(bias, 2, out=mask.data),
    "idle dropout": lambda mask, bias: F.dropout(mask, 0.0).add_(bias),
    "custom op": lambda mask, bias: overwrite(mask.data, bias),
}


@pytest.mark.parametrize("name", FILLS)
@pytest.mark.parametrize("is_derived", [False, True])
def test_a_mask_that_is_filled_later_is_no_constant(name, is_derived):
    def fn(q, bias):
        mask = torch.zeros(4, 4, device=DEVICE)
        FILLS[name](mask, bias)
        return attend(q, q, q, mask * 2 if is_derived else mask)

    args = rand(1, 2, 4, 8), rand(4, 4) * 4
    torch.testing.assert_close(torch.compile(fn, backend="tfuse", fullgraph=True)(*args), fn(*args))


def test_a_mask_stays_a_constant_if_its_ingredients_are_only_read():
    def fn(table):
        at = torch.arange(8, device=DEVICE)
        q = (F.embedding(at[None], table) + at.to(table))[None]
        return attend(q, q, q, at[:, None] >= at)

    (plan,) = check(fn, rand(8, 8))
    assert not any("where" in segment.ops for segment in plan.segments)


SWITCHES = {
    "new": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "global": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "old": lambda: torch.set_float32_matmul_precision("high"),
    "older": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "mixed": lambda: (SWITCHES["old"](), setattr(torch.backends.cuda.matmul, "fp32_precision", "ieee")),
    "convolutions": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
}


@pytest.fixture
def _usual_precision():
    backends = torch.backends
    owners = backends, backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv
    usual = [owner.fp32_precision for owner in owners]
    yield
    torch.set_float32_matmul_precision("highest")
    for owner, precision in zip(owners, usual, strict=True):
        owner.fp32_precision = precision


@pytest.mark.usefixtures("_usual_precision")
@pytest.mark.parametrize("name", SWITCHES)
def test_each_switch_of_precision_is_taken(name, monkeypatch):
    def fn(x, w):
        return (x @ w).relu(), F.conv1d(x[None], w[None, :, :2])

    monkeypatch.setattr(alignment, "WASTE_PER_BYTE", 0)
    SWITCHES[name]()
    args = whole(7, 7, dtype=torch.float32), whole(7, 5, dtype=torch.float32)
    with tfuse.record() as plans:
        for form in ("library", "auto"):
            compiled = torch.compile(fn, backend="tfuse", fullgraph=True, options={"products": form})
            torch.testing.assert_close(compiled(*args), fn(*args))
    is_padded = "(7, 8)" in plans[0].source
    assert is_padded == (name not in ("mixed", "convolutions"))
