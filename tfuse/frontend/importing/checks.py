"""Keeps the errors of ops whose results are not read, or only in part. Eager runs every op on every element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.importing import rehearsal, torch_higher_order
from tfuse.frontend.torch_private import OpOverload
from tfuse.graph.build import Builder
from tfuse.graph.extents import Extent, symbols_in
from tfuse.graph.node import Graph, Indexing, Node

aten = torch.ops.aten
_CHECKS = aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default


@fx.has_side_effect
def keep(value: Any) -> None:
    """A reader that keeps an op in the graph. It is imported as nothing."""


def keep_raising_ops(module: fx.GraphModule) -> None:
    """Keeps each op of forward that may raise and that no result of forward needs, and backward's own checks.

    Other ops of backward go if they are not read, since tracing derives gradients that eager is never asked for.
    """
    graph, backward = module.graph, torch_tracing.nodes_of_backward(module.graph)
    needed: set[fx.Node] = set()
    for node in [node for node in reversed(graph.nodes) if node not in backward]:
        if node.target in _CHECKS or (node not in needed and not node.is_impure(False) and _may_raise(node)):
            _keep(node, "forward")
            needed.add(node)
        if node in needed or node.is_impure(False):
            needed.update(node.all_input_nodes)
    for node in [node for node in backward if node.target in _CHECKS]:
        graph.output_node().prepend(node)  # Torch drops what nothing reads ahead of the first use of a gradient.
        _keep(node, "backward")
    for body in _bodies(graph.nodes):
        keep_raising_ops(body)
    module.recompile()


def _keep(node: fx.Node, in_pass: str) -> None:
    with node.graph.inserting_after(node):
        reader = node.graph.call_function(keep, (node,))
    reader.meta["val"] = None
    for own in (reader, node) if node.target in _CHECKS else (reader,):
        torch_tracing.hold_in(in_pass, own)


def _bodies(nodes: Any) -> list[fx.GraphModule]:
    found = (getattr(node.graph.owning_module, node.target, None) for node in nodes if node.op == "get_attr")
    return [value for value in found if isinstance(value, fx.GraphModule)]


def _may_raise(node: fx.Node) -> bool:
    op = node.target
    if torch_higher_order.is_higher_order(op):
        inside = (own for body in _bodies(node.all_input_nodes) for own in body.graph.nodes)
        return any(own.op == "call_function" and (own.is_impure(False) or _may_raise(own)) for own in inside)
    if not isinstance(op, OpOverload) or ops.is_view(op) or torch_higher_order.is_collective(op):
        return False
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    if ops.is_known(op):
        is_doubtful = rehearsal.is_refused(op, args, kwargs) or any(rehearsal.bounded_numbers(op, args, kwargs))
        return is_doubtful or ops.checks_values(op, node.meta.get("val"))
    if ops.is_library(op):  # It looks at no value, but tracing lets operands of two dtypes through.
        is_mixed = len({arg.dtype for arg in args if isinstance(arg, torch.Tensor)}) > 1
        return is_mixed and rehearsal.is_refused(op, args, kwargs)
    # Nothing is known of any other op that PyTorch runs, except that a question about sizes looks at no value.
    result = node.meta.get("val")
    gives_numbers = op is aten.size.default or not isinstance(result, torch.Tensor | tuple | list | None)
    takes_a_tensor = any(isinstance(arg.meta.get("val"), torch.Tensor) for arg in node.all_input_nodes)
    return takes_a_tensor and not gives_numbers and op.namespace not in ("prims", "tfuse")


def of_unread_indices(graph: Graph, lookups: Sequence[Node]) -> list[Node]:
    """Nodes that check the indices of those gathers and scatters which the graph does not compute whole."""
    whole = {node.serial for node in _computed_whole(graph) if not any(_may_be_empty(graph, n) for n in _extents(node))}
    return [check for node in lookups if node.serial not in whole for check in _checks_of(node)]


def _may_be_empty(graph: Graph, extent: Extent) -> bool:
    return extent == 0 or not symbols_in(extent).isdisjoint(graph.defined)


def _extents(node: Node) -> list[Extent]:
    """Of a scatter, those that its indices address. A kernel leaves out a store into no elements."""
    dims = zip(node.shape, node.attr_as(Indexing).dims, strict=True) if node.op == "scatter" else ()
    return [extent for extent, dim in dims if dim is None]


def _computed_whole(graph: Graph) -> set[Node]:
    constant: set[Node] = set()
    for node in graph.nodes:
        if node.op == "constant" or (node.args and constant.issuperset(node.args)):
            constant.add(node)
    found = {node for node in (*graph.outputs, *graph.effects) if isinstance(node, Node)}
    for node in reversed(graph.nodes):
        if node.op in ("call", "scatter") or (node in found and 0 not in node.shape):
            found.update([node, *_read_whole(node, constant)])
    return found


def _read_whole(node: Node, constant: set[Node]) -> Sequence[Node]:
    if node.op in ("slice", "window") or (node.attr == "where" and node.args[0] in constant):
        return ()
    if node.op == "pad":  # Its source may be cropped, and hides a part of the background.
        return ()
    return node.args[1:] if node.op == "gather" else node.args


def _checks_of(node: Node) -> Iterator[Node]:
    build, is_gather = Builder(node.device, node.origin), node.op == "gather"
    extents = (
        extent for extent, dim in zip(node.args[0].shape, node.attr_as(Indexing).dims, strict=True) if dim is None
    )
    if 0 not in (node if is_gather else node.args[1]).shape:
        for extent, index in zip(extents, node.args[1 if is_gather else 2 :], strict=True):
            yield build.in_range(index, extent, node.attr_as(Indexing).wrap, node.attr_as(Indexing).complaint)
