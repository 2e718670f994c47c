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
from typing import NamedTuple

from tfuse.errors import ScheduleError
from tfuse.segment.cuts import Cuts, Move
from tfuse.segment.groups import Group
from tfuse.segment.pricing import call_seconds, microseconds

MAX_GROWTH, MAX_READERS = 8, 4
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


class Forms:
    def __init__(self, cuts: Cuts) -> None:
        self.cuts, self.partition = cuts, cuts.partition
        self._queue: list[tuple[float, int, Group, _Offer]] = []
        self._serial = itertools.count()
        self._offers: dict[frozenset[Group], _Offer] = {}

    def run(self) -> None:
        for group in [group for group in self.partition.groups if _is_a_product(group)]:
            self._propose(group)
        while self._queue:
            *_, product, offer = heapq.heappop(self._queue)
            if product not in self.partition.groups:
                continue
            try:
                self._take(offer)
            except ScheduleError:
                self._propose(product)

    def _take(self, offer: _Offer) -> None:
        move = offer.move
        self._offers.clear()
        if not all(group in self.partition.groups for group in move.old) or not self.cuts.still_holds(move):
            raise ScheduleError("its neighbours have changed")
        self.cuts.make(move)
        prices = f"{microseconds(offer.after)} as one kernel, and {microseconds(offer.before)} with the library"
        self.cuts.verdicts.update(dict.fromkeys(move.new, prices))

    def _propose(self, product: Group) -> None:
        best = current = self._offer((product,))
        for _ in range(MAX_GROWTH):
            grown = max(map(self._offer, self._grown(current.move.old)), key=lambda own: own.saving, default=None)
            if grown is None or not grown.saving > best.saving - PATIENCE * grown.before:
                break
            current, best = grown, max(best, grown, key=lambda own: own.saving)
        if best.saving > LEAST_SHARE * best.before + LEAST_LAUNCHES * self.cuts.price.device.launch_seconds:
            heapq.heappush(self._queue, (-best.saving, next(self._serial), product, best))
        elif best.after < math.inf:
            subject = "it takes" if len(best.move.old) == 1 else "with its neighbours it takes"
            prices = f"{microseconds(best.before)} with the library, and {microseconds(best.after)} generated"
            self.cuts.verdicts[product] = f"{subject} {prices}"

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
            if new and all(_is_a_product(group) or (group.fragment and group not in self.cuts.fixed) for group in new):
                yield tuple(dict.fromkeys([*groups, *own]))

    def _offer(self, groups: tuple[Group, ...]) -> _Offer:
        if (key := frozenset(groups)) not in self._offers:
            cuts, move, after = self.cuts, Move(groups), math.inf
            with suppress(ScheduleError):
                (fragment,) = cuts.fragments(move)
                cuts.check_order(groups, [fragment])
                move.new, after = (cuts.group(fragment, cuts.price.exactly),), cuts.price.exactly(fragment).seconds
            self._offers[key] = _Offer(move, sum(map(self._seconds, groups)), after)
        return self._offers[key]

    def _seconds(self, group: Group) -> float:
        """At the traced sizes. A product's best form depends on them too much to be chosen for larger ones."""
        price = self.cuts.price
        if group.call is not None:
            return call_seconds(group.call, price.variant, price.device)
        assert group.fragment is not None
        return price.exactly(group.fragment).seconds


def _is_a_product(group: Group) -> bool:
    return bool(group.call and group.call.product and group.roots)
