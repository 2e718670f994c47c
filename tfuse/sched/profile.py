"""What a loop nest will do, counted per element of its tiles: the input of the cost model.

A profile names leaves but holds none of their extents, so that one profile prices many tilings.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from statistics import fmean
from typing import NamedTuple

import torch

from tfuse.graph.extents import divisibility, hint
from tfuse.graph.index import Axis, Div, Guard, Index, Loaded, Mod
from tfuse.graph.pointwise import NARROW_FLOATS, OPS
from tfuse.sched.chains import is_chain
from tfuse.sched.device import VECTOR_BYTES
from tfuse.sched.domain import Domain
from tfuse.sched.masks import density, support
from tfuse.sched.nest import Block, Nest
from tfuse.sched.values import NO_AXES, Buffer, Value, in_order

Names = tuple[str, ...]
L1_RESIDENT = 32768  # bytes
GLANCE = 64  # the part of a buffer below which a load is no sweep over it
SCATTERED = 1 << 30  # the stride of an address that depends on loaded values


class Access(NamedTuple):
    """All that the cost of a load or a store depends on. Many of a kernel's are alike."""

    size: int  # of an element, in bytes
    is_store: bool
    is_atomic: bool
    cached: bool  # Every program reads a small buffer whole, and finds it in L1 after the first.
    loops: Names  # around it
    strides: tuple[tuple[int, str], ...]  # of its lanes, in elements, from the smallest
    vector: int  # elements that one instruction may move
    interior_vector: int  # the same, where tail guards are dropped
    masked: bool  # whether its guards differ between lanes
    share: float  # of the elements that its guards let through
    is_operand: bool = False  # of a dot
    is_raw: bool = False  # whether the dot takes it as it is
    is_box: bool = False  # whether the copy engine could make it

    @property
    def can_be_staged(self) -> bool:
        """An asynchronous copy moves at least four bytes."""
        return not self.is_store and self.vector * self.size >= 4

    @property
    def is_decoded(self) -> bool:
        """Whether it loads bytes that a dot's operand is computed from."""
        return self.is_operand and self.size == 1 and not self.is_raw


class Dot(NamedTuple):
    rows: str
    columns: str
    depth: str
    loops: Names
    size: int  # of a factor's element, in bytes
    is_loaded: tuple[
        bool, ...
    ]  # for the rows and the columns, whether the operand goes from memory to the dot as it is
    accumulates: bool


class Stream(NamedTuple):
    """The traffic between DRAM and one buffer, in one direction."""

    bytes: float | None  # distinct ones; None for partial results, whose number the tiling decides
    is_partial: bool
    accesses: tuple[Access, ...]
    # For each sweep that loads it, and each load there: the leaves around it, and whether it varies along each.
    sweeps: tuple[tuple[tuple[tuple[str, bool], ...], ...], ...]


class Reduction(NamedTuple):
    over: Names
    kept: Names
    loops: Names
    is_scan: bool


class Phase(NamedTuple):
    """A stretch of code between two points at which the warps wait: it issues its loads together."""

    loops: Names
    live: tuple[tuple[Names, float], ...]  # 32-bit words held for each element of a tile
    waits: int  # round trips to memory
    streams: bool  # whether they go to DRAM


class Profile(NamedTuple):
    grid: Names
    lanes: Names
    dimensions: tuple[
        Names, ...
    ]  # the lanes that share each dimension of the tiles, in the order that threads take them
    loop_nests: tuple[Names, ...]  # each set of loops that surrounds some code, the empty one too
    accesses: Counter[Access]
    work: tuple[tuple[Names, Names, float], ...]  # lanes, loops, instructions
    reductions: Counter[Reduction]
    phases: Counter[Phase]
    streams: Counter[Stream]
    only_folds: bool  # whether it stores nothing but their results
    doubles: frozenset[Names]  # the lanes of the 64-bit values that may have to change their layout
    dots: tuple[Dot, ...]
    flats: tuple[tuple[str, Names], ...]  # each with the lanes that it stands for
    densities: tuple[tuple[str, float], ...]  # of the loops that skip iterations, the share that they run


def footprints(accesses: Iterable[Value]) -> dict[tuple[Buffer, bool], float]:
    """The bytes that the accesses move whatever the schedule, by buffer and by whether they are stored."""
    touched: dict[tuple[Buffer, bool], float] = defaultdict(float)
    for access in accesses:
        elements = math.prod([hint(axis.extent) for axis in access.index.axes]) * _share(access)
        touched[access.buffer, access.op == "store"] += elements
    return {key: min(n, max(hint(key[0].span), 0)) * key[0].dtype.itemsize for key, n in touched.items()}


def floor_bytes(domain: Domain) -> float:
    return sum(footprints(domain.accesses).values())


def profile(nest: Nest) -> Profile:
    steps = list(nest.body.walk())
    sweep_of = [
        number if isinstance(top, Block) else -1
        for number, top in enumerate(nest.body.steps)
        for _ in (top.walk() if isinstance(top, Block) else [top])
    ]

    @cache
    def lanes(axes: frozenset[Axis]) -> Names:
        return tuple(axis.name for axis in nest.lanes if axis in axes)

    def is_a_glance(load: Value) -> bool:
        """Reading so little of a buffer again, as its first row, does not bring the rest from DRAM again."""
        return GLANCE * footprints([load])[load.buffer, False] < distinct.get((load.buffer, False), 0)

    distinct = footprints(nest.schedule.domain.accesses)
    work: dict[tuple[Names, Names], float] = defaultdict(float)
    accesses: dict[tuple[Buffer, bool], list[Access]] = defaultdict(list)
    sweeps: dict[Buffer, dict[int, set[tuple[tuple[str, bool], ...]]]] = defaultdict(lambda: defaultdict(set))
    reductions, dots = [], []
    seen: set[object] = set()
    edge = {leaf.axis for leaf in nest.schedule.leaves if nest.schedule.domain.edge in leaf.roots}
    names = {around: tuple(axis.name for axis in around) for around in {around for _, around in steps}}
    for (value, around), sweep in zip(steps, sweep_of, strict=True):
        loops = names[around]
        work[lanes(value.axes), loops] += instructions(value)
        for part in (*value.guards, *value.index.divisions):
            if (part, loops) not in seen:
                seen.add((part, loops))
                index = part.index if isinstance(part, Guard) else part.operand
                cost = 0.5 if isinstance(part, Guard) else 3 if isinstance(part.divisor, int) else 20
                work[lanes(index.axes), loops] += cost
        if _is_access(value):
            accesses[value.buffer, value.op == "store"].append(_access(value, nest, loops))
            if value.op == "load" and edge.isdisjoint(value.axes) and not is_a_glance(value):
                sweeps[value.buffer][sweep].add(
                    tuple((axis.name, axis in value.axes) for axis in (*nest.grid, *around))
                )
        elif value.op in ("reduce", "scan"):
            over = lanes(value.over)
            reductions.append(Reduction(over, lanes(value.axes - value.over), loops, value.op == "scan"))
        elif value.op == "dot":
            a, b, *total = value.sources
            (depth,), (rows,), (columns,) = (
                lanes(own) for own in (value.over, a.over - value.over, b.over - value.over)
            )
            dots.append(Dot(rows, columns, depth, loops, a.dtype.itemsize, (_is_raw(a), _is_raw(b)), bool(total)))
    folded = NO_AXES.union(*(value.over for value, _ in steps if value.op == "reduce"))
    streams = (
        Stream(
            distinct.get((buffer, is_store)),
            buffer.is_partial,
            tuple(dict.fromkeys(own) if (buffer, is_store) in distinct else own),
            () if is_store else tuple(tuple(sorted(loads)) for loads in sweeps[buffer].values()),
        )
        for (buffer, is_store), own in accesses.items()
    )
    depths = sorted(set(nest.depths.values()))
    dimensions = [tuple(axis.name for axis, own in nest.depths.items() if own == depth) for depth in depths]
    # Arithmetic takes the layout of the loads, whose threads run along their contiguous lanes first.
    loads = sorted((key for key in accesses if not key[1]), key=lambda key: -distinct.get(key, 0))
    leading = next((lane for key in loads[:1] for own in accesses[key] for step, lane in own.strides if step == 1), "")
    # Each thread gets all the codes of its bytes.
    fields = {axis.name for value, _ in steps if _is_between_fields(value) for axis in value.sources[0].axes}
    return Profile(
        grid=tuple(axis.name for axis in nest.grid),
        lanes=tuple(axis.name for axis in nest.lanes),
        dimensions=tuple(sorted(dimensions, key=lambda lanes: (leading not in lanes, fields.issuperset(lanes)))),
        loop_nests=tuple(dict.fromkeys([(), *(loops for _, loops in work)])),
        accesses=Counter(access for own in accesses.values() for access in own),
        work=tuple((*key, count) for key, count in work.items() if count),
        reductions=Counter(reductions),
        phases=Counter(_phases(nest, steps, lanes)),
        streams=Counter(streams),
        only_folds=bool(folded) and not any(value.op == "store" and value.axes & folded for value, _ in steps),
        doubles=frozenset(lanes(value.axes) for value, _ in steps if value.dtype.itemsize == 8 and _is_data(value)),
        dots=tuple(dots),
        flats=tuple((flat.name, tuple(part.name for part in parts)) for flat, parts in nest.flats.items()),
        densities=tuple(_densities(nest)),
    )


def _densities(nest: Nest) -> Iterator[tuple[str, float]]:
    """Where only some sweeps along a leaf skip, they count as its share of them."""
    loops = [block for block in nest.body.blocks() if block.leaf]
    for leaf in dict.fromkeys(block.leaf for block in loops if block.bounds and block.leaf):
        least = min(density(support(fold)) for fold in nest.schedule.domain.folds if fold.over & leaf.roots)
        yield leaf.axis.name, fmean(least if block.bounds else 1 for block in loops if block.leaf == leaf)


def _is_between_fields(value: Value) -> bool:
    """Whether it chooses by position between codes."""
    return value.arg == "where" and [own.op for own in value.sources] == ["test", "unpack", "unpack"]


def _is_raw(narrow: Value) -> bool:
    return narrow.sources[0].op == "load" and narrow.sources[0].dtype == narrow.dtype != torch.float32


def _is_data(value: Value) -> bool:
    return value.op in ("load", "store") or value.dtype.is_floating_point


def _is_access(value: Value) -> bool:
    return value.op in ("load", "store")


@lru_cache(maxsize=1 << 12)
def instructions(value: Value) -> float:
    if _is_between_fields(value):  # Narrow ones are dealt to other pairs.
        return value.dtype in NARROW_FLOATS
    if value.arg == "where" and is_chain(value):
        return 0
    if value.op == "map":
        doubled = 3 if value.sources[-1].dtype.itemsize == 8 else 1
        if value.arg == "div" and value.sources[1].axes < value.axes:  # The assembler hoists the reciprocal.
            return 2 * doubled
        return OPS[value.name].cost * doubled / (2 if value.dtype in NARROW_FLOATS else 1)
    if _is_access(value):
        return 0.75 * (value.buffer.dtype != (value.sources[0] if value.op == "store" else value).dtype)
    if value.op == "narrow":
        return 0 if value.sources[0].dtype == value.dtype != torch.float32 else value.dtype.itemsize / 4
    if value.op == "unpack":
        return 0.4 + value.dtype.itemsize / 2
    if value.op == "convert" and value.sources[0].dtype in NARROW_FLOATS:
        return 0.5  # A pair's halves go to different units.
    return {"convert": 2, "round": 2, "checked": 6, "index": 1}.get(value.op, 0)


def _share(access: Value) -> float:
    """The fraction of the points that pass the guards, were they spread evenly."""
    if not access.guards:
        return 1
    windows: dict[Index, list[int]] = {}
    for g in access.guards:
        if not g.tail and g.relation != "==" and g.index.range is not None:
            low, high = hint(g.index.range[0]), hint(g.index.range[1]) + 1
            window = windows.setdefault(g.index, [low, high, max(high - low, 1)])
            window[g.relation == "<"] = min(max(hint(g.bound), low), high)
    return math.prod(max(high - low, 0) / total for low, high, total in windows.values())


def stride(index: Index, axis: Axis) -> tuple[int, int]:
    """How far the index moves for a step along `axis`, and the aligned run of steps over which Triton knows it."""
    step, run = 0, VECTOR_BYTES
    for atom, coefficient in index.terms.items():
        if atom == axis:
            step += hint(coefficient)
        elif isinstance(atom, Loaded) and axis in atom.value.axes:
            if _needs_a_load(atom.value):
                return SCATTERED, 1
            # Coordinates that are computed from positions, as a resampling's are, lie near their neighbours'.
            step, run = step + hint(coefficient), 1
        elif isinstance(atom, Div | Mod) and axis in atom.operand.axes:
            inner, inner_run = stride(atom.operand, axis)
            aligned = math.gcd(inner_run, _alignment(atom.operand, axis), divisibility(atom.divisor))
            run = min(run, aligned if inner == 1 else 1)
            step += hint(coefficient) * (inner if isinstance(atom, Mod) else inner // max(hint(atom.divisor), 1))
    return step, run


@lru_cache(maxsize=1 << 12)
def _needs_a_load(value: Value) -> bool:
    return any(needed.op == "load" for needed in in_order([value]))


def _alignment(index: Index, axis: Axis) -> int:
    """A power of two that divides the index wherever `axis` is a multiple of it."""
    others = (c for atom, c in index.terms.items() if c != 1 or axis not in Index.of(atom).axes)
    return math.gcd(VECTOR_BYTES, divisibility(index.constant), *map(divisibility, others))


def _access(value: Value, nest: Nest, loops: Names) -> Access:
    lanes, size = nest.lanes, value.buffer.dtype.itemsize
    moves = {axis: stride(value.index, axis) for axis in lanes if axis in value.axes}
    vector = interior = 1
    unit = next((axis for axis, (step, _) in moves.items() if step == 1), None)
    atomic = value.atomic is not None
    if unit is not None:
        widest = VECTOR_BYTES // size
        vector = interior = math.gcd(widest, moves[unit][1], _alignment(value.index, unit))
        for g in value.guards:
            if unit in g.index.axes:
                step, run = stride(g.index, unit)
                aligned = math.gcd(_alignment(g.index, unit), divisibility(g.bound)) if g.relation != "==" else 1
                constant_run = run if step == 0 else min(run, aligned) if step == 1 else 1
                vector = min(vector, constant_run)
                interior = interior if g.tail else min(interior, constant_run)
    strides = tuple(sorted((abs(step), axis.name) for axis, (step, _) in moves.items()))
    is_store = value.op == "store"
    cached = not is_store and hint(value.buffer.span) * size <= L1_RESIDENT and not value.axes.issuperset(nest.grid)
    masked = any(not g.index.axes.isdisjoint(lanes) for g in value.guards)
    is_raw = not is_store and bool(value.sources) and value.dtype.itemsize < 4
    for_dots = (value in nest.operands, is_raw, value in nest.possible_boxes) if nest.schedule.dots else ()
    return Access(size, is_store, atomic, cached, loops, strides, vector, interior, masked, _share(value), *for_dots)


def _phases(
    nest: Nest, steps: list[tuple[Value, tuple[Axis, ...]]], lanes: Callable[[frozenset[Axis]], Names]
) -> list[Phase]:
    """Cut the code at each reduction and loop boundary, and see what is held across each cut."""
    starts = [0]
    for position in range(1, len(steps)):
        (before, around), (_, loops) = steps[position - 1], steps[position]
        if before.op in ("reduce", "scan", "dot") or around != loops or before.op == "update":
            starts.append(position)
    spans: list[list[int]] = []  # for each step, where its value is first and last held
    defined: dict[Value, int] = {}
    loop_end = [0] * len(steps)
    for position in reversed(range(len(steps))):
        inside = position + 1 < len(steps) and steps[position][1][:1] == steps[position + 1][1][:1] != ()
        loop_end[position] = loop_end[position + 1] if inside else position
    for position, (value, loops) in enumerate(steps):
        spans.append([position, position])
        for needed in value.needs:
            if needed in defined:
                deeper = len(loops) > len(steps[defined[needed]][1])
                spans[defined[needed]][1] = max(spans[defined[needed]][1], loop_end[position] if deeper else position)
        if value.op == "state":
            spans[position] = [loop_end.index(loop_end[position]), loop_end[position]]
        defined[value] = position

    # These stay in shared memory, or in their accumulator.
    unheld = {own for value in defined if value.op == "narrow" and _is_raw(value) for own in (value, *value.sources)}
    unheld |= {value for value in defined if value.op == "dot" and value.sources[2:]}
    tiles = [
        (position, value, loops, first, last, lanes(value.axes), value.dtype.itemsize / 4)
        for position, ((value, loops), (first, last)) in enumerate(zip(steps, spans, strict=True))
        if value.op not in ("const", "test", "index") and value not in unheld
    ]
    phases = []
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=True):
        live: dict[Names, float] = defaultdict(float)
        leaving: dict[Names, float] = defaultdict(float)
        waits, streams = 0, False
        for position, value, loops, first, last, names, words in tiles:
            if first >= end or last < start:
                continue
            if value.op == "load" and start <= position:
                live[names] += max(value.buffer.dtype.itemsize / 4, 0.5)
                waits = max(waits, 1 + any(needed.op == "checked" and _needs_a_load(needed) for needed in value.needs))
                streams |= value.axes.issuperset((*nest.grid, *loops))
            elif first < start or value.op in ("state", "dot") or (value.op == "part" and nest.schedule.dots):
                live[names] += words
            if last >= end:
                leaving[names] += words
        held = {names: max(live[names], leaving[names]) for names in {*live, *leaving}}
        enclosing = tuple(axis.name for axis in steps[start][1]) if steps else ()
        phases.append(Phase(enclosing, tuple(held.items()), waits, streams))
    return phases
