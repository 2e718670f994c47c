"""A partition of the graph into groups, and the order that they must run in."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import networkx as nx

from tfuse.graph.node import Call, Graph, Node
from tfuse.sched.fragment import Fragment, target
from tfuse.segment.pricing import Price

FREE = Price(0.0, 0.0, 0)


@dataclass(eq=False)
class Group:
    """A fragment or a call, with its place among the others."""

    roots: tuple[Node, ...]  # the buffers that it makes
    needs: tuple[Node, ...]  # the buffers that must be there first
    fragment: Fragment | None = None
    call: Node | None = None
    price: Price = FREE

    @property
    def body(self) -> tuple[Node, ...]:
        return self.fragment.body if self.fragment else ()

    @cached_property
    def is_ordered(self) -> bool:
        """Whether it keeps its place among the calls."""
        return self.call is not None and self.call.attr_as(Call).kind != "no_op" and not self.awaits

    @property
    def awaits(self) -> bool:
        return self.call is not None and self.call.attr_as(Call).transfer == "awaits"

    @cached_property
    def overwrites(self) -> list[Node]:
        return [old for node in ([self.call] if self.call else self.roots) for old in node.overwrites]


def seconds(groups: Iterable[Group]) -> float:
    return sum(group.price.seconds for group in groups)


def needs_of(graph: Graph, fragment: Fragment) -> tuple[Node, ...]:
    sized = (*fragment.body, *fragment.loads) if graph.defined else ()
    sizes = (source for node in sized for source in graph.definitions(node))
    places = (target(root) for root in fragment.roots if root.op == "scatter")
    return tuple(dict.fromkeys([*fragment.loads, *places, *sizes]))


def outliving(graph: Graph, nodes: Sequence[Node], stored: set[Node]) -> set[Node]:
    """The nodes that need a buffer at first, because they are read after what they come from is overwritten."""
    found, inside = set(), set(nodes)
    for writer in nodes:
        for old in writer.overwrites:
            pending, seen = [old], {old}
            while pending:
                node = pending.pop()
                for user in graph.dag.successors(node):
                    if user not in inside or user in seen:
                        continue
                    if graph.position[user] > graph.position[writer]:
                        found.add(node)
                    elif user.op == "call" and user.attr_as(Call).aliases:
                        pending.extend(graph.dag.successors(user))
                    elif user not in stored and user.op != "call":
                        pending.append(user)
                        seen.add(user)
    return found - stored


class Partition:
    """A group follows the makers of what it needs, and the other readers of what it overwrites.

    Calls that do work also keep their order. That keeps PyTorch's random numbers and collectives
    in sequence, and lets a search for cycles stop at the first call that it meets. The wait
    for a collective is free to move.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups: dict[Group, None] = {}
        self.maker: dict[Node, Group] = {}
        self.readers: dict[Node, dict[Group, None]] = defaultdict(dict)
        self._content_readers: dict[Node, dict[Group, None]] = defaultdict(dict)
        self._writer: dict[Node, Group] = {}

    def add(self, group: Group) -> None:
        self.groups[group] = None
        self.maker.update(dict.fromkeys(group.roots, group))
        self._writer.update(dict.fromkeys(group.overwrites, group))
        for node in group.needs:
            self.readers[node][group] = self._content_readers[node.contents][group] = None

    def remove(self, group: Group) -> None:
        del self.groups[group]
        for root in group.roots:
            del self.maker[root]
        for contents in group.overwrites:
            del self._writer[contents]
        for node in group.needs:
            del self.readers[node][group]
            self._content_readers[node.contents].pop(group, None)

    def exchange(self, old: Iterable[Group], new: Iterable[Group]) -> None:
        for group in old:
            self.remove(group)
        for group in new:
            self.add(group)

    def before(self, group: Group) -> list[Group]:
        found = [self.maker[node] for node in group.needs if node in self.maker]
        for contents in group.overwrites:
            found += [reader for reader in self._content_readers[contents] if reader is not group]
        return found

    def after(self, group: Group) -> list[Group]:
        found = [reader for root in group.roots for reader in self.readers[root]]
        for node in group.needs if self._writer else ():
            if (writer := self._writer.get(node.contents, group)) is not group:
                found.append(writer)
        return found

    def on_a_cycle(self, group: Group) -> bool:
        later = self._reach(group, self.after)
        if group in later:
            return True
        first_after = min((self.rank(g) for g in later if g.is_ordered), default=math.inf)
        return first_after < math.inf and any(
            g.is_ordered and self.rank(g) >= first_after for g in self._reach(group, self.before)
        )

    def _reach(self, group: Group, step: Callable[[Group], list[Group]]) -> set[Group]:
        found: set[Group] = set()
        pending = [group]
        while pending and group not in found:
            for neighbour in step(pending.pop()):
                if neighbour not in found:
                    found.add(neighbour)
                    if not neighbour.is_ordered:
                        pending.append(neighbour)
        return found

    def rank(self, group: Group) -> int:
        """Where the group stands in the user's program."""
        return max(self.graph.position[node] for node in ([group.call] if group.call else group.roots))

    def dag(self) -> nx.DiGraph[Group]:
        dag: nx.DiGraph[Group] = nx.DiGraph()
        dag.add_nodes_from(self.groups)
        dag.add_edges_from((earlier, group) for group in self.groups for earlier in self.before(group))
        nx.add_path(dag, sorted((group for group in self.groups if group.is_ordered), key=self.rank))
        return dag

    def regions(self, left_out: Container[Group]) -> list[tuple[Group, ...]]:
        """The sets of three or more fragments that pass data to each other with no call in between."""
        dag = self.dag()
        last_call: dict[Group, float] = {}
        for group in nx.topological_sort(dag):
            own = self.rank(group) if group.call else -math.inf
            last_call[group] = max([own, *(last_call[earlier] for earlier in dag.predecessors(group))])
        joined: nx.Graph[Group] = nx.Graph()
        free = {group for group in dag if group.fragment and group not in left_out}
        joined.add_edges_from((a, b) for a, b in dag.edges if {a, b} <= free and last_call[a] == last_call[b])
        regions = (sorted(region, key=self.rank) for region in nx.connected_components(joined))
        return [tuple(region) for region in regions if len(region) > 2]

    def in_order(self, dag: nx.DiGraph[Group]) -> list[Group]:
        """As in the user's program, with two exceptions.

        What the host works out from the inputs alone goes first, where it keeps no kernels from sharing
        a launch. A wait, and the kernels behind it, run only once something needs them.
        """
        due: dict[Group, float] = {}
        late: dict[Group, None] = {}
        for number, group in enumerate(nx.lexicographical_topological_sort(dag, key=self.rank)):
            is_free = group.call is not None and group.call.attr_as(Call).kind == "no_op" and bool(group.call.args)
            due[group] = -1 if is_free and all(due[earlier] < 0 for earlier in dag.pred[group]) else number
            if group.awaits or (not group.is_ordered and any(earlier in late for earlier in dag.pred[group])):
                late[group] = None
        for group in reversed(late):
            due[group] = min((due[later] for later in dag.succ[group]), default=math.inf)
        return list(nx.lexicographical_topological_sort(dag, key=lambda group: (due[group], self.rank(group))))
