"""Splits the kernels that keep too much memory alive.

Fusion moves work to its last reader. A sum of eight losses would so wait for all eight products, and hold them all.
Where a step holds too much, each kernel that reaches across it is cut in two, where the least memory crosses.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from contextlib import suppress
from functools import cache, partial

import networkx as nx

from tfuse.errors import ScheduleError
from tfuse.graph.extents import hint
from tfuse.graph.node import Node
from tfuse.sched.fragment import Fragment
from tfuse.segment.cuts import Cuts, Move
from tfuse.segment.groups import Group, needs_of, seconds
from tfuse.segment.memory import LARGE_SHARE, PATIENCE, Memory, Room, buffer_bytes, eager_peak
from tfuse.segment.ordering import eased
from tfuse.segment.pricing import call_seconds
from tfuse.segment.seeds import is_free

# What a plan may hold beyond eager's peak. Less is not worth a launch, and the allocator's blocks are no finer.
SLACK_SHARE, SLACK_BYTES = 0.02, 64 << 10
LARGE_BYTES = 128 << 20


class Relief:
    order: list[Group]
    memory: Memory

    def __init__(self, cuts: Cuts, room: Room, joined: Collection[Node]) -> None:
        self.cuts, self.partition, self._joined = cuts, cuts.partition, joined
        self._size = cache(partial(buffer_bytes, value=lambda extent: hint(cuts.price.variant(extent))))
        self._measure = partial(Memory, cuts.graph, room=room, size=self._size)
        eagers = eager_peak(cuts.graph, room, self._size) * (1 + SLACK_SHARE) + SLACK_BYTES / cuts.growth
        self.limit, self._is_bounded = min(eagers, room.bound), room.bound < math.inf
        self._made: list[Move] = []
        self._look()

    def run(self) -> None:
        """Down to eager's peak and the bound at any price, and with no bound on while little time buys much memory."""
        self._lower(self.limit, math.inf)
        spare = PATIENCE * sum(map(self._seconds, self.order))
        while not self._is_bounded and self.memory.peak > LARGE_BYTES:
            target = self.memory.peak - max(LARGE_SHARE * self.memory.peak, LARGE_BYTES)
            if (cost := self._lower(target, spare)) is None:
                break
            self.limit, spare = target, spare - cost
        self.limit = max(self.limit, self.memory.peak)
        order, self.memory = eased(self.order, self.memory, self.partition, self._measure)
        if order is not self.order:  # Packing must not take back what this has saved.
            self.order, self.limit = order, self.memory.peak

    def _look(self) -> None:
        self.order = self.partition.in_order(self.cuts.dag())
        self.memory = self._measure(self.order)

    def _lower(self, limit: float, spare: float) -> float | None:
        """The seconds that it costs. Unless time is no object, nothing changes if it takes more or falls short."""
        if self.memory.peak <= limit:
            return 0
        before, self._made = seconds(self.order), []
        tried: list[int] = []
        while step := self._first_over(limit, tried):
            tried.append(self.partition.rank(step))
            if self._relieve(step):
                continue
            if spare < math.inf:
                break
            if self._stagger(step):
                tried.pop()
        with suppress(ScheduleError):
            if (
                self.memory.peak <= limit or spare == math.inf
            ):  # A step that is still over may yet overwrite its operands.
                for group in (group for move in self._made for group in move.new if group in self.partition.groups):
                    assert group.fragment is not None
                    group.price = self.cuts.group(group.fragment, self.cuts.price.exactly).price
                if (cost := seconds(self.order) - before) <= spare:
                    return cost
        self._undo(0)
        return None

    def _first_over(self, limit: float, tried: Collection[int]) -> Group | None:
        over = (group for group, held in zip(self.order, self.memory.held, strict=True) if held > limit)
        return next((group for group in over if self.partition.rank(group) not in tried), None)

    def _relieve(self, step: Group) -> bool:
        at, line, mark = self.order.index(step), self.partition.rank(step), len(self._made)
        held, position, later = self.memory.held[at], self.cuts.graph.position, set(self.order[at + 1 :])
        alive = {life.buffer for life in self.memory.alive(at)}
        stale = {node for node in alive if node not in step.needs and self._last_use(node) < line}
        early = (group for group in self.order[:at] if any(n in alive and position[n] > line for n in group.roots))
        pending = [*early, *(group for group in self.order[at + 1 :] if not stale.isdisjoint(group.needs))]
        for group in pending:
            with suppress(ScheduleError):
                if group in self.partition.groups and (first := self._split(group, line, stale)):
                    pending += (own for own in self.partition.before(first) if own in later and own not in pending)
        if len(self._made) > mark:
            self._look()
            if self.memory.held[self.order.index(step)] < held:
                return True
            self._undo(mark)
        return False

    def _stagger(self, step: Group) -> bool:
        """Makes the results of one kernel in two, if a call can consume the first half before the second is made."""
        position, held, mark = self.cuts.graph.position, self.memory.held[self.order.index(step)], len(self._made)
        large = [position[root] for root in step.roots if self._size(root) >= SLACK_SHARE * held]
        calls = [position[own.call] for own in self.order if own.call and not set(step.roots).isdisjoint(own.needs)]
        between = [place for place in calls if len(large) > 2 and min(large) < place < max(large)]
        with suppress(ScheduleError):
            if between and self._split(step, between[(len(between) - 1) // 2], ()) and len(self._made) > mark:
                self._look()
                if all(self.memory.held[self.order.index(own)] < held for own in self._made[-1].new):
                    return True
                self._undo(mark)
        return False

    def _last_use(self, node: Node) -> float:
        """In the user's program, views aside."""
        graph = self.cuts.graph
        if node in graph.outputs:
            return math.inf
        uses = (self._last_use(own) if is_free(own) else graph.position[own] for own in graph.dag.succ[node])
        return max(uses, default=graph.position[node])

    def _split(self, group: Group, line: int, stale: Collection[Node]) -> Group | None:
        """Returns the part that comes before the line."""
        cuts, fragment, position = self.cuts, group.fragment, self.cuts.graph.position
        if fragment is None or group in cuts.fixed or any(node in self._joined for node in fragment.body):
            return None
        crossing = self._crossing(fragment, line, stale)
        first = {root for root in group.roots if position[root] < line} | (crossing - self.partition.maker.keys())
        stored = {*fragment.loads, *crossing}
        parts = [cuts.graph.in_order(roots) for roots in (first, set(group.roots) - first) if roots]
        if len(parts) == 1 and crossing <= set(group.roots):
            return group if first else None
        fragments = [Fragment(roots, stored.__contains__) for roots in parts]
        new = tuple(Group(own.roots, needs_of(cuts.graph, own), own) for own in fragments)
        cuts.make(move := Move((group,), new=new))
        self._made.append(move)
        cuts.refusals |= dict.fromkeys(crossing, "fusing it would hold more memory")
        return new[0] if first else None

    def _crossing(self, fragment: Fragment, line: int, stale: Collection[Node]) -> set[Node]:
        """A minimum cut in bytes. A load costs nothing if it is alive across the line anyway."""
        graph, roots = self.cuts.graph, set(fragment.roots)
        network: nx.DiGraph[Hashable] = nx.DiGraph([("early", (node, "in")) for node in fragment.loads])
        network.add_nodes_from(["early", "late"])
        for node in fragment.loads:
            network.add_edge((node, "in"), (node, "out"), capacity=self._size(node) * (node in stale))
        for node in fragment.body:
            network.add_edges_from(((own, "out"), (node, "in")) for own in node.operands)
            is_early = graph.position.get(node, math.inf) < line
            if is_early and node in roots:
                network.add_edge("early", (node, "in"))
                network.add_edge((node, "in"), (node, "out"), capacity=0)
            elif is_early and not is_free(node) and node.op != "result":
                network.add_edge((node, "in"), (node, "out"), capacity=self._size(node) + 1)
            else:
                network.add_edge((node, "in"), (node, "out"))
            if node in roots and not is_early:
                network.add_edge((node, "out"), "late")
        _, (_, late) = nx.minimum_cut(network, "early", "late")
        return {node for node in fragment.body if (node, "out") in late and (node, "in") not in late}

    def _undo(self, mark: int) -> None:
        while len(self._made) > mark:
            move = self._made.pop()
            added = {root for group in move.new for root in group.roots}.difference(move.old[0].roots)
            self.cuts.make(Move(move.new, new=move.old, dropped=frozenset(added)))
        self._look()

    def _seconds(self, group: Group) -> float:
        price = self.cuts.price
        if group.call and group.call.product:
            return call_seconds(group.call, price.variant, price.device)
        return group.price.seconds
