"""Times schedules near the ones that the search likes best, since its mistakes are among those."""

from __future__ import annotations

import copyreg
import math
import multiprocessing
import pickle
import random
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from perf.measure.gpu import Cuda
from perf.suites import Entry
from tfuse import Schedule, ScheduleError, explain
from tfuse.graph.index import Index
from tfuse.planning import tuning
from tfuse.runtime.torch_cuda import architecture
from tfuse.sched import search
from tfuse.sched.device import H100
from tfuse.sched.nest import lower
from tfuse.sched.values import Value
from tfuse.triton_gen.kernel import Kernel, kernel

# A schedule that the model already puts this far behind the best teaches it little.
WIDEST_GAP = 2.2

# Both are interned or hashed when they are made, so they must be made again and not copied.
copyreg.pickle(Value, lambda v: (Value, (v.op, v.dtype, v.arg, v.sources, v.index, v.guards, v.over)))
copyreg.pickle(Index, lambda index: (Index, (index.terms, index.constant)))


class Timing(NamedTuple):
    schedule: Schedule
    microseconds: float
    registers: int
    spills: int


def candidates(chosen: Schedule, count: int, rng: random.Random) -> list[Schedule]:
    tuned = search.tuned_structures(chosen.reset().domain, H100)
    found = {repr(chosen): chosen}
    for attempt in range(20 * count):
        _, structure, tiling = tuned[min(int(rng.expovariate(0.8)), len(tuned) - 1)]
        for _ in range(attempt % 4):
            tiling = rng.choice(list(structure.neighbours(tiling)))
        if len(found) < count and structure.estimate(tiling) < WIDEST_GAP * tuned[0][0]:
            with suppress(ScheduleError):
                schedule = lower(structure.schedule(tiling)).schedule
                found.setdefault(repr(schedule), schedule)
    return list(found.values())


def _kernel(schedule: Schedule) -> Kernel:
    nest = lower(schedule)
    return kernel([search.Stage.of(nest, H100)], "candidate", lambda _, buffer: buffer, contract=True)


def _compiled(entry: Entry, count: int, seed: int) -> list[list[Timing]]:
    """The candidates for each kernel of a workload, now in the cache, and yet to be timed."""
    workload = entry.load()
    plans = explain(workload.fn, *workload.arguments("meta")).plans
    chains = (
        chain for plan in plans for step in plan._program.steps for part in step.scheduled for chain in part.domains
    )
    chosen = {stage.nest.schedule.reset(): stage.nest.schedule for chain in chains for stage in chain}

    def compiled(schedule: Schedule) -> Timing:
        function = tuning.unchecked(_kernel(schedule))
        function.binary(architecture(0)).result()
        report = function.report(f"sm_{architecture(0)}")
        return Timing(schedule, 0.0, report.registers, report.spills)

    return [list(map(compiled, candidates(own, count, random.Random(seed)))) for own in list(chosen.values())[:8]]


def _timed(timings: Sequence[Timing]) -> list[Timing]:
    kernels = [[_kernel(timing.schedule)] for timing in timings]
    seconds = tuning.seconds(kernels, timings[0].schedule.domain, torch.device("cuda", 0))
    return [
        timing._replace(microseconds=own * 1e6) for timing, own in zip(timings, seconds, strict=True) if own < math.inf
    ]


def measure(entries: Sequence[Entry], count: int, seed: int, file: Path) -> None:
    device = Cuda().name()
    static = [entry for entry in entries if not entry.load().dynamic]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        found = list(pool.map(partial(_compiled, count=count, seed=seed), static))
    kernels = [_timed(timings) for workload in found for timings in workload]
    file.write_bytes(pickle.dumps(kernels))
    print(f"timed {sum(map(len, kernels))} schedules of {len(kernels)} kernels on {device}")


def load(file: Path) -> list[list[Timing]]:
    """A pickle of the compiler's own objects: load only your own, and measure again when those change."""
    kernels: list[list[Timing]] = pickle.loads(file.read_bytes())
    return kernels
