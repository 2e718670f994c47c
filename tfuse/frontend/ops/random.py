"""Random ops, as functions of a seed and a position. They are decomposed early, so that backward saves only seeds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.custom_ops import SEED_RANGE, is_seed, random_bits
from tfuse.frontend.ops.eager_strides import laid_out_like
from tfuse.frontend.ops.lowering import entering, wide
from tfuse.frontend.ops.pointwise import as_probabilities
from tfuse.graph.pointwise import compute_dtype

aten = torch.ops.aten
TABLE: dict[Any, Callable[..., Any]] = {}
_decomposes = partial(entering, TABLE)


def _bits(size: Sequence[int], device: torch.device | None, is_half: bool = False) -> Tensor:
    bits: Tensor = random_bits(aten.randint.low(*SEED_RANGE, [], dtype=torch.int64, device=device), size, is_half)
    return bits


def _unit(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Uniform on [0, 1), from as many of the low bits as `dtype` holds."""
    if dtype == torch.float64:
        return (bits & (2**53 - 1)).double() * 2.0**-53
    return (bits.int() & (2**24 - 1)).float() * 2.0**-24


def _below(probability: float, like: Tensor) -> Tensor:
    return laid_out_like(like, _bits(like.shape, like.device, is_half=True) < round(probability * 2**32))


@_decomposes(aten.rand.default)
def _rand(size: Sequence[int], dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    value = _unit(_bits(size, device), dtype).to(dtype)
    return value if dtype.itemsize > 2 else torch.where(value == 1, 0.0, value)


@_decomposes(aten.randn.default)
def _randn(size: Sequence[int], dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Tensor:
    dtype, bits = dtype or torch.get_default_dtype(), _bits(size, device)
    angle = _unit(_bits(size, device) if dtype == torch.float64 else bits >> 32, dtype) * (2 * math.pi)
    return (torch.sqrt(-2 * torch.log(1 - _unit(bits, dtype))) * torch.cos(angle)).to(dtype)


@_decomposes(aten.randint.low)
def _randint(low: int, high: int, size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Any:
    # The remainder of 63 bits is biased by up to (high - low) / 2**63.
    if is_seed(aten.randint.low, (low, high, size)) or not 0 < high - low <= 2**32:
        return NotImplemented
    return ((_bits(size, device) & (2**63 - 1)) % (high - low) + low).to(dtype or torch.int64)


@_decomposes(aten.randint.default)
def _randint_from_zero(high: int, size: Sequence[int], **kwargs: Any) -> Any:
    return _randint(0, high, size, **kwargs)


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def decomposition(like: Tensor, *args: Any, **kwargs: Any) -> Any:
        dtype, device = kwargs.get("dtype") or like.dtype, kwargs.get("device") or like.device
        value = draw(*args, like.shape, dtype=dtype, device=device)
        layout = kwargs.get("memory_format") or torch.preserve_format
        return value if value is NotImplemented else laid_out_like(like, value, device=device, memory_format=layout)

    return decomposition


TABLE[aten.rand_like.default] = _like(_rand)
TABLE[aten.randn_like.default] = _like(_randn)
TABLE[aten.randint_like.default] = _like(_randint_from_zero)
TABLE[aten.randint_like.low_dtype] = _like(_randint)


@_decomposes(aten.uniform.default)
def _uniform(like: Tensor, low: float = 0.0, high: float = 1.0, generator: None = None) -> Tensor:
    value = (_rand(like.shape, compute_dtype(like.dtype), like.device) * (high - low) + low).to(like.dtype)
    return laid_out_like(like, torch.where(value == high, low, value))


@_decomposes(aten.normal_functional.default)
def _normal(like: Tensor, mean: float = 0.0, std: float = 1.0, generator: None = None) -> Tensor:
    return laid_out_like(like, (_randn(like.shape, compute_dtype(like.dtype), like.device) * std + mean).to(like.dtype))


def _normal_around(mean: Any, std: Any = 1.0, size: Any = None, generator: None = None, **options: Any) -> Any:
    """As in eager, a result is contiguous. Eager checks that a tensor of deviations has no negative one."""
    if isinstance(std, Tensor):
        return NotImplemented
    dtype, device = (mean.dtype, mean.device) if size is None else (options.get("dtype"), options.get("device"))
    dtype = dtype or torch.get_default_dtype()
    return (
        (_randn(mean.shape if size is None else size, compute_dtype(dtype), device) * std + mean).to(dtype).contiguous()
    )


_decomposes(aten.normal.Tensor_float, aten.normal.float_float)(_normal_around)


def _by_inversion(op: Any, quantile: Callable[..., Tensor]) -> None:
    """`quantile` takes a number strictly between 0 and 1, and the op's parameters."""

    @_decomposes(op)
    def decomposition(like: Tensor, *args: float, generator: None = None) -> Tensor:
        unit = _rand(like.shape, torch.promote_types(like.dtype, torch.float32), like.device)
        return laid_out_like(like, quantile(unit.clamp(min=torch.finfo(unit.dtype).eps / 4), *args).to(like.dtype))


_by_inversion(aten.exponential.default, lambda u, rate=1.0: u.log() / -rate)
_by_inversion(aten.geometric.default, lambda u, p: (u.log() / math.log1p(-p)).ceil())
_by_inversion(aten.cauchy.default, lambda u, median=0.0, sigma=1.0: (math.pi * (u - 0.5)).tan() * sigma + median)
_by_inversion(aten.log_normal.default, lambda u, mean=1.0, std=2.0: (torch.special.ndtri(u) * std + mean).exp())


@_decomposes(aten.rrelu_with_noise_functional.default)
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: None = None
) -> tuple[Tensor, Tensor]:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, _uniform(noise, lower, upper), 1)
    return x * slopes, laid_out_like(noise, slopes)


@_decomposes(aten.bernoulli.p)
def _bernoulli(like: Tensor, p: float = 0.5, generator: None = None) -> Tensor:
    return _below(p, like).to(like.dtype)


@_decomposes(aten.bernoulli.default, aten.bernoulli.Tensor)
def _bernoulli_each(like: Tensor, p: Tensor | None = None, generator: None = None) -> Tensor:
    p = as_probabilities(wide(like if p is None else p), "bernoulli expects all probabilities to be between 0 and 1")
    return laid_out_like(like, (_rand(like.shape, p.dtype, like.device) < p).to(like.dtype))


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _below(1 - p, x)
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept
