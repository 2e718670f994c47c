"""The `batch_invariant` option: a graph whose bits depend on neither its cuts nor its schedules.

The number of rows changes both, so neither may show in a result. Each sum becomes a balanced tree
over one dimension's positions, which a tile of any size and any number of launches can follow.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from tfuse.graph.build import Builder
from tfuse.graph.extents import product
from tfuse.graph.node import Call, Fold, Graph, Node
from tfuse.graph.order import post_order
from tfuse.graph.pointwise import NARROW_FLOATS

PAIRWISE = {"add": "pairwise_add", "mul": "pairwise_mul"}  # the monoids that join neighbours first
IN_ORDER = "add_in_order"  # of a product: tensor cores add 16 terms after 16, whatever the tile


def invariant(graph: Graph, products: bool, has_dots: bool) -> Graph:
    """With `products`, kernels will compute those too. Their operands and results are then rounded as stored."""
    parts: dict[Node, list[Node]] = {}
    made: dict[Node, Node] = {}

    def rewritten(old: Node, args: tuple[Node, ...]) -> Node:
        if old.op == "input":
            return old
        if old.op == "part" and old.args[0] in parts:
            return parts[old.args[0]][old.attr_as(int)]
        # As a value that two passes compute, it is not rounded where it crosses a cut.
        node = replace(old, args=args, origin=old.origin._replace(recomputed=True))
        if products and (pattern := node.pattern):
            for own in post_order([pattern], lambda own: own.args):
                made[own] = rewritten(own, tuple(made[arg] for arg in own.args))
            call = node.attr_as(Call)._replace(pattern=made[pattern])
            return replace(node, args=tuple(map(_rounded, args)), attr=call)
        if node.op == "map" and node.attr == "div":
            return replace(node, attr="exact_div")
        if node.op == "fold" and node.attr_as(Fold).monoid in ("moments", "exponentials"):
            parts[old] = _in_two_sweeps(node)
        elif node.op == "fold" and node.attr_as(Fold).monoid in PAIRWISE and node.dtype.is_floating_point:
            if has_dots and len(node.attr_as(Fold).dims) == 1 and [own.attr for own in args[0].args] == ["factor"] * 2:
                return replace(node, attr=node.attr_as(Fold)._replace(monoid=IN_ORDER))
            return _pairwise(node, node.attr_as(Fold).monoid, node.args[0])
        return node

    graph = graph.rebuilt(rewritten)
    results = [node for node in graph.nodes if products and node.op == "result" and node.args[0].pattern]
    return graph.with_effects(results) if results else graph


def _rounded(operand: Node) -> Node:
    if operand.op in ("input", "result") or operand.dtype not in NARROW_FLOATS:
        return operand
    return replace(operand, op="map", args=(operand,), attr="cast", origin=operand.origin._replace(recomputed=False))


def _pairwise(fold: Node, op: str, x: Node) -> Node:
    for dim in reversed(fold.attr_as(Fold).dims):
        x = replace(Builder(fold.device, fold.origin).fold(PAIRWISE[op], [x], [dim]), serial=fold.serial)
    return x


def _in_two_sweeps(fold: Node) -> list[Node]:
    """The parts of a fold over tuples, whose one-sweep forms depend on the tile."""
    (x,), (name, dims), build = fold.args, fold.attr_as(Fold), Builder(fold.device, fold.origin)

    def made(node: Node) -> Node:
        return replace(node, serial=fold.serial)

    def apply(op: str, *operands: Any) -> Node:
        return made(build.map(op, *operands))

    if name == "exponentials":
        shift = apply("maximum", made(build.fold("maximum", [x], dims)), torch.finfo(x.dtype).min)
        return [shift, _pairwise(fold, "add", apply("fast_exp", apply("sub", x, shift)))]
    count = made(build.constant(product(x.shape[dim] for dim in dims), x.dtype))
    mean = apply("exact_div", _pairwise(fold, "add", x), apply("maximum", count, 1))
    gap = apply("sub", x, mean)
    return [made(build.expand(count, fold.shape)), mean, _pairwise(fold, "add", apply("mul", gap, gap))]
