"""Chooses the form of each matrix product: a call of the library, or a kernel that takes in its neighbours.

A product seldom beats the library alone, and may need two neighbours to: a gated layer pays only once both products
have joined. So a move grows from each product, also through a loss, and the best that it has been competes.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from tfuse.errors import ScheduleError
from tfuse.graph.node import Node
from tfuse.segment.cuts import Cuts, Move, Quote
from tfuse.segment.groups import Group
from tfuse.segment.merging import Search
from tfuse.segment.pricing import call_seconds, microseconds

MAX_GROWTH, MAX_READERS, MAX_PRICED = 8, 4, 3
# The library's time is known better than a kernel's, and it needs no compiling.
LEAST_SHARE, LEAST_LAUNCHES = 0.03, 0.5
PATIENCE = 0.15  # the share of its time that a growing move may fall behind its best


class _Offer(NamedTuple):
    move: Move
    before: float
    after: float

    @property
    def saving(self) -> float:
        return self.before - self.after


_saving = attrgetter("saving")


class Forms:
    def __init__(self, cuts: Cuts) -> None:
        self.cuts, self.partition = cuts, cuts.partition
        self._queue: list[tuple[float, int, Group, _Offer]] = []
        self._serial = itertools.count()

    def run(self) -> None:
        starts: list[Group] = []
        for group in [group for group in self.partition.groups if _fleeting(group)]:
            with suppress(ScheduleError):
                starts += self._dissolve(group) if group in self.partition.groups else []
        for group in [own for own in self.partition.groups if own in starts or _is_a_product(own)]:
            self._propose(group)
        while self._queue:
            *_, product, offer = heapq.heappop(self._queue)
            if product not in self.partition.groups:
                continue
            try:
                self._take(offer)
            except ScheduleError:
                self._propose(product)

    def _dissolve(self, start: Group) -> tuple[Group, ...]:
        """Cut all around a fleeting product anew, with nothing of its size in memory. Each reader computes it again."""
        cuts, partition = self.cuts, self.partition
        least = max(map(self._count, _fleeting(start))) / 2
        region, large = [start], set[Node]()
        for group in region:
            shared = (own for own in partition.groups if not set(_fleeting(group)).isdisjoint(own.body))
            region += [own for own in shared if own not in region]
            for node in (*group.roots, *group.needs):
                if node in partition.maker and node not in cuts.pinned and self._count(node) >= least:
                    large.add(node)
                    region += [own for own in (partition.maker[node], *partition.readers[node]) if own not in region]
        if not large or not all(map(self._may_join, region)):
            return ()
        calls = {node.args[0] for group in region for node in (*group.roots, *group.body) if node.op == "result"}
        made = {root for group in region for root in group.roots}
        nodes = cuts.graph.in_order([*calls, *made, *(node for group in region for node in group.body)])
        kept = {root for root in made if root in cuts.pinned or not set(region).issuperset(partition.readers[root])}
        given = {node for group in region for node in group.needs} - made
        unstored = {node for node in nodes if self._count(node) >= least} - kept - given
        anew = Cuts(
            cuts.graph,
            [node for node in nodes if node not in given],
            kept,
            given,
            cuts.price,
            calls,
            cuts.forced,
            unstored,
        )
        Search(anew).run()
        new = tuple(anew.partition.groups)
        roots = {root for group in new for root in group.roots}
        offer = _Offer(
            Move(tuple(region), None, new, frozenset(made - roots)),
            *(sum(map(self._seconds, own)) for own in (region, new)),
        )
        if not self._pays(offer) or any(root in partition.maker and root not in made for root in roots):
            return ()
        self._make(offer)
        return new

    def _count(self, node: Node) -> int:
        return self.cuts.bytes([node]) // node.buffer_dtype.itemsize

    def _may_join(self, group: Group) -> bool:
        return _is_a_product(group) or (group.fragment is not None and group not in self.cuts.fixed)

    def _take(self, offer: _Offer) -> None:
        move = offer.move
        if not all(group in self.partition.groups for group in move.old) or not self.cuts.still_holds(move):
            raise ScheduleError("its neighbours have changed")
        self._make(offer)

    def _make(self, offer: _Offer) -> None:
        self.cuts.make(offer.move)
        count, others = len(offer.move.new), "with the library" if any(own.call for own in offer.move.old) else "apart"
        ours = "as one kernel" if count == 1 else f"as one of {count} kernels"
        self.cuts.verdicts |= dict.fromkeys(
            offer.move.new, f"{microseconds(offer.after)} {ours}, and {microseconds(offer.before)} {others}"
        )

    def _propose(self, product: Group) -> None:
        """It grows by estimates. Those of its stages that promise a saving are then priced exactly."""
        stages = [self._offer((product,), self.cuts.price.roughly)]
        for _ in range(MAX_GROWTH):
            offers = (self._offer(own, self.cuts.price.roughly) for own in self._grown(stages[-1].move.old))
            grown = max(offers, key=_saving, default=None)
            if grown is None or not grown.saving > max(map(_saving, stages)) - PATIENCE * grown.before:
                break
            stages.append(grown)
        priced: list[_Offer] = []
        for offer in sorted(stages, key=_saving, reverse=True)[:MAX_PRICED]:
            if self._pays(offer) and all(offer.saving > own.saving for own in priced):
                priced.append(self._offer(offer.move.old, self.cuts.price.exactly))
        if self._pays(best := max(priced or stages, key=_saving)):
            heapq.heappush(self._queue, (-best.saving, next(self._serial), product, best))
        elif best.after < math.inf and product.call:
            subject = "it takes" if len(best.move.old) == 1 else "with its neighbours it takes"
            prices = f"{microseconds(best.before)} with the library, and {microseconds(best.after)}"
            self.cuts.verdicts[product] = f"{subject} {prices}{'' if priced else ' or more'} generated"

    def _pays(self, offer: _Offer) -> bool:
        return offer.saving > LEAST_SHARE * offer.before + LEAST_LAUNCHES * self.cuts.price.device.launch_seconds

    def _grown(self, groups: tuple[Group, ...]) -> Iterator[tuple[Group, ...]]:
        """With one reader of a result more, or with all that make and read a buffer, which can then go."""
        partition, found = self.partition, dict[frozenset[Group], list[Group]]()
        for group in groups:
            for node in (*group.roots, *group.needs):
                maker, readers = partition.maker.get(node), list(partition.readers[node])
                if maker is not None and len(readers) <= MAX_READERS:
                    more = [[maker, *readers]] if node not in self.cuts.pinned else []
                    more += [[reader] for reader in readers if maker in groups]
                    found |= {frozenset(own).difference(groups): own for own in more}
        for new, own in found.items():
            if new and all(map(self._may_join, new)):
                yield tuple(dict.fromkeys([*groups, *own]))

    def _offer(self, groups: tuple[Group, ...], quote: Quote) -> _Offer:
        cuts, move, after = self.cuts, Move(groups), math.inf
        with suppress(ScheduleError):
            (fragment,) = cuts.fragments(move)
            cuts.check_order(groups, [fragment])
            move.new, after = (cuts.group(fragment, quote),), quote(fragment).seconds
        return _Offer(move, sum(map(self._seconds, groups)), after)

    def _seconds(self, group: Group) -> float:
        """At the traced sizes. A product's best form depends on them too much to be chosen for larger ones."""
        price = self.cuts.price
        if group.call is not None:
            return call_seconds(group.call, price.variant, price.device)
        assert group.fragment is not None
        return price.exactly(group.fragment).seconds


def _fleeting(group: Group) -> list[Node]:
    results = (node for node in (*group.roots, *group.body) if node.op == "result")
    return [node for node in results if node.origin.fleeting and node.args[0].product]


def _is_a_product(group: Group) -> bool:
    return bool(group.call and group.call.product and group.roots)
