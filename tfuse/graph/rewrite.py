"""Rewrites of the whole graph, before it is cut into segments."""

from dataclasses import replace
from typing import Any

from tfuse.graph.node import VIEWS, Graph, Node
from tfuse.graph.pointwise import NARROW_FLOATS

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


def _fits_its_dtype(node: Node, args: tuple[Node, ...]) -> bool:
    """Whether the node is rounded, or only passes on values that fit."""
    if node.op == "map" and node.attr == "cast":
        return True
    passes_on = node.op in (*VIEWS, "pad", "cat", "gather") or (node.op == "map" and node.attr in ("copy", "where"))
    sources = args[:1] if node.op == "gather" else args[1:] if node.attr == "where" else args
    return passes_on and all(arg.dtype == node.dtype and not arg.widened for arg in sources)


def simplify(graph: Graph) -> Graph:
    """Compute equal subexpressions once, and widen the buffers of narrow floats that backward computes again.

    A cut would round such a value in one pass only, and a softmax's saved sum would no longer fit its terms.
    """
    pinned = pinned_nodes(graph)
    first: dict[tuple[Any, ...], Node] = {}

    def simplified(old: Node, args: tuple[Node, ...]) -> Node:
        narrow = old.origin.recomputed and old not in pinned and old.dtype in NARROW_FLOATS
        widened = narrow and not _fits_its_dtype(old, args)
        node = old if args == old.args and not widened else replace(old, args=args, widened=widened)
        return node if old in pinned else first.setdefault((node.signature, args, node.device, widened), node)

    return graph.rebuilt(simplified)
