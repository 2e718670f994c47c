"""Windows that slide. Where a load is at `position + tap`, neighbouring positions load mostly the same elements.

Unrolled along both axes, those loads are one value. So a thread that takes several positions loads each element once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tfuse.graph.extents import hint
from tfuse.graph.index import Axis
from tfuse.sched.schedule import MAX_UNROLL, Schedule
from tfuse.sched.values import Value

MOST_TAPS = 16  # along one dimension
RUNS = 8, 7, 6, 5, 4, 3, 2  # of positions in one thread. It must divide the axis, or each would have a mask of its own.


class Slide(NamedTuple):
    position: Axis
    tap: Axis
    stride: int  # of the tap, in elements


class Sliding(NamedTuple):
    """A schedule in which a position is split, and the names of the leaves that must have no lanes."""

    schedule: Schedule
    unrolled: frozenset[str] = frozenset()
    serial: frozenset[str] = frozenset()  # the other taps that are folded


def slides(values: Iterable[Value]) -> list[Slide]:
    """Those of the loads whose windows overlap, from the outermost."""
    found: dict[Axis, Slide] = {}
    for load in (value for value in values if value.op == "load" and len(value.index.terms) > 1):
        strides = {axis: hint(step) for axis, step in load.index.terms.items() if isinstance(axis, Axis)}
        for tap in (axis for axis in strides if isinstance(axis.extent, int) and 1 < axis.extent <= MOST_TAPS):
            near = (
                own for own in strides if own != tap and 0 < strides[tap] <= strides[own] < strides[tap] * tap.extent
            )
            if (position := next(near, None)) and hint(position.extent) >= tap.extent and position not in found:
                found.setdefault(tap, Slide(position, tap, strides[tap]))
    return sorted(found.values(), key=lambda own: -own.stride)


def slidings(arranged: Schedule) -> Iterator[Sliding]:
    """Along the innermost dimension that leaves the contiguous one to lanes, and that some run divides."""
    domain = arranged.domain
    found = [own for own in slides(domain.values) if {own.position.name, own.tap.name} <= arranged.axes.keys()]
    folded = {own.tap.name for own in found if any(own.tap in fold.over for fold in domain.folds)}
    taps = math.prod(own.tap.extent for own in found)
    for position, tap, _ in itertools.islice((own for own in reversed(found) if _runs(own)), 1):
        for run in _runs(Slide(position, tap, 0))[:2]:
            split = arranged.split(position.name, run)
            along = frozenset([tap.name, f"{position.name}.inner"])
            if taps * run <= MAX_UNROLL:
                yield Sliding(split, along.union(own.tap.name for own in found))
            if len(found) > 1:
                yield Sliding(split, along, frozenset(folded - along))
    if found and taps <= MAX_UNROLL:
        yield Sliding(arranged, frozenset(own.tap.name for own in found))


def _runs(slide: Slide) -> list[int]:
    extent = slide.position.extent
    fitting = (run for run in RUNS if isinstance(extent, int) and extent % run == 0)
    return [run for run in fitting if run * slide.tap.extent <= MAX_UNROLL and slide.stride != 1]
