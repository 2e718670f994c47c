"""Every kind of matrix product gives eager's result as a generated kernel, and keeps eager's errors."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, compare, rand

import tfuse
from tfuse.sched import search
from tfuse.sched.estimate import Estimate

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def generated(fn, *args, **options):
    plans = check(fn, *args, products="generated", **options)
    assert not [own for plan in plans for own in plan.segments if own.kind == "library"]
    return plans


CASES = {
    "mm": (torch.mm, (37, 45), (45, 21)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=-2), (21,), (37, 45), (45, 21)),
    "bmm": (torch.bmm, (3, 18, 20), (3, 20, 17)),
    "baddbmm": (torch.baddbmm, (18, 1), (2, 18, 20), (2, 20, 17)),
    "addbmm": (torch.addbmm, (18, 17), (3, 18, 20), (3, 20, 17)),
    "mv": (torch.mv, (37, 45), (45,)),
    "addmv": (torch.addmv, (37,), (37, 45), (45,)),
    "dot": (torch.dot, (45,), (45,)),
    "einsum": (lambda a, b: torch.einsum("qih,djh->qdij", a, b), (3, 6, 20), (2, 9, 20)),
    "broadcast": (torch.matmul, (2, 1, 18, 20), (3, 20, 17)),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_each_op_with_its_gradients(name, dtype):
    fn, *shapes = CASES[name]
    generated(fn, *(rand(*shape, dtype=dtype, grad=True) for shape in shapes))


def test_any_strides():
    a, b = rand(45, 80, dtype=BF16), rand(1, 50, dtype=BF16)
    generated(lambda a, b: (a.t()[3::2] @ b[:, 5:].t().expand(45, 19), a[:20, 7:27].diagonal() @ a[1:21]), a, b)


def test_symbolic_sizes_and_empty_ones():
    sizes = (20, 24, 17), (35, 40, 17), (1, 24, 17), (3, 0, 4), (0, 2, 4), (3, 2, 0)
    calls = [(rand(m, k, dtype=BF16), rand(n, k, dtype=BF16), rand(n, dtype=BF16)) for m, k, n in sizes]
    check_fused(lambda x, w, b: F.linear(x.exp(), w, b).sigmoid(), *calls, products="generated")


def test_a_bias_times_zero_is_not_read():
    bad = torch.full((17,), torch.nan, dtype=BF16, device=DEVICE)
    generated(lambda *args: torch.addmm(*args, beta=0).relu(), bad, rand(18, 20, dtype=BF16), rand(20, 17, dtype=BF16))


@pytest.fixture
def _tensor_cores(monkeypatch):
    """So small a product is faster without them."""
    monkeypatch.setattr(search, "estimated", lambda *_: Estimate(1.0, 1, 0))


@pytest.mark.usefixtures("_tensor_cores")
def test_int8_sums_in_int32():
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE) for shape in ((150, 520), (136, 520)))
    (plan,) = generated(lambda a, b: torch._int_mm(a, b.t()) + 1, a, b)
    assert plan.segments[0].schedule.dots


@pytest.mark.usefixtures("_tensor_cores")
def test_float8_with_scales():
    def fn(a, b, scale_a, scale_b, bias):
        return torch._scaled_mm(a, b.t(), scale_a, scale_b, bias, out_dtype=BF16)

    a, b = ((rand(*shape) * 2).round().to(FP8) for shape in ((130, 272), (144, 272)))
    args = a, b, torch.tensor(0.5, device=DEVICE), torch.tensor(0.25, device=DEVICE), rand(144).round().to(BF16)
    with tfuse.record() as plans:
        compiled = torch.compile(fn, backend="tfuse", options={"products": "generated"})
        torch.testing.assert_close(compiled(*args), fn(*args), rtol=2**-7, atol=0)
    (segment,) = plans[0].segments
    assert segment.schedule.dots
    segment.compile("sm_90")


@pytest.mark.usefixtures("_tensor_cores")
def test_a_product_that_is_written_out_runs_on_tensor_cores():
    def fn(a, b):
        return (a[:, None] * b).sum(-1)

    (plan,) = generated(fn, rand(130, 200, dtype=BF16), rand(140, 200, dtype=BF16))
    assert [bool(own.schedule.dots) for own in plan.segments] == [True]


def test_float32_keeps_its_digits():
    (plan,) = generated(lambda a, b: a @ b + (a[:, :, None] * b).sum(1), rand(40, 64), rand(64, 48))
    assert not [own for segment in plan.segments for own in segment.schedules if own.dots]


def test_eager_rounding_rounds_the_product():
    a, b = rand(18, 20).round().to(BF16) * 9, rand(20, 17).round().to(BF16) * 7
    fn = tfuse.fuse(lambda a, b: (a @ b + 1) - a @ b, products="generated", eager_rounding=True)
    assert torch.equal(fn(a, b), (a @ b + 1) - a @ b)


@pytest.mark.parametrize("dtypes", [(BF16, torch.float32), (torch.bool, torch.bool)], ids=["mixed", "bool"])
def test_what_eager_refuses_still_raises(dtypes):
    with pytest.raises((RuntimeError, tfuse.TraceError)):
        tfuse.fuse(torch.mm, products="generated")(rand(4, 5, dtype=dtypes[0]), rand(5, 3, dtype=dtypes[1]))


def test_an_operand_that_is_then_overwritten():
    def fn(x, w):
        y = x @ w
        x.copy_(y.relu())
        return y + x @ w

    for products in ("auto", "generated"):
        compare(tfuse.fuse(fn, products=products), fn, rand(40, 20, dtype=BF16), rand(20, 20, dtype=BF16))
