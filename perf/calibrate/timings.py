"""Times schedules near the ones that the search likes best, since its mistakes are among those."""

from __future__ import annotations

import copyreg
import math
import os
import pickle
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch

from tfuse import Plan, Schedule, ScheduleError, explain
from tfuse.graph.index import Index
from tfuse.planning import tuning
from tfuse.runtime import triton_compiler
from tfuse.runtime.torch_cuda import describe
from tfuse.sched import search
from tfuse.sched.device import H100
from tfuse.sched.nest import lower
from tfuse.sched.values import Value
from tfuse.triton_gen.kernel import Kernel, kernel

from ..errors import summary
from ..measure.gpu import Instruments
from ..suites import Entry
from ..workload import Workload
from . import library

# A schedule that the model already puts this far behind the best teaches it little.
WIDEST_GAP = 1.6
MOST_KERNELS = 8  # of one workload
LEAST_SHARE = 0.1  # of the longest kernel's time, for another one beside products to be worth compiling

# Both are interned or hashed when they are made, so they must be made again and not copied.
copyreg.pickle(Value, lambda v: (Value, (v.op, v.dtype, v.arg, v.sources, v.index, v.guards, v.over)))
copyreg.pickle(Index, lambda index: (Index, (index.terms, index.constant)))


class Timing(NamedTuple):
    schedule: Schedule
    microseconds: float
    registers: int
    spills: int


class Measured(NamedTuple):
    kernels: list[list[Timing]]  # the candidates of each
    products: dict[library.Product, float]  # microseconds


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


def planned(workload: Workload) -> tuple[list[Schedule], list[library.Product]]:
    """The schedules of its kernels, and its products in the library. With products, those of every form."""

    def plans(form: str) -> list[Plan]:
        return explain(workload.fn, *workload.arguments("meta"), products=form).plans

    usual = plans("library")
    products = [product for plan in usual for product in library.products(plan)]
    steps = (
        step for plan in (plans("auto") + plans("generated") if products else usual) for step in plan._program.steps
    )
    stages = (stage for step in steps for part in step.scheduled for chain in part.domains for stage in chain)
    chosen = {stage.nest.schedule.reset(): stage for stage in stages}
    longest = sorted(chosen.values(), key=lambda stage: -stage.cost.seconds)[:MOST_KERNELS]
    least = LEAST_SHARE * longest[0].cost.seconds if products and longest else 0
    schedules = (stage.nest.schedule for stage in longest if stage.cost.seconds >= least)
    return [own for own in schedules if not own.skipped], products  # Made-up data would decide what is skipped.


def compiled(entry: Entry, count: int, seed: int, arch: int) -> tuple[list[list[Timing]], list[library.Product]]:
    """The candidates for each kernel of a workload, now in the cache, and yet to be timed."""

    def untimed(schedule: Schedule) -> Iterator[Timing]:
        with _reported(f"{entry.name}, {schedule!r}"):
            function = tuning.unchecked(_kernel(schedule))
            # `function.report` would compile it again, and the binary alone tells its registers and spills.
            cubin = function.binary(arch).result().cubin
            report = triton_compiler.report(triton_compiler.Assembled({"name": "", "shared": 0}, "", cubin))
            yield Timing(schedule, 0.0, report.registers, report.spills)

    with _reported(entry.name):
        chosen, products = planned(entry.load())
        spreads = [candidates(own, count, random.Random(f"{seed} {entry.name}")) for own in chosen]
        return [[timing for schedule in spread for timing in untimed(schedule)] for spread in spreads], products
    return [], []


@contextmanager
def _reported(what: str) -> Iterator[None]:
    """One failure must not cost the other timings."""
    try:
        yield
    except Exception as error:
        print(f"left out {what}: {summary(error)}", flush=True)


def _timed(timings: Sequence[Timing], device: str) -> list[Timing]:
    kernels = [[_kernel(timing.schedule)] for timing in timings]
    seconds = tuning.seconds(kernels, timings[0].schedule.domain, torch.device(device, 0))
    return [
        timing._replace(microseconds=own * 1e6) for timing, own in zip(timings, seconds, strict=True) if own < math.inf
    ]


def measure(entries: Sequence[Entry], count: int, seed: int, file: Path, instruments: Instruments) -> None:
    """Workers only compile, so a workload is timed as soon as it is ready. A stopped run keeps what it has timed."""
    name, device = instruments.name(), instruments.device
    static = [entry for entry in entries if not entry.load().dynamic]
    work = partial(compiled, count=count, seed=seed, arch=describe(torch.device(device)).architecture)
    # The host needs a core to stay ahead of the GPU.
    workers = min(max(len(os.sched_getaffinity(0)) - 2, 1), len(static) or 1)
    seen: set[library.Product] = set()
    with file.open("wb", buffering=0) as out, ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        for entry, (kernels, products) in zip(static, pool.map(work, static), strict=True):
            with _reported(entry.name):
                timed = Measured([_timed(timings, device) for timings in kernels if timings], {})
                timed.products.update({own: own.microseconds(instruments) for own in set(products) - seen})
                seen.update(products)
                out.write(pickle.dumps(timed))
                print(
                    f"{entry.name}: {sum(map(len, timed.kernels))} schedules, {len(timed.products)} library products",
                    flush=True,
                )
            instruments.synchronize()  # After a kernel has broken the context, nothing more can be timed.
    print(f"timed on {name}")


def load(files: Sequence[Path]) -> Measured:
    """Pickles of the compiler's own objects: load only your own, and measure again when those change."""
    found = Measured([], {})
    for file in files:
        with file.open("rb") as stream:
            while stream.peek(1):
                kernels, products = pickle.load(stream)
                found.kernels.extend(kernels)
                found.products.update(products)
    return found
