"""Asks eager whether it accepts a call, by making the call on tensors of a few elements.

Tracing lets through much that eager's kernels refuse: a number that overflows the dtype, a dtype that has no kernel,
a parameter outside its domain. Which of them are refused differs by op, device and release, so no table would hold.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tfuse.frontend import torch_tracing
from tfuse.frontend.torch_private import OpOverload, pytree
from tfuse.frontend.torch_shapes import KEEP_STORAGE, SYMBOLIC, likely
from tfuse.graph.pointwise import DTYPES, compute_dtype

EXTENT = 4
MAX_ELEMENTS = 2**16
_CPU = torch.device("cpu")


class _Small(NamedTuple):
    """Stands for a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    start: int | None = None  # in a storage that it shares with others


class _Typed(NamedTuple):
    """Any other argument. As keys of a cache, 1, 1.0 and True must differ."""

    value: Any
    kind: type


class RefusedUpdate(Exception):
    """Eager will raise. The update is gone from the traced graph, and so cannot be left to PyTorch alone."""


def rehearse_update(op: OpOverload, args: Any, kwargs: Any, targets: Sequence[torch.Tensor]) -> None:
    """Raises if eager refuses a tensor that is written: for its dtype as `out=`, or for overlapping an operand."""
    given, outs = torch_tracing.by_name(op, args, kwargs), torch_tracing.out_parameters(op)
    tensors = [x for x in pytree.tree_leaves(given) if isinstance(x, torch.Tensor)]
    if not _can_be_rehearsed(op) or any(x.layout != torch.strided or x.is_nested for x in tensors):
        return
    starts: dict[int, int] = {}
    for target in targets:
        others = list(tensors)
        del others[list(map(id, others)).index(id(target))]
        for other in (other for other in others if not starts and torch_tracing.overlap(target, other)):
            shift = int(torch_tracing.overlap(target, other) == "partial")
            starts = (
                {id(target): 0, id(other): shift} if likely(target.numel()) > 1 else {id(other): 0, id(target): shift}
            )
    if not (outs or starts):
        return
    plain = op.overloadpacket if outs else op, _shrunk({name: x for name, x in given.items() if name not in outs})
    if all(_raises(op, _shrunk(given, starts), cpu) and not _raises(*plain, cpu) for cpu in (True, False)):
        raise RefusedUpdate(f"eager refuses what {op} writes to")


def is_refused(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether eager raises on these traced arguments, whatever the tensors hold and the traced numbers are."""
    if not _can_be_rehearsed(op):
        return False
    given = torch_tracing.by_name(op, args, kwargs)
    numbers = (given[name] for name in torch_tracing.scalar_parameters(op) if type(given.get(name)) in (int, float))
    is_doubtful = any(_largest(dtype) < abs(n) < math.inf or n != n for n in numbers for dtype in _dtypes(given))
    # A GPU takes long to load each kernel, and has one for whatever the CPU has.
    return (is_doubtful or _raises(op, _shrunk(given), True)) and _raises(op, _shrunk(given), False)


def bounded_numbers(op: Any, args: Any, kwargs: Any) -> Iterator[tuple[Any, torch.dtype]]:
    """The traced numbers that eager refuses once they overflow, each with the dtype that it must fit."""
    given = torch_tracing.by_name(op, args, kwargs) if _can_be_rehearsed(op) else {}
    for name in torch_tracing.scalar_parameters(op) if given else ():
        if isinstance(number := given.get(name), torch.SymInt | torch.SymFloat):
            kind, most = (int, 2**62) if isinstance(number, torch.SymInt) else (float, 1e300)
            for dtype in (dtype for dtype in _dtypes(given) if _largest(dtype) < most):
                if _raises(op, _shrunk(given | {name: kind(2 * _largest(dtype))}), False):
                    yield number, dtype
                    break


def _can_be_rehearsed(op: Any) -> bool:
    """The kernels of backward ops trust their operands' shapes. A foreach op is rehearsed tensor by tensor.

    The positions that describe a view would lie outside a small tensor.
    """
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    takes_a_view = op.is_view or torch.Tag.view_copy in op.tags or op in KEEP_STORAGE
    return not takes_a_view and "backward" not in op.__name__ and "foreach" not in op.__name__


def _dtypes(given: dict[str, Any]) -> list[torch.dtype]:
    """Those that a number may be converted to, from the narrowest."""
    found = {leaf.dtype for leaf in given.values() if isinstance(leaf, torch.Tensor)}
    found |= {leaf for leaf in given.values() if isinstance(leaf, torch.dtype)}
    found = (found & DTYPES) - {torch.bool} or {torch.get_default_dtype()}
    return sorted(found | set(map(compute_dtype, found)), key=_largest)


def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max


def _shrunk(given: dict[str, Any], starts: Mapping[int, int] = {}) -> tuple[tuple[str, Any], ...]:
    """Sizes that were equal stay so. No tensor is empty, so that 0 is an index into any."""

    def small(value: Any, is_size: bool = False) -> Any:
        if isinstance(value, torch.Tensor):
            shape = tuple(min(max(likely(n), 1), EXTENT) for n in value.shape)
            return _Small(shape, value.dtype, value.device, starts.get(id(value)))
        if isinstance(value, list | tuple):
            return tuple(small(item, is_size=True) for item in value)
        if is_size and isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
            value = min(max(likely(value), -1), EXTENT)  # A negative padding crops.
        elif isinstance(value, SYMBOLIC):
            value = 1 if isinstance(value, torch.SymInt) else 1.0 if isinstance(value, torch.SymFloat) else True
        return _Typed(value, type(value))

    return tuple((name, small(value)) for name, value in given.items())


@lru_cache(maxsize=4096)
def _raises(op: Any, given: tuple[tuple[str, Any], ...], on_the_cpu: bool) -> bool:
    """A call that tracing refuses as well shows nothing, since shrinking may be what is wrong with it."""
    on_the_cpu = on_the_cpu or not torch.cuda.is_available()
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
    fill = torch.ones if is_pointwise or "divide" in op.__name__ else torch.zeros
    shared: list[torch.Tensor] = []

    def made(value: Any) -> Any:
        if isinstance(value, _Small):
            like: Any = {"dtype": value.dtype, "device": _CPU if on_the_cpu else value.device}
            if value.start is None:
                return fill(value.shape, **like)
            shared[:] = shared or [fill(MAX_ELEMENTS, **like)]
            return shared[0][value.start :][: math.prod(value.shape)].view(value.shape)
        if isinstance(value, _Typed):
            return _CPU if on_the_cpu and value.kind is torch.device else value.value
        return [made(item) for item in value]

    def results(manner: AbstractContextManager[None]) -> list[Any] | None:
        shared.clear()
        with manner, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            try:
                return list(pytree.tree_leaves(op(**{name: made(value) for name, value in given})))
            except Exception:
                return None

    if is_pointwise and results(torch_tracing.untraced()) is not None:  # It is small, and tracing takes far longer.
        return False
    traced = results(torch_tracing.faking_afresh())
    if traced is None or any(x.numel() > MAX_ELEMENTS for x in traced if isinstance(x, torch.Tensor)):
        return False
    return results(torch_tracing.untraced()) is None
