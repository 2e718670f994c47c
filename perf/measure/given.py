"""Makes a workload of a function or a module, and the arguments, that a user has at hand."""

from __future__ import annotations

import copy
import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from tfuse.api.fuse import parts

from ..errors import UsageError, summary
from ..suites import Entry
from ..workload import Function, Step, Workload, tensors


@dataclass(frozen=True)
class Given(Entry):
    """An entry that only this process can load."""

    workload: Workload = field(compare=False)

    def load(self) -> Workload:
        return self.workload


def workload_of(fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any], device: str) -> Workload:
    """Every call gets copies of the arguments and of the module, so the user's own never change."""
    if not callable(fn):
        raise UsageError(f"compare takes a function or a module, not {type(fn).__name__}")
    if hasattr(fn, "_torchdynamo_orig_callable") or isinstance(fn, torch._dynamo.OptimizedModule):
        raise UsageError("compare compiles for itself; give it the function or module as it was before torch.compile")
    plain, traces = parts(fn)
    name = getattr(plain, "__name__", type(plain).__name__)
    call, given = _by_position(plain, args, kwargs)
    if not (found := tensors(given)):
        raise UsageError(f"there is no tensor among the arguments of {name}")
    if not any(tensor.device.type == device for tensor in found):
        raise UsageError(f"the tensors of {name} are on {found[0].device}; move them to {device}")
    workload = Workload(
        name,
        call,
        lambda: _copied(given),
        model=any(isinstance(leaf, nn.Module) for leaf in tree_leaves(given)),
        breaks=True,
        standalone=traces is not None,
        options=vars(traces.options) if traces else {},
    )
    try:
        return _as_it_runs(workload, device)
    except Exception as error:
        raise UsageError(f"{name} fails in eager: {summary(error)}") from error


def _by_position(fn: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Function, tuple[Any, ...]]:
    """A workload has no keywords, and its module is an argument."""
    if isinstance(fn, nn.Module):
        return (lambda module, args, kwargs: module(*args, **kwargs)), (fn, args, kwargs)
    if inspect.ismethod(fn) and isinstance(fn.__self__, nn.Module):
        return _by_position(fn.__func__, (fn.__self__, *args), kwargs)
    return ((lambda args, kwargs: fn(*args, **kwargs)), (args, kwargs)) if kwargs else (fn, args)


def _copied(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the same strides and shared memory. A tensor that autograd made becomes a leaf."""
    memo: dict[int, Any] = {}
    for leaf in tree_leaves(args):
        if isinstance(leaf, torch.Tensor) and id(leaf) not in memo:
            memo[id(leaf)] = copy.deepcopy(leaf.detach(), memo).requires_grad_(leaf.requires_grad)
    return copy.deepcopy(args, memo)


def _as_it_runs(workload: Workload, device: str) -> Workload:
    """Eager tells whether there is a backward pass, and how many flops the products have."""
    args = workload.arguments(device)
    is_wanted = any(tensor.requires_grad for tensor in tensors(args))
    train = is_wanted and any(output.requires_grad for output in tensors(workload.fn(*args)))
    with FlopCounterMode(display=False) as counter:
        Step(workload.fn, workload.arguments(device), train)()
    # Attention is counted as if it had no mask, which could put the floor above a time that was measured.
    counts = counter.get_flop_counts().get("Global", {})
    return replace(workload, train=train, flops=sum(n for op, n in counts.items() if "attention" not in str(op)))
