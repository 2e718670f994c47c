"""Chooses the form of each matrix product: a call of the library, or a kernel that takes in its neighbours.

A product seldom beats the library alone, and may need two neighbours to: a gated layer pays only once both products
have joined. So a move grows from each product, also through a loss, until it pays. The kernel that it makes grows on.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

from tfuse.errors import ScheduleError
from tfuse.graph.extents import hint
from tfuse.graph.node import Fold, Node
from tfuse.sched.fragment import Fragment
from tfuse.sched.tma import LONGEST_SIDE
from tfuse.segment.cuts import Cuts, Move, Quote
from tfuse.segment.dissolving import between, cut_anew, fleeting_products, region_around
from tfuse.segment.groups import Group
from tfuse.segment.pricing import call_seconds, microseconds

MAX_GROWTH, MAX_READERS, MAX_WAYS, MAX_PRICED = 4, 4, 3, 2
LEAST_HOPE = 0.025  # the share of its time that a step must be able to spare, to be estimated
# The library's time is known better than a kernel's, and it needs no compiling.
LEAST_SHARE, LEAST_SHARE_ALONE, LEAST_LAUNCHES = 0.04, 0.07, 0.5
LEAST_RECUT, RECUT_SHARE = 1e-4, 0.1  # the seconds at stake, and their share of a product's, for a search anew
HOPELESS = 1.15  # times what it replaces. A move that takes longer is not priced with more in it.
# A mask on data is priced as if it hid no tile. Most hide half or more, which only helps where no scores are stored.
HIDDEN = 0.25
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
    def __init__(self, cuts: Cuts, handicap: float = 1, shuns_fleeting: bool = False) -> None:
        """The library's times count `handicap` times."""
        self.cuts, self.partition, self._handicap, self._shuns_fleeting = cuts, cuts.partition, handicap, shuns_fleeting
        self._queue: list[tuple[float, int, Group, _Offer]] = []
        self._serial = itertools.count()
        self._replaced: dict[Group, tuple[float, float]] = {}

    def run(self) -> None:
        starts: list[Group] = []
        for group in [group for group in self.partition.groups if fleeting_products(group)]:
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
            else:
                self._propose(*offer.move.new)
        for product in [group for group in self.partition.groups if _is_a_product(group)]:
            with suppress(ScheduleError):
                self._cut_anew(self._with_its_fold(product), math.inf)

    def _dissolve(self, start: Group) -> tuple[Group, ...]:
        region, least = region_around(self.cuts, start)
        try:
            return self._cut_anew(region, least)
        except ScheduleError:  # A new kernel may span a small one that the search did not see.
            if not (unseen := between(self.cuts, region)):
                raise
            return self._cut_anew([*region, *unseen], least)

    def _with_its_fold(self, product: Group) -> list[Group]:
        """The kernel that folds a large result may do more than a product can take in, and so need other cuts."""
        groups = (product, *self.partition.readers[product.roots[0]])
        is_folded = len(groups) == 2 and any(node.op == "fold" for node in groups[1].body)
        is_large = is_folded and self._spared(groups) > max(LEAST_RECUT, RECUT_SHARE * self._seconds(product))
        return list(groups) if is_large else []

    def _cut_anew(self, region: list[Group], least: float) -> tuple[Group, ...]:
        if not region or not all(map(self._may_join, region)):
            return ()
        move = cut_anew(self.cuts, region, least)
        offer = _Offer(move, sum(map(self._seconds, move.old)), sum(map(self._seconds, move.new)))
        hoped = offer.after - HIDDEN * sum(self._seconds(group) for group in move.new if self._skips_by_data(group))
        if not self._pays(offer._replace(after=hoped)) and not (self._shuns_fleeting and least < math.inf):
            return ()
        self._make(offer)
        return move.new

    def _skips_by_data(self, group: Group) -> bool:
        domains = self.cuts.price(group.fragment).domains if group.fragment else ()
        return any(stages[0].nest.schedule.skipped for stages in domains)

    def _may_join(self, group: Group) -> bool:
        return _is_a_product(group) or (group.fragment is not None and group not in self.cuts.fixed)

    def _take(self, offer: _Offer) -> None:
        move = offer.move
        if not all(group in self.partition.groups for group in move.old) or not self.cuts.still_holds(move):
            raise ScheduleError("its neighbours have changed")
        self._make(offer)

    def _make(self, offer: _Offer) -> None:
        self.cuts.make(offer.move)
        (before, library), count = self._originally(offer.move), len(offer.move.new)
        self._replaced |= dict.fromkeys(offer.move.new, (before / count, library / count))
        ours = "as one kernel" if count == 1 else f"as one of {count} kernels"
        self.cuts.verdicts |= dict.fromkeys(
            offer.move.new, f"{microseconds(offer.after)} {ours}, and {microseconds(before)} with its products apart"
        )

    def _propose(self, start: Group) -> None:
        """Offers the smallest move that pays. Only those whose estimates do are priced exactly."""
        tried: list[_Offer] = []
        estimates = list[_Offer]()
        for estimate in self._estimates(start):
            estimates.append(estimate)
            groups = set(estimate.move.old)
            is_hopeless = any(own.after > HOPELESS * own.before and groups.issuperset(own.move.old) for own in tried)
            if self._pays(estimate) and not is_hopeless and (len(tried) < MAX_PRICED or len(groups) == 1):
                tried.append(offer := self._offer(estimate.move.old, self.cuts.price.exactly))
                if self._pays(offer):
                    heapq.heappush(self._queue, (-offer.saving, next(self._serial), start, offer))
                    return
        if start.call and (best := max(tried or estimates, key=_saving)).after < math.inf:
            subject = "it takes" if len(best.move.old) == 1 else "with its neighbours it takes"
            prices = f"{microseconds(best.before)} with the library, and {microseconds(best.after)}"
            doubt = ", too close to call" * (best.saving > 0)
            self.cuts.verdicts[start] = f"{subject} {prices}{'' if tried else ' or more'} generated{doubt}"

    def _estimates(self, start: Group) -> Iterator[_Offer]:
        """The ways to grow by a step, from the best, and then those from that one. The product alone comes last."""
        alone = self._offer((start,), self.cuts.price.roughly)
        error = 0 if start.call or alone.after == math.inf else alone.saving  # A kernel's exact price is known.
        path = [alone._replace(after=alone.after + error)]
        for _ in range(MAX_GROWTH):
            grown = (self._offer(own, self.cuts.price.roughly) for own in self._grown(path[-1].move.old))
            offers = sorted((own._replace(after=own.after + error) for own in grown), key=_saving, reverse=True)
            yield from (own for own in offers if own.saving > path[-1].saving)
            if not offers or not offers[0].saving > max(map(_saving, path)) - PATIENCE * offers[0].before:
                break
            path.append(offers[0])
        yield from [alone] * bool(start.call)

    def _pays(self, offer: _Offer) -> bool:
        before, library = self._originally(offer.move)
        least = LEAST_LAUNCHES * self.cuts.price.device.launch_seconds
        share = LEAST_SHARE_ALONE if len(offer.move.old) == 1 else LEAST_SHARE
        is_worth_it = offer.saving > least * any(group.call for group in offer.move.old)
        return is_worth_it and before - offer.after > least + share * library

    def _originally(self, move: Move) -> tuple[float, float]:
        """The seconds of all that the move and those before it replace, and of the library's part in that."""
        alone = {group: (own := self._seconds(group), own if group.call else 0) for group in move.old}
        seconds, library = zip(*(self._replaced.get(group, alone[group]) for group in move.old), strict=True)
        return sum(seconds), sum(library)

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
        ways = (tuple(dict.fromkeys([*groups, *own])) for new, own in found.items() if new)
        so_far = self._spared(groups)
        hopes = {own: self._spared(own) - so_far for own in ways if all(map(self._may_join, own[len(groups) :]))}
        least = LEAST_HOPE * sum(map(self._seconds, groups))
        yield from (own for own in heapq.nlargest(MAX_WAYS, hopes, key=hopes.__getitem__) if hopes[own] > least)

    def _spared(self, groups: tuple[Group, ...]) -> float:
        """The seconds of the traffic and the launches that one kernel could spare."""
        device = self.cuts.price.device
        return self.cuts.spared(groups) / device.bandwidth + len(groups) * device.launch_seconds

    def _offer(self, groups: tuple[Group, ...], quote: Quote) -> _Offer:
        cuts, move, after = self.cuts, Move(groups), math.inf
        with suppress(ScheduleError):
            (fragment,) = cuts.fragments(move)
            if len(groups) > 1 and _folds_aside(fragment):
                raise ScheduleError("each tile of a factor would wait for a long fold of its own")
            cuts.check_order(groups, [fragment])
            move.new, after = (cuts.group(fragment, quote),), quote(fragment).seconds
        return _Offer(move, sum(map(self._seconds, groups)), after)

    def _seconds(self, group: Group) -> float:
        """At the traced sizes. A product's best form depends on them too much to be chosen for larger ones."""
        price = self.cuts.price
        if group.call is not None:
            return self._handicap * call_seconds(group.call, price.variant, price.device)
        assert group.fragment is not None
        return price.exactly(group.fragment).seconds


def _folds_aside(fragment: Fragment) -> bool:
    """Whether a factor of a product needs a long fold, and not one along the product's depth."""
    before: dict[Node, set[int]] = defaultdict(set)  # the lengths of the folds that each node needs
    products = {node.serial for node in fragment.body if node.op == "result"}
    for node in fragment.body:
        before[node].update(*(before[own] for own in node.operands))
        if node.op == "fold":
            length = math.prod(hint(node.args[0].shape[dim]) for dim in node.attr_as(Fold).dims)
            if node.serial not in products:
                before[node].update([length] if length > LONGEST_SIDE // 2 else [])
            elif before.pop(node) - {length}:
                return True
    return False


def _is_a_product(group: Group) -> bool:
    return bool(group.call and group.call.pattern and group.roots)
