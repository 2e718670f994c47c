"""Shows autograd which of a graph's results are computed from others.

    hidden, loss = compiled(x)
    hidden.register_hook(print)

In eager the hook sees the gradient that `loss` sends to `hidden`, which in a compiled backward never leaves a kernel.
So `loss` gets a relay, a node with an edge to `hidden`. Where nobody looks at such a result's gradient, relays pass
their own on, and backward runs whole. Otherwise it runs in stages, and each relay sends its shares along its edges.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

Shares = Callable[[Any, dict[str, Any], int, Tensor], Sequence[Any]]


class Relays:
    """Those of one call."""

    def __init__(self, feeders: Mapping[int, Sequence[int]], shares: Shares) -> None:
        self._feeders, self._shares = feeders, shares
        self._hooks: list[_Hooks] = []
        self._task, self._unpacked = -1, dict[str, Any]()

    def linked(self, outputs: Sequence[Any], positions: Sequence[int]) -> tuple[Any, ...]:
        """The outputs, with relays. Those that take a gradient are at the `positions`."""
        outputs = list(outputs)
        for result in TopologicalSorter(self._feeders).static_order():
            if feeders := [outputs[positions[n]] for n in self._feeders.get(result, ())]:
                at = positions[result]
                outputs[at] = _Relay.apply(outputs[at], self, result, *feeders)  # type: ignore[no-untyped-call]
        hooks = [_Hooks(outputs[at]) for at in positions]
        self._hooks = [hooks[n] for n in set().union(*self._feeders.values())]
        return tuple(outputs)

    def send(self, node: Any, result: int, gradient: Tensor | None) -> Sequence[Any]:
        if self._task != (task := torch._C._current_graph_task_id()):  # All of one backward must agree.
            self._task, self._unpacked = task, {"staged": True} if self._is_watched() else {}
        if self._unpacked and gradient is not None:
            return self._shares(node, self._unpacked, result, gradient)
        return [None] * len(self._feeders[result])

    def finish(self) -> dict[str, Any]:
        """What the stages of this backward have unpacked. It is empty if there were none."""
        unpacked, self._unpacked = self._unpacked, {}
        return unpacked if self._task == torch._C._current_graph_task_id() else {}

    def _is_watched(self) -> bool:
        asked = set() if torch.autograd._is_checkpoint_valid() else set(_asked_for())
        return any(hooks or hooks.edge in asked or getattr(hooks.tensor(), "retains_grad", 0) for hooks in self._hooks)


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, relays: Relays, result: int, *feeders: Tensor) -> Tensor:
        context.relays, context.result = relays, result
        context.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient, None, None, *context.relays.send(context.next_functions[0][0], context.result, gradient)


class _Hooks(OrderedDict[int, Any]):
    """Takes the hooks that a result is given, which outlive the result. As in eager, an unused one's do not run."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.tensor, self.edge, self._is_known = weakref.ref(result), (id(result.grad_fn), result.output_nr), False
        result._backward_hooks = self

    def __setitem__(self, key: int, hook: Any) -> None:
        result: Any = self.tensor()
        if not self._is_known and result.grad_fn is not None:  # as `register_hook` does with a first hook
            result.grad_fn._register_hook_dict(result)
        self._is_known = True
        super().__setitem__(key, _Spared(hook))


class _Spared(NamedTuple):
    hook: Callable[[Tensor], Any]

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None else self.hook(gradient)


def spare_hooks(nodes: Sequence[Any]) -> None:
    """Autograd visits these nodes with no gradient, where eager would not. The leaves' hooks must not be given None."""
    pending, seen = list(nodes), {None, *nodes}
    while pending:
        hooks = getattr(getattr(node := pending.pop(), "variable", None), "_backward_hooks", None) or {}
        hooks.update({key: _Spared(hook) for key, hook in hooks.items() if not isinstance(hook, _Spared)})
        pending += (earlier := {own for own, _ in getattr(node, "next_functions", ())} - seen)
        seen |= earlier


def _asked_for() -> Iterator[tuple[int, int]]:
    """The edges among the `inputs` of `autograd.grad`. Only its caller, which may be another thread, has them."""
    for innermost in sys._current_frames().values():
        frame: Any = innermost
        while frame is not None and frame.f_code is not _engine_run_backward.__code__:
            frame = frame.f_back
        for wanted in frame.f_locals["args"][3] if frame else ():
            yield id(wanted.grad_fn if isinstance(wanted, Tensor) else wanted.node), wanted.output_nr
