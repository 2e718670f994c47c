"""The first step of an automatic schedule: the order of a domain's axes, and which of them merge or are peeled."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress

from tfuse.errors import ScheduleError
from tfuse.graph.extents import canonical, divisibility, hint
from tfuse.graph.index import Axis, Index
from tfuse.sched.device import VECTOR_BYTES
from tfuse.sched.domain import Domain
from tfuse.sched.profile import stride
from tfuse.sched.schedule import Schedule
from tfuse.sched.values import Value

# A shorter row loses more to its edge than it gains from vectors, unless it is only summed. If just such folds were
# peeled, the model would cut a softmax in two to get one, which is slower.
LEAST_PEELED = 128
LONGEST_BLOCK = 128


def arrangements(domain: Domain) -> Iterator[Schedule]:
    """Axes in the order of memory, and merged where that is free. Awkward rows are also peeled, or merged at a cost."""
    start = _with_runs_together(_in_memory_order(Schedule.of(domain)))
    free = _merged(start, _indices(domain))
    innermost = free.leaves[-1].axis if free.leaves else Axis("", 1)
    if innermost in domain.axes and hint(innermost.extent) >= LEAST_PEELED:
        with suppress(ScheduleError):
            peeled = start.reset().peel(innermost.name)
            yield _merged(_in_memory_order(peeled), _indices(peeled.domain))
    yield free
    yield from _blocks_outermost(free)
    units = (leaf.axis for leaf in free.leaves if any(own.index.terms.get(leaf.axis) == 1 for own in domain.heavy))
    if any(hint(own.extent) < 256 for own in (innermost, *units)) or divisibility(innermost.extent) % 8:
        bulk = _merged(start, [access.index for access in domain.heavy])
        yield from [bulk] * (bulk.axes != free.axes)
    for store in (own for own in list(domain.heavy)[:3] if own.op == "store" and _has_a_short_run(own, innermost)):
        stored = _merged(start, [store.index])
        yield from [stored] * (stored.axes != free.axes)


def _has_a_short_run(store: Value, innermost: Axis) -> bool:
    """Triton makes vectors along one axis only, so a store that is contiguous over several must have them merged."""
    units = (own for own in store.index.axes if store.index.terms.get(own) == 1 and own != innermost)
    return any(hint(own.extent) * store.dtype.itemsize < VECTOR_BYTES for own in units)


def _with_runs_together(schedule: Schedule) -> Schedule:
    """In a transposition another axis may come between two that could merge."""
    domain, axes = schedule.domain, [leaf.axis for leaf in schedule.leaves]
    ordered, indices = axes.copy(), _indices(domain)
    for inner, outer in itertools.combinations(reversed(axes), 2):
        if 1 not in (outer.extent, inner.extent) and _walk_as_one(domain, outer, inner, indices):
            ordered.remove(outer)
            ordered.insert(ordered.index(inner), outer)
    return schedule if ordered == axes else Schedule.of(domain).reorder(*(axis.name for axis in ordered))


def _walk_as_one(domain: Domain, outer: Axis, inner: Axis, indices: list[Index]) -> bool:
    is_contiguous = all(i.terms.get(outer, 0) == canonical(i.terms.get(inner, 0) * inner.extent) for i in indices)
    nested = (atom.operand.axes for index in indices for atom in index.divisions)
    is_plain = is_contiguous and all(axes.isdisjoint((outer, inner)) for axes in nested)
    return is_plain and domain.binders(outer) == domain.binders(inner)


def plainly_merged(domain: Domain) -> Schedule:
    return _merged(_in_memory_order(Schedule.of(domain)), _indices(domain))


def plainly_arranged(domain: Domain) -> Schedule:
    """Axes that the same tensors vary along come together, so that they can merge."""
    start = _in_memory_order(Schedule.of(domain))
    kinds = {leaf.axis.name: tuple(leaf.axis in own.axes for own in domain.accesses) for leaf in start.leaves}
    last = {kind: position for position, kind in enumerate(kinds.values())}
    ordered = sorted(kinds, key=lambda name: last[kinds[name]])
    return _merged(start if ordered == list(kinds) else Schedule.of(domain).reorder(*ordered), _indices(domain))


def _blocks_outermost(schedule: Schedule) -> Iterator[Schedule]:
    """Each thread holds the whole of a tile's outermost dimension, and so folds along it with no exchange."""
    outer, innermost = list(schedule.leaves[:-1]), schedule.leaves[-1:]
    across = [fold.over for fold in schedule.domain.folds for leaf in innermost if not fold.over & leaf.roots]
    blocks = [leaf for leaf in outer if leaf.roots in across and 1 < hint(leaf.axis.extent) <= LONGEST_BLOCK]
    ordered = [*blocks, *(leaf for leaf in outer if leaf not in blocks)]
    if ordered != outer:
        yield schedule.reorder(*(leaf.axis.name for leaf in ordered))


def _indices(domain: Domain) -> list[Index]:
    return [
        index for value in domain.values for index in (value.index, *(g.index for g in value.guards)) if index.terms
    ]


def _in_memory_order(schedule: Schedule) -> Schedule:
    domain = schedule.domain

    def closeness(axis: Axis) -> float:
        if axis == domain.edge:  # It stays next to its body.
            return closeness(domain.axes[domain.axes.index(axis) + 1])
        steps = [
            (abs(stride(access.index, axis)[0]), size * (1.01 if access.op == "store" else 1))
            for access, size in domain.heavy.items()
        ]
        if not any(step for step, _ in steps):
            steps = [(abs(stride(access.index, axis)[0]), 1) for access in domain.accesses]
        total = sum(weight for step, weight in steps if step)
        return sum(weight / step for step, weight in steps if step) / total if total and axis.extent != 1 else 0

    ordered = sorted(domain.axes, key=closeness)
    return schedule if ordered == list(domain.axes) else schedule.reorder(*(axis.name for axis in ordered))


def _merged(schedule: Schedule, indices: list[Index]) -> Schedule:
    """Merge each run of axes that all of the indices walk as one."""
    axes = [leaf.axis for leaf in schedule.leaves if leaf.axis.extent != 1]
    name = axes[0].name if axes else ""
    for outer, inner in itertools.pairwise(axes):
        if _walk_as_one(schedule.domain, outer, inner, indices):
            schedule, name = schedule.merge(name, inner.name), f"{name}*{inner.name}"
        else:
            name = inner.name
    return schedule
