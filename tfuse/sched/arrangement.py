"""The first step of an automatic schedule: the order of a domain's axes, and which of them merge."""

from __future__ import annotations

import itertools
import math

from tfuse.graph.extents import canonical, divisibility, hint
from tfuse.graph.index import Axis, Div, Index, Mod
from tfuse.sched.domain import Domain
from tfuse.sched.profile import stride
from tfuse.sched.schedule import Schedule


def arrangements(domain: Domain) -> list[Schedule]:
    """Axes in the order of memory, merged where that is free, and merged where it is free for the bulk of the data."""
    weights = {
        a: math.prod(hint(axis.extent) for axis in a.index.axes) * a.buffer.dtype.itemsize for a in domain.accesses
    }
    heaviest = max(weights.values(), default=0)
    heavy = [access for access, weight in weights.items() if weight * 6 >= heaviest]

    def closeness(axis: Axis) -> float:
        steps = [
            (abs(stride(access.index, axis)[0]), weights[access] * (1.01 if access.op == "store" else 1))
            for access in heavy
        ]
        steps = steps if any(step for step, _ in steps) else [(abs(stride(a.index, axis)[0]), 1) for a in weights]
        total = sum(weight for step, weight in steps if step)
        return sum(weight / step for step, weight in steps if step) / total if total and axis.extent != 1 else 0

    ordered = sorted(domain.axes, key=closeness)
    start = Schedule._of(domain)
    if ordered != list(domain.axes):
        start = start.reorder(*(axis.name for axis in ordered))
    everything = [index for value in domain.values for index in (value.index, *(g.index for g in value.guards))]
    free = _merged(start, ordered, [index for index in everything if index.terms])
    innermost = free._leaves[-1].axis.extent if free._leaves else 1
    if hint(innermost) >= 256 and divisibility(innermost) % 8 == 0:
        return [free]
    bulk = _merged(start, ordered, [access.index for access in heavy])
    return [free] if bulk.axes == free.axes else [free, bulk]


def _merged(schedule: Schedule, axes: list[Axis], indices: list[Index]) -> Schedule:
    """Merge each run of axes that all of the indices walk as one."""
    domain = schedule._domain
    nested = {
        axis for index in indices for atom in index.terms if isinstance(atom, Div | Mod) for axis in atom.operand.axes
    }
    axes = [axis for axis in axes if axis.extent != 1]
    name = axes[0].name if axes else ""
    for outer, inner in itertools.pairwise(axes):
        contiguous = all(i.terms.get(outer, 0) == canonical(i.terms.get(inner, 0) * inner.extent) for i in indices)
        if contiguous and not {outer, inner} & nested and domain.binders(outer) == domain.binders(inner):
            schedule, name = schedule.merge(name, inner.name), f"{name}*{inner.name}"
        else:
            name = inner.name
    return schedule
