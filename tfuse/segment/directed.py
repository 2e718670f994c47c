"""The search for cuts under a user's directions: whole kernels, forced cuts and forbidden ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

import networkx as nx

from tfuse.errors import ScheduleError
from tfuse.graph.node import Graph, Node
from tfuse.graph.rewrite import pinned_nodes
from tfuse.sched.fragment import Fragment
from tfuse.segment.cuts import Cuts, Move
from tfuse.segment.forms import Forms
from tfuse.segment.merging import Search
from tfuse.segment.pricing import Pricer
from tfuse.segment.rivals import Timer, time_cuts, time_forms

Products = Literal["auto", "generated", "library"]


class Directions(NamedTuple):
    names: Mapping[Node, str]
    kernels: tuple[tuple[Node, ...], ...] = ()  # what each stores
    cut: tuple[Node, ...] = ()
    join: tuple[Node, ...] = ()
    generated: tuple[Node, ...] = ()  # the results of products
    products: Products = "library"  # the form of all others
    timer: Timer | None = None  # has the last word on the forms and the cuts that are open
    shuns_fleeting: bool = False  # whether fleeting tensors stay out of memory at any price

    def label(self, nodes: tuple[Node, ...]) -> str:
        return " ".join(self.names[node] for node in nodes)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    try:
        yield
    except ScheduleError as refusal:
        raise ScheduleError(f"{what}: {refusal}") from refusal.__cause__


def directed_cuts(graph: Graph, price: Pricer, directions: Directions) -> Cuts:
    """A given kernel computes all that it needs, back to the values that must be in memory or are directed there."""
    listed = {root for roots in directions.kernels for root in roots}
    products = {node for node in graph.nodes if node.pattern}
    named = {node.args[0] for node in (*directions.generated, *directions.join, *listed) if node.op == "result"}
    stored, pinned = (pinned_nodes(graph, calls) | listed | set(directions.cut) for calls in (named, products))
    left = stored - listed
    for node in reversed(graph.nodes):
        left.update(arg for arg in node.args if node in left and arg not in listed)
    generated = products if directions.products == "generated" else named
    generated = generated | {node for node in products if node.must_be_generated}
    cuts = Cuts(graph, [node for node in graph.nodes if node in left], pinned, listed, price, generated, directions.cut)
    for roots in directions.kernels:
        with refusing(f"no kernel can store {directions.label(roots)}"):
            cuts.fix(Fragment(sorted(roots, key=graph.position.__getitem__), stored.__contains__))
    Search(cuts).run()
    for node in directions.join:
        with refusing(f"{directions.names[node]} cannot share a kernel with its readers"):
            _join(cuts, node)
    if directions.products == "auto" and directions.timer:
        time_forms(cuts, directions.timer)
    elif directions.products != "library":
        Forms(cuts, shuns_fleeting=directions.shuns_fleeting).run()
    if directions.timer:
        time_cuts(cuts, directions.timer, directions.join)
    return cuts


def _join(cuts: Cuts, node: Node) -> None:
    """Whatever must run between them joins too."""
    partition = cuts.partition
    if not (readers := partition.readers[node]):
        return
    dag, maker = partition.dag(), partition.maker[node]
    between = nx.descendants(dag, maker) & set().union(*(nx.ancestors(dag, reader) for reader in readers))
    groups = sorted({maker, *readers, *between}, key=partition.rank)
    if call := next((group.call for group in groups if group.call), None):
        raise ScheduleError(f"PyTorch runs {call.origin.op}, which needs it in memory")
    if not cuts.fixed.isdisjoint(groups):
        raise ScheduleError("the recipe gives one of those kernels whole")
    cuts.force(Move(tuple(groups)))
