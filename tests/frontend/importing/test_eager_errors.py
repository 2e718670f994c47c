"""Where eager raises, so does the compiled function, and where it does not, the result is eager's."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, environment, kernels, param, rand

import tfuse

on_the_cpu = pytest.mark.skipif(DEVICE == "cuda", reason="a failed device assertion ends the CUDA context")


def tensor(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def compiled(fn, **options):
    return torch.compile(fn, backend="tfuse", fullgraph=True, **options)


def assert_same_outcome(fn, fast, *args):
    """Gives whether they raised."""
    try:
        expected = fn(*args)
    except (RuntimeError, IndexError):
        with pytest.raises((RuntimeError, IndexError)) as caught:
            fast(*args)
        assert not isinstance(getattr(caught.value, "inner_exception", None), tfuse.InternalError)
        return True
    torch.testing.assert_close(fast(*args), expected, equal_nan=True)
    return False


FACTORINGS = {
    "cholesky": lambda a: torch.linalg.cholesky(a) * 2,
    "inv": lambda a: a.inverse() * 2,
    "solve": lambda a: torch.linalg.solve(a, a + 1),
    "lu_factor": lambda a: torch.linalg.lu_factor(a)[0],
    "asked to check": lambda a: torch.linalg.inv_ex(a, check_errors=True)[0],
    "unread": lambda a: (torch.linalg.cholesky(a), a * 2)[1],
}


@pytest.mark.parametrize("name", FACTORINGS)
@pytest.mark.parametrize("grad", [False, True])
def test_a_singular_matrix_raises_and_the_next_call_works(name, grad):
    fn, good = FACTORINGS[name], torch.eye(3, device=DEVICE) * 2
    fast = compiled(fn)
    with pytest.raises(RuntimeError, match=r"singular|positive-definite|is zero"):
        fast((good * 0).requires_grad_(grad))
    assert not assert_same_outcome(fn, fast, good.requires_grad_(grad))


def dropped(fn):
    return lambda x, *args: (fn(x, *args), x * 2)[1]


def in_a_branch(x, i):
    return torch.cond(x.sum() > -100, dropped(lambda x, i: x[i]), lambda x, i: x * 3, (x, i))


class SavesALookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, i):
        ctx.save_for_backward(x[i])
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].sum(), None


# Each has good values for its second argument, and then bad ones.
INDICES, PROBABILITIES, DIVISORS = ([0, 2], [0, 3]), ([0.0, 1.0], [0.5, 1.5]), ([3, -2], [3, 0])
ON_VALUES = {
    "one_hot": (lambda x, i: F.one_hot(i, 3) * x, *INDICES),
    "one_hot of a negative": (lambda x, i: F.one_hot(i, 3).sum(0), [0, 2], [0, -1]),
    "assertion": (dropped(lambda x, i: torch._assert_async((i < 3).all())), *INDICES),
    "assertion with a message": (dropped(lambda x, i: torch._assert_async((i < 3).all(), "too large")), *INDICES),
    "check of an item": (dropped(lambda x, i: torch._check(i[1].item() < 3)), *INDICES),
    "unread index": (dropped(lambda x, i: x[i] + 1), *INDICES),
    "unread embedding": (lambda x, i: torch.ones_like(F.embedding(i, x[:, None])), *INDICES),
    "unread scatter": (dropped(lambda x, i: x.index_fill(0, i, 1.0)), *INDICES),
    "unread loss": (dropped(lambda x, i: F.cross_entropy(x.expand(2, 3), i)), *INDICES),
    "unread in a branch": (in_a_branch, *INDICES),
    "read by backward alone": (SavesALookup.apply, *INDICES),
    "partly read": (lambda x, i: x[i].sin()[0], *INDICES),
    "looked up again": (lambda x, i: x.gather(0, i)[i[:1]], *INDICES),
    "overwritten": (lambda x, i: x[i].slice_scatter(x[:1], 0, 1), *INDICES),
    "unpooling": (lambda x, i: F.max_unpool1d(x[None, :2], i[None], 2), [0, 3], [0, -1]),
    "cross entropy": (lambda x, p: F.binary_cross_entropy(p, x[:2].detach().sigmoid()), *PROBABILITIES),
    "cross entropy's target": (lambda x, p: F.binary_cross_entropy(x[:2].sigmoid(), p), *PROBABILITIES),
    "cross entropy of NaN": (lambda x, p: F.binary_cross_entropy(p, p.new_ones(2)), [0.5, 1], [0.5, torch.nan]),
    "bernoulli": (lambda x, p: torch.bernoulli(p), *PROBABILITIES),
    "bernoulli_": (lambda x, p: torch.empty_like(p).bernoulli_(p), *PROBABILITIES),
    "unread bernoulli": (dropped(lambda x, p: torch.bernoulli(p)), *PROBABILITIES),
    "unread multinomial": (dropped(lambda x, p: torch.multinomial(p, 1)), [0.0, 1.0], [-1.0, 1.0]),
    "deviations": (lambda x, s: torch.normal(x[:2].detach(), s), [0.0, 0.0], [1.0, -1.0]),
    "fill from a tensor": (lambda x, v: x.detach().half().masked_fill(x > 0, v[0]), [-torch.inf], [-1e9]),
}
ON_THE_CPU_ALONE = {
    "floor division": (lambda x, d: 7 // d, *DIVISORS),
    "truncating division": (lambda x, d: torch.div(d, d, rounding_mode="trunc"), *DIVISORS),
    "remainder": (lambda x, d: (d + 5) % d, *DIVISORS),
    "unread fmod": (dropped(lambda x, d: d.fmod(d)), *DIVISORS),
}


@pytest.mark.parametrize("name", ON_VALUES | ON_THE_CPU_ALONE)
def test_a_bad_value_raises(name):
    fn, good, bad = (ON_VALUES | ON_THE_CPU_ALONE)[name]
    fast, x = compiled(fn), param(3)
    assert not assert_same_outcome(fn, fast, x, tensor(*good))
    if DEVICE == "cpu":  # A failed device assertion ends the CUDA context.
        assert assert_same_outcome(fn, fast, x, tensor(*bad))


@on_the_cpu
@pytest.mark.parametrize("name", ["one_hot", "unread index", "cross entropy", "unread fmod", "assertion"])
def test_a_bad_value_raises_where_pytorch_does_the_work(name):
    fn, _, bad = (ON_VALUES | ON_THE_CPU_ALONE)[name]
    assert assert_same_outcome(fn, compiled(fn, options={"cpu": "eager"}), rand(3), tensor(*bad))


@on_the_cpu
@pytest.mark.parametrize("scatter", [lambda x, i: x.index_put((i,), i.float()), lambda x, i: x.scatter(0, i, 1.0)])
def test_no_index_fits_an_empty_target(scatter):
    assert assert_same_outcome(scatter, compiled(scatter), rand(0), tensor(0, 0))


TRIPPING = """
import torch
from test_eager_errors import ON_VALUES, compiled, param, tensor
fn, good, bad = ON_VALUES[{!r}]
for values in (good, bad):
    compiled(fn)(param(3), tensor(*values))
    torch.cuda.synchronize()
    print("passed", flush=True)
"""


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("name", ["one_hot", "assertion", "unread index", "cross entropy", "bernoulli"])
def test_a_bad_value_trips_a_device_assertion(name):
    run = subprocess.run(
        [sys.executable, "-c", TRIPPING.format(name)],
        env=environment(),
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    assert run.stdout.count("passed") == 1
    assert "device-side assert" in run.stderr


def test_an_unread_product_of_two_dtypes_raises():
    with pytest.raises(RuntimeError, match=r"^expected m.* same dtype|not implemented"):
        compiled(lambda a, b: (a.long() @ b.detach(), b * 2)[1])(param(2, 2), param(2, 2))


def test_checks_cost_no_launch():
    def fn(x, i, p):
        return F.binary_cross_entropy(x.sigmoid() * F.one_hot(i, 8), p.bernoulli(), reduction="none") + x[i, i][:, None]

    (plan,) = check(fn, rand(8, 8), torch.arange(8, device=DEVICE), torch.ones(8, 8, device=DEVICE))
    assert len(kernels(plan)) == plan.launches == 1


def test_backward_does_not_assert_again():
    def fn(x):
        torch._assert_async(x[0, 0] < 100, "too large")
        return x.sin()

    forward, backward = check(fn, param(2, 2), fallbacks=["aten._assert_async.msg"])
    assert "_assert_async" in forward.source
    assert "_assert_async" not in backward.source


IN_BACKWARD = {
    "assertion on the gradient": lambda x, gradient: torch._assert_async((gradient > 0).all(), "negative"),
    "assertion on what was saved": lambda x, gradient: torch._assert_async((x > 0).all()),
    "factoring": lambda x, gradient: torch.linalg.cholesky(gradient.diag()),
}


@on_the_cpu
@pytest.mark.parametrize("name", IN_BACKWARD)
def test_a_check_in_a_custom_backward_raises_there(name):
    class Checking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            IN_BACKWARD[name](*ctx.saved_tensors, gradient)
            return gradient * 2

    fast = compiled(lambda x: Checking.apply(x))
    good, bad = (tensor(sign, sign).requires_grad_() for sign in (1.0, -1.0))
    assert torch.autograd.grad(fast(good), good, good)[0].tolist() == [2, 2]
    result = fast(bad)
    with pytest.raises(RuntimeError, match=r"negative|nonzero|positive-definite"):
        torch.autograd.grad(result, bad, bad)


WITH_A_NUMBER = {
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "fill_": lambda x, n: x.clone().fill_(n),
    "full": lambda x, n: torch.full((3,), n, dtype=x.dtype, device=x.device),
    "clamp": lambda x, n: x.clamp(min=n),
    "where": lambda x, n: torch.where(x > 0, x, n),
    "index_fill": lambda x, n: x.index_fill(0, x.new_zeros(1, dtype=torch.int64), n),
    "scatter": lambda x, n: x.scatter(0, x.new_zeros(1, dtype=torch.int64), n),
    "alpha": lambda x, n: x.add(x.sign(), alpha=n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "product": lambda x, n: x * n,
    "unread": dropped(lambda x, n: x.masked_fill(x > 0, n)),
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
@pytest.mark.parametrize(("dtype", "number"), [(torch.float16, -1e9), (torch.int8, -200)])
def test_a_number_that_overflows_raises_just_where_it_does_in_eager(name, dtype, number):
    fn = WITH_A_NUMBER[name]
    assert_same_outcome(fn, compiled(fn), tensor(-2, 1, 3, dtype=dtype), number)


@pytest.mark.parametrize("name", ["masked_fill", "full", "clamp", "alpha", "unread"])
@pytest.mark.parametrize(("dtype", "numbers"), [(torch.float16, (2.0, 3.0, -1e9, 4.0)), (torch.int8, (2, 3, 200, 4))])
def test_a_number_that_changes_is_checked_in_each_call(name, dtype, numbers):
    fn = WITH_A_NUMBER[name]
    fast = compiled(fn, dynamic=True)
    for number in numbers:
        assert_same_outcome(fn, fast, tensor(-2, 1, 3, dtype=dtype), number)


REFUSED = {
    "dropout's rate": lambda x: torch.dropout(x, 1.5, False),
    "bernoulli's": lambda x: x.clone().bernoulli_(1.5),
    "negative deviation": lambda x: torch.normal(x, -1.0),
    "normal_": lambda x: x.clone().normal_(0, -1),
    "uniform_": lambda x: x.clone().uniform_(2, 1),
    "exponential_": lambda x: x.clone().exponential_(-1),
    "geometric_": lambda x: x.clone().geometric_(2),
    "cauchy_": lambda x: x.clone().cauchy_(0, -1),
    "log_normal_": lambda x: x.clone().log_normal_(0, -1),
    "randint's range": lambda x: torch.randint(300, (3,), dtype=torch.uint8, device=x.device),
    "softmax of integers": lambda x: x.long().softmax(0),
    "gelu of integers": lambda x: F.gelu(x.long()),
    "negative power of integers": lambda x: x.long() ** -1,
    "sum of float8": lambda x: x.to(torch.float8_e5m2) + x.to(torch.float8_e5m2),
    "divisor of 0": lambda x: F.avg_pool3d(x.expand(1, 4, 4, 3), 2, divisor_override=0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_whatever_the_values_is_refused(name):
    assert assert_same_outcome(REFUSED[name], compiled(REFUSED[name]), rand(3))


def test_a_position_beyond_the_stand_in_of_a_tensor_is_no_refusal():
    check(lambda x: x.slice_scatter(x[:10] * 2, 0, 10, 20), rand(30))


def test_asking_eager_draws_no_random_number():
    x, state = rand(3), torch.get_rng_state()
    tfuse.explain(lambda x: torch.empty_like(x).uniform_(0.125, 7), x)
    assert torch.equal(torch.get_rng_state(), state)


ORDER = tensor(2, 1, 0, 3)
TARGETS = {
    "complex": (True, lambda x: torch.complex(x, x, out=x.new_empty(4, dtype=torch.complex128))),
    "aminmax": (True, lambda x: torch.aminmax(x, out=tuple(x.new_empty(2, dtype=torch.float64)))[0]),
    "take": (True, lambda x: torch.take(x, ORDER, out=x)),
    "cat": (True, lambda x: torch.cat([x[:2], x[2:]], out=x)),
    "shifted": (True, lambda x: x[1:].add_(x[:-1])),
    "assigned": (True, lambda x: x[1:].copy_(x[:-1])),
    "broadcast": (True, lambda x: x.sub_(x[2])),
    "index_put": (True, lambda x: x.index_put_((ORDER,), x)),
    "itself": (False, lambda x: torch.add(x, x, out=x).mul_(x)),
    "beside": (False, lambda x: x[:2].add_(x[2:])),
    "widened": (False, lambda x: torch.add(x, x, out=x.new_empty(4, dtype=torch.float64))),
    "scan": (False, lambda x: torch.cumsum(x, 0, out=x)),
}


@pytest.mark.parametrize(("raises", "fn"), TARGETS.values(), ids=TARGETS)
def test_the_tensor_that_an_op_writes_to(raises, fn):
    fast = compiled(fn)
    with tfuse.record() as plans:
        assert assert_same_outcome(lambda x: fn(x.clone()), lambda x: fast(x.clone()), rand(4)) == raises
    assert raises or kernels(plans[0])
