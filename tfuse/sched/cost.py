"""The cost model: the time of a profile at given extents, on a device.

A kernel takes as long as its busiest resource (DRAM, L2, L1, instruction issue), or as its
programs take to run one after another in the slots that registers leave them. A smooth maximum
joins these, because two resources that are both nearly saturated slow each other.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tfuse.graph.extents import hint
from tfuse.sched.device import VECTOR_BYTES, WARP, Device
from tfuse.sched.nest import Nest
from tfuse.sched.profile import Access, Names, Profile, Reduction

SECTOR, LINE = 32, 128  # bytes
MAX_THREAD_REGISTERS, MAX_RESIDENT_PROGRAMS = 255, 32
KEPT_SHARE = 0.6  # of L2, up to which what is read again is still there
# With this much room for their loads, 402 unpipelined loops ran 8% faster on an H100, and a tenth of them 40%.
BATCHING_MARGIN, LEAST_BATCHING_REGISTERS = 1.2, 40
FEW_LOADS = 16  # of single elements. The assembler issues more of them together only if it has an allowance.


@dataclass(frozen=True)
class Constants:
    """What the data sheet does not give. Fitted together to timings of 4,700 schedules on an H100, unless marked.

    They describe the model and not the hardware: each also absorbs what the others leave out.
    """

    smoothness: float = 3.66  # the exponent of the smooth maximum
    ramp: float = 0.509  # of one program's time: the last ones run on a nearly empty GPU
    ending: float = 0.117  # of the work outside a program's loops
    drift: float = 0.622  # the share of a last wave that hides in the one before
    pipeline_loss: float = 0.0205
    crowding: float = 0.089  # the mean loss at 128 registers, to layouts that Triton converts between

    # Seconds
    dram_latency: float = 6e-07  # not fitted: a lower one fits as well, and leaves too few bytes in flight
    l2_latency: float = 9.25e-08
    barrier_latency: float = 2.09e-08
    barrier_warps: float = 0.156  # how much longer a barrier takes for each warp
    program_latency: float = 2.96e-07  # to start a program and drain its stores
    program_interval: float = 4.3e-10  # between the starts of two programs
    pipeline_overlap: float = 0.648  # latencies hidden by each further stage
    pipeline_barriers: float = 0.468

    # Memory
    dram_speedup: float = 1.1  # makes up for what the smooth maximum adds to a plain copy
    short_load: float = 17.9  # bytes of DRAM time that each contiguous run wastes
    short_store: float = 6.81
    ragged_store: float = 48.0  # not fitted: more for a run that leaves a sector partly written
    partial_factor: float = 1.06  # the DRAM time of a partial result, over that of other data
    l2_speedup: float = 19.5  # over DRAM
    l2_usable: float = 0.45  # not fitted: each half of the cache holds its own copy
    l2_kept: float = 0.39  # between two sweeps
    l2_kept_pipelined: float = 0.0772  # asynchronous copies ignore the eviction policy
    atomic_factor: float = 3.0  # not fitted
    program_bandwidth: float = 242e9  # the rate at which transfers add to one program's time
    processor_bytes: float = 64.0  # not fitted: what one processor can take from L2 in a cycle
    l1_rate: float = 0.948  # lines a cycle and processor
    scattered_lines: float = 0.053  # for each element of an access that is not coalesced
    scattered_sectors: float = 0.241
    gapped_lines: float = 1.74
    skipping_lines: float = 0.0273
    shuffle_lines: float = 2.52
    exchange_lines: float = 0.446
    passing_lines: float = 37.6
    transposing_lines: float = 9.43
    relayout_lines: float = 0.341

    # Instructions
    issue_rate: float = 160.0  # not fitted: 128 a cycle and processor, of which a quarter fuse a multiply and an add
    thread_cycles: float = 1.04  # between two instructions of one thread
    access_instructions: float = 2.96
    scalar_instructions: float = 13.1
    masked_instructions: float = 0.301
    uniform_instructions: float = 0.1  # for a load that is the same across lanes
    relayout_instructions: float = 0.246
    pipeline_instructions: float = 0.451
    shuffle_instructions: float = 2.0  # not fitted
    exchange_instructions: float = 3.0  # to pass one value between warps
    exchange_warps: float = 0.227  # more for each warp
    passing_instructions: float = 162.0
    scan_instructions: float = 3.58
    spill_instructions: float = 111.0  # not fitted: the timings hold few schedules that spill
    program_instructions: float = 3.67
    loop_instructions: float = 13.2

    # Registers of a thread, fitted to the assembler's counts
    base_registers: float = 15.6
    register_factor: float = 0.846  # for each live word
    scalar_registers: float = 0.885  # for each element that is loaded or stored on its own
    transposed_registers: float = 0.9  # not fitted: beside a reduction, Triton holds such a tile in both layouts


CONSTANTS = Constants()


class Geometry(NamedTuple):
    """The numbers that a profile leaves open."""

    extents: Mapping[str, int]
    warps: int
    stages: int = 1
    interior: float = 0.0  # the fraction of tiles that run without tail guards
    # Only dots have these.
    pipelined: str | None = None  # the loop
    copied: frozenset[str] = frozenset()
    programs: int = 0
    flatten: bool = False


class Cost(NamedTuple):
    seconds: float  # without the launch
    busy_seconds: float  # of its busiest resource: what it adds to a launch that other work fills
    bytes: float  # to and from DRAM
    registers: float  # of a thread
    allowance: int = 0  # the most registers that would cost no occupancy
    batched: bool = False  # whether the assembler should be told of that
    shared: float = 0.0  # bytes of shared memory that a program may need. Only the compiler knows for sure.


def geometry_of(nest: Nest) -> Geometry:
    leaves = nest.schedule.leaves
    extents = {leaf.axis.name: hint(leaf.axis.extent) for leaf in leaves}
    switch = nest.schedule.unswitched
    return Geometry(
        extents,
        nest.schedule.warp_count,
        max((leaf.stages for leaf in leaves), default=1),
        interior_fraction(extents[switch]) if switch else 0.0,
        next((leaf.axis.name for leaf in leaves if leaf.stages > 1), None),
        nest.schedule.copied,
        nest.schedule.programs,
        nest.schedule.flatten,
    )


def interior_fraction(tiles: int) -> float:
    return 1 - 1 / max(tiles, 1)


class _Layout:
    """How Triton deals a tile's elements to threads: vectors along the innermost lanes, then outwards."""

    def __init__(self, work: Profile, geometry: Geometry) -> None:
        self.threads = geometry.warps * WARP
        extents = geometry.extents
        longest = [max(lanes, key=extents.__getitem__) for lanes in work.dimensions]
        self.elements = math.prod(extents[lane] for lane in longest)
        self.innermost = next((lane for lane in longest if extents[lane] > 1), "")
        along = [a for a in work.accesses if (1, self.innermost) in a.strides]
        widest = max((a.interior_vector if geometry.interior else a.vector for a in along), default=1)
        self.vector = min(widest, max(self.elements // self.threads, 1), extents.get(self.innermost, 1))
        self._held: dict[Names, int] = {}
        self.own: dict[str, int] = {}
        self.in_warp: dict[str, int] = {}
        self.across_warps: dict[str, int] = {}
        left, left_in_warp = self.threads, WARP
        for lanes, main in zip(work.dimensions, longest, strict=True):
            for lane in lanes:
                spread = min(left, max(extents[lane] // self.vector, 1) if main == self.innermost else extents[lane])
                self.own[lane], self.in_warp[lane] = extents[lane] // spread, min(spread, left_in_warp)
                self.across_warps[lane] = spread // self.in_warp[lane]
            left //= self.in_warp[main] * self.across_warps[main]
            left_in_warp //= self.in_warp[main]

    def held(self, lanes: Names) -> int:
        """The elements that one thread has of a value with these lanes."""
        if lanes not in self._held:
            self._held[lanes] = math.prod(map(self.own.__getitem__, lanes))
        return self._held[lanes]


def price(work: Profile, geometry: Geometry, device: Device, k: Constants = CONSTANTS) -> Cost:
    extents = geometry.extents
    programs = math.prod(extents[axis] for axis in work.grid)
    if programs == 0:
        return Cost(0.0, 0.0, 0.0, 0.0)
    layout = _Layout(work, geometry)
    trips = {loops: math.prod(map(extents.__getitem__, loops)) for loops in work.loop_nests}

    # Of one program, by the loops around them: a thread's instructions, and the lines that pass through L1.
    instructions, lines = dict.fromkeys(trips, 0.0), dict.fromkeys(trips, 0.0)
    barriers = l2_bytes = staged = scalar_words = single_loads = transposed = 0.0
    for lanes, loops, count in work.work:
        instructions[loops] += count * layout.held(lanes)
    for reduction, count in work.reductions.items():
        joined = _joining(reduction, geometry, layout, k)
        instructions[reduction.loops] += count * joined.instructions
        lines[reduction.loops] += count * joined.lines
        barriers += count * joined.barriers * trips[reduction.loops]
    waste: dict[Access, float] = {}
    for access, count in work.accesses.items():
        moved = _traffic(access, work, geometry, layout, k)
        instructions[access.loops] += count * moved.instructions
        lines[access.loops] += count * moved.lines
        barriers += count * moved.barriers * trips[access.loops]
        l2_bytes += count * moved.l2_bytes * trips[access.loops]
        staged += count * moved.staged
        single_loads += count * moved.scalar_words * (not access.is_store and not access.cached)
        transposed = max(transposed, moved.transposed)
        scalar_words, waste[access] = max(scalar_words, moved.scalar_words), moved.waste
    issued, passed = (sum(count * trips[loops] for loops, count in own.items()) for own in (instructions, lines))

    stages = geometry.stages if staged and device.pipelines else 1
    looping = max(trips.values()) > 1
    live = max((sum(words * layout.held(lanes) for lanes, words in phase.live) for phase in work.phases), default=0)
    registers = k.base_registers + k.register_factor * live + k.scalar_registers * scalar_words
    registers += k.transposed_registers * transposed * bool(work.reductions)
    allowed = min(MAX_THREAD_REGISTERS, device.registers // layout.threads)
    if registers > allowed:
        spilled = (registers - allowed) * max(trips.values())
        issued += spilled * k.spill_instructions
        l2_bytes += spilled * 8 * layout.threads
    pipeline = staged * (stages - 1)
    # Unless it is given an allowance, the assembler saves registers by issuing loads one after another,
    # if they are in a loop or only feed a fold.
    batched = stages == 1 and (looping or work.only_folds)
    used = min(max(registers * BATCHING_MARGIN, LEAST_BATCHING_REGISTERS) if batched else registers, allowed)
    slots = min(
        MAX_RESIDENT_PROGRAMS,
        device.threads // layout.threads,
        device.registers // (layout.threads * math.ceil(used / 8) * 8),
        device.shared_bytes // (pipeline + 1024),
        math.ceil(programs / device.processors),
    )
    slots = max(int(slots), 1)
    resident = slots * device.processors

    dram, wasted = dram_bytes(work, geometry, min(resident / programs, 1), device, k, waste)
    waiting = k.program_latency + barriers * k.barrier_latency * (1 + k.barrier_warps * geometry.warps)
    for phase, count in work.phases.items():
        latency = count * phase.waits * (k.dram_latency if phase.streams else k.l2_latency)
        waiting += latency * (1 + (trips[phase.loops] - 1) / (1 + k.pipeline_overlap * (stages - 1)))
    iterations = sum(count + 2 * (geometry.stages - 1) for loops, count in trips.items() if loops)
    issued += k.program_instructions + k.loop_instructions * iterations
    per_instruction, per_line = layout.threads / (k.issue_rate * device.clock), 1 / (k.l1_rate * device.clock)
    computing = max(issued * per_instruction, issued * k.thread_cycles / device.clock)
    transfer = l2_bytes / k.program_bandwidth
    alone = waiting + (max(computing, transfer) if stages > 1 else computing + transfer)
    # What each program takes of the whole GPU, and of its own processor.
    dram_time = wasted / programs / (device.bandwidth * k.dram_speedup)
    l2_time = l2_bytes / (device.bandwidth * k.l2_speedup)
    local = l2_bytes / (k.processor_bytes * device.clock), passed * per_line, issued * per_instruction

    def wave(count: int) -> float:
        each = math.ceil(count / device.processors)
        limits = count * dram_time, count * l2_time, count * k.program_interval, alone, *(each * t for t in local)
        return float(sum(limit**k.smoothness for limit in limits) ** (1 / k.smoothness))

    full, rest = divmod(programs, resident)
    seconds = full * wave(resident) if full else 0.0
    if rest:  # Programs drift apart, so a last, thin wave partly overlaps the one before.
        drift = k.drift if full else 0.0
        seconds += drift * seconds / max(full, 1) * rest / resident + (1 - drift) * wave(rest)
    # The last programs run on a nearly empty GPU. If they looped, they all finish their folds while memory idles.
    seconds += k.ramp * min(alone, k.dram_latency * 8)
    seconds += k.ending * looping * slots * (instructions[()] * per_instruction + lines[()] * per_line)
    seconds *= 1 + k.crowding * (min(registers, allowed) / 128) ** 2 + k.pipeline_loss * (stages > 1)
    seconds *= 1 if looping else max(registers / allowed, 1)  # No loop hides the wait for what is spilled.
    busy = programs * max(dram_time, l2_time, local[2] / device.processors, alone / resident)
    allowance = min(allowed, device.registers // (slots * layout.threads) // 8 * 8)
    # If all programs loop at once, a few registers more than were expected would start a second wave.
    is_tight = looping and slots > 1 and programs <= resident and registers * BATCHING_MARGIN > allowance
    shared = pipeline + _scratch(work, geometry, layout, pipeline)
    return Cost(seconds, busy, dram, registers, allowance, batched or is_tight or single_loads > FEW_LOADS, shared)


def _scratch(work: Profile, geometry: Geometry, layout: _Layout, pipeline: float) -> int:
    """The shared memory that changes of layout, reductions and scans take turns in: at most one tile of a value.

    Which value Triton converts, and whether in pieces, cannot be told. It needs next to none for a single row that
    every access moves in the same vectors.
    """
    is_row = layout.elements == geometry.extents.get(layout.innermost, 1)
    along = (a for a in work.accesses if any(lane == layout.innermost for _, lane in a.strides))
    is_plain = all((1, layout.innermost) in a.strides and a.vector >= layout.vector for a in along)
    if is_row and is_plain and not pipeline and not any(reduction.is_scan for reduction in work.reductions):
        return 0
    return max([4 * layout.elements, *(8 * math.prod(map(geometry.extents.__getitem__, own)) for own in work.doubles)])


class _Joining(NamedTuple):
    """Of one execution of a reduction or a scan by one program."""

    instructions: float  # a thread
    barriers: float
    lines: float  # Shuffles and shared memory take their turns in L1.


def _joining(reduction: Reduction, geometry: Geometry, layout: _Layout, k: Constants) -> _Joining:
    over, kept, _, is_scan = reduction
    rounds = math.log2(math.prod(layout.in_warp[lane] for lane in over))
    warps = math.prod(layout.across_warps[lane] for lane in over)
    crosses = warps > 1
    # A scan exchanges once for each run of elements that a thread holds, and reads every warp's share.
    runs = max(layout.held(over) // (layout.vector if layout.innermost in over else 1), 1)
    exchanges = layout.held(kept) * (runs if is_scan else 1)
    between = k.scan_instructions * warps if is_scan else k.exchange_instructions + k.exchange_warps * warps
    steps = rounds * k.shuffle_instructions + crosses * between
    # Every warp's partial results pass through shared memory, and are dealt out again to be joined.
    passed = crosses * warps * math.prod(geometry.extents[lane] for lane in kept) / layout.threads
    instructions = layout.held(over + kept) * (1 + is_scan) + exchanges * steps + passed * k.passing_instructions
    lines = exchanges * (rounds * k.shuffle_lines + crosses * k.exchange_lines) + passed * k.passing_lines
    return _Joining(instructions, crosses + rounds / 10, lines * geometry.warps)


class _Traffic(NamedTuple):
    """Of one execution of an access by one program."""

    instructions: float  # a thread
    barriers: float
    lines: float
    l2_bytes: float
    staged: float  # bytes of shared memory for each stage of a pipeline
    scalar_words: float  # elements that a thread moves one by one, each with an address or a mask of its own
    transposed: float  # elements of a thread that go to other threads
    waste: float  # the time that it loses, over that of a dense stream


def _traffic(access: Access, work: Profile, geometry: Geometry, layout: _Layout, k: Constants) -> _Traffic:
    size = access.size
    strides = [(step, geometry.extents[lane], lane) for step, lane in access.strides if geometry.extents[lane] > 1]
    elements = distinct = 1
    run = dense = 1  # the longest stretch of memory with no gap of a sector, and the elements used in it
    for step, extent, _ in strides:
        elements *= extent
        distinct *= extent if step else 1
        if step and (step - run) * size < SECTOR:
            run, dense = step * (extent - 1) + run, dense * extent
    run_bytes, runs = run * size, distinct / dense
    aligned = access.interior_vector * size >= VECTOR_BYTES or run == 1
    sectors = runs * (math.ceil(run_bytes / SECTOR) + (0 if aligned else 0.5))

    each = max(elements // layout.threads, 1)
    unit = next((lane for step, _, lane in strides if step == 1), None)
    limit = min(geometry.extents[unit], each) if unit else 1
    widths = min(access.interior_vector, limit), min(access.vector, limit)
    requests = each * (geometry.interior / widths[0] + (1 - geometry.interior) / widths[1])
    lines = max(requests * min(geometry.warps, max(elements // WARP, 1)), runs * math.ceil(run_bytes / LINE))
    # Triton runs threads along the contiguous lanes. Where there are none it takes the innermost, however far apart.
    threaded = unit or next((lane for lane in reversed(work.lanes) if any(lane == own for _, _, own in strides)), None)
    if unit is None and len(strides) > 1 and threaded != strides[0][2] and elements > layout.threads:
        lines = max(lines, elements * k.scattered_lines)
        sectors = max(sectors, elements * k.scattered_sectors)
    # After a short contiguous lane they go on along the innermost other one, even if a third would continue the run.
    onward = [lane for lane in reversed(work.lanes) if lane != unit and any(lane == own for _, _, own in strides)]
    if (
        access.is_store
        and unit
        and onward
        and onward[0] != strides[1][2]
        and geometry.extents[unit] * size < VECTOR_BYTES
    ):
        lines, sectors = (max(own, elements / geometry.extents[unit]) for own in (lines, sectors))
    uniform = distinct == 1 < elements
    masked = access.masked * (1 - geometry.interior) * k.masked_instructions
    single = k.scalar_instructions if requests == each else k.access_instructions
    instructions = requests * (k.uniform_instructions if uniform else single + masked)
    # A narrower load keeps the tile's layout, and so skips over memory. Anything else passes through shared memory.
    narrow = widths[not geometry.interior] < layout.vector and elements > layout.threads and not uniform
    if narrow and unit == layout.innermost and not access.is_store:
        lines *= 1 + k.skipping_lines * layout.vector * size / VECTOR_BYTES
    relayout = elements > layout.threads and not uniform and (threaded != layout.innermost or narrow & access.is_store)
    if relayout:
        instructions += each * k.relayout_instructions
        lines += elements * (k.relayout_lines * size + k.transposing_lines * (threaded != layout.innermost)) / LINE
    barriers: float = 2 * relayout + (access.is_store and 1 < elements <= layout.threads < layout.elements)
    pipelined = geometry.stages > 1 and access.loops and access.can_be_staged
    if pipelined:
        instructions += requests * k.pipeline_instructions
        barriers += k.pipeline_barriers
    l2_bytes = 0 if access.cached else sectors * SECTOR * access.share * (k.atomic_factor if access.is_atomic else 1)
    if access.is_store and dense < run:  # Each instruction fills only parts of its sectors.
        lines += sectors * k.gapped_lines
    scalar_words = each * (requests == each) * (not uniform)
    waste = (k.short_store if access.is_store else k.short_load) / max(run_bytes, SECTOR)
    if access.is_store:
        is_ragged = run_bytes < SECTOR or not aligned or any(n > run and n * size % SECTOR for n, _, _ in strides)
    else:
        is_ragged = run_bytes < SECTOR and elements == layout.elements
    if is_ragged and run > 1 and not work.dots:
        waste += (k.ragged_store if access.is_store else k.short_load) / run_bytes
    transposed = each if relayout and threaded != layout.innermost else 0
    staged = elements * size if pipelined else 0
    return _Traffic(instructions, barriers, lines, l2_bytes, staged, scalar_words, transposed, waste)


def dram_bytes(
    work: Profile,
    geometry: Geometry,
    running: float,
    device: Device,
    k: Constants,
    waste: dict[Access, float],
    abreast: Mapping[str, float] = {},
) -> tuple[float, float]:
    """The bytes that DRAM moves, and how many a dense stream would move in that time.

    Along each leaf of the grid, the programs that are `abreast` read the same data at the same time.
    """
    extents, capacity = geometry.extents, device.l2_bytes * k.l2_usable

    def passes(leaves: tuple[tuple[str, bool], ...], between: float) -> float:
        """Along a leaf that its address ignores, a load reads the same again, `between` bytes later."""
        count = 1.0
        for name, varies in leaves:
            if varies:
                between /= extents[name] or 1
            elif between > KEPT_SHARE * capacity:
                count *= 1 + (extents[name] / abreast.get(name, 1) - 1) * min(between / capacity - KEPT_SHARE, 1.0)
        return count

    # Sweeps alternate in direction, so as much as the cache holds is always found there.
    in_flight = running * sum((s.bytes or 0) * count for s, count in work.streams.items() if len(s.sweeps) > 1)
    kept = device.l2_bytes * (k.l2_kept if geometry.stages == 1 else k.l2_kept_pipelined)
    missed_by_sweeps = max(1 - kept / max(in_flight, 1), 0)
    total = wasted = 0.0
    for (distinct, is_partial, accesses, sweeps), count in work.streams.items():
        if distinct is None:
            leaves = ((*work.grid, *own.loops, *(lane for _, lane in own.strides)) for own in accesses)
            moved = count * accesses[0].size * float(sum(math.prod(map(extents.__getitem__, own)) for own in leaves))
            requested = 0.0
        else:
            stays = distinct <= KEPT_SHARE * capacity
            first, *again = [1.0 if stays else max([passes(load, distinct) for load in own]) for own in sweeps] or [1.0]
            moved = count * distinct * (first + sum(again) * missed_by_sweeps)
            # Short runs waste requests, also where they find their data in L2.
            requested = count * distinct * (first + sum(again)) * min(map(waste.__getitem__, accesses))
        total += moved
        wasted += (moved + requested) * (k.partial_factor if is_partial else 1)
    return total, wasted
