"""Structures whose products run on tensor cores. Of a product's rows, columns and depth, one axis each is tiled."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from tfuse.errors import ScheduleError
from tfuse.graph.coordinates import MAX_SHARED_PIECES
from tfuse.graph.extents import bounds, hint, power_of_two
from tfuse.graph.index import Axis
from tfuse.graph.invariance import IN_ORDER
from tfuse.sched.arrangement import plainly_arranged
from tfuse.sched.codes import is_made_of_codes
from tfuse.sched.cost import Cost, Geometry
from tfuse.sched.device import Device
from tfuse.sched.domain import Domain
from tfuse.sched.dot_cost import dot_price
from tfuse.sched.dots import GROUP_ROWS, LEAST_DEPTH, least_depth
from tfuse.sched.estimate import size_of
from tfuse.sched.masks import data_masks, span_ends, support
from tfuse.sched.nest import lower
from tfuse.sched.products import factor_dtype, flops_of
from tfuse.sched.profile import Profile
from tfuse.sched.schedule import Leaf, Role, Schedule
from tfuse.sched.structure import LEAST_GAIN, Mode, Structure, Tiling
from tfuse.sched.tma import LONGEST_SIDE
from tfuse.sched.values import Value, in_order

MAX_STRUCTURES = 8
SHORT = 32  # An axis up to this long is held whole, and the next one outside it is tiled.
# Rows, columns, bytes of depth, and warps
SEEDS = (128, 256, 128, 8), (128, 128, 128, 8), (128, 64, 128, 4), (64, 64, 128, 4), (64, 16, 256, 4), (16, 16, 32, 4)
SEED_OF_CODES = 64, 16, 256, 2  # Too few warps for a group, so each unpacks its own rows from whole words.
MAX_STAGES, USUAL_BAND = 6, 8
FIXED_DEPTH = 128  # of a product that adds in order, if its factors have one byte. Half that otherwise.
FEW_WAVES = 8  # With more, keeping a batch's operands in L2 matters more than the end of the last wave.

Group = tuple[int, ...]  # positions among an arrangement's axes, from the outermost


def dot_structures(domain: Domain, device: Device) -> Iterator[Structure]:
    """The likeliest first."""
    if not device.has_dots:
        return
    arranged = plainly_arranged(domain)
    kinds: list[object] = [
        domain.grouped if leaf.roots <= domain.grouped else _folds_along(domain, leaf) or leaf
        for leaf in arranged.leaves
    ]
    switched = {axis for value in domain.values for g in value.guards if g.relation == "==" for axis in g.index.axes}
    pieces = [n for n, leaf in enumerate(arranged.leaves) if leaf.roots & switched and _most(leaf) <= MAX_SHARED_PIECES]
    options = {kind: _modes(arranged, kinds, kind, device) for kind in kinds}
    choices = sorted(itertools.product(*map(enumerate, options.values())), key=lambda own: sum(n for n, _ in own))
    if len(domain.products) > 1:  # Such a nest takes long to lower, and seldom gains from two unusual modes.
        choices = [own for own in choices if sum(n > 0 for n, _ in own) < 2]
    for choice, unrolls in itertools.product(choices[:MAX_STRUCTURES], [False, True] if pieces else [False]):
        mode = dict(zip(options, (mode for _, mode in choice), strict=True))
        modes = tuple[Mode, ...]("unroll" if unrolls and n in pieces else mode[kind] for n, kind in enumerate(kinds))
        yield (usual := DotStructure(arranged, modes, device, False))
        if usual.may_transpose:
            yield DotStructure(arranged, modes, device, True)


def _folds_along(domain: Domain, leaf: Leaf) -> frozenset[frozenset[Axis]]:
    return frozenset(fold.over for fold in domain.folds if fold.over & leaf.roots)


def _most(leaf: Leaf) -> float:
    return bounds(leaf.axis.extent)[1]


def _modes(arranged: Schedule, kinds: list[object], kind: object, device: Device) -> list[Mode]:
    domain, leaves = arranged.domain, [leaf for leaf, own in zip(arranged.leaves, kinds, strict=True) if own == kind]
    products, roots = domain.products.values(), frozenset[Axis]().union(*(leaf.roots for leaf in leaves))
    if kind is domain.grouped:
        return ["resident"]
    if isinstance(kind, Leaf):
        # A loop over rows keeps a small operand where it is.
        is_narrow = all(size_of(own.depth) <= LONGEST_SIDE >= size_of(own.columns) for own in products)
        is_a_batch = all(roots.isdisjoint(side) for own in products for side in own)
        is_long = size_of(roots) > (FEW_WAVES if is_a_batch else LONGEST_SIDE) * device.processors
        return ["grid", "shared"] if is_narrow and is_long else ["grid"]
    whole: list[Mode] = ["resident"] * (math.prod(map(_most, leaves)) <= LONGEST_SIDE)
    if any(fold.arg == IN_ORDER and fold.over & roots for fold in domain.products):
        return ["loop"]
    if domain.shares:
        return [*whole, "loop"]
    if any(roots & own.depth for own in products):
        roots |= domain.grouped
        whole *= size_of(roots) <= LONGEST_SIDE
        if whole and size_of(roots) <= (LONGEST_SIDE // 2 if len(products) > 1 else GROUP_ROWS):
            return whole
        kept = max(size_of(fold.axes) for fold in domain.products if fold.over & roots)
        is_idle = kept < device.processors * 128 * 128 and size_of(roots) > LONGEST_SIDE
        return [*whole, "loop", "shared"] if is_idle else [*whole, "loop"]
    is_a_side = any(roots & (own.rows | own.columns) for own in products)
    return [*whole, "loop", "spread", "shared"] if is_a_side else [*whole, "loop", "shared"]


class DotStructure(Structure):
    def __init__(self, arranged: Schedule, modes: tuple[Mode, ...], device: Device, transposes: bool) -> None:
        """If it `transposes`, the columns of a result in memory are the rows of its tiles."""
        super().__init__(arranged, modes, device)
        domain = arranged.domain
        main = max(domain.products, key=flops_of)
        self._size = factor_dtype(main).itemsize
        self._warps = (2, 4, 8) if len(domain.fold_kinds) == 1 and is_made_of_codes(main) else (4, 8)
        self.narrowest, self.widest = [1] * len(modes), [1] * len(modes)
        self._sides: list[tuple[Group, Group, Group]] = []
        for fold in domain.products:
            *sides, depth = map(self._group, domain.products[fold])
            rows, columns = sorted(sides, key=self._place, reverse=transposes)
            rows, columns = (rows, columns) if rows else (columns, rows)
            self._sides.append((rows, columns, depth))
            least = least_depth(factor_dtype(fold), fold.sources)
            # Other instructions than a warp group's, or another depth in float8, might round otherwise.
            is_fixed = fold.arg == IN_ORDER
            for group in (rows, columns):
                self._give_lanes(group, GROUP_ROWS if is_fixed else LEAST_DEPTH, LONGEST_SIDE)
            self._give_lanes(
                depth,
                *([FIXED_DEPTH // min(factor_dtype(fold).itemsize, 2)] * 2 if is_fixed else (least, LONGEST_SIDE)),
            )
        self._depths = {n for *_, depth in self._sides for n in depth}
        self.looped.sort(key=self._nesting)
        tiled = [n for n in self.free if self.modes[n] in ("grid", "spread") and self.widest[n] > 1]
        self._banded = tiled[-2:] if len(tiled) > 1 else []
        self._main = rows, columns, _ = self._sides[list(domain.products).index(main)]
        height, width = (math.prod(self.sizes[n] for n in group) for group in (rows, columns))
        (a, b), roots = main.sources[-1].sources, frozenset[Axis]().union(*(arranged.leaves[n].roots for n in columns))
        # Only the operand that gives the rows can come from registers, and few rows leave tensor cores idle.
        is_computed = not _is_loaded(a if a.axes & roots else b) and not any(
            own.over & main.axes for own in domain.products
        )
        self.may_transpose = bool(columns) and (is_computed or height < GROUP_ROWS <= width)

    def _group(self, roots: frozenset[Axis]) -> Group:
        leaves = enumerate(self.arranged.leaves)
        return tuple(n for n, leaf in leaves if leaf.roots & roots and self.modes[n] != "unroll")

    def _place(self, group: Group) -> tuple[bool, int]:
        """Columns are what a later product sums, or else what lies closest in the largest result."""
        domain, roots = self.arranged.domain, frozenset[Axis]().union(*(self.arranged.leaves[n].roots for n in group))
        largest = max(domain.stores, key=lambda store: size_of(store.over))
        steps = (abs(hint(largest.index.terms.get(root, 0))) for root in roots)
        return any(roots & own.depth for own in domain.products.values()), -min(steps, default=0)

    def _give_lanes(self, group: Group, least: int, most: int) -> None:
        inside = 1
        for n in reversed(group):
            if inside > max(SHORT, least - 1) and self.modes[n] != "resident":
                return
            whole = power_of_two(int(min(bounds(self.axes[n].extent)[1], LONGEST_SIDE)))
            if n != group[0] and (self.modes[n] == "resident" or whole * inside <= SHORT):
                self.narrowest[n] = self.widest[n] = max(self.widest[n], whole)
                inside *= whole
                continue
            narrowest = max(least // inside, whole if self.modes[n] == "resident" else 2)
            self.narrowest[n] = max(self.narrowest[n], narrowest)
            self.widest[n] = max(self.widest[n], narrowest, min(whole, most // inside))
            return

    def _nesting(self, n: int) -> int:
        """The loop of a fold is outside those of the folds that it joins."""
        folds, roots = self.arranged.domain.folds, self.arranged.leaves[n].roots
        return -next((position for position, fold in enumerate(folds) if fold.over & roots), len(folds))

    def seed(self) -> Tiling:
        nest = lower(self.schedule(Tiling(tuple(self.narrowest), 4, 0), typical=True), keep_units=True)
        if nest.rest is not None and nest.rest.products:
            raise ScheduleError("its second launch would compute the product again")
        work = self._study(nest)
        seeds = [self._seeded(*sizes) for sizes in (*SEEDS, SEED_OF_CODES) if sizes[-1] in self._warps]
        banded = [seed._replace(band=USUAL_BAND) for seed in seeds]
        if self._banded and self.estimate(banded[1]) < self.estimate(seeds[1]) * (1 - LEAST_GAIN):
            seeds = banded
        if self.device.has_tma and any(access.is_box for access in work.accesses):
            storing = [seed._replace(copied=2, resident=1) for seed in seeds[:2]]
            seeds += storing + [seed._replace(copied=1) for seed in seeds]
            seeds.append(seeds[1]._replace(copied=1, warps=4, resident=2))
        return min(seeds, key=self.estimate)

    def _seeded(self, rows: int, columns: int, depth: int, warps: int) -> Tiling:
        lanes = self.narrowest.copy()
        for sides in (*self._sides, self._main):
            for group, size in zip(sides, (rows, columns, depth // self._size), strict=True):
                for n in reversed(group):
                    others = math.prod(lanes[own] for own in group if own != n)
                    lanes[n] = max(min(size // others, self.widest[n]), self.narrowest[n])
        stages = 3 if self.looped else 1
        return Tiling(tuple(lanes), warps, 2 * self.device.processors, stages)

    def neighbours(self, tiling: Tiling) -> Iterator[Tiling]:
        tunable = [n for n in self.free if self.narrowest[n] < self.widest[n]]
        for n, scale in itertools.product(tunable, (2, 0.5)):
            lanes = (*tiling.lanes[:n], int(tiling.lanes[n] * scale), *tiling.lanes[n + 1 :])
            if self.narrowest[n] <= lanes[n] <= self.widest[n]:
                yield tiling._replace(lanes=lanes)
                if n not in self._depths and tiling.warps * scale in self._warps:
                    yield tiling._replace(lanes=lanes, warps=int(tiling.warps * scale))
        yield from (tiling._replace(warps=own) for own in (tiling.warps // 2, tiling.warps * 2) if own in self._warps)
        for stages in (tiling.stages - 1, tiling.stages + 1) if self.looped else ():
            yield from [tiling._replace(stages=stages)] * (1 <= stages <= MAX_STAGES)
        for programs in (tiling.programs * 2, tiling.programs // 2) if "shared" in self.modes else ():
            yield from [tiling._replace(programs=programs)] * (1 <= programs / self.device.processors <= 16)
        yield from (tiling._replace(band=band) for band in (4, 16, 32) if tiling.band > 1)
        yield from (tiling._replace(copied=copied) for copied in range(3) if tiling.copied)
        yield from (tiling._replace(resident=resident) for resident in range(3) if tiling.copied)

    def _band(self, tiling: Tiling) -> tuple[int, int]:
        """How many bands the rows of tiles are cut into, and the rows in each. Few programs are then left over."""
        blocks = max(-(-self.sizes[self._banded[0]] // tiling.lanes[self._banded[0]]), 1)
        heights = range(tiling.band // 2 + 1, tiling.band + 1)
        height = min(heights, key=lambda own: (-blocks % own, -own)) if blocks > tiling.band else blocks
        return -(-blocks // height), height

    def extents(self, tiling: Tiling) -> dict[str, int]:
        extents = super().extents(tiling)
        if self._banded:
            name = self.axes[self._banded[0]].name
            extents[f"{name}.outer.outer"], extents[f"{name}.outer.inner"] = self._band(tiling)
        return extents

    def _uneven(self) -> dict[str, bool]:
        """The tiled axes along which a mask leaves ever more to do, or ever less. Long tiles should start first."""
        trends: dict[str, set[bool]] = defaultdict(set)
        for condition in (own for fold in self.arranged.domain.folds for own in support(fold)):
            for leaf in self.arranged.leaves:
                for step in (hint(condition.index.terms[root]) for root in leaf.roots & condition.index.terms.keys()):
                    trends[f"{leaf.axis.name}.outer"].add((step < 0) == (condition.relation == "<"))
        for fold in self.arranged.domain.folds:  # Spans in data are most often those of a causal mask.
            for (position, last), leaf in itertools.product(
                (own.sources for own in span_ends(fold)), self.arranged.leaves
            ):
                if leaf.roots & position.axes or leaf.roots & {atom for atom, c in last.index.terms.items() if c == 1}:
                    trends[f"{leaf.axis.name}.outer"].add(leaf.roots.isdisjoint(position.axes))
        return {name: own.pop() for name, own in trends.items() if len(own) == 1}

    def _has_data_masks(self, n: int) -> bool:
        """What they spare cannot be known, and trying them is cheap."""
        domain, roots = self.arranged.domain, self.arranged.leaves[n].roots
        folds = [fold for fold in domain.folds if fold.over & roots]
        return bool(folds) and all(data_masks(fold, domain.products.values()) for fold in folds)

    def _pipelined(self, extents: dict[str, int]) -> str | None:
        """Of the innermost loops, the one with the most dots."""
        loops = [loop for loop in map(self._loop, reversed(self.looped)) if extents[loop] > 1]
        nests = [[loop for loop in dot.loops if loop in loops] for dot in self._profile.dots] if self._profile else []
        outer = {loop for nest in nests for loop in nest[:-1]}
        return max(loops, key=lambda loop: loop not in outer and sum(loop in nest for nest in nests), default=None)

    def _flattens(self, tiling: Tiling) -> bool:
        """Triton then keeps the copy engine busy across tiles. With two dots in the loop it is slower."""
        assert self._profile is not None
        dots, nests = self._profile.dots, self._profile.loop_nests
        is_simple = len(dots) == 1 and dots[0].accumulates and all(dots[0].is_loaded) and len(nests) == 2
        is_simple &= not self._profile.densities and self._pipelined(self.extents(tiling)) is not None
        return bool(tiling.copied and tiling.resident) and is_simple and tiling.stages > 1

    def _priced(self, work: Profile, tiling: Tiling) -> Cost:
        extents = self.extents(tiling)
        pipelined = self._pipelined(extents)
        geometry = Geometry(extents, tiling.warps, tiling.stages if pipelined else 1, pipelined=pipelined)
        if tiling.copied:
            copied = frozenset(("load", "store")[: tiling.copied])
            programs = tiling.resident * self.device.processors
            geometry = geometry._replace(copied=copied, programs=programs, flatten=self._flattens(tiling))
        return dot_price(work, geometry, self.device)

    def schedule(self, tiling: Tiling, typical: bool = False) -> Schedule:
        schedule, roles, lanes = self._split(tiling, typical)
        grid, extents = [name for name in roles if roles[name] == "grid"], self.extents(tiling)
        uneven = {name: grows for name, grows in self._uneven().items() if name in grid}
        if math.prod(extents.get(name, 1) for name in grid) < FEW_WAVES * self.device.processors:
            roles = {name: roles[name] for name in uneven} | roles
        roles |= {lanes[n]: "lane" for n in (*self._lane_order(), *lanes) if n in lanes}
        schedule = schedule.reorder(*roles) if list(roles) != list(schedule.axes) else schedule
        for name, role in roles.items():
            schedule = schedule if role == "loop" else schedule.parallelize(name, role)
        for name in (name for name in uneven if uneven[name]):
            schedule = schedule.reverse(name)
        for name in dict.fromkeys(lanes[depth[-1]] for *_, depth in self._sides if depth):
            schedule = schedule.dot(name)
        for n in filter(self._has_data_masks, self.looped):
            schedule = schedule.skip(self._loop(n))
        if tiling.stages > 1 and (loop := self._pipelined(extents)):
            schedule = schedule.pipeline(loop, tiling.stages)
        if tiling.copied:
            schedule = schedule.tma(stores=tiling.copied > 1)
        if tiling.copied and tiling.resident:
            schedule = schedule.persist(tiling.resident * self.device.processors, flatten=self._flattens(tiling))
        return schedule.warps(tiling.warps)

    def _split(self, tiling: Tiling, typical: bool) -> tuple[Schedule, dict[str, Role], dict[int, str]]:
        """Also gives the name of each axis's lanes, and the roles of all other leaves in their order."""
        schedule, shares = self.arranged, self._shares(tiling)
        roles: dict[str, Role] = {}
        innermost: dict[str, Role] = {}
        lanes: dict[int, str] = {}
        for n in (*(n for n in range(len(self.axes)) if n not in self.looped), *self.looped):
            name, mode = self.axes[n].name, self.modes[n]
            if mode == "unroll" or self.axes[n].extent == 1:
                roles[name] = "unroll" if mode == "unroll" else "lane"
            elif mode == "resident" and tiling.lanes[n] < 2 * self.sizes[n]:
                lanes[n] = name
            else:
                schedule, lanes[n], name = schedule.split(name, tiling.lanes[n]), f"{name}.inner", f"{name}.outer"
                if mode == "shared":
                    schedule = schedule.split(name, 2 if typical else shares[n])
                    roles |= {f"{name}.inner": "grid", f"{name}.outer": "loop"}
                elif n in self._banded[:1] and (typical or self._band(tiling)[1] > 1):
                    schedule = schedule.split(name, self._band(tiling)[1])
                    roles[f"{name}.outer"] = innermost[f"{name}.inner"] = "grid"
                else:
                    roles[name] = "loop" if mode == "loop" else "unroll" if mode == "resident" else "grid"
        return schedule, roles | innermost, lanes

    def _lane_order(self) -> Iterator[int]:
        """Triton does not pipeline a load that is transposed for the older instructions. In this order none is."""
        for rows, _, _ in self._sides:
            yield from rows
        for _, columns, depth in self._sides:
            yield from (*depth, *columns)


def _is_loaded(factor: Value) -> bool:
    return all(value.op in ("factor", "load") for value in in_order([factor]))
