"""Imports the ops that take other ops or whole graphs as arguments, and collectives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import fx

from tfuse.frontend import ops, torch_private
from tfuse.frontend.importing import torch_higher_order
from tfuse.frontend.importing.calls import Calls, Kind, Traced
from tfuse.frontend.importing.torch_higher_order import HigherOrder
from tfuse.frontend.torch_private import OpOverload, pytree
from tfuse.graph.node import Call
from tfuse.planning.plan import Plan, note_use


class Compiler(Protocol):
    def plan(self, module: fx.GraphModule) -> Plan: ...

    def obstacle(self, tensor: torch.Tensor) -> str | None:
        """Why no generated kernel can touch the tensor."""


@dataclass(frozen=True)
class Body:
    """A branch, or the body of a loop."""

    plan: Plan
    gives_one: bool

    def __call__(self, *args: Any) -> Any:
        note_use(self.plan)
        results = self.plan._call(list(args))
        return results[0] if self.gives_one else tuple(results)


def handles(op: Any) -> bool:
    return torch_higher_order.is_higher_order(op) or torch_higher_order.is_collective(op)


@dataclass(frozen=True)
class Use:
    """One node of the ATen graph, and what those before it were imported as."""

    calls: Calls
    compiler: Compiler
    node: fx.Node
    values: Mapping[fx.Node, Any]

    @property
    def args(self) -> Any:
        return fx.map_arg(self.node.args, self.values.__getitem__)

    @property
    def kwargs(self) -> Any:
        return fx.map_arg(self.node.kwargs, self.values.__getitem__)

    @property
    def fake(self) -> Any:
        return self.node.meta.get("val")

    def imported(self) -> Any:
        if isinstance(self.node.target, OpOverload):
            return _collective(self)
        return _HANDLERS.get(ops.name(self.node.target), _left_to_pytorch)(self)

    def can_copy(self, tensors: Any) -> bool:
        return not any(self.compiler.obstacle(tensor.fake) for tensor in _tensors(tensors))


def _tensors(tree: Any) -> list[Traced]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Traced)]


def _left_to_pytorch(use: Use) -> Any:
    op = HigherOrder(ops.name(use.node.target), portable=False)
    return use.calls.call(op, use.args, use.kwargs, use.fake, "fallback", f"tfuse has no lowering for {op}")


def _control_flow(use: Use) -> Any:
    def body(module: fx.GraphModule) -> Body:
        return Body(use.compiler.plan(module), not isinstance(module.graph.output_node().args[0], list | tuple))

    op, args = HigherOrder(ops.name(use.node.target)), pytree.tree_map_only(fx.GraphModule, body, use.args)
    return use.calls.call(op, args, use.kwargs, use.fake, "library", "its bodies have plans of their own")


def _flex_attention(use: Use) -> Any:
    if not use.args[0].fake.is_cuda:
        return _left_to_pytorch(use)
    outputs = [item for item in torch_higher_order.items_of(use.node) if isinstance(item.meta.get("val"), torch.Tensor)]
    compiled, inputs = torch_higher_order.compile_with_inductor(use.node, outputs)
    args, fakes = [use.values[node] for node in inputs], [item.meta["val"] for item in outputs]
    results = use.calls.call(compiled, args, {}, fakes, "library", "Inductor has the kernels for flex_attention")
    made = dict(zip(outputs, results, strict=True))

    def taken_apart(node: fx.Node) -> Any:
        items = {user.args[1]: taken_apart(user) for user in node.users if user.target is operator.getitem}
        return items or made.get(node)

    return taken_apart(use.node)


def _mutating_op(use: Use) -> Any:
    """It gives the op's own results, or a None, and then each tensor that the op overwrites."""
    op = use.args[0]
    targets = torch_higher_order.overwritten_by(op, use.kwargs) if isinstance(op, OpOverload) else []
    if not _tensors(targets) or not use.can_copy(targets):
        return _left_to_pytorch(use)
    owned = pytree.tree_map_only(Traced, use.calls.own, targets)

    def view(base: Traced, take: Callable[[torch.Tensor], torch.Tensor]) -> Traced:
        with torch_private.faking([base.fake]):
            fake = take(base.fake)
        return base if fake is base.fake else Traced(base.node, fake, base)

    kwargs = torch_higher_order.arguments_for(op, use.kwargs, owned, view)
    returned, updated = use.fake[: -len(targets)], use.fake[-len(targets) :]
    fakes = [leaf for leaf in pytree.tree_leaves(updated) if leaf is not None]
    call = use.calls.call_node(op, (), kwargs, "fallback", f"tfuse has no lowering for {op}")
    call, made = use.calls.overwriting(call, _tensors(owned), fakes)
    left = iter(made)
    results = use.calls.results(call, returned, ()) if len(returned) > 1 else [use.calls.results(call, returned[0], ())]
    return [*results, *pytree.tree_map_only(Traced, lambda _: next(left), owned)]


def _triton_kernel(use: Use) -> Any:
    """It gives each argument that the kernel overwrites, by name."""
    names, given = use.kwargs["tensors_to_clone"], use.kwargs["kwargs"]
    if not use.can_copy([given[name] for name in names]):
        return _left_to_pytorch(use)
    owned = {name: use.calls.own(given[name]) for name in names}
    launch, kwargs = torch_higher_order.triton_launch({**use.kwargs, "kwargs": {**given, **owned}})
    call = use.calls.call_node(launch, (), kwargs, "library", "it is the user's own kernel")
    _, made = use.calls.overwriting(call, list(owned.values()), [use.fake[name] for name in names])
    return dict(zip(names, made, strict=True))


def _with_effects(use: Use) -> Any:
    """Calls keep their order anyway, so the token only passes through."""
    token, op, *args = use.args
    target = op if isinstance(op, OpOverload) else HigherOrder(ops.name(op))
    fake = use.fake[1:] if len(use.fake) > 2 else use.fake[-1] if len(use.fake) == 2 else None
    results = use.calls.call(target, args, use.kwargs, fake, "fallback", "it has side effects")
    return [token, *results] if len(use.fake) > 2 else [token, results]


def _replayed_random_op(use: Use) -> Any:
    """A checkpoint draws the same numbers again by saving the generator's state. Tracing left out what these give."""
    name = ops.name(use.node.target)
    op, *args = use.args[1:] if name == "run_with_rng_state" else use.args
    kwargs = {key: value for key, value in use.kwargs.items() if key != "rng_state"}
    args, kwargs = pytree.tree_map_only(Traced, lambda tensor: tensor.fake, (args, kwargs))
    with torch_private.faking([leaf for leaf in args if isinstance(leaf, torch.Tensor)]):
        fake = op(*args, **kwargs)
    if name == "run_and_save_rng_state":
        states = (user for user in use.node.users if user.target is operator.getitem and user.args[1] == 0)
        fake = next(states).meta["val"], fake
    kind: Kind = "library" if ops.is_library(op) else "fallback"
    return use.calls.call(HigherOrder(name), use.args, use.kwargs, fake, kind, f"a checkpoint draws {op} again")


def _collective(use: Use) -> Any:
    op, calls = use.node.target, use.calls
    if op is torch_higher_order.all_reduce() and use.can_copy(use.args) and use.args[0].fake.is_contiguous():
        own, in_place = calls.own(use.args[0]), torch_higher_order.all_reduce(in_place=True)
        call = calls.call_node(in_place, (own, *use.args[1:]), {}, "library", "it communicates", transfer="starts")
        return calls.overwriting(call, [own], [use.fake])[1][0]
    if ops.name(op) != "wait_tensor":
        return calls.call(op, use.args, use.kwargs, use.fake, "library", "it communicates", transfer="starts")
    wait = calls.call_node(op, use.args, {}, "library", "it waits for a collective", aliases=True, transfer="awaits")
    start = wait.args[0].args[0] if wait.args[0].op == "result" else None
    if start and start.attr_as(Call).transfer == "starts" and not start.attr_as(Call).mutates:
        # The collective reads its operands until here, so nothing may overwrite them earlier.
        wait = replace(wait, args=wait.args + start.args)
    calls.effects.append(wait)
    return calls.results(wait, use.fake, ())


_HANDLERS: dict[str, Callable[[Use], Any]] = {
    name: handler
    for handler, names in {
        _control_flow: "cond while_loop while_loop_stack_output map_impl scan invoke_subgraph",
        _flex_attention: "flex_attention flex_attention_backward",
        _mutating_op: "auto_functionalized auto_functionalized_v2",
        _triton_kernel: "triton_kernel_wrapper_functional",
        _with_effects: "with_effects",
        _replayed_random_op: "run_and_save_rng_state run_with_rng_state graphsafe_run_with_rng_state",
    }.items()
    for name in names.split()
}
