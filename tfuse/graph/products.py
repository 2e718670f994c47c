"""Products in a graph: sums of `a * b`, with the factors marked that tensor cores may take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tfuse.graph.build import Builder
from tfuse.graph.node import Fold, Graph, Node
from tfuse.graph.order import post_order
from tfuse.graph.pointwise import NARROW_FLOATS


def pattern(result: Node, operands: Sequence[Node]) -> Node:
    """`result`, with an input in the place of each of the operands that it is computed from."""
    made = {own: replace(own, op="input", args=(), attr=n) for n, own in enumerate(operands)}
    for node in post_order([result], lambda node: node.args, made):
        assert node.op not in ("input", "result"), f"{node} is no operand"
        made[node] = replace(node, args=tuple(made[arg] for arg in node.args))
    return made[result]


def with_factors(graph: Graph) -> Graph:
    """Marks those of each product that is written out. Eager rounds every term of it, which costs more digits."""
    terms = {term for node in graph.nodes if node.op == "fold" and (term := _outer_product(node))}

    def marked(old: Node, args: tuple[Node, ...]) -> Node:
        if old in terms:
            args = tuple(replace(Builder(old.device, old.origin).factor(own), serial=old.serial) for own in args)
        return old if args == old.args else replace(old, args=args)

    return graph.rebuilt(marked) if terms else graph


def _outer_product(fold: Node) -> Node | None:
    """The term of a sum, if it multiplies two narrow floats that each have a dimension which the other lacks."""
    term = fold.args[0]
    while term.op == "map" and term.attr == "copy":
        term = term.args[0]
    if fold.attr_as(Fold).monoid != "add" or term.attr != "mul" or term.dtype not in NARROW_FLOATS:
        return None
    a, b = ({dim for dim, n in enumerate(reversed(own.shape)) if n != 1} for own in term.args)
    return term if a - b and b - a and all(own.dtype == term.dtype for own in term.args) else None
