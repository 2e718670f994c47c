"""The loop nest of a scheduled domain. One rule places everything.

Each value goes in the outermost scope where the loops that it varies along are open. Folds that
do not depend on each other share a sweep, and one that depends on another starts the next.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from tfuse.errors import ScheduleError
from tfuse.graph.extents import known_le
from tfuse.graph.index import ALWAYS, NEVER, Axis, Div, Guard, Guards, Index, conjunction, guard
from tfuse.graph.order import post_order
from tfuse.sched import chains, values
from tfuse.sched.domain import Domain
from tfuse.sched.dot_tiles import DotTiler
from tfuse.sched.monoids import MONOIDS
from tfuse.sched.schedule import MAX_LANES, Leaf, Schedule
from tfuse.sched.tiles import Tiler, require_at_most
from tfuse.sched.tma import Box, box_of
from tfuse.sched.values import Component, Value


class Prefetch(NamedTuple):
    """A load that is issued some iterations before it is used."""

    first: tuple[Value, ...]  # for the first iterations, issued before the loop
    ahead: Value  # issued in each iteration


class Bound(NamedTuple):
    """A loop starts at `numerator / divisor`, rounded up, or else stops there."""

    numerator: Index
    divisor: int
    starts: bool


@dataclass
class Block:
    """The body of the kernel, or of the loop over `leaf`."""

    leaf: Leaf | None
    steps: list[Value | Block] = field(default_factory=list)
    carried: list[Value] = field(default_factory=list)  # carries and scans that start just before this loop
    prefetched: dict[Value, Prefetch] = field(default_factory=dict)
    interior: Guards = ALWAYS  # where this holds, so do all of `implied`
    implied: Guards = ALWAYS
    backwards: bool = False
    bounds: tuple[Bound, ...] = ()  # of the iterations that matter
    evict: dict[Value, Literal["first", "last"]] = field(default_factory=dict)  # from L2, of its own accesses

    def walk(self, loops: tuple[Axis, ...] = ()) -> Iterator[tuple[Value, tuple[Axis, ...]]]:
        """Each value in the order of execution, with the loops around it."""
        for step in self.steps:
            if isinstance(step, Value):
                yield step, loops
            elif step.leaf is not None:
                yield from step.walk((*loops, step.leaf.axis))

    def blocks(self) -> Iterator[Block]:
        yield self
        for step in self.steps:
            if isinstance(step, Block):
                yield from step.blocks()


@dataclass(frozen=True, eq=False)
class Nest:
    schedule: Schedule
    grid: tuple[Axis, ...]
    lanes: tuple[Axis, ...]
    body: Block
    rest: Domain | None
    flats: Mapping[Axis, tuple[Axis, ...]]  # the lanes that stand for several others in a dot

    @cached_property
    def operands(self) -> set[Value]:
        """The loads that its dots multiply, as they are or after pointwise ops."""
        factors = (value for value, _ in self.body.walk() if value.op == "narrow")
        before = post_order(factors, lambda value: () if value.op in ("dot", "part", "reduce") else value.sources)
        return {value for value in before if value.op == "load"}

    @cached_property
    def possible_boxes(self) -> dict[Value, Box]:
        """The accesses that the copy engine could make. It is not ordered with a load of what it overwrites."""
        stores = {value for value, _ in self.body.walk() if value.op == "store"}
        both = self.schedule.domain.loaded.intersection(store.buffer for store in stores)
        prefetched = {load for block in self.body.blocks() for load in block.prefetched}
        wanted = (own for own, _ in self.body.walk() if own in stores or own in self.operands - prefetched)
        apart = (own for own in wanted if own.buffer not in both and own.buffer.dtype != torch.bool)
        return {access: box for access in apart if (box := box_of(access, self.lanes))}

    @cached_property
    def boxes(self) -> dict[Value, Box]:
        copied = self.schedule.copied
        return {access: box for access, box in self.possible_boxes.items() if access.op in copied} if copied else {}

    @cached_property
    def depths(self) -> dict[Axis, int]:
        """The tile dimension of each lane axis, counted from the innermost.

        Lanes that no value has together share a dimension. Kept apart, Triton would lay one's tiles
        out with all threads along the other, and each thread would hold a whole tile.
        """
        together = {value.axes | value.over for value, _ in self.body.walk()}
        together |= {value.axes | value.over for block in self.body.blocks() for value in block.carried}
        depths: dict[Axis, int] = {}
        for axis in reversed(self.lanes):
            inner = (other for other in depths if any(axis in axes and other in axes for axes in together))
            depths[axis] = max((depths[other] + 1 for other in inner), default=0)
        return depths


def lower(schedule: Schedule, keep_units: bool = False) -> Nest:
    """Raises `ScheduleError` if the schedule cannot compute its domain."""
    leaves, lanes, flats, stores, supports, rest = (DotTiler if schedule.dots else Tiler)(schedule, keep_units).run()
    grid = tuple(leaf.axis for leaf in leaves if leaf.role == "grid")
    for axes in {value.axes for value in values.in_order(stores)} if schedule.dots and not keep_units else ():
        require_at_most(MAX_LANES, "lane", axes.intersection(lanes))
    switch = next((leaf for leaf in schedule.leaves if leaf.axis.name == schedule.unswitched), None)
    if switch is not None and switch.role not in ("grid", "loop"):
        raise ScheduleError(f"cannot unswitch {switch.axis.name!r}: it is {switch.role}, not a loop or a grid axis")
    if switch is not None and schedule.copied:  # Triton 3.6 fails to compile its loads in a branch of a loop.
        raise ScheduleError(f"cannot unswitch {switch.axis.name!r} with tma: the copy engine guards the edges itself")
    placer = _Placer([leaf for leaf in leaves if leaf.role == "loop"], grid, schedule, supports)
    body = placer.place(Block(None), list(stores), frozenset(), set())
    if switch is not None and switch.role == "grid":
        _unswitch(body, frozenset(grid))
    for block in body.blocks():
        (_put_off if schedule.dots else _reuse_between_sweeps)(block)
    _check_overwrites(body, grid, schedule.domain)
    depths = (len(loops) for value, loops in body.walk() if value.op == "narrow")
    if schedule.flatten and not keep_units and set(depths) - {1}:  # Triton 3.6 fails to compile the others.
        raise ScheduleError("persist can flatten only a kernel whose dots and their loads are in one loop")
    return Nest(schedule, grid, lanes, body, rest, flats)


def accumulator(carry: Value) -> tuple[Value, ...]:
    """The running state of a carry, inside its loops."""
    every = [own.axes if is_recurrence(carry) else carry.axes | carry.over for own in carry.sources]
    parts = enumerate(zip(carry.sources, every, strict=True))
    return tuple(Value("state", part.dtype, Component(carry, k), over=axes) for k, (part, axes) in parts)


def is_recurrence(carry: Value) -> bool:
    return any(own.op == "running" for own in carry.sources[0].sources)


def _update(carry: Value) -> Value:
    old = accumulator(carry)
    if is_recurrence(carry):
        made = {value: value for value in values.in_order(carry.sources) if value.op == "carry"}
        for value in values.in_order(carry.sources, made):
            is_running = value.op == "running"
            made[value] = old[value.arg_as(int)] if is_running else values.rebuild(value, made.__getitem__, {})
        new = tuple(made[own] for own in carry.sources)
    elif (term := carry.sources[0]).op == "dot" and carry.arg == "add":
        new = (Value("dot", term.dtype, None, (*term.sources[:2], *old), over=term.over),)
    elif carry.arg == "add" and chains.is_chain(term):
        new = (chains.continued(old[0], term),)
    else:
        new = MONOIDS[carry.name].combine(old, carry.sources)
    kept = tuple(values.select(carry.guards, after, before) for after, before in zip(new, old, strict=True))
    return Value("update", carry.dtype, carry, kept, over=carry.axes | carry.over)


class _Placer:
    def __init__(
        self, loops: list[Leaf], grid: tuple[Axis, ...], schedule: Schedule, supports: Mapping[Value, Guards]
    ) -> None:
        self.loops, self.grid, self.schedule, self.supports = loops, frozenset(grid), schedule, supports
        self.looped = frozenset(leaf.axis for leaf in loops)
        self.loaded = schedule.domain.loaded

    def place(self, block: Block, goals: list[Value], opened: frozenset[Axis], known: set[Value]) -> Block:
        """Fill the block with what its goals need and it can compute, and with loops for the rest."""
        closed = self.looped - opened
        known = set(known)
        pending = values.in_order(goals, known)
        # Streaming loads go first, so that their latencies overlap. Overwriting an input goes last.
        loads = (v for v in pending if v.op == "load" and v.needs == (() if self.schedule.dots else v.sources))
        streams = [v for v in loads if self.grid | opened <= v.axes]
        pending = list(dict.fromkeys([*values.in_order(streams, known), *pending]))
        last = [goal for goal in goals if goal.op == "store" and goal.buffer in self.loaded]
        wanted = set(goals)
        while pending:
            blocked: dict[Value, None] = {}
            sweeps: list[Value] = []
            for value in pending:
                if value in known or value in last:
                    continue
                if any(needed in blocked for needed in value.needs):
                    blocked[value] = None
                elif value.axes & closed:
                    if value in wanted:
                        sweeps.append(value)
                elif value.op == "carry":
                    if looping := value.over & opened:
                        name = min(axis.name for axis in looping)
                        raise ScheduleError(f"a fold along {name!r} is needed inside another loop along that axis")
                    sweeps.append(value)
                    blocked[value] = None
                else:
                    block.steps.append(value)
                    known.add(value)
            if not any(value.op == "carry" for value in sweeps) and last:
                last = []
                continue
            if not sweeps:
                break
            self.sweep(block, sweeps, opened, known)
        return block

    def sweep(self, block: Block, ready: list[Value], opened: frozenset[Axis], known: set[Value]) -> None:
        """Add one loop, for the first of the ready values and all that start with the same."""
        goals = {value: _update(value) if value.op == "carry" else value for value in ready}
        unopened = [leaf for leaf in self.loops if leaf.axis not in opened]
        first = {value: next(leaf for leaf in unopened if leaf.axis in goal.axes) for value, goal in goals.items()}
        leaf = first[next((value for value in ready if value.op == "carry"), ready[0])]
        swept = [value for value in ready if first[value] is leaf]
        inner = [goals[value] for value in swept]
        scans = [v for v in values.in_order(inner, known) if v.op == "scan" and leaf.axis in v.over]
        if any(scan.axes & self.looped - opened != {leaf.axis} for scan in scans):
            raise ScheduleError(f"the scan's loop {leaf.axis.name!r} must be inside its other loops")
        loop = Block(leaf, carried=[*(value for value in swept if value.op == "carry"), *scans])
        self.place(loop, inner, opened | {leaf.axis}, known)
        if leaf.explicit and leaf.stages > 1:
            loads = [step for step in loop.steps if isinstance(step, Value) and step.op == "load"]
            loop.prefetched = {load: _prefetch(load, leaf) for load in loads if known.issuperset(load.needs)}
        elif not scans and not any(value.op == "checked" for value, _ in loop.walk()):
            carries = (value.arg_as(Value) if value.op == "update" else value for value in swept)
            shared = frozenset.intersection(*(self.supports.get(carry, ALWAYS) for carry in carries))
            found = (_bound(own, leaf.axis, self.grid | opened) for own in sorted(shared, key=str))
            loop.bounds = tuple(filter(None, found))
        if leaf.axis.name == self.schedule.unswitched:
            _unswitch(loop, self.grid | opened | {leaf.axis})
        block.steps.append(loop)
        known.update(swept)


def _bound(condition: Guard, loop: Axis, fixed: frozenset[Axis]) -> Bound | None:
    """The iterations in which it may hold somewhere, at given values of the `fixed` axes."""
    index, bound = (
        (condition.index, condition.bound) if condition.relation == "<" else (condition.index * -1, 1 - condition.bound)
    )
    step, others = index.terms.get(loop), Index({a: c for a, c in index.terms.items() if a != loop})
    if not isinstance(step, int) or others.divisions or (least := _extreme(others, fixed, greatest=False)) is None:
        return None
    room = least * -1 + bound  # step * loop < room
    return Bound(room, step, False) if step > 0 else Bound(room * -1 + 1, -step, True)


def _prefetch(load: Value, leaf: Leaf) -> Prefetch:
    def at(iteration: Index) -> Value:
        exists = guard(iteration, "<", leaf.axis.extent)
        return values.rebuild(load, lambda value: value, {leaf.axis: iteration}, guards=exists)

    depth = leaf.stages - 1
    return Prefetch(tuple(at(Index(constant=k)) for k in range(depth)), at(Index.of(leaf.axis) + depth))


def _put_off(block: Block) -> None:
    """What a loop does not need is computed after it. Its accumulators leave few registers."""
    loops = [step for step in block.steps if isinstance(step, Block)]
    early = set(values.in_order(value for loop in loops for value in (*loop.carried, *dict(loop.walk()))))
    last = max((n for n, step in enumerate(block.steps) if isinstance(step, Block)), default=0)
    late = [n for n, step in enumerate(block.steps[:last]) if isinstance(step, Value) and step not in early]
    order = [*(n for n in range(last + 1) if n not in late), *late, *range(last + 1, len(block.steps))]
    block.steps = [block.steps[n] for n in order if n < len(block.steps)]


def _reuse_between_sweeps(block: Block) -> None:
    """A sweep that loads again what the one before it did starts where that ended, which is what L2 still holds."""
    for earlier, later in itertools.pairwise(step for step in block.steps if isinstance(step, Block)):
        accesses = [step for step in later.steps if isinstance(step, Value) and step.op in ("load", "store")]
        again = [access for access in accesses if access in earlier.steps]
        if again and earlier.leaf == later.leaf:
            earlier.evict |= dict.fromkeys(again, "last")
            later.evict |= dict.fromkeys(accesses, "first")
            in_order = later.prefetched or any(value.op == "scan" for value in later.carried)
            later.backwards = not (earlier.backwards or in_order)


def _unswitch(block: Block, fixed: frozenset[Axis]) -> None:
    """Find the condition on the `fixed` axes under which no tile in the block overhangs, prefetches included."""
    inside = [value for value, _ in block.walk()]
    for inner in block.blocks():
        for prefetch in inner.prefetched.values():
            inside += [prefetch.ahead, *(prefetch.first if inner is not block else ())]
    tails = {g for value in inside for g in value.guards if g.tail}
    conditions = {tail: condition for tail in tails if (condition := throughout(tail, fixed)) != NEVER}
    block.interior, block.implied = conjunction(conditions.values()), frozenset(conditions)


def throughout(condition: Guard, fixed: frozenset[Axis]) -> Guards:
    """Guards on the `fixed` axes, under which the condition holds for all values of the others."""
    worst = _extreme(condition.index, fixed, greatest=condition.relation == "<")
    is_known = condition.relation != "==" and worst is not None and worst.terms
    return guard(worst, condition.relation, condition.bound) if worst and is_known else NEVER


def _extreme(index: Index, fixed: frozenset[Axis], greatest: bool) -> Index | None:
    """A bound of the index over all axes but the fixed. A mod is not monotonic, so it counts at its worst."""
    parts = []
    for atom, coefficient in index.terms.items():
        term = Index.of(atom)
        if not term.axes <= fixed:
            upwards = greatest == known_le(0, coefficient)
            ends = term.range
            if ends is None or not (known_le(0, coefficient) or known_le(coefficient, 0)):
                return None
            operand = _extreme(atom.operand, fixed, upwards) if isinstance(atom, Div) else None
            if isinstance(atom, Div) and operand is not None and operand.at_least(0):
                term = operand.divmod(atom.divisor)[0]
            else:
                term = Index(constant=ends[upwards])
        parts.append((term, coefficient))
    return Index.sum(parts, index.constant)


def _check_overwrites(body: Block, grid: tuple[Axis, ...], domain: Domain) -> None:
    """Each element of an overwritten input must be read only by the program that stores it, and before that."""
    written = set()
    for value, loops in body.walk():
        if value.op == "store" and value.buffer in domain.loaded:
            if lacking := [axis.name for axis in grid if axis not in value.over and axis.extent != 1]:
                raise ScheduleError(f"programs along {lacking[0]!r} would read an input that one of them overwrites")
            written.add((value.buffer, value.index))
        elif value.op == "load" and (value.buffer, value.index) in written:
            along = ", ".join(repr(axis.name) for axis in loops)
            raise ScheduleError(f"a later sweep along {along} would read an input after it is overwritten")
