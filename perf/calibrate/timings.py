"""Times schedules near the ones that the search likes best, since its mistakes are among those."""

from __future__ import annotations

import copyreg
import multiprocessing
import pickle
import random
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from perf.measure.gpu import Cuda
from perf.suites import Entry
from tfuse import Schedule, ScheduleError, explain
from tfuse.graph.index import Index
from tfuse.runtime.support import Launchable, execute
from tfuse.sched import search
from tfuse.sched.device import H100
from tfuse.sched.domain import Domain
from tfuse.sched.nest import lower
from tfuse.sched.values import Buffer, Value
from tfuse.triton_gen import launcher
from tfuse.triton_gen.kernel import Kernel, kernel

SAMPLES = 5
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
    tuned = []
    for structure in search.structures(chosen._domain, H100):
        with suppress(ScheduleError):
            tuned.append(structure.descend(structure.seed()))
    tuned.sort(key=lambda entry: entry[0])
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


def _launchable(schedule: Schedule) -> tuple[Kernel, Launchable]:
    made = kernel([lower(schedule)], "candidate", lambda _, buffer: buffer)
    return made, execute(launcher.module([launcher.Launcher("", "", (made,))]))[made.name]


def _compiled(entry: Entry, count: int, seed: int) -> list[list[Schedule]]:
    """The candidates for each kernel of a workload, now in Triton's cache."""
    workload = entry.load()
    plans = explain(workload.fn, *workload.arguments("meta")).plans
    chains = (chain for plan in plans for step in plan._steps for part in step.parts for chain in part.chains)
    chosen = {stage.nest.schedule._domain: stage.nest.schedule for chain in chains for stage in chain}
    found = [candidates(schedule, count, random.Random(seed)) for schedule in list(chosen.values())[:8]]
    for schedule in (schedule for schedules in found for schedule in schedules):
        _launchable(schedule)[1].load(0)
    return found


def _filled(buffer: Buffer, domain: Domain) -> torch.Tensor:
    if buffer.dtype.is_floating_point:
        return (torch.rand(buffer.span, device="cuda", dtype=torch.bfloat16) + 0.1).to(buffer.dtype)
    limit = min((value.arg[0] for value in domain.values if value.op == "checked"), default=100)
    return torch.randint(limit, (buffer.span,), device="cuda").to(buffer.dtype)


def _timed(schedules: Sequence[Schedule]) -> Iterator[Timing]:
    tensors: dict[Any, torch.Tensor] = {}
    for schedule in schedules:
        made, function = _launchable(schedule)
        buffers: Any = made.tensors
        tensors |= {buffer: _filled(buffer, schedule._domain) for buffer in buffers if buffer not in tensors}
        samples = Cuda().gpu_us(partial(function, made.programs, *map(tensors.__getitem__, buffers)), SAMPLES)
        report = function.report("sm_{}{}".format(*torch.cuda.get_device_capability()))
        yield Timing(schedule, statistics.median(samples), report.registers, report.spills)


def measure(entries: Sequence[Entry], count: int, seed: int, file: Path) -> None:
    device = Cuda().name()
    static = [entry for entry in entries if not entry.load().dynamic]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        found = list(pool.map(partial(_compiled, count=count, seed=seed), static))
    kernels = [list(_timed(schedules)) for workload in found for schedules in workload]
    file.write_bytes(pickle.dumps(kernels))
    print(f"timed {sum(map(len, kernels))} schedules of {len(kernels)} kernels on {device}")


def load(file: Path) -> list[list[Timing]]:
    """A pickle of the compiler's own objects: load only your own, and measure again when those change."""
    kernels: list[list[Timing]] = pickle.loads(file.read_bytes())
    return kernels
