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
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward

from tfuse.errors import TraceError
from tfuse.frontend.autograd.gradients import Flow, Gradients
from tfuse.frontend.autograd.torch_joins import Joins

Shares = Callable[[Any, dict[str, Any], int, Tensor], Sequence[Any]]
_VISITED_IN_VAIN = (
    "a result that has a hook or retain_grad got a gradient, though it does not depend on the inputs that were asked "
    "for; eager would have skipped it, so leave it out of what you differentiate"
)
_is_for_all_leaves: Callable[[], bool] = torch.autograd._is_checkpoint_valid


class Links:
    """What the relays of all of a graph's calls have in common. `positions` are the outputs that take a gradient."""

    def __init__(self, flow: Flow, joins: Joins, positions: Sequence[int], shares: Shares) -> None:
        self.flow, self.joins, self.shares = flow, joins, shares
        seen = {n: own for n, own in flow.feeders.items() if flow.everything.arriving >> n & 1}
        self.relayed = {positions[n]: (n, [joins.shown[m] for m in own]) for n, own in seen.items()}
        order = TopologicalSorter(joins.after)
        for at, (_, feeders) in self.relayed.items():
            order.add(at, *feeders)
        self.order = list(order.static_order())
        self.fed = set[int]().union(*flow.feeders.values())


class Relays:
    """Those of one call."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._hooks: list[_Hooks] = []
        self._task, self._unpacked, self._visited = -1, dict[str, Any](), -1

    def linked(self, outputs: Sequence[Any], args: Sequence[Any]) -> tuple[Any, ...]:
        """The outputs, with relays."""
        outputs, links = list(outputs), self._links
        for at in links.order:
            if at in links.relayed:
                result, feeders = links.relayed[at]
                edges = [outputs[own] for own in feeders]
                outputs[at] = _Relay.apply(outputs[at], self, result, *edges)  # type: ignore[no-untyped-call]
            if at in links.joins.after:
                outputs[at] = links.joins.made(at, outputs, args)
        self._hooks = [_Hooks(outputs[at]) for at in links.joins.shown]
        return tuple(outputs)

    def send(self, node: Any, result: int, gradient: Tensor | None) -> Sequence[Any]:
        if self._task != (task := torch._C._current_graph_task_id()):  # All of one backward must agree.
            asked = self._asked()
            is_watched = any(asked >> n & 1 or self._hooks[n].is_watched for n in self._links.fed)
            self._task, self._unpacked = task, {"staged": True} if is_watched else {}
            self._visited = self._visited_in_eager(node) if is_watched else -1
        feeders = self._links.flow.feeders[result]
        if not self._unpacked or gradient is None:
            return [None] * len(feeders)
        shares = self._links.shares(node, self._unpacked, result, gradient)
        return [share if self._visited >> n & 1 else None for n, share in zip(feeders, shares, strict=True)]

    def finish(self, node: Any, arriving: Gradients) -> dict[str, Any]:
        """What the stages of this backward have unpacked. It is empty if there were none."""
        if not _is_for_all_leaves():
            watched = sum(hooks.is_watched << n for n, hooks in enumerate(self._hooks))
            if arriving & watched and arriving & watched & ~self._visited_in_eager(node):
                raise TraceError(_VISITED_IN_VAIN)
        unpacked, self._unpacked = self._unpacked, {}
        return unpacked if self._task == torch._C._current_graph_task_id() else {}

    def _asked(self) -> Gradients:
        edges = () if _is_for_all_leaves() else set(_asked_for())
        return sum(1 << n for n, hooks in enumerate(self._hooks) if hooks.edge in edges)

    def _visited_in_eager(self, node: Any) -> Gradients:
        """The results that lead to something that this backward was asked for."""
        if _is_for_all_leaves():
            return -1
        flow, visited = self._links.flow, self._asked()
        reaching = (own for own, needs in zip(flow.reaching, node.needs_input_grad, strict=False) if needs)
        for own, edge in zip(reaching, (edge for edge, _ in node.next_functions if edge), strict=False):
            visited |= own if _is_needed(edge) else 0
        for n in TopologicalSorter(flow.feeders).static_order():
            visited |= any(visited >> m & 1 for m in flow.feeders.get(n, ())) << n
        return visited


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
        self.tensor, self.edge, self._is_known = weakref.ref(result), _edge(result.grad_fn, result.output_nr), False
        if not result._backward_hooks:  # An argument keeps those that it had before its update.
            result._backward_hooks = self

    @property
    def is_watched(self) -> bool:
        return bool(self or getattr(self.tensor(), "retains_grad", False))

    def __setitem__(self, key: int, hook: Any) -> None:
        result: Any = self.tensor()
        if not self._is_known and result.grad_fn is not None:  # as `register_hook` does with a first hook
            result._backward_hooks = self  # Asking for the node of a view whose base was updated has dropped them.
            result.grad_fn._register_hook_dict(result)
        self._is_known = True
        super().__setitem__(key, _Spared(hook))


class _Spared(NamedTuple):
    hook: Callable[[Tensor], Any]

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None else self.hook(gradient)


def spare_hooks(nodes: Sequence[Any]) -> None:
    """Autograd visits these nodes with no gradient, where eager would not.

    The leaves' hooks must not be given None, and an `autograd.Function` must not take it for zeros.
    """
    pending, seen = list(nodes), {None, *nodes}
    while pending:
        hooks = getattr(getattr(node := pending.pop(), "variable", None), "_backward_hooks", None) or {}
        hooks.update({key: _Spared(hook) for key, hook in hooks.items() if not isinstance(hook, _Spared)})
        if isinstance(node, BackwardCFunction) and vars(node).keys().isdisjoint(("relays", "is_spared")):
            vars(node)["is_spared"] = True
            node.register_prehook(partial(_skip_if_idle, weakref.ref(node)))
        pending += (earlier := {own for own, _ in getattr(node, "next_functions", ())} - seen)
        seen |= earlier


def _skip_if_idle(reference: Callable[[], Any], gradients: Sequence[Any]) -> None:
    """The engine looks for `apply` on the node itself, before it does on its class."""
    node = reference()
    nothing = (None,) * len(node.needs_input_grad)
    for name in ("apply", "apply_boxed"):
        vars(node).pop(name, None)
        if all(gradient is None for gradient in gradients):
            setattr(node, name, lambda *_: nothing)


def _is_needed(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It is a leaf that `autograd.grad` was asked for.
        return True


def _edge(node: Any, output: int) -> tuple[int, int]:
    """A node of torch's own gets a new Python object each time."""
    return node and node._sequence_nr(), output


def _asked_for() -> Iterator[tuple[int, int]]:
    """The edges among the `inputs` of `autograd.grad`. Only its caller, which may be another thread, has them."""
    for innermost in sys._current_frames().values():
        frame: Any = innermost
        while frame is not None and frame.f_code is not _engine_run_backward.__code__:
            frame = frame.f_back
        for wanted in frame.f_locals["args"][3] if frame else ():
            yield _edge(wanted.grad_fn if isinstance(wanted, Tensor) else wanted.node, wanted.output_nr)
