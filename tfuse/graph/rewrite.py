"""Rewrites of the whole graph, before it is cut into segments."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from tfuse.graph.extents import product
from tfuse.graph.node import VIEWS, Graph, Node
from tfuse.graph.pointwise import NARROW_FLOATS

# Nodes with an identity beyond their value.
_UNIQUE = frozenset(["input", "call", "result", "write", "scatter", "cut"])


def pinned_nodes(graph: Graph, generated: Container[Node] = ()) -> set[Node]:
    """The nodes that need a buffer of their own whatever the cuts, if kernels compute the `generated` calls."""
    pinned = {node for node in (*graph.outputs, *graph.effects) if isinstance(node, Node) and node not in generated}
    for node in graph.nodes:
        if node.op in _UNIQUE and (node.args[0] if node.op == "result" else node) not in generated:
            pinned.add(node)
            pinned.update(node.args if node.op == "call" else node.args[:1] if node.op == "scatter" else ())
    return pinned


def _fits_its_dtype(node: Node, args: tuple[Node, ...]) -> bool:
    """Whether the node is rounded, or only passes on values that fit."""
    if node.origin.rounded or (node.op == "map" and node.attr == "cast"):
        return True
    passes_on = node.op in (*VIEWS, "pad", "cat", "gather") or (node.op == "map" and node.attr in ("copy", "where"))
    sources = args[:1] if node.op == "gather" else args[1:] if node.attr == "where" else args
    return passes_on and all(arg.dtype == node.dtype and not arg.widened for arg in sources)


def _is_as_small(node: Node, operand: Node) -> bool:
    return node.op in ("part", "map", "reshape") and product(node.shape) == product(operand.shape)


def simplify(graph: Graph) -> Graph:
    """Compute equal subexpressions once, and widen the buffers of narrow floats that backward computes again.

    A cut would round such a value in one pass only, and a softmax's saved sum would no longer fit its terms.
    The results of folds are widened too. They are few, and rounding costs most where two of them are subtracted.
    """
    pinned = pinned_nodes(graph)
    stored = pinned_nodes(graph, {node for node in graph.nodes if node.must_be_generated})
    first: dict[tuple[Any, ...], Node] = {}

    reduced: set[Node] = set()

    def simplified(old: Node, args: tuple[Node, ...]) -> Node:
        reduced.update([old] * (old.op == "fold" or any(_is_as_small(old, arg) for arg in old.args if arg in reduced)))
        narrow = (
            (old.origin.recomputed or old in reduced)
            and old not in (stored if old.op == "result" else pinned)
            and old.dtype in NARROW_FLOATS
        )
        widened = narrow and not _fits_its_dtype(old, args)
        node = old if args == old.args and not widened else replace(old, args=args, widened=widened)
        key = node.signature, args, node.device, widened, node.origin.rounded
        return node if old in pinned else first.setdefault(key, node)

    return graph.rebuilt(simplified)
