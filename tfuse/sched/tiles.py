"""Applies a schedule to a domain: its values, rewritten over the schedule's leaves.

A fold over lanes becomes a reduction of the tile, over a loop an accumulator, and over the grid
partial results, which a further domain finishes.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable
from functools import partial, reduce
from typing import NamedTuple

import torch

from tfuse.errors import ScheduleError
from tfuse.graph.extents import Extent, bounds, dense_strides, maximum, product
from tfuse.graph.index import ALWAYS, NEVER, ZERO, Axis, Guards, Index, Loaded, conjunction, guard
from tfuse.graph.invariance import IN_ORDER
from tfuse.sched import chains, values
from tfuse.sched.codes import scaled_in_halves
from tfuse.sched.domain import Domain
from tfuse.sched.monoids import MONOIDS, Reduce, State, identity
from tfuse.sched.schedule import MAX_LANES, MAX_UNROLL, Leaf, Role, Schedule
from tfuse.sched.values import Buffer, Join, Value
from tfuse.sched.windows import slides


class Tiled(NamedTuple):
    leaves: tuple[Leaf, ...]
    lanes: tuple[Axis, ...]
    flats: dict[Axis, tuple[Axis, ...]]  # of the lanes, those that stand for several others in a dot
    stores: tuple[Value, ...]
    supports: dict[Value, Guards]  # of carries: guards outside which their terms do nothing
    rest: Domain | None  # what must wait for the partial results of this launch


def _never_skipping(schedule: Schedule) -> Schedule:
    """Keep one program along a grid axis that may be empty, if there are stores that do not depend on it."""
    for leaf in schedule.leaves:
        may_be_empty = leaf.role == "grid" and bounds(leaf.axis.extent)[0] < 1
        if may_be_empty and any(not leaf.roots & store.over for store in schedule.domain.stores):
            padded = Axis(leaf.axis.name, maximum(leaf.axis.extent, 1))
            new = {leaf: [leaf._replace(axis=padded)]}
            schedule = schedule._limiting(leaf)._replacing(new, {leaf.axis: Index.of(padded)}, "")
    return schedule


class Tiler:
    def __init__(self, schedule: Schedule, keep_units: bool) -> None:
        """With `keep_units`, leaves of extent 1 stay, so that the result also stands for other extents."""
        schedule = _never_skipping(schedule)
        self.domain = schedule.domain
        self.leaves = tuple(
            leaf
            for leaf in schedule.leaves
            if leaf.axis.extent != 1
            or leaf.axis.name == schedule.unswitched
            or (keep_units and not (schedule.dots and leaf.role == "lane"))
        )
        self.lanes = [leaf.axis for leaf in self.leaves if leaf.role == "lane"]
        kept = {leaf.axis for leaf in self.leaves}

        def without_units(leaf: Axis | Loaded) -> Index | None:
            return None if leaf in kept else ZERO

        coordinates = (index.substitute(without_units) for index in schedule.coordinates)
        self.coordinates = dict(zip(self.domain.axes, coordinates, strict=True))
        self.limits = [
            (limit.roots, guard(limit.index.substitute(without_units), "<", limit.extent, tail=True))
            for limit in schedule.limits
        ]
        self.has_dots = bool(schedule.dots)
        self.taps = frozenset(own.tap for own in slides(self.domain.values) if not schedule.dots)
        self.new: dict[Value, Value] = {}
        self.states: dict[Value, State] = {}
        self.supports: dict[Value, Guards] = {}
        self.flats: dict[Axis, tuple[Axis, ...]] = {}
        require_at_most(MAX_UNROLL, "unroll", [leaf.axis for leaf in self.leaves if leaf.role == "unroll"])
        require_at_most(MAX_LANES, "lane", [] if keep_units or schedule.dots else self.lanes)

    def parts(self, roots: frozenset[Axis], *roles: Role) -> frozenset[Axis]:
        return frozenset(leaf.axis for leaf in self.leaves if leaf.roots & roots and (not roles or leaf.role in roles))

    def mask(self, roots: frozenset[Axis]) -> Guards:
        return conjunction(guards for limited, guards in self.limits if guards and limited & roots)

    def run(self) -> Tiled:
        over_grid = {fold for fold in self.domain.folds if fold.op == "fold" and self.parts(fold.over, "grid")}
        spread, waiting = self.domain.waiting_for(over_grid)
        now = [store for store in self.domain.stores if store not in waiting]
        for value in values.in_order([*now, *spread]):
            self.lower(value)
        stores = [self.new[store] for store in now]
        rest = None
        if spread:
            rest = self.finishing(spread, [store for store in self.domain.stores if store in waiting], stores)
            if rest.loaded & {store.buffer for store in now}:
                along = listed(self.parts(spread[0].over, "grid"))
                raise ScheduleError(f"a fold over the grid along {along} would finish after its input is overwritten")
        for leaf in reversed(self.leaves) if self.taps else self.leaves:  # A row of taps shares most of its mask.
            if leaf.role == "unroll":
                stores = _unroll(stores, leaf.axis)
        leaves = tuple(leaf for leaf in self.leaves if leaf.role != "unroll")
        made = _added_together(store for store in stores if store.guards != NEVER)
        return Tiled(leaves, tuple(self.lanes), self.flats, made, self.supports, rest)

    def lower(self, value: Value) -> None:
        new = self.new.__getitem__
        match value.op:
            case "fold":
                self.states[value] = self.fold(value)
            case "part":
                self.new[value] = self.states[value.sources[0]][value.arg_as(int)]
            case "factor" if not self.has_dots:
                self.new[value] = scaled_in_halves(new(value.sources[0]), value.arg_as(torch.dtype))
            case "factor" | "map" if value.op == "factor" or value.arg == "within":
                self.new[value] = new(value.sources[-1])
            case "map" if self.taps and (load := _padded_load(value)):
                self.new[value] = _or_zero(new(load))
            case "map" if value.arg == "mul" and not self.taps.isdisjoint(value.axes):
                lanes = self.parts(value.axes, "lane")
                self.new[value] = values.apply("mul", *(_in_full(new(own), lanes) for own in value.sources))
            case "scan":
                self.new[value] = self.scan(value)
            case "store":
                over = self.parts(value.over)
                guards = self.mask(value.over) | self.first_program(over)
                self.new[value] = values.rebuild(value, new, self.coordinates, guards=guards, over=over)
            case _:
                guards = self.mask(value.axes) if value.op in ("load", "checked") else ALWAYS
                self.new[value] = values.rebuild(value, new, self.coordinates, guards=guards)

    def first_program(self, over: frozenset[Axis]) -> Guards:
        """A store that lacks a grid axis runs in the first program along it."""
        lacking = (leaf.axis for leaf in self.leaves if leaf.role == "grid" and leaf.axis not in over)
        return conjunction(guard(Index.of(axis), "==", 0) for axis in lacking)

    def fold(self, fold: Value) -> State:
        monoid, mask = MONOIDS[fold.name], self.mask(fold.over)
        state = tuple(self.new[source] for source in fold.sources)
        if fold.arg == "add" and not self.taps.isdisjoint(fold.sources[0].axes):
            state = (chains.link(*state),)
        loops, lanes = self.parts(fold.over, "loop"), self.parts(fold.over, "lane")
        before = self.parts(fold.over, "unroll")
        for axis in fold.over if monoid.is_pairwise else ():
            if not self.in_order(frozenset([axis]), "grid") or (not lanes and self.parts(fold.over)):
                raise ScheduleError(f"a batch-invariant sum along {axis.name!r} needs lanes, or a grid around lanes")
        if fold.arg == IN_ORDER and fold.over:
            raise ScheduleError(f"a product that adds in order needs a dot along {listed(fold.over)}")
        if not loops:
            whole = not self.parts(fold.over, "grid")
            count = product(axis.extent for axis in fold.over) if whole else None
            return monoid.reduce(state, reducer(before | lanes, mask, count, monoid.is_pairwise))
        if self.reduces_each_tile(state, lanes):
            before |= lanes
        before |= lanes & self.parts(self.domain.grouped)  # An accumulator for each code would fill the registers.
        if before:
            state, mask = monoid.reduce(state, reducer(before, mask)), ALWAYS
        carry = self.carry(fold, fold.name, state, mask)
        state = tuple(values.part(carry, position) for position in range(len(state)))
        return monoid.reduce(state, reducer(lanes - before, ALWAYS)) if lanes - before else state

    def carry(self, fold: Value, monoid: str, state: State, mask: Guards = ALWAYS) -> Value:
        return Value("carry", fold.dtype, monoid, state, guards=mask, over=self.parts(fold.over, "loop"))

    def reduces_each_tile(self, state: State, lanes: frozenset[Axis]) -> bool:
        """Joining tuples is dear, so a row's tile is reduced in each iteration and only the results are joined."""
        return len(state) > 1 and not lanes.isdisjoint(self.lanes[-1:])

    def in_order(self, roots: frozenset[Axis], role: Role) -> bool:
        """Whether the axes together are one run of lanes after another, along one leaf with this role."""
        outer, lanes = (self.parts(roots, own) for own in (role, "lane"))
        axes = [axis for axis in self.domain.axes if axis in roots]
        width = product(lane.extent for lane in lanes)
        expected = Index.sum([*((Index.of(a), width) for a in outer), *((Index.of(a), 1) for a in lanes)])
        return (
            len(outer) <= 1 and len(lanes) <= 1 and _position(map(self.coordinates.__getitem__, axes), axes) == expected
        )

    def scan(self, scan: Value) -> Value:
        (axis,) = scan.over
        loops, lanes = self.parts(scan.over, "loop"), self.parts(scan.over, "lane")
        if not self.in_order(scan.over, "loop"):
            raise ScheduleError(f"the scan along {axis.name!r} needs a loop, lanes, or a loop around lanes")
        source = self.new[scan.sources[0]]
        return Value("scan", scan.dtype, scan.arg, (source,), over=loops | lanes) if loops | lanes else source

    def finishing(self, spread: list[Value], later: list[Value], stores: list[Value]) -> Domain:
        """Append the stores of the folds' partial results, and return the domain that joins them."""
        new: dict[Value, Value] = {}
        shares: dict[tuple[Axis, ...], Axis] = {}
        slots = itertools.count(max((buffer.slot + 1 for buffer in self.domain.loaded if buffer.is_partial), default=0))
        for fold in spread:
            grid = tuple(leaf.axis for leaf in self.leaves if leaf.axis in self.parts(fold.over, "grid"))
            name = f"share{len(self.domain.axes)}_{len(shares)}"
            share = shares.setdefault(grid, Axis(name, product(axis.extent for axis in grid)))
            free = [axis for axis in self.domain.axes if axis in fold.axes]
            read = _position([Index.of(axis) for axis in (share, *free)], (share, *free))
            written = _position([*map(Index.of, grid), *(self.coordinates[axis] for axis in free)], (*grid, *free))
            over = self.parts(fold.axes) | frozenset(grid)
            # A free axis may be merged with one that the fold does not vary along.
            others = {root for leaf in self.leaves if leaf.roots & fold.axes for root in leaf.roots - fold.axes}
            once = conjunction(guard(self.coordinates[root], "==", 0) for root in others)
            guards = self.mask(fold.axes) | self.first_program(over) | once
            partials = []
            for component in self.states[fold]:
                span = product(axis.extent for axis in (share, *free))
                buffer = Buffer(next(slots), component.dtype, span, is_partial=True)
                stores.append(values.store(buffer, written, component, over, guards))
                partials.append(values.load(buffer, read))
            new[fold] = Value("fold", fold.dtype, fold.arg, tuple(partials), over=frozenset([share]))
        for value in values.in_order(later, new):
            new[value] = values.rebuild(value, new.__getitem__, {})
        finished = tuple(new[store] for store in later)
        used = values.NO_AXES.union(*(value.over for value in values.in_order(finished)))
        axes = tuple(axis for axis in (*shares.values(), *self.domain.axes) if axis in used)
        return Domain(axes, finished, shares=self.domain.shares.union(shares.values()))


def _padded_load(value: Value) -> Value | None:
    """The load, if the value is that where its guards hold and elsewhere 0."""
    if value.op != "map" or value.arg != "where":
        return value if value.op == "load" else None
    test, then, otherwise = value.sources
    load = _padded_load(then) if test.op == "test" and values.is_const(otherwise, 0) else None
    return load if load and load.guards >= test.guards else None


def _or_zero(load: Value) -> Value:
    """Its own mask gives the zeros. Under a window, selecting them would take as long as the sum."""
    zero = (values.const(0, load.dtype),)
    return Value("load", load.dtype, load.arg, zero, load.index, load.guards) if load.op == "load" else load


def _in_full(factor: Value, lanes: frozenset[Axis]) -> Value:
    """A weight is loaded with all the lanes of its window. With fewer, Triton passes it through shared memory."""
    if factor.op != "load" or not values.NO_AXES < factor.axes & lanes < lanes:
        return factor
    return Value("load", factor.dtype, factor.arg, _or_zero(factor).sources, factor.index, factor.guards, lanes)


def require_at_most(limit: int, role: str, axes: Collection[Axis]) -> None:
    if (size := product(axis.extent for axis in axes)) > limit:
        raise ScheduleError(f"the {role} axes {listed(axes)} together have {size} elements, over {limit}")


def listed(axes: Iterable[Axis]) -> str:
    return ", ".join(sorted(repr(axis.name) for axis in axes))


def _position(indices: Iterable[Index], axes: Iterable[Axis]) -> Index:
    return Index.sum(zip(indices, dense_strides(tuple(axis.extent for axis in axes)), strict=True))


def reducer(axes: frozenset[Axis], mask: Guards, count: Extent | None = None, is_pairwise: bool = False) -> Reduce:
    """Joins across `axes` where `mask` holds, which it does for `count` elements if that is known."""
    if count is None and mask == ALWAYS:
        count = product(axis.extent for axis in axes)

    def join(op: str, value: Value) -> Value:
        if op == "add" and count is not None and values.is_const(value, 1):
            return values.const(count, value.dtype)
        value = values.select(mask, value, identity(op, value.dtype))
        return Value("reduce", value.dtype, Join(op, is_pairwise), (value,), over=axes) if axes else value

    return join


def _added_together(stores: Iterable[Value]) -> tuple[Value, ...]:
    """Atomic additions to one place become one. Equal ones would be one value, and so be made only once."""
    places: dict[object, Value] = {}
    for store in stores:
        place = (store.arg, store.index, store.guards, store.over) if store.atomic == "add" else store
        if place is not store and place in places:
            total = values.apply("add", places[place].sources[0], store.sources[0])
            store = values.store(store.buffer, store.index, total, store.over, store.guards, "add")
        places[place] = store
    return tuple(places.values())


def _unroll(stores: list[Value], axis: Axis) -> list[Value]:
    """Copy whatever varies along `axis`, once for each of its positions."""
    copies: list[dict[Value, Value]] = [{} for _ in range(axis.extent)]
    for value in values.in_order(stores):
        over = value.over - {axis}
        if value.op == "reduce" and axis in value.over:
            terms, op = [copy[value.sources[0]] for copy in copies], value.arg_as(Join).op
            is_chained = op == "add" and any(map(chains.is_chain, terms))
            joined = chains.joined(terms) if is_chained else reduce(partial(values.apply, op), terms)
            shared = Value("reduce", value.dtype, value.arg, (joined,), over=over) if over else joined
        elif axis not in value.axes:
            shared = values.rebuild(value, copies[0].__getitem__, {})
        else:
            for position, copy in enumerate(copies):
                copy[value] = values.rebuild(value, copy.__getitem__, {axis: Index(constant=position)}, over=over)
            continue
        for copy in copies:
            copy[value] = shared
    return [copy[store] for store in stores for copy in (copies if axis in store.over else copies[:1])]
