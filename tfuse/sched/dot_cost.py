"""The cost model's part for tensor cores: the time of a profile with dots.

While a program multiplies it also loads, but its other instructions and its stores take turns with the dots. Programs
that share a processor fill each other's gaps, until one of its units is always busy.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tfuse.sched.cost import CONSTANTS, MAX_RESIDENT_PROGRAMS, MAX_THREAD_REGISTERS, Cost, Geometry, dram_bytes
from tfuse.sched.device import VECTOR_BYTES, WARP, Device
from tfuse.sched.dots import GROUP_ROWS, LEAST_DEPTH, SPARE_COLUMNS, SPARE_ROWS, WARP_GROUP, WARP_ROWS
from tfuse.sched.profile import Access, Dot, Names, Profile

REDUCTION_BYTES = 2048  # of shared memory, through which warps may exchange their results
RESERVED_BYTES = 1024  # that the driver takes of it for each program
LONG_STRETCH = 24  # instructions for each element, beyond which no more values are alive at once
MANY_LOADS = 32  # of a thread in one iteration
LINE_BYTES, SECTOR_BYTES = 128, 32


@dataclass(frozen=True)
class DotConstants:
    """Fitted to timings on an H100 by `perf.calibrate`."""

    dot_slowdown: float = 1.0  # over the data sheet's rate
    warp_slowdown: float = 1.59  # of the older instructions, by which each warp multiplies on its own
    step_cycles: float = 33.7  # the least for 16 terms of a sum, however narrow its tile
    shared_rate: float = 100.0  # bytes of operands that a processor reads from shared memory in a cycle
    fed_bytes: float = 57.0  # that it can load in a cycle
    traffic_bytes: float = 63.7  # the same, for the loads and stores of all its programs
    gulped_bytes: float = 22.0  # the same, past the dots, where no pipeline asks for them ahead
    stored_bytes: float = 30.0
    copied_bytes: float = 36.0  # the same, by the copy engine
    line_waste: float = 0.588  # what the bytes of a cache line cost that a row leaves unused
    sector_waste: float = 2.74
    instruction_rate: float = 141.0  # a cycle, of which some fuse a multiply and an add
    scalar_instructions: float = 10.6  # for each access by pointer that moves no whole vector
    operand_instructions: float = 20.6  # for each computed element that a dot needs in shared memory
    byte_instructions: float = 6.25  # for each byte of a warp group's operand, which takes them two at a time
    warp_byte_instructions: float = 1.04  # and of a single warp's, which takes whole words
    exchange_instructions: float = 18.0  # the time that a reduction waits for other threads
    shuffle_instructions: float = 6.0  # for each result of a reduction that a thread has a part of
    across_rows: float = 2.0  # times both, for a reduction over rows
    fetching: float = 8.53e-07  # seconds for a load in a pipeline
    loading: float = 6.32e-07  # and for one that is waited for
    reloading: float = 2.08e-07  # for a column of scales, which the iteration before has brought to L1
    filling: float = 1.25e-06  # to start a pipeline
    waiting: float = 4.77e-08  # for a dot whose result is needed at once
    mixing: float = 2e-07  # in each iteration of a loop whose dots differ in width
    describing: float = 2e-06  # to fetch the copy engine's descriptors
    starting: float = 1.51e-06  # for the whole kernel
    turning: float = 2.76e-07  # between two tiles
    deepening: float = 0.0357  # for each stage beyond three, where operands are decoded or chained
    lingering: float = 0.626  # the share of a last, thin wave that runs with nothing beside it
    unevenness: float = 0.0795  # by which masks slow programs that take the tiles in fixed turns
    piecemeal: float = 0.15  # the mean loss where a thread loads many elements of operands one by one
    warp_piecemeal: float = 0.6  # the same under the older instructions, from half as many on
    gap_filling: float = 1.58  # each further resident program, beside the first
    unit_smoothness: float = 1.79  # of the maximum over a processor's units
    pipeline_smoothness: float = 5.3  # over dots and loads
    dram_smoothness: float = 2.47  # over processors and DRAM
    dram_speedup: float = 1.02
    crowding: float = 0.924  # the share of the allowed registers from which the assembler is short of them
    crowded_share: float = 0.0102  # of the time, for each register beyond that
    base_registers: float = 26.6
    pointer_registers: float = 0.875  # for each access by pointer to an operand
    narrow_registers: float = 0.314  # more, for each that moves no whole vector
    converted_registers: float = 0.588  # for each element that is loaded past the dots, if much is computed from it
    temporary_registers: float = 0.277  # for each element in the longest stretch of arithmetic


DOT_CONSTANTS = DotConstants()


class _Tiles:
    """How the tiles of one program lie in its threads."""

    def __init__(self, work: Profile, geometry: Geometry, device: Device) -> None:
        self.geometry, self.device, self.threads = geometry, device, geometry.warps * WARP
        self.extents: dict[str, float] = dict(geometry.extents)
        self.extents |= {name: self.elements(parts) for name, parts in work.flats}
        self.extents |= dict([SPARE_ROWS, SPARE_COLUMNS])
        for loop, share in work.densities:
            # The tiles on a mask's edges are computed whole. One that leaves less than half has two.
            slope = self.extents[work.dots[0].rows] / self.extents.get(f"{loop.partition('.')[0]}.inner", math.inf)
            edges = max(slope, 1) / (2 if share > 0.4 else 1)
            self.extents[loop] = min(share * self.extents[loop] + edges, self.extents[loop])
        # A chain of dots gives each warp whole rows. The warps that are left over repeat the others' work.
        chained = [self.extents[dot.rows] for dot in work.dots[1:] if not dot.is_loaded[0] and self.in_groups(dot)]
        self.repeats = max(geometry.warps * GROUP_ROWS / WARP_GROUP / min(chained, default=math.inf), 1)
        is_reshaped = any(parts for _, parts in work.flats) and not all(dot.is_loaded[1] for dot in work.dots)
        self.is_alone = len(work.dots) == 1 and geometry.stages > 1 and not is_reshaped
        # So do the older instructions' warps that share rows, with the operand that they compute.
        self.sharing = max([1, *(geometry.warps * WARP_ROWS / self.extents[dot.rows] for dot in work.dots[:1])])
        self.depths = {dot.depth for dot in work.dots if not self.in_groups(dot) and not dot.is_loaded[0]}
        self.depths |= {part for name, parts in work.flats if name in self.depths for part in parts}
        self.rows = {dot.rows for dot in work.dots}
        self.rows |= {part for name, parts in work.flats if name in self.rows for part in parts}

    def elements(self, names: Names) -> float:
        return math.prod(map(self.extents.__getitem__, names))

    def held(self, lanes: Names) -> float:
        """A thread has a few rows of an accumulator, and a quarter of their columns."""
        if len(lanes) == 1 and lanes[0] not in self.rows:
            return max(self.elements(lanes) / 4, 1)
        repeats = self.sharing if self.is_alone and self.depths.intersection(lanes) else self.repeats
        return max(self.elements(lanes) / self.threads * repeats * (4 if self.rows.issuperset(lanes) else 1), 1)

    def in_groups(self, dot: Dot) -> bool:
        has_groups = self.device.architecture // 10 in (9, 10) and self.geometry.warps >= WARP_GROUP
        return has_groups and self.extents[dot.rows] >= GROUP_ROWS

    def cycles(self, dot: Dot, k: DotConstants) -> float:
        """Narrow tiles wait for shared memory, which gives 128 bytes a cycle."""
        rows, columns, depth = (self.extents[lane] for lane in (dot.rows, dot.columns, dot.depth))
        multiplying = 2 * rows * columns * depth / self.device.flops(dot.size) * k.dot_slowdown * self.repeats
        if self.in_groups(dot):
            across = max(self.geometry.warps // WARP_GROUP * GROUP_ROWS // rows, 1)
            reread = rows * across * dot.is_loaded[0] + columns * rows / GROUP_ROWS
        else:
            multiplying *= k.warp_slowdown if self.device.architecture >= 90 else 1
            reread = 2 * math.sqrt(rows * columns * self.geometry.warps)
        return max(multiplying, reread * depth * dot.size / k.shared_rate)

    def put_in_shared(self, dot: Dot) -> float:
        """The elements of its computed operands. Only Hopper's rows are sure to stay in registers."""
        if self.is_alone and not self.in_groups(dot):  # Each warp computes its operands from the loads.
            return 0
        stays = dot.is_loaded[0] or (self.in_groups(dot) and self.device.architecture == 90), dot.is_loaded[1]
        sides = (side for side, is_spared in zip((dot.rows, dot.columns), stays, strict=True) if not is_spared)
        return sum(self.elements((side, dot.depth)) for side in sides)

    def of_a_thread(self, access: Access) -> float:
        return self.elements(tuple(lane for _, lane in access.strides)) / self.threads

    def requested(self, access: Access, k: DotConstants) -> float:
        """Its bytes, and more for rows that fill no whole lines or sectors."""
        size = self.elements(tuple(lane for _, lane in access.strides)) * access.size
        if len(access.strides) < 2 or access.strides[0][0] != 1:
            return size
        (_, lane), (pitch, _) = access.strides[:2]
        run, aligned = self.extents[lane] * access.size, math.gcd(pitch * access.size, LINE_BYTES)
        unused = (max(unit - min(run, aligned), 0) for unit in (LINE_BYTES, SECTOR_BYTES))
        waste = sum(map(operator.mul, unused, (k.line_waste, k.sector_waste)))
        return size * (1 + waste / run * (pitch > self.extents[lane]))

    def is_copied(self, access: Access) -> bool:
        return access.is_box and ("store" if access.is_store else "load") in self.geometry.copied

    def is_staged(self, access: Access) -> bool:
        """Whether a pipeline brings it to shared memory ahead of its use."""
        is_piped = self.geometry.stages > 1 and self.device.pipelines and self.geometry.pipelined in access.loops[-1:]
        return is_piped and not access.is_store and (access.can_be_staged or self.is_copied(access))


def dot_price(work: Profile, geometry: Geometry, device: Device, k: DotConstants = DOT_CONSTANTS) -> Cost:
    tiles = _Tiles(work, geometry, device)
    if not (count := tiles.elements(work.grid)):
        return Cost(0.0, 0.0, 0.0, 0.0)
    registers, shared = _registers(work, tiles, k), _shared_bytes(work, tiles)
    allowed = min(MAX_THREAD_REGISTERS, device.registers // tiles.threads)
    each = math.ceil(count / min(geometry.programs or count, device.processors))  # tiles of the busiest processor
    slots = min(
        MAX_RESIDENT_PROGRAMS,
        device.threads // tiles.threads,
        device.registers // (tiles.threads * math.ceil(min(registers, allowed) / 8) * 8),
        (device.shared_bytes + RESERVED_BYTES) // (shared + RESERVED_BYTES),
        math.ceil(min(geometry.programs or count, count) / device.processors),
    )
    slots = max(int(slots), 1)
    busiest, alone = _tile_seconds(work, tiles, k)

    def together(count: int) -> float:
        return busiest + (alone - busiest) / (1 + k.gap_filling * (count - 1))

    last = each % slots
    working = each * together(slots) + (last and k.lingering * last * (together(last) - together(slots)))
    is_decoded = any(access.is_decoded for access in work.accesses)
    is_chained = not all(all(dot.is_loaded) for dot in work.dots[1:])
    working *= 1 + k.deepening * (is_decoded or is_chained) * max(geometry.stages - 3, 0)
    rounds = math.ceil(geometry.programs / device.processors / slots)
    working += k.filling * geometry.flatten * rounds + k.describing * bool(geometry.copied)
    working *= 1 + k.unevenness * bool(geometry.programs and work.densities)
    singles, in_groups = _single_loads(work, tiles), all(map(tiles.in_groups, work.dots))
    working *= 1 + (
        k.piecemeal * (singles > MANY_LOADS) if in_groups else k.warp_piecemeal * (2 * singles > MANY_LOADS)
    )
    working *= 1 + k.crowded_share * max(registers - allowed * k.crowding, 0)

    left, abreast = float(slots * device.processors), {}
    for name in reversed(work.grid):
        abreast[name] = max(min(left, tiles.extents[name]), 1)
        left /= abreast[name]
    running = min(slots * device.processors / count, 1)
    moved, _ = dram_bytes(work, geometry, running, device, CONSTANTS, defaultdict(float), abreast)
    seconds = smoothly(k.dram_smoothness, working, moved / (device.bandwidth * k.dram_speedup))
    return Cost(
        seconds + k.starting,
        seconds,
        moved,
        registers,
        min(allowed, device.registers // (tiles.threads * slots) // 8 * 8) if singles > MANY_LOADS else allowed,
        singles > MANY_LOADS,  # Or the assembler saves registers, and waits for a few loads at a time.
        shared + REDUCTION_BYTES * bool(work.reductions),
    )


def _single_loads(work: Profile, tiles: _Tiles) -> float:
    """The elements of operands that a thread loads one by one in an iteration."""
    operands = (own for own in work.accesses if own.is_operand and own.loops and not tiles.is_copied(own))
    return sum(work.accesses[own] * tiles.of_a_thread(own) for own in operands if own.vector * own.size < 4)


def smoothly(power: float, *limits: float) -> float:
    """A maximum that is a little more where the limits are close."""
    return float(sum(limit**power for limit in limits) ** (1 / power))


def _tile_seconds(work: Profile, tiles: _Tiles, k: DotConstants) -> tuple[float, float]:
    """What one tile takes of a processor's busiest unit, and of one that it has to itself."""
    geometry, clock = tiles.geometry, tiles.device.clock
    # Of one iteration of each set of loops: cycles, and then seconds.
    multiplying, feeding, moving, waiting, latency, unhidden = (defaultdict[Names, float](float) for _ in range(6))
    for dot in work.dots:
        multiplying[dot.loops] += tiles.cycles(dot, k)
        waiting[dot.loops] += k.waiting * (not (dot.accumulates and all(dot.is_loaded)))
        steps = tiles.extents[dot.depth] / LEAST_DEPTH * tiles.in_groups(dot)
        waiting[dot.loops] += max(steps * k.step_cycles - tiles.cycles(dot, k), 0) / clock
    for loops in work.loop_nests[1:]:
        sums = {tiles.extents[dot.columns] for dot in work.dots if dot.loops == loops and all(dot.is_loaded)}
        waiting[loops] += k.mixing * (len(sums) > 1)
    traffic = 0.0
    for access, count in work.accesses.items():
        size, loops = count * tiles.requested(access, k), access.loops
        traffic += tiles.elements(loops) * size
        if access.is_store:
            moving[loops] += size / (k.copied_bytes if tiles.is_copied(access) else k.stored_bytes)
        elif tiles.is_staged(access):
            feeding[loops] += size / k.fed_bytes
            latency[loops] = k.fetching / (geometry.stages - 1)
        else:
            moving[loops] += size / (k.fed_bytes if access.is_operand else k.gulped_bytes)
            is_a_column = len(access.strides) == 1 and access.strides[0][0] > 1 and bool(loops)
            unhidden[loops] = max(unhidden[loops], k.reloading if is_a_column else k.loading * (not access.cached))
    instructions = _instructions(work, tiles, k)
    alone, dots, issued = k.turning * (not geometry.flatten), 0.0, 0.0
    for loops in work.loop_nests:
        trips, issuing = tiles.elements(loops), instructions[loops] * tiles.threads / k.instruction_rate / clock
        piped = smoothly(k.pipeline_smoothness, multiplying[loops] / clock, feeding[loops] / clock, latency[loops])
        in_turn = issuing + moving[loops] / clock
        alone += trips * (piped + in_turn + waiting[loops] + unhidden[loops])
        if loops[-1:] == (geometry.pipelined,) and not geometry.flatten:
            alone += tiles.elements(loops[:-1]) * k.filling
        dots, issued = dots + trips * multiplying[loops] / clock, issued + trips * issuing
    computing = smoothly(k.unit_smoothness, dots, issued)
    return min(smoothly(k.pipeline_smoothness, computing, traffic / k.traffic_bytes / clock), alone), alone


def _instructions(work: Profile, tiles: _Tiles, k: DotConstants) -> dict[Names, float]:
    """Of a thread, in one iteration of each set of loops."""
    counts = dict.fromkeys(work.loop_nests, 0.0)
    for lanes, loops, count in work.work:
        counts[loops] += count * tiles.held(lanes)
    for dot in work.dots:
        counts[dot.loops] += k.operand_instructions * tiles.put_in_shared(dot) / tiles.threads
    outer = {part for _, parts in work.flats for part in parts[:-1]}
    for (over, kept, loops, _), count in work.reductions.items():
        # A thread has all of an outer part of the columns. Rows also lie in several warps.
        exchanges = k.across_rows if tiles.rows.intersection(over) else not outer.issuperset(over)
        shuffles = (k.exchange_instructions + tiles.held(kept) * k.shuffle_instructions) * exchanges
        counts[loops] += count * (tiles.held(over + kept) + shuffles)
    for access, count in work.accesses.items():
        if not tiles.is_copied(access) and access.vector * access.size < VECTOR_BYTES:
            counts[access.loops] += count * k.scalar_instructions * max(tiles.of_a_thread(access) / access.vector, 1)
        if access.is_decoded:
            each = k.byte_instructions if tiles.in_groups(work.dots[0]) else k.warp_byte_instructions
            counts[access.loops] += count * each * tiles.of_a_thread(access)
    return counts


def _registers(work: Profile, tiles: _Tiles, k: DotConstants) -> float:
    def words(lanes: Names) -> float:
        """A row is mostly loaded as it is needed."""
        held = tiles.held(lanes)
        return held if len(lanes) > 1 else min(held, 8)

    total = k.base_registers + max(sum(count * words(lanes) for lanes, count in own.live) for own in work.phases)
    busy = (min(count / LONG_STRETCH, 1) * words(lanes) for lanes, _, count in work.work if len(lanes) > 1)
    total += k.temporary_registers * max(busy, default=0)
    for access, count in work.accesses.items():
        own, is_narrow = count * tiles.of_a_thread(access), access.vector * access.size < VECTOR_BYTES
        if not tiles.is_copied(access):
            each = k.pointer_registers * (access.is_operand and bool(access.loops)) + k.narrow_registers * is_narrow
            total += each * own / access.vector
    return total + k.converted_registers * sum(_converted(work, tiles))


def _converted(work: Profile, tiles: _Tiles) -> Iterator[float]:
    """Triton computes from a load in memory's layout, and then takes about so many results to the dot's."""
    for access, count in work.accesses.items():
        if not (access.is_store or access.is_operand or access.loops):
            longest = max((n for lanes, loops, n in work.work if len(lanes) > 1 and not loops), default=0)
            yield count * tiles.of_a_thread(access) * min(longest / LONG_STRETCH, 1)


def _shared_bytes(work: Profile, tiles: _Tiles) -> float:
    """Operands pass through it. Results change their layout there, in the same room unless the pipeline goes on."""
    geometry, operands, converted, copied = tiles.geometry, 0.0, 0.0, 0.0
    in_groups = all(map(tiles.in_groups, work.dots))  # They read a stage while the next one is issued.
    for access, count in work.accesses.items():
        size = tiles.elements(tuple(lane for _, lane in access.strides)) * access.size
        if tiles.is_staged(access):
            operands += count * size * (geometry.stages - (not (access.is_raw and in_groups)))
        elif access.is_operand:
            operands += count * size
        elif tiles.is_copied(access):
            copied = max(copied, size)
        elif len(access.strides) > 1:
            converted = max(converted, size if access.size > 2 else min(size, tiles.threads * 128))
    operands += sum(tiles.put_in_shared(dot) * dot.size for dot in work.dots)
    is_apart = geometry.flatten or any(access.is_store and access.loops for access in work.accesses)
    return operands + converted + copied if is_apart else max(operands, converted + copied)
