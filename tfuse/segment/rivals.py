"""Lets timings choose between two ways to cut a part of the graph, where their prices are close.

A rival is another partition of the whole graph. Where it differs from the cuts as they stand, it falls into parts that
read and leave the same buffers either way. So each part can be timed, and exchanged, on its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import networkx as nx

from tfuse.graph.node import Node
from tfuse.segment.cuts import Cuts, Move
from tfuse.segment.forms import Forms
from tfuse.segment.groups import Group
from tfuse.segment.pricing import call_seconds, microseconds

DOUBT = 1.3  # The ratio of two prices that may still be in the wrong order, if each is off by 15%.
LEAST_SHARE, LEAST_LAUNCHES = 0.02, 0.25  # A smaller gain may be noise.

Way = tuple[Group, ...]
Timer = Callable[[Sequence[Way]], Sequence[float] | None]  # the seconds of each, unless they cannot be timed


def time_forms(cuts: Cuts, timer: Timer) -> None:
    """The model's forms meet two rivals: the library's, and those that it would choose were the library slower."""
    apart = dict(cuts.partition.groups)
    Forms(cuts).run()
    chosen, verdicts = dict(cuts.partition.groups), dict(cuts.verdicts)
    Forms(cuts, handicap=DOUBT).run()
    bold = dict(cuts.partition.groups)
    cuts.make(_move(*_differing(bold, chosen)))
    cuts.verdicts = verdicts
    for rival in (apart, bold):
        for ours, theirs in _parts(*_differing(cuts.partition.groups, rival)):
            _contest(cuts, ours, theirs, timer)


def _contest(cuts: Cuts, ours: Way, theirs: Way, timer: Timer) -> None:
    low, high = sorted(sum(_price(cuts, group) for group in way) for way in (ours, theirs))
    if high > DOUBT * low or not _keeps_an_order(cuts, ours, theirs) or not (times := timer((ours, theirs))):
        return
    kept, other = times
    if kept - other > LEAST_SHARE * kept + LEAST_LAUNCHES * cuts.price.device.launch_seconds:
        cuts.make(_move(ours, theirs))
        ours, theirs, kept, other = theirs, ours, other, kept
    more_calls = sum(bool(group.call) for group in theirs) - sum(bool(group.call) for group in ours)
    how = "with the library" if more_calls > 0 else "generated" if more_calls else "cut otherwise"
    verdict = f"{microseconds(kept)}{' with its neighbours' * (len(ours) > 1)} when timed, and {microseconds(other)}"
    cuts.verdicts |= {group: f"{'it takes ' * bool(group.call)}{verdict} {how}" for group in ours}


def _differing(ours: Collection[Group], theirs: Collection[Group]) -> tuple[Way, Way]:
    return tuple(own for own in ours if own not in theirs), tuple(own for own in theirs if own not in ours)


def _parts(ours: Way, theirs: Way) -> Iterator[tuple[Way, Way]]:
    """Groups belong together if they make the same buffer, or share one that only one side has."""
    one_sided = _roots(ours) ^ _roots(theirs)
    links: nx.Graph[Group | Node] = nx.Graph()
    for group in (*ours, *theirs):
        links.add_edges_from((group, node) for node in (*group.roots, *one_sided.intersection(group.needs)))
    for part in nx.connected_components(links):
        yield tuple(own for own in ours if own in part), tuple(own for own in theirs if own in part)


def _keeps_an_order(cuts: Cuts, ours: Way, theirs: Way) -> bool:
    """A call that comes back takes its old place among the calls, which a kernel elsewhere may now reach across."""
    cuts.partition.exchange(ours, theirs)
    is_acyclic = nx.is_directed_acyclic_graph(cuts.partition.dag())
    cuts.partition.exchange(theirs, ours)
    return is_acyclic


def _move(old: Way, new: Way) -> Move:
    return Move(old, new=new, dropped=frozenset(_roots(old) - _roots(new)))


def _roots(way: Way) -> set[Node]:
    return {root for group in way for root in group.roots}


def _price(cuts: Cuts, group: Group) -> float:
    if group.call is not None:
        return call_seconds(group.call, cuts.price.variant, cuts.price.device)
    assert group.fragment is not None
    return cuts.price.exactly(group.fragment).seconds
