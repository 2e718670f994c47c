"""Adapts the strides that tracing gives the result of an elementwise op, or of indexing.

Its rule misses how eager weighs a broadcast operand, a number and a dimension of size 1, and which ops eager makes of
others. So eager is asked, on tensors of a few elements whose strides lie in the same order.
"""

from __future__ import annotations

import math
import warnings
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfuse.frontend.importing.rehearsal import EXTENT, MAX_ELEMENTS
from tfuse.frontend.torch_private import OpOverload, is_mutable, leaves_of
from tfuse.frontend.torch_shapes import hint_of
from tfuse.frontend.torch_tracing import by_name, untraced

_UNTAGGED = "floor_divide", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like", "index"


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def with_eagers_strides(mode: Any, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    if not (_is_elementwise(op) and isinstance(result, Tensor) and result.dim() > 1):
        return result
    given = by_name(op, args, kwargs or {})
    tensors = leaves_of(Tensor, (*given.values(), result))
    if any(x.layout != torch.strided for x in tensors) or getattr(result, "constant", None) is not None:
        return result
    layouts = {id(x): _Layout(tuple(map(hint_of, x.shape)), tuple(map(hint_of, x.stride())), x.dtype) for x in tensors}
    if any(None in own.shape + own.strides or 0 in own.shape for own in layouts.values()):
        return result
    if all(own.strides == _packed(own.shape) for own in layouts.values()):
        return result
    smalls = {key: _small(own) for key, own in layouts.items()}
    if not result.is_cpu:  # Only the CPU makes a copy of an operand to promote it.
        wide = (x for name, x in given.items() if isinstance(x, Tensor) and name not in ("condition", "mask"))
        smalls |= {id(x): smalls[id(x)]._replace(dtype=torch.float32) for x in wide if x.is_floating_point()}

    def small(x: Any) -> Any:
        return tuple(map(small, x)) if isinstance(x, list | tuple) else smalls.get(id(x), hint_of(x))

    plain = ((name, small(x)) for name, x in given.items() if name not in ("device", "pin_memory"))
    if (found := _in_eager(op, tuple(plain))) is None:
        return result
    like = next((x for x in tensors if smalls[id(x)][:2] == found[:2]), None)
    inner = [[n for n, m, own in zip(result.shape, *found[:2], strict=True) if m > 1 and own < s] for s in found[1]]
    strides = tuple(map(math.prod, inner)) if like is None else like.stride()
    if tuple(map(hint_of, strides)) == layouts[id(result)].strides:
        return result
    with mode:
        return result.new_empty_strided(result.shape, strides)


def backend_for_any_batch(usual: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Tracing asks for a convolution's backend only to learn the result's strides."""
    if input.is_cpu and isinstance(input.size(0), torch.SymInt) and (batch := hint_of(input.size(0))):
        input = input.new_empty_strided((batch, *input.shape[1:]), input.stride())
    return usual(input, *args, **kwargs)


@cache
def _is_elementwise(op: Any) -> bool:
    is_own = isinstance(op, OpOverload) and op.namespace == "aten" and not is_mutable(op) and not op.is_view
    return is_own and (torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _UNTAGGED)


def _packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _small(x: _Layout) -> _Layout:
    """Strides keep their order, their ties and their gaps."""
    ends = {stride * n: (stride, min(n, EXTENT)) for n, stride in zip(x.shape, x.strides, strict=True) if n > 1}
    new, last = {0: 0}, 0
    for mark in sorted({1, *x.strides, *ends} - {0}):
        last = new[mark] = max(last + 1, new[ends[mark][0]] * ends[mark][1] if mark in ends else 0)
    return _Layout(tuple(min(n, EXTENT) for n in x.shape), tuple(new[stride] for stride in x.strides), x.dtype)


@lru_cache(maxsize=4096)
def _in_eager(op: OpOverload, given: tuple[tuple[str, Any], ...]) -> _Layout | None:
    def made(x: Any) -> Any:
        if not isinstance(x, _Layout):
            return list(map(made, x)) if isinstance(x, tuple) else x
        if math.prod(x.shape) > MAX_ELEMENTS:
            raise TypeError("it has too many dimensions")
        size = 1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True))
        value = int(op.overloadpacket is not torch.ops.aten.index)  # No divisor may be 0, and no index out of range.
        return torch.full([size], value, dtype=x.dtype, device="cpu").as_strided(x.shape, x.strides)

    with untraced(), warnings.catch_warnings(action="ignore"):
        try:
            result = op(**{name: made(x) for name, x in given})
        except (RuntimeError, TypeError, IndexError):  # The CPU refuses these operands, or only data gives a number.
            return None
        return _Layout(tuple(result.shape), result.stride(), result.dtype)
