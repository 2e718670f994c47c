"""Adapts torch's higher-order ops and collectives: how they encode their arguments, and how Inductor is handed one."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
import torch._functorch.config
from torch import fx
from torch._higher_order_ops import auto_functionalize

Tensor = TypeVar("Tensor")


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


def is_collective(op: Any) -> bool:
    namespaces = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "_dtensor")
    return isinstance(op, torch._ops.OpOverload) and op.namespace in namespaces


def all_reduce(in_place: bool = False) -> Any:
    collectives = torch.ops._c10d_functional
    return (collectives.all_reduce_ if in_place else collectives.all_reduce).default


@dataclass(frozen=True)
class HigherOrder:
    """A higher-order op, by name so that it can be pickled."""

    name: str
    portable: bool = True  # whether its arguments mean the same in another process

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(torch.ops.higher_order, self.name)(*args, **kwargs)

    def __str__(self) -> str:
        return f"higher_order.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.portable:
            raise pickle.PicklingError(f"{self} refers to objects of this process")
        return HigherOrder, (self.name,)


def overwritten_by(op: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    """Of the arguments of `auto_functionalized`, those that the op overwrites or overwrites views of."""
    if "_all_bases" in kwargs:
        return list(kwargs["_all_bases"])
    return [kwargs[name] for name in auto_functionalize.get_mutable_args(op)[0]]


def arguments_for(
    op: Any,
    kwargs: Mapping[str, Any],
    targets: Sequence[Tensor],
    view: Callable[[Tensor, Callable[[torch.Tensor], torch.Tensor]], Tensor],
) -> dict[str, Any]:
    """The op's own arguments, with `targets` in the place of those from `overwritten_by`."""
    names, types = auto_functionalize.get_mutable_args(op)
    own = {name: value for name, value in kwargs.items() if not name.startswith(("_all_bases", "_only_clone_these"))}
    if "_all_bases" not in kwargs:
        return own | dict(zip(names, targets, strict=True))

    def argument(how: Any) -> Any:
        if how is None or isinstance(how, list):
            return how and [argument(item) for item in how]
        return view(targets[how.base_index], lambda base: how.regenerate_view([base] * len(targets)))

    views = auto_functionalize.read_view_information_from_args(names, types, own, [])  # It takes its keys out of `own`.
    return own | {name: argument(how) for name, how in views.items()}


def triton_launch(kwargs: Mapping[str, Any]) -> tuple[HigherOrder, dict[str, Any]]:
    """The op that runs a user's kernel in place, and its arguments, given those of the op that runs it on clones."""
    own = {name: value for name, value in kwargs.items() if name not in ("tensors_to_clone", "tensor_bases")}
    return HigherOrder("triton_kernel_wrapper_mutation", portable=False), own


@dataclass(frozen=True)
class FromInductor:
    run: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.run(*args)

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError("Inductor keeps its kernels in a cache of its own")


def items_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that take the node's tuple apart, at any depth."""
    items = (user for user in node.users if user.target is operator.getitem and user.users)
    return [found for item in items for found in (item, *items_of(item))]


def compile_with_inductor(node: fx.Node, outputs: Sequence[fx.Node]) -> tuple[FromInductor, list[fx.Node]]:
    """A function that gives the `outputs` among the node's items, and the nodes whose values it takes."""
    from torch._inductor import standalone_compile

    outer, graph = node.graph.owning_module, fx.Graph()
    # Inductor can only work out sizes from symbols that it is given.
    sizes = [n for n in node.graph.find_nodes(op="placeholder") if isinstance(n.meta.get("val"), torch.SymInt)]
    attributes = {n: operator.attrgetter(str(n.target))(outer) for n in node.all_input_nodes if n.op == "get_attr"}
    bodies = {n: value for n, value in attributes.items() if isinstance(value, fx.GraphModule)}
    inputs = list(dict.fromkeys([*sizes, *(n for n in node.all_input_nodes if n not in bodies)]))
    copies = {n: graph.placeholder(n.name) for n in inputs} | {n: graph.get_attr(str(n.target)) for n in bodies}
    whole = graph.call_function(node.target, *fx.map_arg((node.args, node.kwargs), copies.__getitem__))  # type: ignore[arg-type]
    copies[node] = whole
    for item in items_of(node):
        copies[item] = graph.call_function(operator.getitem, fx.map_arg(item.args, copies.__getitem__))
    graph.output(tuple(copies[item] for item in outputs))
    module = fx.GraphModule({str(n.target): body for n, body in bodies.items()}, graph)
    fakes = [n.meta["val"] for n in inputs]
    with (
        fx.traceback.preserve_node_meta(enable=False),
        torch._functorch.config.patch(remat_using_tags_for_fwd_loss_bwd_graph=False),
        torch.no_grad(),
    ):
        return FromInductor(standalone_compile(module, fakes, dynamic_shapes="from_tracing_context")), inputs
