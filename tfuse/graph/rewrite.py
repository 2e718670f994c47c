"""Rewrites of the whole graph, before it is cut into segments."""

from dataclasses import replace
from typing import Any

from tfuse.graph.node import Graph, Node

# Nodes with an identity beyond their value.
_UNIQUE = frozenset(["input", "call", "result", "write", "scatter", "cut"])


def pinned_nodes(graph: Graph) -> set[Node]:
    """The nodes that need a buffer of their own, whatever the cuts."""
    pinned = {output for output in graph.outputs if isinstance(output, Node)}
    for node in graph.nodes:
        if node.op in _UNIQUE:
            pinned.add(node)
            pinned.update(node.args if node.op == "call" else node.args[:1] if node.op == "scatter" else ())
    return pinned


def simplify(graph: Graph) -> Graph:
    """Compute equal subexpressions once."""
    pinned = pinned_nodes(graph)
    first: dict[tuple[Any, ...], Node] = {}
    new: dict[Node, Node] = {}
    for old in graph.nodes:
        args = tuple(new[arg] for arg in old.args)
        node = old if args == old.args else replace(old, args=args)
        if old not in pinned:
            # The repr tells 0.0 from -0.0, and NaN from nothing.
            attr = repr(node.attr) if isinstance(node.attr, float) else node.attr
            node = first.setdefault((node.op, args, attr, node.shape, node.dtype, node.device), node)
        new[old] = node

    def renamed(value: Any) -> Any:
        return new.get(value, value) if isinstance(value, Node) else value

    defined = {symbol: renamed(node) for symbol, node in graph.defined.items()}
    return Graph(graph.inputs, map(renamed, graph.outputs), map(renamed, graph.effects), defined, graph.hints)
