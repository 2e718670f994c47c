"""Runs a call that is just like an earlier one, without looking for its trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tfuse.api.arguments import Call, check_no_overlap, is_number, is_odd
from tfuse.api.tracer import Trace
from tfuse.frontend import torch_private
from tfuse.frontend.torch_private import global_state

MISS = object()

_PLAIN_TENSORS = frozenset([torch.Tensor, torch.nn.Parameter])
_PLAIN_CONSTANTS = frozenset([bool, str, torch.dtype, torch.device, type(None)])


def exact_key(args: Sequence[Any], keywords: Sequence[str]) -> Hashable:
    """All that picking a trace looks at, numbers aside, if no argument is nested. Otherwise None."""
    key: list[Any] = [global_state(), *keywords]
    for arg in args:
        kind = type(arg)
        if kind in _PLAIN_TENSORS and not is_odd(arg):
            key += arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad, arg.is_leaf
        elif kind is int or kind is float:
            key.append(kind)
        elif kind in _PLAIN_CONSTANTS or isinstance(arg, torch.nn.Module):
            key.append((arg,))
        else:
            return None
    return tuple(key)


class Shortcut(NamedTuple):
    """`run` takes the arguments and then the keywords' values. It gives `MISS` if the trace does not serve."""

    run: Callable[..., Any]
    # Two checks, mostly in C++, that stand for `exact_key` in a call with the same keywords and number of arguments.
    same_arguments: Callable[..., bool] = bool
    same_state: Callable[[], bool] = bool
    argument_count: int = -1
    keywords: tuple[str, ...] = ()


def shortcut(found: Trace, call: Call) -> Shortcut:
    """Its functions are written for these very arguments, which halves their time. They hold no tensor of those."""
    own = [*call.tensors[call.argument_count :], *found.captured]
    named = {f"arg_{n}": leaf for n, leaf in enumerate(call.leaves)}
    tensors = "".join(f"{name}, " for name, leaf in named.items() if isinstance(leaf, torch.Tensor))
    numbers = {name: type(leaf).__name__ for name, leaf in named.items() if is_number(leaf)}
    constants = {name: leaf for name, leaf in named.items() if not (name in numbers or isinstance(leaf, torch.Tensor))}
    same_tensors = torch_private.tensor_guard(call.tensors[: call.argument_count])
    same = [f"same_tensors({tensors})", *(f"type({name}) is {kind}" for name, kind in numbers.items())]
    same += [f"{name} is constants[{name!r}]" for name in constants]
    snapshots = [snapshot for snapshot in (call.snapshot, found.called) if snapshot.modules]
    valid = [f"snapshots[{n}].is_current()" for n in range(len(snapshots))] + ["same_own(*own)"] * bool(own)
    tensors += "*own, " * bool(own)
    valid += [f"(operands := admit(({tensors}), ({', '.join(numbers)},))) is not None"] * bool(numbers)
    check = f"check_no_overlap(({tensors}), mutated, labels) or " * bool(found.mutated)
    run = f"{check}rebuild(run({tensors}{'*operands' * bool(numbers)})) if {' and '.join(valid) or True} else MISS"
    names = vars(found) | {
        "admit": found.admit, "own": own, "same_own": torch_private.tensor_guard(own), "same_tensors": same_tensors,
        "constants": constants, "snapshots": snapshots, "labels": call.labels if found.mutated else (),
        "check_no_overlap": check_no_overlap, "MISS": MISS,
    }  # fmt: skip
    runner, checker = (eval(f"lambda {', '.join(named)}: {text}", names) for text in (run, " and ".join(same)))
    state, count = torch_private.state_guard(), len(call.args)
    return Shortcut(runner, checker if len(same) > 1 else same_tensors, state, count, tuple(call.kwargs))
