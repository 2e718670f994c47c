"""Adapts the one node that AOTAutograd gives autograd for a whole graph, so that it acts as eager's many nodes do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.autograd.gradients import Case
from tfuse.frontend.autograd.passes import Backward
from tfuse.frontend.autograd.torch_joins import Joins
from tfuse.frontend.autograd.torch_relays import Links, Relays, spare_hooks
from tfuse.frontend.autograd.torch_saved import SavedInputs, check_unchanged, has_packing_hooks
from tfuse.frontend.autograd.torch_wiring import differentiated

_NO_SECOND_DERIVATIVE = "tfuse has no double backward; leave uncompiled the code whose second derivative you need"
_keeps_the_graph = torch._C._autograd._get_current_graph_task_keep_graph


def as_eagers_nodes(function: Any, backward: Backward) -> tuple[Callable[..., Any], Joins]:
    """What to call in the place of AOTAutograd's `function.apply`, and what that call does of its wrapper's work."""
    node = _Node(function, backward)
    has_relays = len(node.results) + len(backward.views.twins) > 1 and not node.subclasses
    joins = Joins(function.metadata, backward.views if has_relays else None)
    links = Links(backward.flow, joins, node.results, node.shares)

    class CompiledFunction(function):  # type: ignore[misc]  # Profiles, and compiled autograd, know it by this name.
        forward, backward = staticmethod(node.forward), staticmethod(node.backward)

    def apply(*args: Any) -> Any:
        results = CompiledFunction.apply(*args)
        context = results[node.results[0]].grad_fn
        context.relays = Relays(links)
        return context.relays.linked(results, args)

    return apply if has_relays else CompiledFunction.apply, joins


class _Node:
    def __init__(self, function: Any, backward: Backward) -> None:
        self.function, self.passes, self.subclasses = function, backward, function.maybe_subclass_metadata
        self.results = differentiated(function.metadata)
        self.is_boxed = getattr(function, "boxed_grads_call", False)  # whether gradients come in a list
        self.complete: set[Case] = set()  # those that give each input a gradient
        self.saved_inputs = SavedInputs()
        ends = [0]
        for about in function.metadata.subclass_tangent_meta:
            ends.append(ends[-1] + _width(about))
        # A subclass has a gradient for each tensor in it.
        self.bits = [(1 << stop) - (1 << start) for start, stop in pairwise(ends)]

    def forward(self, context: Any, *args: Any) -> Any:
        context.computed, context.relays = _edges([x for x in args if isinstance(x, Tensor) and x.grad_fn]), None
        if self.subclasses:  # AOTAutograd takes their gradients apart, and so needs autograd's zeros.
            given = context.given = []
            context.register_prehook(lambda gradients: given.append([g is not None or None for g in gradients]))
        else:
            context.set_materialize_grads(False)
        outputs = self.function.forward(context, *args)
        context.noted, context.hooked = self.saved_inputs.note(args, context.to_save), has_packing_hooks()
        return outputs

    def backward(self, context: Any, *gradients: Any) -> Any:
        given = context.given.pop() if self.subclasses else gradients[0] if self.is_boxed else gradients
        arriving = sum(bits for n, bits in zip(self.results, self.bits, strict=True) if given[n] is not None)
        del given
        noted, context.noted = context.noted, context.noted if _keeps_the_graph() else ()
        if not arriving:
            spare_hooks([node for node, _ in context.next_functions])
            return (None,) * len(context.needs_input_grad)
        check_unchanged(noted)
        del noted
        unpacked = context.relays and context.relays.finish(context, arriving)
        case = Case(arriving, staged=bool(unpacked), zeros=bool(self.subclasses), hooked=context.hooked)
        with self.passes.running(case):
            found = self.function.backward(_Context(context, unpacked) if unpacked else context, *gradients)
        if self.subclasses and case != self.passes.flow.everything._replace(zeros=True):
            unreached, places = self.passes.flow.unreached(case), map(_place, self.subclasses.grad_input_metas)
            found = tuple(None if place in unreached else x for x, place in zip(found, places, strict=True))
        self._spare_hooks(context, case, found)
        return _refusing_derivatives(found, context) if torch.is_grad_enabled() else found

    def _spare_hooks(self, context: Any, case: Case, found: Sequence[Any]) -> None:
        if case not in self.complete:
            given = [x for x, needs in zip(found, context.needs_input_grad, strict=True) if needs]
            nodes = [node for node, _ in context.next_functions if node is not None]
            if idle := [node for node, x in zip(nodes, given, strict=False) if x is None]:
                spare_hooks(idle)
            else:
                self.complete.add(case)

    def shares(self, context: Any, unpacked: dict[str, Any], result: int, gradient: Tensor) -> Sequence[Any]:
        """Of one result's gradient, for the results that it is computed from."""
        check_unchanged(context.noted)
        gradients: list[Tensor | None] = [None] * self.function.metadata.num_forward_returns
        gradients[self.results[result]] = gradient
        case = Case(1 << result, staged=True, shares=self.passes.flow.feeders[result])
        with self.passes.running(case) as shares, torch.no_grad():
            self.function.backward(_Context(context, unpacked, True), *([gradients] if self.is_boxed else gradients))
        return _refusing_derivatives(shares, context, gradient) if torch.is_grad_enabled() else shares


class _Context:
    """For a backward in stages. A checkpoint lets the saved tensors be unpacked only once."""

    def __init__(self, context: Any, unpacked: dict[str, Any], keeps: bool = False) -> None:
        self._context, self._unpacked, self._keeps = context, unpacked, keeps

    @cached_property
    def saved_tensors(self) -> Any:
        if "saved" not in self._unpacked:
            self._unpacked["saved"] = self._context.saved_tensors
        return self._unpacked["saved"]

    def maybe_clear_saved_tensors(self) -> None:
        if not self._keeps:
            self._context.maybe_clear_saved_tensors()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


def _width(about: Any) -> int:
    return sum(map(_width, about.attrs.values())) if hasattr(about, "attrs") else 1


def _place(about: Any) -> int:
    return int(about.flat_tensor_start_idx if hasattr(about, "attrs") else about.unwrapped_idx)


def _raising(tensors: Sequence[Any]) -> Any:
    """The same values, with a node that leads to each of the tensors, and raises if it is run."""
    return torch._C._functions.DelayedError(_NO_SECOND_DERIVATIVE, len(tensors))(*tensors)


def _edges(tensors: Sequence[Tensor]) -> Tensor | None:
    """A tensor with no memory that autograd takes to depend on these."""
    if not tensors:
        return None
    with torch.enable_grad():
        holder: Tensor = _raising([torch.empty(0, device="cpu"), *tensors])[0]
    return holder


def _refusing_derivatives(gradients: Sequence[Any], context: Any, *others: Tensor) -> tuple[Any, ...]:
    """Under `create_graph`, the gradients must depend on each input, or their derivatives would pass for zeros."""
    leaves = [node.variable for node, _ in context.next_functions if hasattr(node, "variable")]
    sources = _edges([*leaves, *others, *([] if context.computed is None else [context.computed])])
    return tuple(x if x is None else _raising([x, sources])[0] for x in gradients)
