"""Peeling: rows of any length become a body on 16-byte boundaries, and an edge of a few elements.

A row is walked from its first boundary and wraps around, so both parts have one extent in every row.
"""

from __future__ import annotations

from tfuse.errors import ScheduleError
from tfuse.graph.extents import canonical, floor_divide, known_le, maximum, minimum
from tfuse.graph.index import Axis, Index
from tfuse.sched import values
from tfuse.sched.device import VECTOR_BYTES
from tfuse.sched.domain import Domain
from tfuse.sched.monoids import MONOIDS, State, is_pairwise
from tfuse.sched.values import Value


def peeled(domain: Domain, axis: Axis) -> Domain:
    """Raises `ScheduleError` if the axis cannot be peeled, or need not be."""
    head, width = _head(domain, axis)
    _check_binders(domain, axis, head.axes)
    shortest, longest = (0, width - 1) if head.terms or not isinstance(head.constant, int) else (head.constant,) * 2
    if not known_le(longest + width, axis.extent):
        raise ScheduleError(f"cannot peel {axis.name!r}: it may be too short to hold {width} aligned elements")
    body = Axis(axis.name, canonical(floor_divide(canonical(axis.extent - longest), width) * width))
    # The clamps change no value. They give a symbolic edge the bounds that lanes need.
    edge = Axis(f"{axis.name}.edge", maximum(minimum(canonical(axis.extent - body.extent), 2 * width - 2), shortest))
    if edge.extent == 0 or any(own.name == edge.name for own in domain.axes):  # as in the step that finishes its folds
        raise ScheduleError(f"cannot peel {axis.name!r}: it is aligned already")
    places = {body: head + Index.of(body), edge: (head + Index.of(edge) + body.extent).divmod(axis.extent)[1]}

    copies: dict[Axis, dict[Value, Value]] = {body: {}, edge: {}}
    states: dict[tuple[Axis, Value], State] = {}
    for value in domain.values:
        over = {part: value.over - {axis} | {part} if axis in value.over else value.over for part in copies}
        for part, new in copies.items():
            if value.op == "part" and (part, value.sources[0]) in states:
                new[value] = states[part, value.sources[0]][value.arg_as(int)]
            else:
                new[value] = values.rebuild(value, new.__getitem__, {axis: places[part]}, over=over[part])
        if value.op == "fold" and axis in value.over:
            halves = (tuple(values.part(new[value], k) for k in range(len(value.sources))) for new in copies.values())
            states[body, value] = states[edge, value] = MONOIDS[value.name].combine(*halves)
    stores = dict.fromkeys(new[store] for store in domain.stores for new in copies.values())
    axes = tuple(part for own in domain.axes for part in ((edge, body) if own == axis else (own,)))
    return Domain(axes, tuple(stores), edge, domain.shares, domain)


def _head(domain: Domain, axis: Axis) -> tuple[Index, int]:
    """How many elements precede the largest tensor's first boundary, and how many lie between two."""
    contiguous = [access for access in domain.heavy if access.index.terms.get(axis) == 1]
    if not contiguous:
        raise ScheduleError(f"cannot peel {axis.name!r}: no large tensor is contiguous along it")
    start = contiguous[0].index + Index.of(axis) * -1
    if axis in start.axes or not start.at_least(0) or start.is_loaded:
        raise ScheduleError(f"cannot peel {axis.name!r}: the start of a row is no plain offset")
    width = VECTOR_BYTES // min(access.buffer.dtype.itemsize for access in contiguous)
    return (start + (width - 1)).divmod(width)[0] * width + start * -1, width


def _check_binders(domain: Domain, axis: Axis, rows: frozenset[Axis]) -> None:
    """One lane stands for another column in each row, so nothing may join or share columns across rows."""
    for value in (*domain.folds, *domain.stores):
        spanned = value.axes | value.over
        if axis in value.over and value.op != "store" and (value.op == "scan" or is_pairwise(value)):
            raise ScheduleError(f"cannot peel {axis.name!r}: a scan or a batch-invariant sum needs it in order")
        if axis in spanned and (not rows <= spanned if axis in value.over else rows & value.over):
            raise ScheduleError(f"cannot peel {axis.name!r}: a fold or a store needs the same columns of every row")
