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
from tfuse.graph.index import ALWAYS, NEVER, ZERO, Axis, Guard, Guards, Index, Loaded, conjunction, guard
from tfuse.graph.invariance import IN_ORDER
from tfuse.sched import values
from tfuse.sched.domain import Domain
from tfuse.sched.dots import Dots, Factor
from tfuse.sched.masks import data_masks, support
from tfuse.sched.monoids import MONOIDS, Reduce, State, identity
from tfuse.sched.schedule import MAX_LANES, MAX_UNROLL, Leaf, Role, Schedule
from tfuse.sched.values import NO_AXES, Buffer, Join, Value


class Tiled(NamedTuple):
    leaves: tuple[Leaf, ...]
    dots: Dots  # with all its lanes
    stores: tuple[Value, ...]
    supports: dict[Value, Guards]  # of carries: guards outside which their terms do nothing
    rest: Domain | None  # what must wait for the partial results of this launch


def tile(schedule: Schedule, keep_units: bool = False) -> Tiled:
    """With `keep_units`, leaves of extent 1 stay, so that the result also stands for other extents."""
    return _Tiler(_never_skipping(schedule), keep_units).run()


def _never_skipping(schedule: Schedule) -> Schedule:
    """Keep one program along a grid axis that may be empty, if there are stores that do not depend on it."""
    for leaf in schedule.leaves:
        may_be_empty = leaf.role == "grid" and bounds(leaf.axis.extent)[0] < 1
        if may_be_empty and any(not leaf.roots & store.over for store in schedule.domain.stores):
            padded = Axis(leaf.axis.name, maximum(leaf.axis.extent, 1))
            new = {leaf: [leaf._replace(axis=padded)]}
            schedule = schedule._limiting(leaf)._replacing(new, {leaf.axis: Index.of(padded)}, "")
    return schedule


class _Tiler:
    def __init__(self, schedule: Schedule, keep_units: bool) -> None:
        self.domain = schedule.domain
        self.leaves = tuple(
            leaf
            for leaf in schedule.leaves
            if leaf.axis.extent != 1
            or leaf.axis.name == schedule.unswitched
            or (keep_units and not (schedule.dots and leaf.role == "lane"))
        )
        self.dots = Dots(leaf.axis for leaf in self.leaves if leaf.role == "lane")
        self.skipped = next((leaf.axis for leaf in self.leaves if leaf.axis.name == schedule.skipped), None)
        self.dotted = NO_AXES.union(*(leaf.roots for leaf in schedule.leaves if leaf.axis.name in schedule.dots))
        kept = {leaf.axis for leaf in self.leaves}

        def without_units(leaf: Axis | Loaded) -> Index | None:
            return None if leaf in kept else ZERO

        coordinates = (index.substitute(without_units) for index in schedule.coordinates)
        self.coordinates = dict(zip(self.domain.axes, coordinates, strict=True))
        self.limits = [
            (limit.roots, guard(limit.index.substitute(without_units), "<", limit.extent, tail=True))
            for limit in schedule.limits
        ]
        self.new: dict[Value, Value] = {}
        self.states: dict[Value, State] = {}
        self.supports: dict[Value, Guards] = {}
        for role, limit in (("lane", MAX_LANES), ("unroll", MAX_UNROLL)):
            axes = [leaf.axis for leaf in self.leaves if leaf.role == role]
            if role == "unroll" or not (keep_units or self.dotted):
                require_at_most(limit, role, axes)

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
                along = _listed(self.parts(spread[0].over, "grid"))
                raise ScheduleError(f"a fold over the grid along {along} would finish after its input is overwritten")
        for leaf in self.leaves:
            if leaf.role == "unroll":
                stores = _unroll(stores, leaf.axis)
        leaves = tuple(leaf for leaf in self.leaves if leaf.role != "unroll")
        return Tiled(
            leaves, self.dots, _added_together(store for store in stores if store.guards != NEVER), self.supports, rest
        )

    def lower(self, value: Value) -> None:
        new = self.new.__getitem__
        match value.op:
            case "fold":
                self.states[value] = self.fold(value)
            case "part":
                self.new[value] = self.states[value.sources[0]][value.arg_as(int)]
            case "map" if value.arg == "add" and self.dotted and (total := self.in_one_accumulator(value)):
                self.new[value] = total
            case "factor":
                self.new[value] = new(value.sources[0])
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
        loops, lanes = self.parts(fold.over, "loop"), self.parts(fold.over, "lane")
        before = self.parts(fold.over, "unroll")
        for axis in fold.over if monoid.is_pairwise else ():
            if self.dotted:
                raise ScheduleError(f"a batch-invariant sum along {axis.name!r} cannot share a kernel with a dot")
            if not self.in_order(frozenset([axis]), "grid") or (not lanes and self.parts(fold.over)):
                raise ScheduleError(f"a batch-invariant sum along {axis.name!r} needs lanes, or a grid around lanes")
        if fold.over & self.dotted and fold in self.domain.products:
            return self.weighted(fold, mask) if fold.arg == "weighted" else (self.product(fold, mask),)
        if fold.arg == "exponentials" and (weighted := self.having_statistics(fold)):
            for value in values.in_order([weighted], self.states.keys() | self.new.keys()):
                self.lower(value)
            return self.states[weighted][:2]
        if fold.arg == IN_ORDER and fold.over:
            raise ScheduleError(f"a product that adds in order needs a dot along {_listed(fold.over)}")
        if not loops:
            whole = not self.parts(fold.over, "grid")
            count = product(axis.extent for axis in fold.over) if whole else None
            return monoid.reduce(state, _reducer(before | lanes, mask, count, monoid.is_pairwise))
        # Joining tuples is dear, so a row's tile is reduced in each iteration and only the results are joined.
        # So it is beside a dot, whose accumulator leaves no room for another.
        if self.dotted or (len(state) > 1 and self.dots.lanes[-1:] in ([axis] for axis in lanes)):
            before |= lanes
        if before:
            state, mask = monoid.reduce(state, _reducer(before, mask)), ALWAYS
        carry = self.carry(fold, fold.name, state, mask)
        state = tuple(values.part(carry, position) for position in range(len(state)))
        return monoid.reduce(state, _reducer(lanes - before, ALWAYS)) if lanes - before else state

    def product(self, fold: Value, mask: Guards) -> Value:
        factors, lanes = self.factors(fold)
        if fold.arg == IN_ORDER and not self.in_order(fold.over, "loop"):
            raise ScheduleError(f"a product that adds in order needs a loop around lanes along {_listed(fold.over)}")
        total = _reducer(self.parts(fold.over, "unroll"), ALWAYS)("add", self.dots.product(factors, lanes, mask))
        if self.parts(fold.over, "loop"):
            total = values.part(self.carry(fold, "add", (total,)), 0)
        return self.dots.unflattened(total)

    def weighted(self, fold: Value, mask: Guards) -> State:
        """Each tile's weights are taken relative to the highest exponent so far, so its dot adds to the sum at once."""
        ((own, dtype), other), lanes = self.factors(fold)
        if self.parts(fold.over, "unroll"):
            raise ScheduleError(f"a dot that a softmax weights cannot be unrolled along {_listed(fold.over)}")
        loops, join = self.parts(fold.over, "loop"), _reducer(lanes, ALWAYS)
        x = values.select(mask, self.new[fold.sources[0]], identity("maximum", fold.dtype))
        highest, old = join("maximum", x), MONOIDS[fold.name].identity(fold.sources)
        if loops:
            old = tuple(Value("running", fold.dtype, k, over=highest.axes | loops) for k in range(2))
        shift = values.apply("maximum", old[0], highest)
        weight, decay = (values.apply("fast_exp", values.apply("sub", y, shift)) for y in (x, old[0]))
        dot = self.dots.product([Factor(values.apply("mul", own, weight), dtype), other], lanes, mask)
        if not loops:
            return shift, join("add", weight), self.dots.unflattened(dot)
        total = values.apply("add", values.apply("mul", old[1], decay), join("add", weight))
        so_far = Value("running", fold.dtype, 2, over=dot.axes | loops)
        so_far = values.apply("mul", so_far, self.dots.along(decay, dot))
        state = shift, total, Value("dot", dot.dtype, None, (*dot.sources, so_far), over=dot.over)
        carry = self.carry(fold, fold.name, state)
        lacking = carry.axes.intersection(self.dots.lanes)
        return tuple(self.dots.unflattened(values.part(carry, k, lacking - own.axes)) for k, own in enumerate(state))

    def having_statistics(self, fold: Value) -> Value | None:
        """A weighted dot that computes these exponentials anyway, in no further loop."""
        for own in self.domain.products if fold.over & self.dotted else ():
            is_alike = (own.arg, own.sources[0], own.over) == ("weighted", fold.sources[0], fold.over)
            if is_alike and not self.parts(own.axes - fold.axes, "loop", "unroll"):
                return own
        return None

    def factors(self, fold: Value) -> tuple[list[Factor], frozenset[Axis]]:
        """With the lanes that they are summed along."""
        if not (lanes := self.parts(fold.over, "lane")):
            raise ScheduleError(f"a dot along {_listed(fold.over)} needs more than one lane there")
        return [Factor(self.new[own], own.arg_as(torch.dtype)) for own in fold.sources[-1].sources], lanes

    def carry(self, fold: Value, monoid: str, state: State, mask: Guards = ALWAYS) -> Value:
        """Its index only makes it wait for the bounds that data give its loop."""
        loops, guards, ends = self.parts(fold.over, "loop"), ALWAYS, ZERO
        if self.dotted:
            guards = values.rebuild(values.test(support(fold)), lambda own: own, self.coordinates).guards
        if self.skipped in loops and (opens := data_masks(self.domain, fold)):
            first, last = (self.end(op, fold, opens, guards) for op in ("minimum", "maximum"))
            at, ends = Index.of(self.skipped), first + last
            guards |= {Guard(at + first * -1, ">=", 0), Guard(at + last * -1, "<", 0)}
        carry = Value("carry", fold.dtype, monoid, state, ends, mask, loops)
        self.supports[carry] = guards
        return carry

    def end(self, op: str, fold: Value, conditions: list[Value], guards: Guards) -> Index:
        """The first iteration in which the conditions hold anywhere, or the one after the last."""
        assert self.skipped is not None
        for value in values.in_order(conditions, self.new):
            self.lower(value)
        holds = reduce(partial(values.apply, "bitwise_and"), map(self.new.__getitem__, conditions))
        lanes, along = holds.axes.intersection(self.dots.lanes), self.parts(fold.over, "lane")
        holds = _reducer(lanes - along, self.mask(NO_AXES.union(*(own.axes for own in conditions))))("maximum", holds)
        at = Value("index", torch.int32, index=Index.of(self.skipped) + int(op == "maximum"))
        never = values.const(self.skipped.extent if op == "minimum" else 0, torch.int32)
        state = values.apply("where", holds, at, never)
        carry = Value("carry", torch.int32, op, (state,), over=self.parts(fold.over, "loop"))
        self.supports[carry] = guards
        found = _reducer(lanes & along, ALWAYS)(op, values.part(carry, 0))
        found = values.apply(op, found, never)
        return Index.of(Loaded(found, self.skipped.extent + 1))

    def in_one_accumulator(self, addition: Value) -> Value | None:
        """`x + product`, where `x` holds another product: its loop starts from `x` and not from 0."""
        for x, other in itertools.permutations(addition.sources):
            start = self.new[x]
            if any(own.op == "dot" for own in values.in_order([start])) and (total := self.starting(other, start)):
                return total
        return None

    def starting(self, value: Value, start: Value) -> Value | None:
        if sum(value in own.needs for own in self.domain.values) > 1:
            return None
        if value.op == "map" and value.arg == "add" and value.sources[0] is not value.sources[1]:
            total = self.starting(value.sources[0], start)
            return total and values.apply("add", total, self.new[value.sources[1]])
        total = self.new[value]
        carry = total.sources[0] if total.op == "part" else total
        if carry.op != "carry" or (dot := carry.sources[0]).op != "dot" or dot.sources[2:] or start.axes != total.axes:
            return None
        dot = Value("dot", dot.dtype, None, (*dot.sources, start), over=dot.over)
        started = Value("carry", carry.dtype, carry.arg, (dot,), carry.index, over=carry.over)
        self.supports[started] = self.supports[carry]
        return values.part(started, 0)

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
        if self.dotted:
            raise ScheduleError(f"the scan along {axis.name!r} cannot share a kernel with a dot")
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


def require_at_most(limit: int, role: str, axes: Collection[Axis]) -> None:
    if (size := product(axis.extent for axis in axes)) > limit:
        raise ScheduleError(f"the {role} axes {_listed(axes)} together have {size} elements, over {limit}")


def _listed(axes: Iterable[Axis]) -> str:
    return ", ".join(sorted(repr(axis.name) for axis in axes))


def _position(indices: Iterable[Index], axes: Iterable[Axis]) -> Index:
    return Index.sum(zip(indices, dense_strides(tuple(axis.extent for axis in axes)), strict=True))


def _reducer(axes: frozenset[Axis], mask: Guards, count: Extent | None = None, is_pairwise: bool = False) -> Reduce:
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
            joined = reduce(
                lambda a, b: values.apply(value.arg_as(Join).op, a, b), (c[value.sources[0]] for c in copies)
            )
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
