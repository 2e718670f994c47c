"""A structure fixes the loop nest of an automatic schedule, and a tiling its numbers.

One profile of the nest prices every tiling met on a descent over lanes, warps, shares of the
grid, pipelining and unswitching.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from tfuse.errors import ScheduleError
from tfuse.graph.extents import bounds, hint, power_of_two
from tfuse.graph.index import Axis
from tfuse.sched.cost import Cost, Geometry, interior_fraction, price
from tfuse.sched.device import VECTOR_BYTES, WARP, Device
from tfuse.sched.estimate import estimate
from tfuse.sched.nest import Nest, lower
from tfuse.sched.profile import Profile, floor_bytes, footprints, profile
from tfuse.sched.schedule import Schedule
from tfuse.sched.values import NO_AXES

# grid: grid x lane.  resident: lane.  loop: loop x lane.  shared: loop x grid x lane.
# tiled, thin: unroll x lane, with the least padding, or so that few threads share a row.
# spread: a fold as grid x lane.  edge: lanes that never meet the body's, and so add nothing to the tile.
# unroll, serial: copies, or a loop, with no lanes.
Mode = Literal["grid", "resident", "tiled", "thin", "unroll", "serial", "loop", "shared", "spread", "edge"]

# A smaller gain is below what the model can tell, and chasing it only leads to unusual tiles.
LEAST_GAIN, LEAST_GAIN_IN_LAUNCHES = 0.006, 0.08
# Each program of a finishing step joins all shares again. This many cost as much as its own data does.
SHARES_OF_EQUAL_COST = 512
FREE_SCRATCH = 64 << 10  # Beyond it, partial results take no more memory than the kernel's operands and results do.
# Kernels can be packed into one launch only if they agree on warps, so near ties go to one number.
USUAL_WARPS, UNUSUAL_PENALTY = 4, 1.004
SEED_TILES = (2048, 32768)
SHORT_RUN = 16  # contiguous elements that no tile cuts, since its pieces would share their sectors
WINDOW_TILE, WINDOW_WARPS, WINDOW_WIDTHS = 256, 2, (16, 32, 64, 256)
LEAST_UNROLLED, THIN_COPIES = {"tiled": 128, "thin": 64}, 4
STAGES = 3  # of a pipeline


class Tiling(NamedTuple):
    lanes: tuple[int, ...]  # for each axis of the arrangement
    warps: int
    programs: int  # to aim for, where a fold is shared out over the grid
    stages: int = 1
    unswitch: bool = False
    # Only dots have these.
    band: int = 1  # rows of tiles that are walked together, column by column, so that their operands stay in L2
    copied: int = 0  # the copy engine makes nothing, loads, or stores too
    resident: int = 0  # if it makes any: programs on each processor that take the tiles in turns, or one for each tile


def unrolling(extent: int) -> tuple[int, int]:
    """Copies and lanes that cover `extent` with the least padding: 768 is 3 x 256."""
    whole = power_of_two(extent)
    lanes = max(whole // 8, min(whole, 128))
    copies = -(-extent // lanes)
    while copies % 2 == 0:
        copies, lanes = copies // 2, lanes * 2
    return copies, lanes


class Structure:
    """An arrangement with a mode for each axis."""

    def __init__(self, arranged: Schedule, modes: tuple[Mode, ...], device: Device) -> None:
        self.arranged, self.device = arranged, device
        self.axes = [leaf.axis for leaf in arranged.leaves]
        self.sizes = [hint(axis.extent) for axis in self.axes]
        # Only the innermost of several resident axes is worth unrolling.
        self.unrolled = [n for n, mode in enumerate(modes) if self.sizes[n] >= LEAST_UNROLLED.get(mode, math.inf)][-1:]
        self.modes = ["resident" if m in LEAST_UNROLLED and n not in self.unrolled else m for n, m in enumerate(modes)]
        self.free = [
            n
            for n, mode in enumerate(self.modes)
            if mode in ("grid", "loop", "shared", "spread") and self.axes[n].extent != 1
        ]
        self.looped = [n for n in self.free if self.modes[n] in ("loop", "shared")]
        self.narrowest = [2 if mode == "spread" else 1 for mode in self.modes]
        self.widest = [power_of_two(int(min(bounds(axis.extent)[1], device.max_tile))) for axis in self.axes]
        self._profile: Profile | None = None
        self._finishing = self._each_share = 0.0
        self._most_shares = math.inf
        self._estimates: dict[Tiling, float] = {}

    @cached_property
    def local(self) -> frozenset[Axis]:
        """The axes of the domain that each program runs over whole."""
        leaves = zip(self.arranged.leaves, self.modes, strict=True)
        return NO_AXES.union(*(leaf.roots for leaf, mode in leaves if mode not in ("grid", "shared", "spread")))

    @property
    def idleness(self) -> float:
        """The least time over a copy's that its few programs allow. A third of the processors can saturate DRAM."""
        axes = zip(self.sizes, self.narrowest, self.modes, strict=True)
        spread = (-(-size // lanes) for size, lanes, mode in axes if mode in ("grid", "shared", "spread"))
        return max(self.device.processors / 3 / max(math.prod(spread), 1), 1.0)

    def seed(self) -> Tiling:
        lanes = self.narrowest.copy()
        for n, mode in enumerate(self.modes):
            if mode == "tiled":
                lanes[n] = unrolling(int(bounds(self.axes[n].extent)[1]))[1]
            elif mode in ("resident", "thin"):
                lanes[n] = self.widest[n] // (THIN_COPIES if mode == "thin" else 1)
        if math.prod(lanes) > self.device.max_tile:
            raise ScheduleError("no tile of it fits in registers")
        typical = [min(self.widest[n], VECTOR_BYTES) if n in self.free else lane for n, lane in enumerate(lanes)]
        nest = lower(self.schedule(Tiling(tuple(typical), USUAL_WARPS, 0), typical=True), keep_units=True)
        contiguous = {lane for access in self._study(nest).accesses for step, lane in access.strides if step == 1}
        square = [n for n in self.free if f"{self.axes[n].name}.inner" in contiguous]
        heavy = self.arranged.domain.heavy
        for n in square:
            roots = self.arranged.leaves[n].roots
            if self.sizes[n] <= SHORT_RUN and any(a.index.terms.get(root) == 1 for a in heavy for root in roots):
                lanes[n] = self.narrowest[n] = self.widest[n]
        return min(self._seeds(lanes, square), key=self.estimate)

    def _seeds(self, least: list[int], square: list[int]) -> list[Tiling]:
        sizes = dict.fromkeys([*SEED_TILES, SEED_TILES[0] // self._copies(least)])
        seeds = [self._filled(least, first, size) for first in ([], square) for size in sizes]
        return seeds + [seed._replace(stages=STAGES) for seed in seeds if self._may_pipeline]

    @cached_property
    def _may_pipeline(self) -> bool:
        """A loop that transposes, or has a load too narrow to be staged, runs up to three times as long with stages."""
        assert self._profile is not None
        rank = max((len(own.strides) for own in self._profile.accesses), default=0)
        tiles = [own for own in self._profile.accesses if own.loops and len(own.strides) == rank]
        units = {(own.loops, lane) for own in tiles for step, lane in own.strides if step == 1}
        transposes = len(units) > len({loops for loops, _ in units})
        return bool(self.looped) and not transposes and all(own.is_store or own.can_be_staged for own in tiles)

    def _study(self, nest: Nest) -> Profile:
        """A typical nest, whose profile stands for those of all tilings."""
        self._profile = profile(nest)
        if nest.rest is not None:
            own = sum(footprints(a for a in nest.rest.accesses if not a.buffer.is_partial).values())
            folds_again = not nest.schedule.dots and any(not fold.over <= nest.rest.shares for fold in nest.rest.folds)
            busy = estimate(nest.rest, self.device).seconds if folds_again else own / self.device.bandwidth
            self._finishing = busy + 1.5 * self.device.launch_seconds
            self._each_share = own / self.device.bandwidth / SHARES_OF_EQUAL_COST
            shares = math.prod(hint(axis.extent) for axis in nest.rest.shares)
            room = max(floor_bytes(self.arranged.domain), FREE_SCRATCH)
            self._most_shares = room * shares / max(nest.rest.partial_bytes, 1)
        return self._profile

    def _filled(self, resident: list[int], first: list[int], size: int) -> Tiling:
        """Grow a tile to `size`: by a warp's worth along each `first` axis, then from the inside outwards."""
        lanes, size = resident.copy(), min(size, self.device.max_tile)
        for axes, cap in ((first, WARP), (self.free, size)):
            for n in reversed(axes):
                lanes[n] = max(lanes[n], min(self.widest[n], cap, size * lanes[n] // math.prod(lanes)))
        warps = min(max(power_of_two(self._copies(lanes) * math.prod(lanes)) // 1024, USUAL_WARPS), 16)
        return Tiling(tuple(lanes), warps, 4 * self.device.processors)

    def _copies(self, lanes: list[int]) -> int:
        return math.prod(-(-self.sizes[n] // lanes[n]) for n in self.unrolled)

    def _shares(self, tiling: Tiling) -> dict[int, int]:
        """Into how many programs each shared axis is cut."""
        if "shared" not in self.modes:
            return {}
        blocks = [-(-size // lanes) for size, lanes in zip(self.sizes, tiling.lanes, strict=True)]
        left = tiling.programs // max(math.prod(blocks[n] for n in self.free if self.modes[n] == "grid"), 1)
        left, shares = int(min(left, self._most_shares)), {}
        for n in self.looped:
            if self.modes[n] == "shared":
                most = max(min(left, blocks[n]), 1)
                shares[n] = -(-blocks[n] // -(-blocks[n] // most)) if blocks[n] else 1
                left //= shares[n]
        return shares

    def _switch(self) -> str | None:
        """The leaf to unswitch: the one just outside the innermost lanes."""
        if not self.free or self.free[-1] != len(self.axes) - 1:
            return None
        return self._loop(len(self.axes) - 1)

    def _loop(self, n: int) -> str:
        return f"{self.axes[n].name}.outer" + (".outer" if self.modes[n] == "shared" else "")

    def _pipelined(self, extents: dict[str, int]) -> str | None:
        return next((loop for loop in map(self._loop, reversed(self.looped)) if extents[loop] > 1), None)

    def extents(self, tiling: Tiling) -> dict[str, int]:
        extents: dict[str, int] = {}
        shares = self._shares(tiling)
        for n, (axis, size, lanes) in enumerate(zip(self.axes, self.sizes, tiling.lanes, strict=True)):
            blocks = -(-size // lanes)
            extents |= {axis.name: lanes, f"{axis.name}.inner": lanes, f"{axis.name}.outer": blocks}
            if self.modes[n] in ("edge", "serial"):
                extents[axis.name] = self.widest[n] if self.modes[n] == "edge" else size
            if n in shares:
                extents |= {f"{axis.name}.outer.inner": shares[n], f"{axis.name}.outer.outer": -(-blocks // shares[n])}
        return extents

    def schedule(self, tiling: Tiling, typical: bool = False) -> Schedule:
        schedule, shares = self.arranged, self._shares(tiling)
        for n, (axis, mode, lanes) in enumerate(zip(self.axes, self.modes, tiling.lanes, strict=True)):
            name = axis.name
            if mode == "serial":
                continue
            if mode in ("resident", "edge", "unroll") or axis.extent == 1:
                schedule = schedule.parallelize(name, "lane" if mode in ("resident", "edge") else mode)  # type: ignore[arg-type]
                continue
            schedule = schedule.split(name, lanes).parallelize(f"{name}.inner", "lane")
            if mode == "shared":
                schedule = schedule.split(f"{name}.outer", 2 if typical else shares[n])
                schedule = schedule.parallelize(f"{name}.outer.inner", "grid")
            elif mode != "loop":
                schedule = schedule.parallelize(f"{name}.outer", "unroll" if n in self.unrolled else "grid")
        if tiling.stages > 1 and (loop := self._pipelined(self.extents(tiling))):
            schedule = schedule.pipeline(loop, tiling.stages)
        if tiling.unswitch and (switch := self._switch()):
            schedule = schedule.unswitch(switch)
        return schedule.warps(tiling.warps)

    def estimate(self, tiling: Tiling) -> float:
        if tiling not in self._estimates:
            assert self._profile is not None
            cost = self._priced(self._profile, tiling)
            total = cost.seconds + self.device.launch_seconds + self._finishing
            total += self._each_share * math.prod(self._shares(tiling).values())
            total = total if cost.shared <= self.device.shared_bytes else math.inf
            self._estimates[tiling] = total * (1 if tiling.warps == USUAL_WARPS else UNUSUAL_PENALTY)
        return self._estimates[tiling]

    def _priced(self, work: Profile, tiling: Tiling) -> Cost:
        extents, switch = self.extents(tiling), self._switch()
        interior = interior_fraction(extents[switch]) if tiling.unswitch and switch else 0.0
        stages = tiling.stages if self._pipelined(extents) else 1
        return price(work, Geometry(extents, tiling.warps, stages, interior), self.device)

    def descend(self, tiling: Tiling) -> tuple[float, Structure, Tiling]:
        least = self.device.launch_seconds * LEAST_GAIN_IN_LAUNCHES
        while True:
            better = min(self.neighbours(tiling), key=self.estimate, default=tiling)
            if not self.estimate(better) < self.estimate(tiling) * (1 - LEAST_GAIN) - least:
                return self.estimate(tiling), self, tiling
            tiling = better

    def neighbours(self, tiling: Tiling) -> Iterator[Tiling]:
        assert self._profile is not None
        moves = [{n: scale} for n in self.free for scale in (2, 0.5)]
        moves += [{a: 2, b: 0.5} for a, b in itertools.permutations(self.free, 2)]
        for move in [{}, *moves]:
            lanes = tuple(int(count * move.get(n, 1)) for n, count in enumerate(tiling.lanes))
            if math.prod(lanes) <= self.device.max_tile and all(
                self.narrowest[n] <= lanes[n] <= self.widest[n] for n in move
            ):
                scales = (2, 0.5) if not move else {1, math.prod(move.values())}
                for warps in (int(tiling.warps * scale) for scale in scales):
                    if 1 <= warps <= 32:
                        yield tiling._replace(lanes=lanes, warps=warps)
        # A pipeline or fewer programs often pay only together with other warps.
        rewarped = [
            tiling._replace(warps=w) for w in (tiling.warps, tiling.warps * 2, tiling.warps // 2) if 1 <= w <= 32
        ]
        if "shared" in self.modes:
            for programs in (tiling.programs * 2, tiling.programs // 2):
                if self.device.processors <= programs <= 32 * self.device.processors:
                    yield from (other._replace(programs=programs) for other in rewarped)
            if tiling.programs == 4 * self.device.processors:  # Three may fit a processor where four take two waves.
                yield tiling._replace(programs=3 * self.device.processors)
        if self._may_pipeline:
            yield from (other._replace(stages=STAGES if tiling.stages == 1 else 1) for other in rewarped)
        blocked = any(access.vector < access.interior_vector for access in self._profile.accesses)
        if self._switch() and blocked and self.arranged.domain.edge is None:
            yield tiling._replace(unswitch=not tiling.unswitch)


class WindowStructure(Structure):
    """Its unrolled positions and taps fill a thread's registers, so its tiles are small."""

    def _seeds(self, least: list[int], square: list[int]) -> list[Tiling]:
        seeds = [] if len(square) == 1 else super()._seeds(least, square)
        for inner, width, other in itertools.product(square[-1:], WINDOW_WIDTHS, self.free):
            lanes = least.copy()
            lanes[inner] = min(width, self.widest[inner])
            lanes[other] = max(lanes[other], min(WINDOW_TILE * lanes[other] // math.prod(lanes), self.widest[other]))
            seeds.append(Tiling(tuple(lanes), WINDOW_WARPS, 8 * self.device.processors))
        return seeds
