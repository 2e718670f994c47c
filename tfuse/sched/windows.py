"""Windows that slide. Where a load is at `position + tap`, neighbouring positions load mostly the same elements.

Unrolled along both axes, those loads are one value. So a thread that takes several positions loads each element once.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from tfuse.graph.extents import Extent, hint
from tfuse.graph.index import Axis
from tfuse.sched.schedule import MAX_UNROLL, Schedule
from tfuse.sched.values import Value

MOST_TAPS = 16  # along one dimension
RUNS, GOOD_RUN = range(2, 9), 4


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


def sliding(arranged: Schedule) -> Sliding | None:
    """Along the dimension with the longest run. One that is contiguous in some tensor is left to lanes."""
    domain = arranged.domain
    found = [own for own in slides(domain.values) if {own.position.name, own.tap.name} <= arranged.axes.keys()]
    folded = {own.tap.name for own in found if any(own.tap in fold.over for fold in domain.folds)}
    taps = math.prod(own.tap.extent for own in found)
    apart = [own for own in found if all(access.index.terms.get(own.position) != 1 for access in domain.heavy)]
    options = [(run, own) for own in reversed(apart) for run in runs(own.position.extent, own.tap.extent)]
    if options:
        whole = [option for option in options if option[0] >= GOOD_RUN and option[0] * taps <= MAX_UNROLL]
        run, (position, tap, _) = max(whole or options, key=lambda option: option[0])
        along = frozenset([f"{position.name}.inner", *(own.tap.name for own in found if whole or own.tap == tap)])
        return Sliding(arranged.split(position.name, run), along, frozenset(folded - along))
    return Sliding(arranged, frozenset(own.tap.name for own in found)) if found and taps <= MAX_UNROLL else None


def runs(positions: Extent, taps: int) -> list[int]:
    """How many positions a thread may take. Only if they divide the axis do their loads have equal masks."""
    return [run for run in RUNS if isinstance(positions, int) and positions % run == 0 and run * taps <= MAX_UNROLL]
