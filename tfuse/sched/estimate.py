"""About how long a domain takes under its best schedule, found from its values alone.

It keeps of the cost model what decides a cut. A fold either finishes inside a program, which leaves fewer programs
and may read its row twice, or is spread over the grid, and then all that needs it waits for a second launch.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tfuse.graph.extents import hint
from tfuse.graph.index import Atom, Axis
from tfuse.sched.cost import CONSTANTS, SECTOR
from tfuse.sched.device import WARP, Device
from tfuse.sched.domain import Domain
from tfuse.sched.products import has_factors
from tfuse.sched.profile import footprints, instructions
from tfuse.sched.values import NO_AXES, Value, in_order
from tfuse.sched.windows import slides

Axes = frozenset[Axis]

# Fitted to the exact prices of the 6,700 fragments that ten models and the benchmarks price. Half of those come within
# 5% of their estimates, and 85% within this factor.
ERROR = 1.15
LATENCY = 1.5e-6  # of a kernel that does next to nothing
SATURATING = 1 / 4  # the share of the processors that can keep DRAM busy
SHORT_RUN = 30.0  # bytes of DRAM time that each contiguous run wastes
L2_KEPT = 0.2  # the share of the cache that a second sweep finds its data in
ACCESS, DIVISION, FOLD, EACH_STATE = 5.0, 3.0, 4.0, 3.0  # instructions an element
# The elements that a thread uses a broadcast value for, if that varies along the contiguous axis and if it does not.
COLUMN_USES, ROW_USES = 6.0, 32.0
WINDOW_USES = 2.5  # of an element that a thread loads for several windows
PROGRAMS = 4.0  # for each processor, that a fold is spread over
PARTIAL, REJOINED = 3.0, 1 / 3  # the time of a partial result's bytes when they are first moved, and again from L2
SECOND_LAUNCH = 1.4  # Its tiles must suit the shares too.


class Estimate(NamedTuple):
    seconds: float  # that its launches are busy for
    launches: int
    bytes: float

    def total(self, device: Device) -> float:
        return self.seconds + self.launches * (device.launch_seconds + LATENCY)


def estimate(domain: Domain, device: Device) -> Estimate:
    """With the best choice of the axes that stay inside a program."""
    kinds = domain.fold_kinds
    scanned = NO_AXES.union(*(fold.over for fold in domain.folds if fold.op == "scan"))
    subsets = (own for count in range(len(kinds), -1, -1) for own in itertools.combinations(kinds, count))
    best = None
    for local in dict.fromkeys(scanned.union(*own) for own in subsets):
        choice = estimate_with(domain, local, device)
        best = choice if best is None or choice.total(device) < best.total(device) else best
        if best.launches == 1 and best.seconds < best.bytes / device.bandwidth + device.launch_seconds:
            break  # No second launch can pay.
    assert best is not None
    return best


def estimate_with(domain: Domain, local: Axes, device: Device) -> Estimate:
    """Where each program runs over the whole of the `local` axes, and every other fold is spread."""
    spread, waiting = domain.waiting_for({fold for fold in domain.folds if not fold.over <= local})
    if not spread:
        return _launch(domain.values, local, device)
    now = [store for store in domain.stores if store not in waiting]
    later = in_order([store for store in domain.stores if store in waiting], set(spread))
    if not {value.buffer for value in later if value.op == "load"}.isdisjoint(store.buffer for store in now):
        return Estimate(math.inf, 2, 0)
    finishing = NO_AXES.union(*(value.over for value in later if value.op != "store"))
    first, second = _launch(in_order([*now, *spread]), local, device), _launch(later, finishing, device)
    points = size_of(NO_AXES.union(*(value.over for value in later)))
    joining = 0.0
    for fold in spread:
        results, programs = size_of(fold.axes), max(size_of(fold.axes - local) / WARP, 1)
        shares = min(max(PROGRAMS * device.processors / programs, 2), size_of(fold.over - local))
        # Each program of the second launch joins all the shares of its lanes again.
        again = points * max(size_of(fold.axes & finishing), min(WARP, results)) / device.max_tile
        joining += 4 * len(fold.sources) * shares * (results * PARTIAL + again * REJOINED)
    seconds = first.seconds + second.seconds * SECOND_LAUNCH + joining / device.bandwidth
    return Estimate(seconds, 2, first.bytes + second.bytes)


@lru_cache(maxsize=1 << 12)
def size_of(axes: Axes) -> int:
    return math.prod([hint(axis.extent) for axis in axes])


def _launch(values: Sequence[Value], local: Axes, device: Device) -> Estimate:
    accesses = [value for value in values if value.op in ("load", "store")]
    moved = footprints(accesses)
    every = NO_AXES.union(*[value.over for value in values])
    for store in accesses:  # Programs cannot share an input that one of them overwrites.
        if store.op == "store" and (store.buffer, False) in moved:
            local |= every - store.over
    points, row, total = size_of(every), size_of(local & every), sum(moved.values())
    if not points or not accesses:
        return Estimate(0.0, 1, 0.0)
    heaviest = max(accesses, key=lambda access: moved[access.buffer, access.op == "store"])
    size, contiguous = heaviest.buffer.dtype.itemsize, {atom for atom, c in heaviest.index.terms.items() if c == 1}
    is_across = row > 1 and not contiguous <= local
    issued = _instructions(values, every - local, contiguous)
    computing = issued / (CONSTANTS.issue_rate * device.clock * device.processors)
    loaded = sum(count for (_, is_store), count in moved.items() if not is_store)
    widths = [SECTOR // size * scale for scale in (1, 2, 4, 16)] if is_across else [1]
    sweeps = _later_sweeps(values, local) if row * widths[-1] > device.max_tile else 0

    def seconds(width: int) -> float:
        """For tiles with this many lanes across the row."""
        programs, traffic = max(points / row / width, 1), total
        if row * width > device.max_tile:
            in_flight = max(loaded * min(2 * device.processors / programs, 1), 1)
            traffic += sweeps * loaded * max(1 - L2_KEPT * device.l2_bytes / in_flight, 0.1)
        traffic *= 1 + SHORT_RUN / (width * size) if is_across else 1
        idle = device.processors / programs
        streaming = traffic / (device.bandwidth * CONSTANTS.dram_speedup)
        limits = streaming * max(idle * SATURATING, 1), computing * max(idle, 1)
        return float(sum(limit**CONSTANTS.smoothness for limit in limits) ** (1 / CONSTANTS.smoothness))

    return Estimate(min(map(seconds, widths)), 1, total)


def _instructions(values: Sequence[Value], parallel: Axes, contiguous: set[Atom]) -> float:
    work: dict[Axes, float] = defaultdict(float)
    windows = [frozenset(own[:2]) for own in slides(values)]
    for value in values:
        if any(window <= value.axes | value.over for window in windows):
            work[value.axes | value.over] += 1 if value.op == "fold" else _in_a_window(value) / WINDOW_USES
        elif value.op in ("fold", "scan"):
            is_a_product = value.arg == "add" and has_factors(value.sources[0])  # Each term is one fused instruction.
            work[value.axes | value.over] += 1 if is_a_product else FOLD + EACH_STATE * len(value.sources)
        elif value.op in ("load", "store"):
            work[value.axes] += instructions(value) + ACCESS + DIVISION * len(value.index.divisions)
        else:
            work[value.axes] += instructions(value)
    largest = max(map(size_of, work))

    def repeats(axes: Axes) -> float:
        """A value is computed again by each thread and each program that it is broadcast to."""
        uses = ROW_USES if axes.isdisjoint(contiguous) else COLUMN_USES
        return max(size_of(axes), max(largest, size_of(axes | parallel)) / uses)

    return sum(count * repeats(axes) for axes, count in work.items() if axes)


def _in_a_window(value: Value) -> float:
    return 0 if value.arg in ("where", "mul") else instructions(value) + (value.op == "load")


def _later_sweeps(values: Sequence[Value], local: Axes) -> int:
    """How often a row that is too long for registers is read again."""
    before: dict[Value, int] = {}  # the sweeps that must end first
    for value in values:
        ended = (before.get(needed, 0) + (needed.op == "fold" and needed.over <= local) for needed in value.needs)
        before[value] = max(ended, default=0)
    return max((before[value] for value in values if value.over & local), default=0)
