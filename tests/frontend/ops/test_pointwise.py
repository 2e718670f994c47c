import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, duplicate, param, rand

import tfuse
from tfuse.segment import merging, seeds

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, math.inf, -math.inf, math.nan]

UNARY = [
    "abs",
    "neg",
    "sign",
    "sqrt",
    "rsqrt",
    "reciprocal",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "erfc",
    "erfinv",
    "sigmoid",
    "relu",
    "floor",
    "ceil",
    "trunc",
    "round",
    "frac",
    "square",
    "isnan",
    "isinf",
    "isfinite",
    "signbit",
    "nan_to_num",
    "logical_not",
]
BINARY = [
    "add",
    "sub",
    "mul",
    "div",
    "maximum",
    "minimum",
    "atan2",
    "hypot",
    "copysign",
    "fmod",
    "remainder",
    "floor_divide",
    "pow",
    "logaddexp",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "logical_and",
    "logical_or",
    "logical_xor",
]
ACTIVATIONS = [F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.softplus, F.leaky_relu, F.elu, F.hardtanh]
ACTIVATIONS += [F.mish, F.hardswish, torch.tanh, torch.sigmoid, torch.relu, lambda x: x.clamp(-1, 0.5), lambda x: x**3]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_ops(dtype):
    x = torch.cat([rand(50, dtype=dtype), torch.tensor(SPECIAL, dtype=dtype, device=DEVICE)])
    check(lambda x: [getattr(torch, name)(x) for name in UNARY], x)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_ops_broadcast(dtype):
    values = torch.tensor([*SPECIAL, 1.75, -0.25], dtype=dtype, device=DEVICE)
    check(lambda a, b: [getattr(torch, name)(a, b) for name in BINARY], values[:, None], values)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_activations_and_their_gradients(dtype):
    check(
        lambda xs: [f(x) for f, x in zip(ACTIVATIONS, xs, strict=True)], [param(70, dtype=dtype) for _ in ACTIVATIONS]
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ops(dtype):
    def fn(a, b, count):
        arithmetic = a + b, a - b, a * b, a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), a / b
        bits = a & b, a | b, a ^ b, ~a, a << count, a >> count, a**count
        return *arithmetic, *bits, -a, a.abs(), a.sign(), a.clamp(3, 9), a < b, a * 100 + 77, a.float(), a.bool()

    b = rand(40, dtype=dtype)
    check(fn, rand(9, 1, dtype=dtype), torch.where(b == 0, 7, b), torch.arange(40, device=DEVICE).to(dtype) % 7)


def test_bool_ops():
    def fn(a, b):
        return a + b, a * b, a & b, a | b, a ^ b, ~a, a == b, a < b, a >= b, torch.where(a, b, ~b), a.maximum(b), a + 1

    check(fn, rand(5, 1, dtype=torch.bool), rand(33, dtype=torch.bool))


def test_type_promotion_between_every_pair():
    tensors = [rand(6, dtype=dtype) for dtype in [torch.bool, *INTEGERS, *FLOATS]]
    check(lambda xs: [a * b for n, a in enumerate(xs) for b in xs[:n]], tensors)


def test_numbers_and_zero_dim_tensors_promote_as_in_eager():
    def fn(half, counts, scalar):
        return half * scalar, counts * scalar, counts + 2, counts * 2.5, half > 0.3, half + True, 2**half, 1 - counts

    check(fn, rand(9, dtype=torch.float16), rand(9, dtype=torch.int16), rand(dtype=torch.float64))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("source", [torch.bool, torch.int8, torch.int64, *FLOATS])
def test_casts_give_eagers_bits(source):
    x = rand(200, dtype=source)
    x = x.abs() * 20 if source.is_floating_point else x
    targets = [torch.bool, *INTEGERS, *FLOATS]
    results = tfuse.fuse(lambda x: [x.to(target) for target in targets])(x)
    for actual, dtype in zip(results, targets, strict=True):
        assert torch.equal(actual, x.to(dtype)), dtype


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_casts_give_eagers_values(dtype):
    def fn(x, stored):
        return x.to(dtype), x.to(dtype).float(), stored.float()

    edges = [*SPECIAL, 448, 464, 465, -500, 57344, 61439, 61440, -1e9, 2.0**-9, 2.0**-10, 2.0**-17]
    x = torch.cat([rand(500) * 30, torch.tensor(edges, device=DEVICE)])
    every_code = torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)
    fused = tfuse.fuse(fn)
    for actual, expected in zip(fused(x, every_code), fn(x, every_code), strict=True):
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    assert fused.plan(x, every_code).segments[0].compile("sm_90").spills == 0


def test_a_users_cast_rounds_and_nothing_else_does():
    x = rand(300, dtype=torch.bfloat16)
    chained, rounded = tfuse.fuse(lambda x: ((x * 3 + 1) * 7, (x.float() * 3).bfloat16().float()))(x)
    assert torch.equal(chained, ((x.float() * 3 + 1) * 7).bfloat16())
    assert torch.equal(rounded, (x * 3).float())


def test_backward_recomputes_forwards_values_wherever_forward_is_cut(monkeypatch):
    monkeypatch.setattr(seeds, "MAX_SEED_NODES", 0)
    monkeypatch.setattr(merging.Search, "run", lambda self: None)
    x, w = param(40, 30, dtype=torch.bfloat16), param(30, dtype=torch.bfloat16)
    forward, _ = check(lambda x, w: (x * w * 5).softmax(-1), x, w)
    assert forward.launches > 3


def test_comparisons_see_eagers_rounded_values():
    a, b = rand(4000, dtype=torch.bfloat16), rand(4000, dtype=torch.bfloat16)
    assert tfuse.fuse(lambda a, b, total: a + b == total)(a, b, a + b).all()


def test_the_sign_of_zero_survives():
    zero = torch.zeros(3, device=DEVICE)
    negated, product = tfuse.fuse(lambda x: (-x, x * -0.0))(zero)
    assert negated.signbit().all()
    assert product.signbit().all()


def test_a_range_whose_length_depends_on_a_float():
    check(lambda x, end: torch.arange(end, device=x.device) * x, rand(), 3.5, dynamic=True)


def test_factories():
    def fn(x):
        like = {"device": x.device}
        ranges = torch.arange(3, 40, 4, **like), torch.arange(0, 1, 0.125, **like), torch.linspace(0, 1, 9, **like)
        return (
            *ranges,
            torch.full((2, 3), 0.3, dtype=torch.bfloat16, **like),
            x.new_ones(4),
            torch.zeros_like(x),
            x.tril(),
        )

    check(fn, rand(5, 7))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 3:],
        lambda x: x[:, :1].expand(-1, 7, -1),
        lambda x: x.flatten()[1:301].view(3, 10, 10),
    ],
    ids=["dense", "permuted", "gapped", "expanded", "misaligned"],
)
def test_any_strides(view, dynamic):
    x = duplicate(view(rand(6, 10, 21))).requires_grad_()
    check(lambda x, y: (x * y + 1).sin(), x, param(x.shape[-1]), dynamic=dynamic)


@pytest.mark.long
def test_one_trace_serves_sizes_of_every_class():
    sizes = [(3, 5), (2, 16), (70, 48), (5, 1000), (2, 4099), (300, 2)]
    plans = check_fused(lambda x, b: F.gelu(x + b), *[(param(m, n), param(n)) for m, n in sizes])
    assert len(plans) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gelu_of_every_narrow_float_is_within_a_unit(dtype):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype).requires_grad_()
    results = []
    for fn, own in ((tfuse.fuse(F.gelu), x), (F.gelu, x.detach().double().requires_grad_())):
        results.append((y := fn(own), *torch.autograd.grad(y, own, torch.ones_like(y))))
    for actual, exact in zip(*results, strict=True):
        torch.testing.assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-6, equal_nan=True)
