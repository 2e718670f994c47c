"""`tfuse.fuse`: numbers among its arguments, modules, and what it keeps between calls."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compare, compile_for_the_gpu, param, rand
from torch import nn

import tfuse
from tfuse import Input
from tfuse.api import arguments

# Numbers


def traces(fn, tensors, numbers, **options):
    """How many traces serve the numbers, each of which must give what eager does."""
    fused = tfuse.fuse(fn, **options)
    with tfuse.record() as plans:
        for number in numbers:
            compare(fused, fn, *tensors, number)
    assert not [op for plan in plans for op in plan.fallbacks]
    return len(fused._traces.kept)


def arithmetic(x, y, s):
    z = x.clone()
    z *= s
    z -= s / 3
    sums = x + s, s - x, x / s, s / y, x.add(y, alpha=s), x.sub(s), torch.addcmul(x, y, y, value=s), x.lerp(y, s)
    picks = x.clamp(-s, s), x.clamp_min(s), torch.where(x > s, x, s), x.masked_fill(y <= s, s), torch.full_like(x, s)
    return z, *sums, *picks, x % s, x // s, x.sum() * (s / x.shape[0]), 1 - s


@pytest.mark.sampled(3)
@pytest.mark.parametrize("numbers", [(0.5, 2.0, -1.25, 1.0), (3, 1, -2, 2**20)])
def test_numbers_in_arithmetic_are_operands_of_the_kernels(numbers):
    assert traces(arithmetic, (rand(5), rand(5)), numbers) == 1


def test_an_operand_reaches_backward_and_compiles():
    def fn(x, scale):
        return (x * (scale**-0.5)).softmax(1) * (x.shape[0] * scale / x.shape[1])

    assert traces(fn, (param(3, 6),), (0.5, 4.0, 7.0)) == 1
    compile_for_the_gpu(tfuse.explain(tfuse.fuse(fn), param(3, 6), 0.5).plans)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_odd_floats_keep_their_bits(dtype):
    def fn(x, s):
        return x * s, x * -s, x + (s + 1e30 - 1e30), x > s, x.masked_fill(x > 0, s)

    fused, x = tfuse.fuse(fn), torch.tensor([1.0, -2.0, 0.1], dtype=dtype, device=DEVICE)
    for number in (math.nan, 0.1, math.inf, -math.inf, 0.0, -0.0):
        assert str([y.tolist() for y in fused(x, number)]) == str([y.tolist() for y in fn(x, number)])
    assert len(fused._traces.kept) == 5  # NaN, the infinities and -0.0 are constants.


def test_huge_ints():
    fused, x = tfuse.fuse(lambda x, n: (x + n % 2**62, x.to(torch.int8) * (n % 1000))), torch.arange(3, device=DEVICE)
    for number in (5, 2**40 + 1, 2**90 + 2**61 + 1, -(2**70) - 1):
        torch.testing.assert_close(fused(x, number), fused.__wrapped__(x, number))
    assert len(fused._traces.kept) == 1
    fused = tfuse.fuse(lambda x, n: x + n)
    fused(x, 1)
    with pytest.raises((OverflowError, tfuse.ArgumentError), match=r"too (big|large)|[Oo]verflow"):
        fused(x, 2**70)


STEERING = {
    "a comparison": (lambda x, s: x * s if s > 1 else x - s, (0.5, 2.0, 0.25, math.nan, 3.0), 3),
    "truth": (lambda x, n: x + n if n else -x, (0, 2, 3, 0), 2),
    "a dimension": (lambda x, d: x.cumsum(d) * d, (0, 1, -1, 0), 3),
    "a shape": (lambda x, n: x.view(n, x.numel() // n).sum(1), (2, 3, 2), 2),
    "a slice, which becomes a size": (lambda x, n: x[:, :n] + 1, (2, 3, 4, 5, 3, 1, -1), 5),
    "an exponent, which becomes an operand": (lambda x, s: x.abs() ** s, (3.0, 0.75, 1.5, 0.0, -3.0), 3),
    "a size": (lambda x, n: x + 1 if x.shape[0] > n else x * 2, (1, 7), 2),
    "a loop": (lambda x, n: sum(x * i for i in range(n)), (1, 2), 2),
    "math": (lambda x, s: x * math.copysign(2, s), (0.0, -0.0), 2),
    "text": (lambda x, n: x * len(f"{n}"), (5, 50), 2),
    "its class": (lambda x, n: x * n if isinstance(n, int) and n > 2 else x / 2, (1, 3, 4, 4.0, True), 4),
    "its type": (lambda x, s: x * (s if type(s) is float else 1.0), (0.5, 2.0, 3), 2),
    "a power's type": (lambda x, n: x.long() * 2**n, (2, -1, 3), 2),
    "a setting of an op": (lambda x, eps: F.layer_norm(x, (6,), eps=eps), (0.5, 1e-5), 2),
    "a rounded size": (lambda x, s: x[: int(x.shape[0] * s)] + 1, (0.5, 0.8), 2),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("fn", "numbers", "count"), STEERING.values(), ids=STEERING)
def test_a_number_that_steers_is_guarded(fn, numbers, count):
    assert traces(fn, (rand(4, 6),), numbers) == count


def test_a_number_that_divides_a_size_leaves_the_size_open():
    def fn(x, heads, scale):
        return x.view(heads, x.shape[0] // heads).softmax(1) * (scale / x.shape[0])

    fused = tfuse.fuse(fn)
    for size, scale in ((8, 0.5), (12, 1.5)):
        compare(fused, fn, rand(size), 2, scale)
    assert len(fused._traces.kept) == 1


def test_arithmetic_that_fails_raises_as_in_eager_before_any_update():
    fused, x = tfuse.fuse(lambda x, s: x.add_(1) * (1 / s)), torch.zeros(3, device=DEVICE)
    fused(x, 2.0), fused(x, 3.0)
    with pytest.raises(ZeroDivisionError):
        fused(x, 0.0)
    assert x.tolist() == [2.0] * 3


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * -context.strength, None


def test_a_number_that_only_a_custom_backward_uses():
    assert traces(lambda x, s: Reversal.apply(x, s), (param(4),), (0.5, 1.5, 3.0)) == 1


def test_an_update_with_a_changing_rate_by_keyword():
    @tfuse.fuse
    def step(weights, gradients, *, rate):
        torch._foreach_mul_(weights, 1 - rate / 10)
        torch._foreach_add_(weights, gradients, alpha=-rate)

    weights, gradients = [rand(3), rand(5)], [rand(3), rand(5)]
    expected = copy.deepcopy(weights)
    for rate in (0.1, 0.2, 0.3):
        step(weights, gradients, rate=rate), step.__wrapped__(expected, gradients, rate=rate)
    torch.testing.assert_close(weights, expected)
    assert len(step._traces.kept) == 1


# Modules


def small_module():
    return nn.Sequential(nn.LayerNorm(6), nn.ReLU()).to(DEVICE)


def test_a_fused_module_is_the_module():
    module = small_module()
    fused, x = tfuse.fuse(module), rand(3, 6)
    parent = nn.Sequential(fused).eval()
    assert isinstance(fused, nn.Sequential)
    assert (fused[0], module.training, list(parent.state_dict())) == (module[0], False, ["0.0.weight", "0.0.bias"])
    twins = copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))
    before = module(x)
    fused.load_state_dict({"0.weight": rand(6), "0.bias": rand(6)})
    with tfuse.record() as plans:
        torch.testing.assert_close([parent(x), twins[0](x)], [module(x), before])
    assert plans == [fused.plan(x), twins[0].plan(x)]
    assert torch.equal(twins[1][0].weight, twins[0][0].weight)
    torch.testing.assert_close(torch.compile(parent, backend="tfuse", fullgraph=True)(x), module(x))


def test_a_fused_module_passes_for_its_class_and_keeps_its_own_names():
    class Agent(nn.Module):
        def plan(self, x):
            return x + 1

        def forward(self, x):
            return self.plan(x) * (2 if type(self) is Agent else 0)

    fused, x = tfuse.fuse(Agent()), rand(3)
    assert str(type(fused)) == str(Agent)
    torch.testing.assert_close((fused(x), fused.plan(x)), (x * 2 + 2, x + 1))


@pytest.mark.parametrize("is_of_the_twin", [False, True])
def test_a_module_may_be_parametrized_after_it_is_fused(is_of_the_twin):
    module, x = nn.Linear(4, 2, device=DEVICE), rand(4)
    fused, expected = tfuse.fuse(module), module(x)
    fused(x)
    nn.utils.parametrizations.weight_norm(fused if is_of_the_twin else module)
    torch.testing.assert_close(fused(x), expected)


def test_a_fused_module_that_is_dropped_frees_its_weights():
    fused = tfuse.fuse(small_module())
    fused(rand(3, 6))
    weight = weakref.ref(fused[0].weight)
    del fused
    gc.collect(), gc.collect()
    assert weight() is None


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.act = nn.Parameter(rand(6)), nn.ReLU()

    def forward(self, x):
        return self.act(x * self.weight) * (2 if self.training else 3)


@pytest.mark.parametrize("how", ["fused", "captured", "passed"])
def test_a_repeated_call_sees_each_change_to_a_module(how):
    module, x = Scaled(), rand(3, 6)
    fused = tfuse.fuse({"fused": module, "captured": lambda x: module(x), "passed": lambda x, m: m(x)}[how])
    changes = [
        module.train,
        module.eval,
        lambda: setattr(module, "weight", nn.Parameter(rand(6))),
        lambda: setattr(module, "act", nn.Tanh()),
        module.double,
    ]
    with torch.no_grad():
        for change in changes:
            change()
            for _ in range(3):
                torch.testing.assert_close(fused(x, module) if how == "passed" else fused(x), module(x))


# Repeated calls


def test_a_repeated_call_flattens_nothing(monkeypatch):
    x, module, fused = rand(3, 6), tfuse.fuse(small_module()), tfuse.fuse(lambda x, mode, scale: x.mul_(scale))
    module(x), fused(x, "mode", scale=2.0)
    monkeypatch.setattr(arguments.Invocation, "__init__", None)
    expected = x * 3
    assert torch.equal(fused(x, "mode", scale=3.0), expected)
    torch.testing.assert_close(module(x), module.forward(x))


def test_a_repeated_call_sees_each_change_of_state():
    def fn(x, w):
        return (x @ w) * 2

    fused, x, w = tfuse.fuse(fn), rand(3, 3), param(3, 3)
    states = (
        torch.enable_grad,
        torch.no_grad,
        *(lambda d=d: torch.autocast(DEVICE, d) for d in (torch.bfloat16, torch.half)),
    )
    for state in (*states, torch.inference_mode):
        with state():
            for _ in range(3):
                result, expected = fused(x, w), fn(x, w)
                torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
                assert result.requires_grad == expected.requires_grad


def test_a_repeated_call_sees_each_change_of_an_argument():
    def fn(x, a=1, b=2):
        return x * (a or 5) - b

    fused, x = tfuse.fuse(fn), torch.arange(6, device=DEVICE).view(2, 3)
    calls = [((x, 2), {}), ((x, 2.0), {}), ((x, None), {}), ((x, True), {}), ((x,), {"a": 4}), ((x,), {"b": 4})]
    for args, kwargs in calls + [((y,), {}) for y in (x, x.t(), x.float(), x[:1])]:
        for _ in range(3):
            torch.testing.assert_close(fused(*args, **kwargs), fn(*args, **kwargs))
    constant = tfuse.fuse(lambda: torch.ones(2, device=DEVICE) * 2)
    assert [constant().tolist() for _ in range(3)] == [[2, 2]] * 3


def test_declared_inputs_are_checked_after_any_number_of_calls():
    fused = tfuse.fuse(lambda a, b, n=1: a[n:] + b, inputs=[Input(("m",)), Input(("k",))])
    a, b = rand(5), rand(4)
    for _ in range(3):
        fused(a, b)
    with pytest.raises(tfuse.ArgumentError, match=r"b is torch\.float64"):
        fused(a, b.double())
    with pytest.raises(tfuse.ShapeError, match=r"b.shape\[0\] is 1, but the function needs a.shape\[0\] - 1 = 4"):
        fused(a, b[:1])
    assert torch.equal(fused(a, b[:3], 2), a[2:] + b[:3])
    with pytest.raises(tfuse.ShapeError, match=r"needs a.shape\[0\] - 2 = 3"):
        fused(a, b, 2)


def test_traces_are_bounded_and_hold_no_argument(monkeypatch, caplog_of_tfuse):
    monkeypatch.setattr("tfuse.api.traces.MAX_TRACES", 2)
    fused, x = tfuse.fuse(lambda x, label: (x.view(-1), label.upper())), param(4)
    oldest, argument = weakref.ref(fused.plan(x, "a")), weakref.ref(x)
    for label in "bcd":
        fused(x, label)
    for size in range(2, 40):
        assert fused(param(size), "d")[0].shape == (size,)
    del x
    gc.collect()
    assert (len(fused._traces.kept), oldest(), argument()) == (2, None, None)
    assert [record.getMessage()[:38] for record in caplog_of_tfuse] == ["<lambda> has been traced over 2 times,"]


@pytest.fixture
def caplog_of_tfuse(monkeypatch):
    records = []
    monkeypatch.setattr("tfuse.api.traces.log.handle", records.append)
    return records


def test_what_torch_compile_wraps_is_traced_as_written():
    inner, x = torch.compile(small_module(), backend="tfuse"), rand(2, 6)
    fused = tfuse.fuse(lambda x: (inner(x) * 2, x.shape))
    tfuse.check(fused, x)
    assert (fused.plan(x).launches, fused(rand(3, 6))[1]) == (1, (3, 6))


@pytest.mark.parametrize("fn", [lambda x, y: x @ y, lambda x, y: x.matmul(y)])
def test_an_operator_that_cannot_take_its_operands_says_why(fn):
    with pytest.raises(tfuse.ArgumentError, match=r"cannot take torch.float32 \(3,\).*\n.*test_fuse.py"):
        tfuse.fuse(fn)(rand(3), rand(3).double())


def test_a_shape_error_gives_sizes_and_not_symbols():
    with pytest.raises(tfuse.ShapeError, match=r"add cannot take torch.float32 \(7,\), torch.float32 \(9,\)"):
        tfuse.fuse(torch.add)(rand(7), rand(9))


def test_a_fused_function_is_plain_under_a_transform_or_on_captured_tensors():
    inner, weight, x = tfuse.fuse(lambda x: x.sin()), rand(5), rand(2, 5)
    for _ in range(3):
        inner(weight)
    torch.testing.assert_close(tfuse.fuse(lambda x: x * inner(weight))(x), x * weight.sin())
    torch.testing.assert_close(torch.vmap(inner)(x), x.sin())
