"""Lets timings choose between two ways to cut a part of the graph, where their prices are close.

For products, a rival is another partition of the whole graph. Where it differs from the cuts as they stand, it falls
into parts that read and leave the same buffers either way. So each part can be timed, and exchanged, on its own. For
other kernels, it is the same work in two, or two neighbours in one.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

import networkx as nx

from tfuse.errors import ScheduleError
from tfuse.graph.node import Node
from tfuse.sched.fragment import Fragment
from tfuse.segment.cuts import Cuts, Move
from tfuse.segment.forms import Forms
from tfuse.segment.groups import Group, seconds
from tfuse.segment.pricing import call_seconds, microseconds

DOUBT = 1.3  # The ratio of two prices that may still be in the wrong order, if each is off by 15%.
DOUBT_OF_CUTS = 1.7  # A kernel with several folds and layouts is off by more, and mostly for the worse.
LONG_LAUNCHES, MOST_SPLITS = 5, 2  # Shorter kernels keep their cuts. Of a longer one, so many splits are timed.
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
            _contest(cuts, ours, theirs, timer, DOUBT)


def time_cuts(cuts: Cuts, timer: Timer, joined: Collection[Node]) -> None:
    """Of the long kernels without products that the user has left free."""
    partition, least = cuts.partition, LONG_LAUNCHES * cuts.price.device.launch_seconds

    def is_open(group: Group) -> bool:
        is_free = group in partition.groups and group not in cuts.fixed and set(joined).isdisjoint(group.body)
        return is_free and group.price.seconds >= least and all(node.op != "result" for node in group.body)

    for group in list(partition.groups):
        splits = sorted(_splits(cuts, group), key=seconds) if is_open(group) else []
        for theirs in (own for own in splits[:MOST_SPLITS] if is_open(group)):
            _contest(cuts, (group,), theirs, timer, DOUBT_OF_CUTS)
    for group in list(partition.groups):
        for ours in ((maker, group) for maker in partition.before(group) if is_open(maker) and is_open(group)):
            with suppress(ScheduleError):
                merged = tuple(cuts.group(own, cuts.price.exactly) for own in cuts.fragments(Move(ours)))
                _contest(cuts, ours, merged, timer, DOUBT)


def _splits(cuts: Cuts, group: Group) -> Iterator[Way]:
    """The first kernel ends at one of the results, or at a fold."""
    graph, loads = cuts.graph, set(group.needs)
    parts = {node.args[0] for node in group.body if node.op == "part"}
    ends = [[node] for node in group.body if node in group.roots or (node.op == "fold" and node not in parts)]
    ends += [
        [node for node in group.body if node.op == "part" and node.args[0] is fold] for fold in graph.in_order(parts)
    ]
    for end in ends:
        first = {*end, *set(group.roots).intersection(Fragment(end, loads.__contains__).body)}
        rest = [root for root in group.roots if root not in first]
        if rest and all(node in group.roots or node not in cuts.partition.maker for node in first):
            with suppress(ScheduleError):
                halves = (Fragment(own, (loads | first).__contains__) for own in (graph.in_order(first), rest))
                yield tuple(cuts.group(half, cuts.price.exactly) for half in halves)


def _contest(cuts: Cuts, ours: Way, theirs: Way, timer: Timer, doubt: float) -> None:
    low, high = sorted(sum(_price(cuts, group) for group in way) for way in (ours, theirs))
    if high > doubt * low or not _keeps_an_order(cuts, ours, theirs) or not (times := timer((ours, theirs))):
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
