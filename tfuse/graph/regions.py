"""Finds the part of a graph around a large product that can run a chunk of one axis at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import networkx as nx

from tfuse.graph.extents import Extent, hint, product
from tfuse.graph.node import Graph, Node
from tfuse.graph.order import post_order
from tfuse.graph.runs import Run, Tangled, Use, is_a_product, is_summed, runs_in, space, uses


class Region(NamedTuple):
    length: Extent  # of the axis
    runs: Mapping[Node, Run]  # of its nodes, in the graph's order
    core: frozenset[Node]  # the large ones that are made of a product
    results: tuple[Node, ...]  # those that the rest of the graph needs

    def uses(self, node: Node) -> Iterator[tuple[Node, Use | None]]:
        return zip(node.args, uses(node, self.runs[node], self.length), strict=True)


def count(node: Node) -> int:
    return hint(product(node.shape))


def regions_around(graph: Graph, seed: Node) -> Iterator[Region]:
    """One for each axis of a product's result that serves. They reach to nodes of half its size if they can."""
    for least in (count(seed) / 2, count(seed)):
        core, found = _core(graph, seed, least), []
        lengths = dict.fromkeys(n for node in graph.in_order(core) for n in node.shape if hint(n) > 1)
        for length, run in ((n, own) for n in lengths for own in runs_in(seed.shape, n)):
            with suppress(Tangled):
                found.append(_region(graph, seed, run, length, core, least))
        if found:
            yield from found
            return


def _core(graph: Graph, seed: Node, least: float) -> frozenset[Node]:
    made: set[Node] = set()
    for node in graph.nodes:
        is_a_start = node.op == "result" and is_a_product(node.args[0])
        if (is_a_start or not made.isdisjoint(node.args)) and count(node) >= least:
            made.add(node)
    return frozenset(nx.node_connected_component(graph.dag.subgraph(made).to_undirected(as_view=True), seed))


def _region(graph: Graph, seed: Node, run: Run, length: Extent, core: frozenset[Node], least: float) -> Region:
    """The core, its readers, and all between them. Other large values that they read are computed again in chunks."""
    succ = graph.dag.succ
    readers = {user for node in core for user in succ[node]}
    ends = {*core, *readers, *(own for node in readers if node.op in ("call", "fold") for own in succ[node])}
    ends = {node for node in ends if node in core or node in readers or node.op in ("result", "part")}
    ends |= {node.args[0] for node in core if node.op == "result"}
    inside = set(post_order(ends, succ.__getitem__)).intersection(post_order(ends, graph.dag.pred.__getitem__))
    runs, pending = {seed: run}, [seed]
    for node in pending:
        for arg, use in zip(node.args, uses(node, runs[node], length), strict=True):
            is_whole = use is not None and use.run is not None and use.shape == arg.shape
            if arg in inside and (not is_whole or (node.op != "result" and arg in runs and is_summed(arg, runs[arg]))):
                raise Tangled
            if use and use.run and is_whole and (arg in inside or _may_repeat(arg, use.run, length, least)):
                pending += [arg] * (arg not in runs)
                if runs.setdefault(arg, use.run) != use.run:
                    raise Tangled
        for user in (user for user in succ[node] if node in inside and user in inside and user not in runs):
            runs[user] = _passed_on(node, runs[node], user, length)
            pending.append(user)
    if not inside <= runs.keys() or any(_reads_a_term(node, runs) for node in inside):
        raise Tangled
    kept = {node for node in (*graph.outputs, *graph.effects) if isinstance(node, Node) and node.op != "call"}
    results = [node for node in graph.in_order(inside) if node in kept or not inside.issuperset(succ[node])]
    if any(node in core and count(node) >= count(seed) and not is_summed(node, runs[node]) for node in results):
        raise Tangled
    return Region(length, {node: runs[node] for node in graph.in_order(runs)}, core, tuple(results))


def _reads_a_term(node: Node, runs: Mapping[Node, Run]) -> bool:
    return node.op != "result" and any(arg in runs and is_summed(arg, runs[arg]) for arg in node.args)


def _may_repeat(node: Node, run: Run, length: Extent, least: float) -> bool:
    with suppress(Tangled):
        is_plain = node.op not in ("result", "cut", "part", "fold", "scan") and count(node) >= least
        return is_plain and bool(uses(node, run, length))
    return False


def _passed_on(node: Node, run: Run, user: Node, length: Extent) -> Run:
    for own in runs_in(space(user), length):
        with suppress(Tangled):
            if uses(user, own, length)[user.args.index(node)] == Use(run, node.shape):
                return own
    raise Tangled
