"""The search for cuts: moves compete in one queue, ranked by the time that they are predicted to save.

A move merges a producer into its consumer, merges siblings that read the same data, or recomputes a value in each of
its readers. It enters the queue with an optimistic saving, and is priced only when it reaches the front.

At first every price is an estimate. Then the groups that survive are scheduled, and exact prices settle what the
estimates may have got wrong, wherever that could matter to the whole graph.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from tfuse.errors import ScheduleError
from tfuse.sched.estimate import ERROR
from tfuse.sched.fragment import Fragment
from tfuse.segment.cuts import Cuts, Move
from tfuse.segment.groups import Group, seconds

log = logging.getLogger(__name__)

# Of a buffer's many readers, only this many neighbours in the program are tried as siblings.
NEAREST_SIBLINGS = 4
MAX_RECOMPUTATIONS = 16
# A merge across a wider fan saves one launch of many, which packing saves too, and each would price all the others.
MAX_FAN = 8
# A priced move is taken while it is within this share of the best hope left in the queue.
PATIENCE = 0.7
AT_THE_FLOOR = 1.2
# A recomputation that spares no launch must save this share. Near ties would chain a residual stream across layers.
LEAST_SAVING = 0.05
SMALL = 0.1  # of the bytes that move in the time of a launch
# Exact prices are for where they may save this share of the graph's time. Ten models then come within 0.5% of the plans
# that exact prices give throughout.
STAKE = 0.004
FLUKE = 0.125  # how much of its distance from the floor an estimate may be wrong by, beyond its usual error


class Search:
    def __init__(self, cuts: Cuts) -> None:
        self.cuts, self.partition, self.device = cuts, cuts.partition, cuts.price.device
        self._queue: list[tuple[float, int, Move]] = []
        self._serial = itertools.count()
        self._only_small = self._is_exact = False
        self._whole: set[Group] = set()  # the regions that were taken as they are
        self._lost: list[Move] = []  # by their estimates
        self._settled: dict[Group, int] = {}  # the survivors in no doubt, and how many are like each
        self._stake = 0.0  # the least saving that is worth an exact price

    def run(self) -> None:
        for region in self._regions():
            self._take_if_at_the_floor(Move(region))
        self._improve()
        self._is_exact = True
        if doubted := self._schedule_survivors():
            self.cuts.unmake(doubted)
            self._improve()
        for move in self._lost:
            self._propose(Move(move.old, move.recomputed))
        self._drain()

    def _improve(self) -> None:
        # Small kernels join each other first. Otherwise each step of their growth would price a large neighbour again.
        for self._only_small in (True, False):
            self._queue.clear()
            for group in [group for group in self.partition.groups if group not in self._settled]:
                self._propose_around(group, only_earlier=not self._is_exact)
            self._drain()
        for region in self._regions():  # Half a norm can price worse than none of it.
            self._propose(Move(region))
        self._drain()

    def _schedule_survivors(self) -> list[Group]:
        """Give them their exact prices. Returns those that no kernel computes, or that other cuts may well beat."""
        survivors = {g: g.fragment for g in self.partition.groups if g.fragment and g not in self.cuts.fixed}
        alike = Counter(fragment.key for fragment in survivors.values())
        self._stake = STAKE * seconds(survivors)
        for group, fragment in survivors.items():
            with suppress(ScheduleError):
                exact, copies = self.cuts.group(fragment, self.cuts.price.exactly), alike[fragment.key]
                is_unbeatable = group in self._whole and self._is_at_the_floor(exact)
                if is_unbeatable or not self._may_beat(exact.price.seconds, [group], ERROR, copies):
                    group.price, self._settled[group] = exact.price, copies
        return [group for group in survivors if group not in self._settled]

    def _may_beat(self, exact: float, estimated: Sequence[Group], error: float, copies: float) -> bool:
        """Whether an exact price may fall by what is at stake, going by estimates that are off by this factor."""
        moved = sum(group.price.bytes for group in estimated)
        floor = self.cuts.seconds_to_move(moved) + 2 * self.device.launch_seconds
        return max((exact - seconds(estimated) * error) * copies, (exact - floor) * FLUKE) > self._stake

    def _take_if_at_the_floor(self, move: Move) -> None:
        with suppress(ScheduleError):
            self._evaluate(move)
            if all(map(self._is_at_the_floor, move.new)):
                self.cuts.make(move)
                self._whole.update(move.new)

    def _is_at_the_floor(self, group: Group) -> bool:
        """No other cuts can beat one kernel that moves each byte once, by more than the model errs."""
        floor = self.cuts.seconds_to_move(min(group.price.bytes, self.cuts.bytes((*group.needs, *group.roots))))
        return group.price.seconds <= floor * AT_THE_FLOOR + 3 * self.device.launch_seconds

    def _drain(self) -> None:
        while self._queue:
            _, _, move = heapq.heappop(self._queue)
            if any(group not in self.partition.groups for group in move.old):
                continue
            try:
                if not move.new or not self.cuts.still_holds(move):
                    saving = self._evaluate(move)
                    if self._queue and saving < -self._queue[0][0] * PATIENCE:
                        heapq.heappush(self._queue, (-saving, next(self._serial), move))
                        continue
                self.cuts.make(move)
            except ScheduleError as refusal:
                self._note(move, refusal)
            else:
                for group in move.new:
                    self._propose_around(group)

    def _note(self, move: Move, refusal: ScheduleError) -> None:
        log.debug("refused: %s", refusal)
        crossing = {node for group in move.old for node in group.needs}
        roots = (root for group in move.old for root in group.roots if root in crossing)
        self.cuts.refusals.update(dict.fromkeys(roots, str(refusal)))
        if move.new and not self._is_exact:
            self._lost.append(move)

    def _evaluate(self, move: Move) -> float:
        """Price the move's new groups, and return the seconds that it saves."""
        cuts, before = self.cuts, seconds(move.old)
        fragments = cuts.fragments(move)
        least = LEAST_SAVING * before if len(fragments) == len(move.old) else 0
        if least and self._spares_less(move.old, fragments, least):
            raise ScheduleError("recomputing it would spare no launch, and too few bytes")
        cuts.check_order(move.old, fragments)
        move.new = tuple(cuts.group(fragment, cuts.price.roughly) for fragment in fragments)
        if self._is_exact:
            copies = max(self._settled.get(group, math.inf) for group in move.old)
            if not self._may_beat(before - least, move.new, 1 / ERROR, copies):
                raise _too_little(before - seconds(move.new))
            move.new = tuple(cuts.group(fragment, cuts.price.exactly) for fragment in fragments)
        saving = before - seconds(move.new)
        if not saving >= least:
            raise _too_little(saving)
        return saving

    def _spares_less(self, old: Sequence[Group], new: Sequence[Fragment], least: float) -> bool:
        """By the size of their buffers, which cannot tell if only a part of one is read."""
        before = self.cuts.bytes(node for group in old for node in (*group.needs, *group.roots))
        after = self.cuts.bytes(node for fragment in new for node in (*fragment.loads, *fragment.roots))
        reads_parts = (node.op in ("slice", "gather") for fragment in new for node in fragment.body)
        return self.cuts.seconds_to_move(before - after) < least and not any(reads_parts)

    def _propose_around(self, group: Group, only_earlier: bool = False) -> None:
        if group.fragment is None:
            return
        partition = self.partition
        rank = partition.rank(group)
        others = dict.fromkeys(partition.maker[node] for node in group.needs if node in partition.maker)
        others.update(dict.fromkeys(reader for root in group.roots for reader in partition.readers[root]))
        for node in (*group.fragment.loads, *group.overwrites):
            if self.cuts.bytes([node]) * 16 >= group.price.bytes:
                siblings = (g for g in partition.readers[node] if g is not group and g.fragment)
                nearest = heapq.nsmallest(NEAREST_SIBLINGS, siblings, key=lambda g: abs(partition.rank(g) - rank))
                others.update(dict.fromkeys(nearest))
        for other in others:
            if other.fragment and not (only_earlier and partition.rank(other) > rank):
                self._propose(Move((other, group)))
        for node in group.roots if only_earlier else (*group.roots, *group.needs):
            maker, readers = partition.maker.get(node), partition.readers[node]
            if maker is None or node in self.cuts.pinned or len(readers) > MAX_RECOMPUTATIONS:
                continue
            if len(readers) > 1 or len(maker.roots) > 1:  # Otherwise it is the same as a merge.
                self._propose(Move((maker, *readers), node))

    def _propose(self, move: Move) -> None:
        cuts, old, launch = self.cuts, move.old, self.device.launch_seconds
        if any(group.call or group in cuts.fixed or group not in self.partition.groups for group in old):
            return
        if self._only_small and sum(group.price.bytes for group in old) > SMALL * self.device.bandwidth * launch:
            return
        if move.recomputed:
            inputs = cuts.bytes(old[0].needs) if len(old[0].roots) == 1 else 0
            # It competes with merging into one reader, which spares one read and computes nothing twice.
            spared = cuts.bytes([move.recomputed]) * (len(old) - 1) - inputs * (len(old) - 2)
        else:
            spared = cuts.spared(old)
            is_small = spared < self.device.bandwidth * launch
            ends_at_a_cut = any(root.op == "cut" for group in old for root in group.roots)  # and so should not wait
            if len(old) == 2 and (cuts.would_spoil_reuse(*old) or (is_small and ends_at_a_cut and _are_siblings(*old))):
                return
            if len(old) == 2 and (_is_only_a_pack(*old) or (is_small and any(map(self._has_a_wide_fan, old)))):
                return
        hope = cuts.seconds_to_move(max(spared, 0)) + launch * (1 if move.recomputed else 2)
        heapq.heappush(self._queue, (-hope, next(self._serial), move))

    def _has_a_wide_fan(self, group: Group) -> bool:
        sides = (set(neighbours(group)) for neighbours in (self.partition.before, self.partition.after))
        return any(sum(other.fragment is not None for other in side) > MAX_FAN for side in sides)

    def _regions(self) -> list[tuple[Group, ...]]:
        return self.partition.regions({*self.cuts.fixed, *self._settled})


def _too_little(saving: float) -> ScheduleError:
    if saving >= 0:
        return ScheduleError(f"fusing it is predicted to gain only {saving * 1e6:.1f} us")
    return ScheduleError(f"fusing it is predicted to cost {-saving * 1e6:.1f} us more")


def _are_siblings(a: Group, b: Group) -> bool:
    return set(a.roots).isdisjoint(b.needs) and set(b.roots).isdisjoint(a.needs)


def _is_only_a_pack(a: Group, b: Group) -> bool:
    """Whether they are siblings with many results that already share no axes, as the readers of a split are."""
    return _are_siblings(a, b) and sum(min(len(group.roots), group.price.domains) for group in (a, b)) > MAX_FAN
