"""Adapts what the checks of eager need from tracing: the tags of its nodes, schemas, and a way out of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, Literal

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq
from torch.utils._python_dispatch import _disable_current_modes

from tfuse.frontend.torch_private import OpOverload, diverted, faking, in_forward_mode, is_dense, tensors_in

CUSTOM_BACKWARD = "tfuse_custom_backward"


def fake_of(node: Any) -> Any:
    """The value that tracing gave a node of an ATen graph."""
    return node.meta.get("val")


def nodes_of_backward(graph: fx.Graph) -> dict[fx.Node, None]:
    """In their order. Only a joint graph has tags, and the nodes of a custom `backward` have none even there."""
    tags = {node: node.meta.get("partitioner_tag", "") for node in graph.nodes if node.op != "output"}
    return {node: None for node, tag in tags.items() if not tag.endswith("forward")} if any(tags.values()) else {}


def mark_custom_backwards(graph: fx.Graph) -> None:
    """Numbers a joint graph's nodes by the user's `backward` that they are in. Autograd runs each whole, or not."""
    runs = itertools.groupby(nodes_of_backward(graph), lambda n: (n.meta.get("partitioner_tag"), n.meta.get("seq_nr")))
    for number, ((tag, _), nodes) in enumerate(runs):
        for node in nodes if tag is None else ():
            node.meta[CUSTOM_BACKWARD] = number


def hold_in(name_of_pass: str, node: fx.Node) -> None:
    """Each pass would get a copy of a node with side effects, if it has the node's operands."""
    node.meta["partitioner_tag"] = f"must_be_in_{name_of_pass}"


def move_to_forward(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "is_forward"


def add_call(graph: fx.Graph, like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """At the graph's insertion point, with the source line and the tags of `like`."""
    node = graph.call_function(op, args, kwargs)
    node.meta = like.meta.copy()
    trace_again(node)
    return node


def trace_again(node: Any) -> None:
    """Gives it the value that its operands now lead to."""
    fakes, named = fx.map_arg((node.args, node.kwargs), lambda own: own.meta["val"])
    with faking(fakes[:1]):
        node.meta["val"] = node.target(*fakes, **named)
    node.meta.pop("tensor_meta", None)


def is_a_derivative(op: Any) -> bool:
    """Whether it is the backward of one of PyTorch's ops, and takes the gradient first."""
    is_own = isinstance(op, OpOverload) and op.namespace == "aten" and "_backward" in op.name()
    return is_own and op._schema.arguments[0].name in ("grad", "grad_output")


def by_name(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    return {**{parameter.name: value for parameter, value in zip(op._schema.arguments, args, strict=False)}, **kwargs}


@cache
def scalar_parameters(op: OpOverload) -> list[str]:
    """Those that take a number of any type, which the kernel converts to a dtype of its choice."""
    return [own.name for own in op._schema.arguments if str(own.type) in ("number", "Optional[number]")]


def out_parameters(op: OpOverload) -> list[str]:
    return [own.name for own in op._schema.arguments if own.is_out]


def overlap(a: torch.Tensor, b: torch.Tensor) -> Literal["full", "partial"] | None:
    """As far as eager's kernels look, which is only at dense tensors."""
    if b.layout != torch.strided or a.dtype != b.dtype or not (share_memory(a, b) and is_dense(a) and is_dense(b)):
        return None
    (start, stop), (other_start, other_stop) = ((x.storage_offset(), x.storage_offset() + x.numel()) for x in (a, b))
    if not all(map(guard_or_false, (start < other_stop, other_start < stop, a.numel() > 0, b.numel() > 0))):
        return None
    return (
        "full"
        if guard_or_false(sym_eq((start, stop, a.stride()), (other_start, other_stop, b.stride())))
        else "partial"
    )


def may_write(op: OpOverload) -> bool:
    """This also knows of the statistics that batch norm updates, which its schema leaves out."""
    return bool(torch._C._SchemaInfo(op._schema).is_mutable())


def is_repeatable(node: fx.Node) -> bool:
    """Whether a second call with the same operands could as well return the first one's result."""
    op = node.target
    if node.op != "call_function" or node.is_impure() or isinstance(op, torch._ops.HigherOrderOperator):
        return False
    return not isinstance(op, OpOverload) or not (torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name())


def storage_of(value: Any) -> int | None:
    is_plain = isinstance(value, fake_tensor.FakeTensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if is_plain else None


def is_autocast(op: Any, x: torch.Tensor) -> bool:
    """Whether autocast is on for the tensor's device, and has a rule for the op."""
    key = torch.DispatchKey.AutocastCUDA if x.is_cuda else torch.DispatchKey.AutocastCPU
    return torch.is_autocast_enabled(x.device.type) and bool(op.has_kernel_for_dispatch_key(key))


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def as_eager_composes() -> AbstractContextManager[Any]:
    """Ops are taken apart by eager's own code, so their results alias what eager's do."""
    return no_python_dispatcher()


def is_plain(x: torch.Tensor) -> bool:
    """Whether no subclass, transform of `torch.func` or forward-mode tangent needs a rule for each op on it."""
    is_transformed = torch._C._are_functorch_transforms_active() or in_forward_mode()
    return not (is_transformed or x.is_nested or hasattr(x, "__tensor_flatten__")) and x.layout == torch.strided


def noting(**notes: object) -> AbstractContextManager[Any]:
    """On each node that is traced inside."""
    context: AbstractContextManager[Any] = traceback.annotate({f"tfuse_{name}": own for name, own in notes.items()})
    return context


def note_on(node: fx.Node, name: str) -> Any:
    return node.meta.get("custom", {}).get(f"tfuse_{name}")


def unrecorded(operands: Any) -> AbstractContextManager[Any]:
    """Ops run on these tensors of the trace, and leave no nodes."""
    for x in tensors_in(operands):
        x.detach()  # A view whose base has changed is made again on its next use, which the trace must see.
    return disable_proxy_modes_tracing()


@contextmanager
def untraced() -> Iterator[None]:
    """Ops run as in eager, and no trace records them."""
    with _disable_current_modes(), unset_fake_temporarily(), no_python_dispatcher(), torch._C._DisableAutocast():
        yield


@contextmanager
def faking_afresh() -> Iterator[None]:
    """Ops run as in tracing, on fake tensors that belong to no trace. Their errors are not logged."""
    with untraced(), FakeTensorMode(), enable_python_dispatcher(), diverted(fake_tensor.log, lambda _: None):
        yield
