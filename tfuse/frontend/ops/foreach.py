"""The `_foreach_` ops of optimizers, as one op for each tensor. Fusion and packing put them together again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import functional_overloads

aten = torch.ops.aten

_SAME_NAME = """abs acos add asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac lerp
lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero"""
_SINGLE: dict[str, Callable[..., Any]] = {
    **{name: getattr(aten, name) for name in _SAME_NAME.split()},
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
}


def _each(single: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tensor]:
    """An argument that is no list is the same for every tensor."""
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    return [single(*(arg[n] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs) for n in range(count)]


# Two overloads take their factors in a CPU tensor, whose values tracing does not have.
TABLE = {
    op: partial(_each, single)
    for name, single in _SINGLE.items()
    for op in functional_overloads(getattr(aten, f"_foreach_{name}"))
    if op not in (aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor)
}
