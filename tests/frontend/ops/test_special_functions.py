"""Special functions, element by element and over their whole domains. OpInfo's samples lie near zero."""

import math

import pytest
import scipy.special
import torch
from harness import DEVICE, check, compile_for_the_gpu, ids, rand

import tfuse

FLOATS = [torch.float32, torch.float64]
STRANGE = [math.inf, -math.inf, math.nan]
CHEBYSHEV = [f"{shifted}chebyshev_polynomial_{kind}" for shifted in ("", "shifted_") for kind in "tuvw"]
OTHER_POLYNOMIALS = ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]


def numbers(*parts, dtype=torch.float32):
    return torch.cat([torch.as_tensor(part, dtype=dtype) for part in parts]).to(DEVICE)


def fused_result(fn, *args):
    fused = tfuse.fuse(fn)
    plan = fused.plan(*args)
    assert (plan.launches, plan.fallbacks) == (1, ())
    compile_for_the_gpu([plan])
    return fused(*args)


def assert_digits(actual, exact, units, atol=0):
    """In units in the last place of each element."""
    info = torch.finfo(actual.dtype)
    expected = exact.to(actual)
    torch.testing.assert_close(actual, expected, rtol=units * info.eps, atol=max(atol, info.tiny), equal_nan=True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", FLOATS)
def test_bessel_k(dtype):
    def fn(x):
        return torch.stack(
            [getattr(torch.special, f"{s}modified_bessel_k{n}")(x) for s in ("", "scaled_") for n in (0, 1)]
        )

    edges = [0, -1, 2, 2.001, 1e30, math.inf, math.nan]
    x = numbers(torch.logspace(-20, 1.8, 100), torch.linspace(1, 3, 50), edges, dtype=dtype)
    assert_digits(fused_result(fn, x), fn(x.double()), 16)


def test_airy():
    x = numbers(torch.linspace(0, 30, 601), [1e30, *STRANGE])
    both = torch.stack([x, -x.clamp(max=1000)])
    exact = torch.from_numpy(scipy.special.airy(both.double().cpu().clamp(max=200).numpy())[0])
    exact[both.isinf()] = math.nan
    actual = fused_result(torch.special.airy_ai, both)
    assert_digits(actual[0], exact[0], 4)
    assert_digits(actual[1], exact[1], 4, atol=1e-8)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeta(dtype):
    x = numbers([-1, 0.5, 1, 1.001, 1.5, 2, 3, 4, 7.25, 20, 101, 1e6], dtype=dtype)[:, None]
    q = numbers([-20.25, -3, -0.75, 0], torch.logspace(-6, 5, 45), [1], dtype=dtype)
    assert_digits(fused_result(torch.special.zeta, x, q), torch.special.zeta(x.double().cpu(), q.double().cpu()), 16)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("op", "exact"), [(torch.igamma, "gammainc"), (torch.igammac, "gammaincc")])
def test_incomplete_gamma(op, exact):
    a = numbers(torch.logspace(-3, 5, 33), [4096, 4097, 1e-12, 1e-30])[:, None]
    around = a + a.sqrt() * numbers(torch.linspace(-10, 10, 21))
    x = torch.cat([around.abs(), a + 1, numbers(torch.logspace(-20, 20, 17)).expand(len(a), -1)], 1)
    exact = getattr(scipy.special, exact)(a.double().cpu().numpy(), x.double().cpu().numpy())
    assert_digits(fused_result(op, a, x), torch.from_numpy(exact), 16)
    edges = numbers([0, -1, 3, 1e30, *STRANGE[:2]])
    assert_digits(fused_result(op, edges[:, None], edges), op(edges[:, None], edges), 16)
    assert fused_result(op, numbers([math.nan, 2, math.nan]), numbers([2, math.nan, math.nan])).isnan().all()


@pytest.mark.parametrize("op", [torch.igamma, lambda x, _: torch.special.airy_ai(x)])
def test_what_needs_a_wider_float_is_left_to_pytorch_in_float64(op):
    x = rand(5, dtype=torch.float64).abs()
    fused = tfuse.fuse(op)
    assert fused.plan(x, x).fallbacks
    assert torch.equal(fused(x, x), op(x, x))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", CHEBYSHEV + OTHER_POLYNOMIALS)
def test_polynomials(name, dtype):
    op = getattr(torch.special, name)
    x = numbers(torch.arange(-20, 21) / 16, [3, -4], dtype=dtype)[:, None]
    n = numbers([-2, -0.5, 0, 1, 2, 2.75, 5, 8, 9, 10, 23], dtype=dtype)
    exact = op(x.double(), n.double())
    # Near a root, the digits are those of the neighbouring degrees.
    scale = torch.maximum(exact.abs(), op(x.double(), n.double() - 1).abs()).clamp(min=1)
    assert ((fused_result(op, x, n) - exact).abs() / scale).max() < 500 * torch.finfo(dtype).eps


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["chebyshev_polynomial_t", "chebyshev_polynomial_u", *OTHER_POLYNOMIALS])
def test_a_huge_degree_takes_no_longer_than_in_eager(name):
    op, x = getattr(torch.special, name), numbers([0, 1e3] if "laguerre" in name else [1, -1, 5, -5])
    n = torch.full_like(x, 2.0**40)
    assert_digits(fused_result(op, x, n), op(x, n), 0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_gcd_and_lcm(dtype):
    most = torch.iinfo(dtype).max
    fibonacci = [7540113804746346429 % most, 4660046610375530309 % most]  # the pair that takes the most steps
    x = numbers([0, 1, 12, 18, 35, most, *fibonacci], [-12, -1, -most] if dtype.is_signed else [], dtype=dtype)
    check(lambda a, b: (torch.gcd(a, b), torch.lcm(a, b)), x[:, None], x)


def test_loops_of_elements_fuse_with_folds_and_with_scalars(any_device):
    def fn(x, n, one):
        rows = torch.special.legendre_polynomial_p(x.tanh(), n).sum(-1)
        return rows * torch.special.hermite_polynomial_he(one, 3) + torch.special.zeta(2, one.abs() + 1)

    (plan,) = check(fn, rand(3, 37), ids(7, 37), rand())
    assert not plan.fallbacks
    check(torch.gcd, ids(100, 1)[0], ids(100, 1)[0])
