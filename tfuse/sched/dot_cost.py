"""The cost model's part for tensor cores: the time of a profile with dots, and that of a library's product.

A processor works on about one tile at a time. While it multiplies it also loads, but its other instructions and its
stores take turns with the dots.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from tfuse.sched.cost import CONSTANTS, MAX_RESIDENT_PROGRAMS, MAX_THREAD_REGISTERS, Cost, Geometry, dram_bytes
from tfuse.sched.device import VECTOR_BYTES, WARP, Device
from tfuse.sched.dots import GROUP_ROWS, SPARE_COLUMNS, SPARE_ROWS, WARP_GROUP
from tfuse.sched.profile import Access, Dot, Names, Profile

REDUCTION_BYTES = 2048  # of shared memory, through which warps exchange their results


@dataclass(frozen=True)
class DotConstants:
    """Fitted to 42 timings of hand-written Triton products on an H100 (9% rms) and 4 of cuBLAS, unless marked."""

    dot_slowdown: float = 0.987  # over the data sheet's rate
    warp_slowdown: float = 1.6  # not fitted: of the older instructions, by which each warp multiplies on its own
    fed_bytes: float = 62.8  # that a processor can load in a cycle
    stored_bytes: float = 24.2
    instruction_rate: float = 165.0  # a cycle, of which some fuse a multiply and an add
    stalling_warps: float = 2.22  # with this many resident, a processor issues at half that rate
    dram_speedup: float = 1.1  # not fitted: makes up for what the smooth maximum adds
    copy_instructions: float = 2.21  # for each vector that a thread moves by pointer
    scalar_instructions: float = 6.0  # not fitted: for each narrower access
    exchange_instructions: float = 97.2  # the time that a reduction waits for other threads
    shuffle_instructions: float = 6.0  # not fitted: for each result of a reduction that a thread has a part of
    filling: float = 1.31e-06  # seconds to start a pipeline
    waiting: float = 1.04e-08  # for a dot whose result is needed at once
    describing: float = 1.0e-6  # not fitted: to make a program's descriptors
    base_registers: float = 26.0
    pointer_registers: float = 2.0  # for each vector that a thread loads by pointer

    # Of cuBLAS
    library_share: float = 0.895  # of the data sheet's rate
    library_loading: float = 0.15  # the share of those bytes' time that its arithmetic does not hide
    library_storing: float = 0.55
    library_streaming: float = 1.08  # not fitted, nor are the next two
    library_misaligned: float = 2.7
    library_latency: float = 1.0e-6


DOT_CONSTANTS = DotConstants()


def library_seconds(
    flops: float, loaded: float, stored: float, factor_bytes: int, is_aligned: bool, device: Device
) -> float:
    """Launch included."""
    k, loading, storing = DOT_CONSTANTS, loaded / device.bandwidth, stored / device.bandwidth
    computing = flops / (device.flops(factor_bytes) * device.processors * device.clock * k.library_share)
    computing *= 1 if is_aligned or not factor_bytes else k.library_misaligned
    computing += k.library_loading * loading + k.library_storing * storing
    busy = max(computing, k.library_streaming * (loading + storing))
    return busy + k.library_latency + device.launch_seconds


class _Tiles:
    """How the tiles of one program lie in its threads."""

    def __init__(self, work: Profile, geometry: Geometry, device: Device) -> None:
        self.geometry, self.device, self.threads = geometry, device, geometry.warps * WARP
        self.extents: dict[str, float] = dict(geometry.extents)
        self.extents |= {name: self.elements(parts) for name, parts in work.flats}
        self.extents |= dict([SPARE_ROWS, SPARE_COLUMNS])
        # A tile on the edge of a mask is computed whole.
        self.extents |= {name: min(share * (n := self.extents[name]) + 1, n) for name, share in work.densities}
        self.rows = {dot.rows for dot in work.dots}
        self.rows |= {part for name, parts in work.flats if name in self.rows for part in parts}

    def elements(self, names: Names) -> float:
        return math.prod(map(self.extents.__getitem__, names))

    def held(self, lanes: Names) -> float:
        """A thread has a few rows of an accumulator, and a quarter of their columns."""
        if len(lanes) == 1 and lanes[0] not in self.rows:
            return max(self.elements(lanes) / 4, 1)
        return max(self.elements(lanes) / self.threads * (4 if self.rows.issuperset(lanes) else 1), 1)

    def in_groups(self, dot: Dot) -> bool:
        has_groups = self.device.architecture // 10 in (9, 10) and self.geometry.warps >= WARP_GROUP
        return has_groups and self.extents[dot.rows] >= GROUP_ROWS

    def cycles(self, dot: Dot, k: DotConstants) -> float:
        """Narrow tiles wait for shared memory, which gives 128 bytes a cycle."""
        rows, columns, depth = (self.extents[lane] for lane in (dot.rows, dot.columns, dot.depth))
        multiplying = 2 * rows * columns * depth / self.device.flops(dot.size) * k.dot_slowdown
        if self.in_groups(dot):
            across = max(self.geometry.warps // WARP_GROUP * GROUP_ROWS // rows, 1)
            reread = rows * across * dot.is_loaded[0] + columns * rows / GROUP_ROWS
        else:
            multiplying *= k.warp_slowdown if self.device.architecture >= 90 else 1
            reread = 2 * math.sqrt(rows * columns * self.geometry.warps)
        return max(multiplying, reread * depth * dot.size / 128)

    def is_copied(self, access: Access) -> bool:
        return access.is_box and ("store" if access.is_store else "load") in self.geometry.copied

    def is_staged(self, access: Access) -> bool:
        """Whether a pipeline brings it to shared memory ahead of its use."""
        is_piped = self.geometry.stages > 1 and self.device.pipelines and self.geometry.pipelined in access.loops[-1:]
        return is_piped and not access.is_store and (access.vector * access.size >= 4 or self.is_copied(access))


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
        device.shared_bytes // (shared + 1024),
        math.ceil(min(geometry.programs or count, count) / device.processors),
    )
    slots = max(int(slots), 1)
    working = each * _tile_seconds(work, tiles, slots, k)
    working += k.filling * geometry.flatten + k.describing * bool(geometry.copied) * (1 if geometry.programs else each)
    working *= 1 + max(registers - allowed, 0) / 8  # It spills.

    left, abreast = float(slots * device.processors), {}
    for name in reversed(work.grid):
        abreast[name] = max(min(left, tiles.extents[name]), 1)
        left /= abreast[name]
    running = min(slots * device.processors / count, 1)
    moved, _ = dram_bytes(work, geometry, running, device, CONSTANTS, defaultdict(float), abreast)
    seconds = smoothly(working, moved / (device.bandwidth * k.dram_speedup))
    return Cost(seconds, seconds, moved, registers, allowed, False, shared)


def smoothly(*limits: float) -> float:
    return float(sum(limit**CONSTANTS.smoothness for limit in limits) ** (1 / CONSTANTS.smoothness))


def _tile_seconds(work: Profile, tiles: _Tiles, slots: int, k: DotConstants) -> float:
    """What one tile takes of its processor. Those that are resident with it hide only its waits."""
    geometry, clock = tiles.geometry, tiles.device.clock
    # Of one iteration of each set of loops: cycles, a thread's instructions, and seconds.
    multiplying, loading, storing, instructions = (defaultdict[Names, float](float) for _ in range(4))
    waiting, latency, unhidden = (defaultdict[Names, float](float) for _ in range(3))
    for dot in work.dots:
        multiplying[dot.loops] += tiles.cycles(dot, k)
        waiting[dot.loops] += k.waiting * (not (dot.accumulates and all(dot.is_loaded)))
    for lanes, loops, count in work.work:
        instructions[loops] += count * tiles.held(lanes)
    outer = {part for _, parts in work.flats for part in parts[:-1]}
    for (over, kept, loops, _), count in work.reductions.items():
        # A thread has all of an outer part of the columns. Rows also lie in several warps.
        exchanges = 2 if tiles.rows.intersection(over) else not outer.issuperset(over)
        shuffles = (k.exchange_instructions + tiles.held(kept) * k.shuffle_instructions) * exchanges
        instructions[loops] += count * (tiles.held(over + kept) + shuffles)
    for access, count in work.accesses.items():
        lanes = tuple(lane for _, lane in access.strides)
        (storing if access.is_store else loading)[access.loops] += count * tiles.elements(lanes) * access.size
        if not tiles.is_copied(access):
            is_vector = access.vector * access.size >= VECTOR_BYTES
            each = k.copy_instructions if is_vector else k.scalar_instructions
            instructions[access.loops] += count * each * max(tiles.elements(lanes) / tiles.threads / access.vector, 1)
        if access.is_operand:
            own, ahead = (latency, geometry.stages - 1) if tiles.is_staged(access) else (unhidden, 1)
            own[access.loops] = CONSTANTS.dram_latency / ahead
    total, issuing = 0.0, k.instruction_rate / (1 + k.stalling_warps / (slots * geometry.warps))
    for loops in work.loop_nests:
        overlapped = multiplying[loops] / clock, loading[loops] / k.fed_bytes / clock, latency[loops] / slots
        in_turn = instructions[loops] * tiles.threads / issuing + storing[loops] / k.stored_bytes
        idle = (waiting[loops] + unhidden[loops]) / slots
        total += tiles.elements(loops) * (smoothly(*overlapped) + in_turn / clock + idle)
        if loops[-1:] == (geometry.pipelined,) and not geometry.flatten:
            total += tiles.elements(loops[:-1]) * k.filling / slots
    return total


def _registers(work: Profile, tiles: _Tiles, k: DotConstants) -> float:
    def words(lanes: Names) -> float:
        return tiles.held(lanes) if len(lanes) > 1 else min(tiles.held(lanes), 8)  # Rows are loaded as they are needed.

    live = max(sum(count * words(lanes) for lanes, count in phase.live) for phase in work.phases)
    by_pointer = ((a, n) for a, n in work.accesses.items() if a.is_operand and a.loops and not tiles.is_copied(a))
    vectors = sum(n * tiles.elements(tuple(lane for _, lane in a.strides)) / a.vector for a, n in by_pointer)
    return k.base_registers + live + k.pointer_registers * vectors / tiles.threads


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
    for dot in work.dots:
        # Of computed operands, only Hopper's rows are sure to stay in registers.
        stays = dot.is_loaded[0] or (tiles.in_groups(dot) and tiles.device.architecture == 90), dot.is_loaded[1]
        sides = (side for side, is_spared in zip((dot.rows, dot.columns), stays, strict=True) if not is_spared)
        operands += sum(tiles.elements((side, dot.depth)) * dot.size for side in sides)
    operands += REDUCTION_BYTES * bool(work.reductions)
    is_apart = geometry.flatten or any(access.is_store and access.loops for access in work.accesses)
    return operands + converted + copied if is_apart else max(operands, converted + copied)
