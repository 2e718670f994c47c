"""Cuts all around a fleeting product anew, with nothing of its size in memory. Each reader then computes it again."""

from __future__ import annotations

from collections.abc import Set

from tfuse.graph.node import Node
from tfuse.graph.order import post_order
from tfuse.segment.cuts import Cuts, Move
from tfuse.segment.groups import Group
from tfuse.segment.merging import Search


def fleeting_products(group: Group) -> list[Node]:
    results = (node for node in (*group.roots, *group.body) if node.op == "result")
    return [node for node in results if node.origin.fleeting and node.args[0].pattern]


def region_around(cuts: Cuts, start: Group) -> tuple[list[Group], float]:
    """The groups that large buffers or the same products join to it, and the elements that make a buffer large.

    There are none if no such buffer could go.
    """
    partition, least = cuts.partition, max(_count(cuts, node) for node in fleeting_products(start)) / 2
    region, has_large = [start], False
    for group in region:
        products = set(fleeting_products(group))
        joined = [own for own in partition.groups if not products.isdisjoint(own.body)] if products else []
        for node in (*group.roots, *group.needs):
            if node in partition.maker and node not in cuts.pinned and _is_large(cuts, node, least):
                joined, has_large = [*joined, partition.maker[node], *partition.readers[node]], True
        region += [own for own in dict.fromkeys(joined) if own not in region]
    return region if has_large else [], least


def between(cuts: Cuts, region: list[Group]) -> list[Group]:
    """The other groups that follow one of these and precede another."""
    dag = cuts.partition.dag()
    after, before = (set(post_order(region, neighbours)) for neighbours in (dag.successors, dag.predecessors))
    return sorted((after & before).difference(region), key=cuts.partition.rank)


def cut_anew(cuts: Cuts, region: list[Group], least: float, borrowed: Set[Node] = frozenset()) -> Move:
    """All its products are generated. What it would store and another kernel does, such as a mask, is borrowed."""
    partition = cuts.partition
    made = {root for group in region for root in group.roots}
    given = {node for group in region for node in group.needs} - made | set(borrowed)
    inside = made.union(*(group.body for group in region))
    calls = {node.args[0] for node in inside if node.op == "result"}
    kept = {root for root in made if root in cuts.pinned or not set(region).issuperset(partition.readers[root])}
    inside = (inside | calls) - given
    if borrowed:
        inside &= set(post_order(kept, lambda node: () if node in given else cuts.graph.dag.pred[node]))
    nodes = cuts.graph.in_order(inside)
    unstored = {node for node in nodes if _is_large(cuts, node, least)} - kept
    anew = Cuts(cuts.graph, nodes, kept, given, cuts.price, calls, cuts.forced, unstored)
    Search(anew).run()
    roots = {root for group in anew.partition.groups for root in group.roots}
    if stored := partition.maker.keys() & (roots - made):
        return cut_anew(cuts, region, least, stored | borrowed)
    return Move(tuple(region), None, tuple(anew.partition.groups), frozenset(made - roots))


def _is_large(cuts: Cuts, node: Node, least: float) -> bool:
    return node.origin.fleeting and _count(cuts, node) >= least


def _count(cuts: Cuts, node: Node) -> int:
    return cuts.bytes([node]) // node.buffer_dtype.itemsize
