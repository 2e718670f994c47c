"""A partition of the graph into groups, and the order that they must run in."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import networkx as nx

from tfuse.graph.node import Graph, Node
from tfuse.sched.fragment import target
from tfuse.segment.pricing import Part


@dataclass(frozen=True, eq=False)
class Group:
    """A kernel (`part`), or a call."""

    roots: tuple[Node, ...]  # the buffers that it makes
    needs: tuple[Node, ...]  # the buffers that must be there first
    part: Part | None = None
    call: Node | None = None
    seconds: float = 0.0

    @property
    def awaits(self) -> bool:
        return self.call is not None and self.call.attr.transfer == "awaits"

    @property
    def overwrites(self) -> list[Node]:
        return [old for node in ([self.call] if self.call else self.roots) for old in node.overwrites]


def needs_of(graph: Graph, part: Part) -> tuple[Node, ...]:
    fragment = part.fragment
    sizes = (source for node in (*fragment.body, *fragment.loads) for source in graph.definitions(node))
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
                    elif user.op == "call" and user.attr.aliases:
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

    def before(self, group: Group) -> Iterator[Group]:
        yield from (self.maker[node] for node in group.needs if node in self.maker)
        yield from (g for contents in group.overwrites for g in self._content_readers[contents] if g is not group)

    def after(self, group: Group) -> Iterator[Group]:
        yield from (reader for root in group.roots for reader in self.readers[root])
        writers = (self._writer.get(node.contents) for node in group.needs)
        yield from (writer for writer in writers if writer is not None and writer is not group)

    def on_a_cycle(self, group: Group) -> bool:
        later = self._reach(group, self.after)
        if group in later:
            return True
        first_after = min((self.rank(g) for g in later if _is_ordered(g)), default=math.inf)
        return first_after < math.inf and any(
            _is_ordered(g) and self.rank(g) >= first_after for g in self._reach(group, self.before)
        )

    def _reach(self, group: Group, step: Callable[[Group], Iterator[Group]]) -> set[Group]:
        found: set[Group] = set()
        pending = [group]
        while pending:
            for neighbour in step(pending.pop()):
                if neighbour not in found:
                    found.add(neighbour)
                    if not _is_ordered(neighbour):
                        pending.append(neighbour)
        return found

    def rank(self, group: Group) -> int:
        """Where the group stands in the user's program."""
        return max(self.graph.position[node] for node in ([group.call] if group.call else group.roots))

    def dag(self) -> nx.DiGraph[Group]:
        dag: nx.DiGraph[Group] = nx.DiGraph()
        dag.add_nodes_from(self.groups)
        dag.add_edges_from((earlier, group) for group in self.groups for earlier in self.before(group))
        nx.add_path(dag, sorted(filter(_is_ordered, self.groups), key=self.rank))
        return dag

    def in_order(self, dag: nx.DiGraph[Group]) -> list[Group]:
        """As in the user's program, with two exceptions.

        What the host works out from the inputs alone goes first, where it keeps no kernels from sharing
        a launch. A wait, and the kernels behind it, run only once something needs them.
        """
        due: dict[Group, float] = {}
        late: dict[Group, None] = {}
        for number, group in enumerate(nx.lexicographical_topological_sort(dag, key=self.rank)):
            is_free = group.call is not None and group.call.attr.kind == "no_op" and bool(group.call.args)
            due[group] = -1 if is_free and all(due[earlier] < 0 for earlier in dag.pred[group]) else number
            if group.awaits or (not _is_ordered(group) and any(earlier in late for earlier in dag.pred[group])):
                late[group] = None
        for group in reversed(late):
            due[group] = min((due[later] for later in dag.succ[group]), default=math.inf)
        return list(nx.lexicographical_topological_sort(dag, key=lambda group: (due[group], self.rank(group))))


def _is_ordered(group: Group) -> bool:
    return group.call is not None and group.call.attr.kind != "no_op" and not group.awaits
