"""Special functions that libdevice lacks, from their recurrences and asymptotic series."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import Unsupported, decomposes

aten = torch.ops.aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4, ...
_EULER = 0.5772156649015329
MAX_POLYGAMMA_ORDER = 8


def _floating(x: Tensor) -> Tensor:
    wider = torch.promote_types(x.dtype if x.is_floating_point() else torch.get_default_dtype(), torch.float32)
    return x.to(wider)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _cotangent_derivative(order: int) -> list[float]:
    """As a polynomial in the cotangent c, whose own derivative is -(1 + c²)."""
    p = [0.0, 1.0]
    for _ in range(order):
        slope = [k * coefficient for k, coefficient in enumerate(p)][1:]
        p = [-a - b for a, b in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    return p


@decomposes(aten.polygamma.default)
def _polygamma(order: int, x: Tensor) -> Tensor:
    """Reflected to a positive argument, stepped up to where the series converges, and stepped back."""
    if order > MAX_POLYGAMMA_ORDER:
        raise Unsupported(f"its series is written out up to order {MAX_POLYGAMMA_ORDER}")
    x = _floating(x)
    steps, terms = (10 + order, 8) if x.dtype == torch.float64 else (5 + order // 2, 4)
    z = torch.where(x < 0, 1 - x, x)
    inverse, factorial = (z + steps).reciprocal(), math.factorial
    series = [b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(_BERNOULLI[:terms], 1)]
    tail = (factorial(order) / 2 + inverse * _polynomial(inverse * inverse, series)) * inverse ** (order + 1)
    head = factorial(order - 1) * inverse**order if order else -(z + steps).log()
    skipped = sum((z + k if k else z).reciprocal() ** (order + 1) for k in reversed(range(steps)))
    value = (head + tail + factorial(order) * skipped) * (-1) ** (order + 1)
    cotangent = torch.tan(math.pi * (x - x.round())).reciprocal()
    reflected = value * (-1) ** order - math.pi ** (order + 1) * _polynomial(cotangent, _cotangent_derivative(order))
    pole = math.nan if order == 0 else math.inf * (-1) ** (order + 1)
    return torch.where(x < 0, torch.where(x == x.round(), pole, reflected), value)


decomposes(aten.digamma.default)(partial(_polygamma, 0))


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """`exp(-|x|) I(x)`. Hankel's series takes over well before the unscaled function overflows."""
    x = _floating(x)
    size, series = x.abs(), [1.0]
    for k in range(1, 15 if x.dtype == torch.float64 else 6):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    far = _polynomial(size.reciprocal(), series) * (2 * math.pi * size).rsqrt()
    near = torch.special.i1(x) if order else torch.special.i0(x)
    return torch.where(size < 30, near * (-size).exp(), far.copysign(x) if order else far)


decomposes(aten.special_i0e.default)(partial(_scaled_bessel, 0))
decomposes(aten.special_i1e.default)(partial(_scaled_bessel, 1))


def _bessel_k(order: int, scaled: bool, x: Tensor) -> Tensor:
    """Up to 2 by its power series. Beyond, `exp(x) K(x)` is an integral of a Gaussian, which few trapezoids give."""
    x = _floating(x)
    terms, step, nodes = (13, 0.25, 26) if x.dtype == torch.float64 else (7, 0.5, 10)
    weights = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]
    digamma = [sum(1 / n for n in range(1, k + 1)) - _EULER for k in range(terms + 1)]
    shifted = [weight * (digamma[k] + digamma[k + order]) / 2 for k, weight in enumerate(weights)]
    series = _polynomial(x * x / 4, shifted) - (x / 2).log() * _polynomial(x * x / 4, weights)
    near = torch.where(x == 0, math.inf, 1 / x - x / 2 * series if order else series)
    squares = [(k * step) ** 2 for k in reversed(range(nodes))]
    far = sum((2 if s else 1) * step * math.exp(-s) * (1 + s / x) ** order * (2 * x + s).rsqrt() for s in squares)
    return torch.where(x <= 2, near * x.exp(), far) if scaled else torch.where(x <= 2, near, (-x).exp() * far)


for _order in (0, 1):
    decomposes(getattr(aten, f"special_modified_bessel_k{_order}").default)(partial(_bessel_k, _order, False))
    decomposes(getattr(aten, f"special_scaled_modified_bessel_k{_order}").default)(partial(_bessel_k, _order, True))


@decomposes(aten.special_airy_ai.default)
def _airy(x: Tensor) -> Tensor:
    """By its power series where that keeps enough of float64's digits, and beyond by the asymptotic ones."""
    if _floating(x).dtype == torch.float64:
        raise Unsupported("it is computed in a wider float than its result, and float64 has none")
    x = x.double()
    even, odd, far = [3 ** (-2 / 3) / math.gamma(2 / 3)], [3 ** (-1 / 3) / math.gamma(1 / 3)], [1.0]
    for k in range(1, 23):
        even.append(even[-1] / (3 * k * (3 * k - 1)))
        odd.append(odd[-1] / (3 * k * (3 * k + 1)))
        far.append(far[-1] * (6 * k - 5) * (6 * k - 1) / (72 * k))
    near = _polynomial(x**3, even) - x * _polynomial(x**3, odd)
    phase = x.abs() * x.abs().sqrt() * (2 / 3)
    square = x.sign() / phase**2
    first, second = _polynomial(square, far[0:12:2]), _polynomial(square, far[1:12:2]) / phase
    falling = (-phase).exp() * (first - second) / 2
    waving = (phase - math.pi / 4).cos() * first + (phase - math.pi / 4).sin() * second
    beyond = torch.where(x > 0, falling, waving) * (math.pi * x.abs().sqrt()).rsqrt()
    return torch.where(x.isinf(), math.nan, torch.where(x.abs() < 5.75, near, beyond))


@decomposes(aten.special_spherical_bessel_j0.default)
def _spherical_bessel(x: Tensor) -> Tensor:
    x = _floating(x)
    return torch.where(x.isinf(), 0, torch.where(x == 0, 1, x.sin() / x))


@decomposes(aten.angle.default)
def _angle(x: Tensor) -> Tensor:
    x = _floating(x)
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)
