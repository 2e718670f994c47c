"""What the rewrites of the ATen graph share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.options import Options
from tfuse.frontend.torch_tracing import fake_of

aten = torch.ops.aten
ZEROS = aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default
CONVERT = torch.ops.prims.convert_element_type.default  # It rounds nothing.
CASTS = CONVERT, aten._to_copy.default
Call = Callable[..., fx.Node]  # adds an op to the graph
Rule = Callable[[Any, Call], fx.Node | None]  # gives the node that takes the place of the old one, or None


def apply_rules(graph: fx.Graph, rules: Mapping[Any, Rule], options: Options) -> None:
    for node in [node for node in graph.nodes if node.target in rules]:
        operands = [own for own in map(fake_of, node.all_input_nodes) if isinstance(own, torch.Tensor)]
        if all(own.layout == torch.strided for own in operands) and options.fuses_on(operands[0].device):
            with graph.inserting_before(node):
                new = rules[node.target](node, partial(torch_tracing.add_call, graph, node))
            if new is not None:
                node.replace_all_uses_with(new)
                graph.erase_node(node)


def views_of(node: fx.Node) -> list[fx.Node]:
    """Also those of its views, each after its source."""
    found = [node]
    for own in found:
        found += [user for user in own.users if ops.is_view(user.target)]
    return found[1:]


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """Its users, and in the place of each view the users of that."""
    return (user for own in (node, *views_of(node)) for user in own.users if not ops.is_view(user.target))


def calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.target in targets


def is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return bool(value == 0)
    return value.target in ZEROS or (
        calls(value, aten.scalar_tensor.default, aten.full.default) and is_zero(value.args[-1])
    )


def size_of(node: fx.Node, dim: int, call: Call) -> Any:
    """As an op's argument."""
    size = fake_of(node).size(dim)
    return size if type(size) is int else call(aten.sym_size.int, node, dim)


def is_last(node: fx.Node, dim: Any) -> bool:
    return (dim if isinstance(dim, list) else [dim]) in ([-1], [fake_of(node).dim() - 1])


def drop_rounding(cast: fx.Node) -> None:
    cast.target, cast.args, cast.kwargs = CONVERT, (cast.args[0], fake_of(cast).dtype), {}


def erase_unused(node: fx.Node) -> None:
    if not node.users and node.op == "call_function" and not node.is_impure():
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for own in operands:
            erase_unused(own)
