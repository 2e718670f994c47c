"""What a worker process does: compile a job while others compile theirs, and later measure it alone."""

from __future__ import annotations

import gc
import itertools
import math
import statistics
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import tfuse

from ..records import COPY, Result, Segment
from ..suites import Entry
from ..workload import Function, Step, Workload, least_bytes, tensors
from . import backends, new_process
from .accuracy import Reference, Verdict, observe
from .gpu import Instruments

# A model's step takes a thousand times a workload's, and varies less.
MODEL_SAMPLES = 10
ROTATED_BYTES, WARM_UPS = 64 << 20, 2


@dataclass(frozen=True)
class Job:
    entry: Entry
    backend: str

    def result(self, status: Any, **fields: Any) -> Result:
        workload = self.entry.load()
        known = (workload.name, self.backend, self.entry.source, workload.family)
        return Result(*known, status, sweep=workload.sweep, **fields)


@dataclass(frozen=True)
class Compilation:
    cold_s: float
    warm_s: float | None
    binaries: Path
    segments: list[Segment] = field(default_factory=list)


class Bench:
    def __init__(self, instruments: Instruments, scratch: Path, samples: int) -> None:
        self._instruments, self._scratch, self._samples = instruments, scratch, samples
        self._device = instruments.device
        # A model's guards may hold on to its module, and a CUDA graph to addresses, so their arguments are kept too.
        self._kept: dict[Job, tuple[Function, Sequence[Any] | None]] = {}
        self._references: dict[Entry, Reference] = {}
        self._started: set[str] = set()
        # The profiler takes seconds to start, which here are spent beside the other workers.
        instruments.kernels(lambda: torch.ones(1, device=self._device))

    def compile(self, job: Job, alone: bool = False, again: bool = True) -> Compilation:
        """Compile with empty caches and `again` with full ones, and keep the function if it can be trusted."""
        workload = job.entry.load()
        self._start(job.backend)
        args = workload.arguments(self._device)
        binaries, graphs = self._folder(), self._folder()
        command = [job.entry.source, job.entry.name, job.backend, self._device, str(binaries), str(graphs)]
        warm = None
        with new_process.started(command) if again and workload.model else nullcontext() as warm_start:
            with tfuse.record() as plans:
                fn, cold = self._first_call(workload, job.backend, args, binaries, graphs)
            if warm_start:
                self.release(collect=True)
                warm = warm_start()
            elif again:
                fn, warm = self._first_call(workload, job.backend, args, binaries, graphs)
        if alone or job.backend not in backends.SELF_TUNING:
            self._kept[job] = fn, args if workload.model or workload.cudagraphs else None
        backends.copy_kernels(graphs, binaries)
        return Compilation(round(cold, 2), warm and round(warm, 2), binaries, describe(plans))

    def measure(self, job: Job, compilation: Compilation | None) -> Result:
        """Nothing else may use the GPU meanwhile."""
        workload = job.entry.load()
        if job.backend == COPY:
            return self._copy(job, workload)
        if compilation is None and job.backend in backends.COMPILERS:
            compilation = self.compile(job, alone=True)
        fn, args = self._kept.pop(job, (None, None))
        if fn is None:
            # Compile again from the binaries, now tuning in quiet.
            binaries, graphs = compilation.binaries if compilation else self._folder(), self._folder()
            backends.copy_kernels(binaries, graphs)
            backends.use_caches(binaries, graphs)
            fn = backends.compiled(workload, job.backend)
        step = Step(fn, args or workload.arguments(self._device), workload.train)
        verdict = self._check(job.entry, step)
        known: dict[str, Any] = {"error": _finite(verdict.error), "eager_error": _finite(verdict.eager_error)}
        if compilation:
            known |= {"cold_compile_s": compilation.cold_s, "warm_compile_s": compilation.warm_s}
            known |= {"segments": compilation.segments}
        if verdict.complaint:
            return job.result("wrong", message=verdict.complaint, **known)
        samples = min(self._samples, MODEL_SAMPLES) if workload.model else self._samples
        return job.result(
            "ok",
            gpu_us=self._instruments.gpu_us(self._in_turns(workload, step, samples), samples),
            host_us=self._instruments.host_us(step, samples),
            peak_bytes=self._instruments.peak_bytes(step),
            kernels=self._instruments.kernels(step),
            **known,
        )

    def _in_turns(self, workload: Workload, step: Step, samples: int) -> Callable[[], object]:
        """Small arguments are new in each sample. Lines loaded with `evict_last` outlast any flush of L2."""
        if workload.model or sum(tensor.nbytes for tensor in tensors(step.args)) > ROTATED_BYTES:
            return step
        steps = [Step(step.fn, workload.arguments(self._device), workload.train) for _ in range(samples + WARM_UPS)]
        for other in steps:
            other.cotangents = step.cotangents and [cotangent.clone() for cotangent in step.cotangents]
        turns = itertools.cycle(steps)
        return lambda: next(turns)()

    def release(self, collect: bool = False) -> None:
        """Free the GPU's memory for the other workers. Compiling leaves tensors in cycles, which need `collect`."""
        self._references.clear()
        if collect:
            gc.collect()
        self._instruments.release()

    def reference(self, entry: Entry) -> Reference:
        if entry not in self._references:
            self._references[entry] = Reference(entry.load(), self._device, entry.load().fn)
        return self._references[entry]

    def _check(self, entry: Entry, step: Step) -> Verdict:
        workload = entry.load()
        outputs, gradients = step()
        observed = observe(workload, step.args, outputs, gradients)
        if workload.replay:
            return Reference(workload, self._device, workload.replay(outputs, gradients)).judge(observed)
        return self.reference(entry).judge(observed)

    def _copy(self, job: Job, workload: Workload) -> Result:
        """Read half of the workload's bytes and write the other half, by the faster of a memcpy and a kernel."""
        args = workload.arguments(self._device)
        moved = least_bytes(workload, args, *Step(workload.fn, args, workload.train)())
        source = torch.randn(max(moved // 8, 1), device=self._device)
        target = torch.empty_like(source)
        by_memcpy = self._instruments.gpu_us(lambda: target.copy_(source), self._samples)
        by_kernel = self._instruments.gpu_us(lambda: torch.neg(source, out=target), self._samples)
        flops_us = round(workload.flops / self._instruments.flops_per_us(), 2) if workload.flops else None
        return job.result("ok", bytes=moved, flops_us=flops_us, gpu_us=min(by_memcpy, by_kernel, key=statistics.median))

    def _first_call(
        self, workload: Workload, backend: str, args: Sequence[Any], binaries: Path, graphs: Path
    ) -> tuple[Function, float]:
        if not self._kept:
            backends.forget_compiled_functions()
        self.release(collect=True)
        backends.use_caches(binaries, graphs)
        fn = backends.compiled(workload, backend)
        self._instruments.synchronize()
        start = time.perf_counter()
        Step(fn, args, workload.train)()
        self._instruments.synchronize()
        return fn, time.perf_counter() - start

    def _start(self, backend: str) -> None:
        """A process's first compilation also imports and initialises the compiler, which no workload should pay for."""
        if backend not in self._started:
            trivial = Workload("start", torch.sin, lambda: (torch.ones(8),))
            self._first_call(trivial, backend, trivial.arguments(self._device), self._folder(), self._folder())
            self._started.add(backend)

    def _folder(self) -> Path:
        return self._scratch / uuid.uuid4().hex


def describe(plans: Sequence[tfuse.Plan]) -> list[Segment]:
    """The segments that do something. Those that repeat, as in a model's layers, are given once with a count."""
    first: dict[object, Segment] = {}
    counts: Counter[object] = Counter()
    for number, plan in enumerate(plans):
        for segment in plan.segments:
            if segment.kind == "no_op":
                continue
            schedules = list(dict.fromkeys(map(repr, segment.schedules)))
            key = number, segment.kind, segment.ops, segment.bytes, *schedules
            counts[key] += 1
            if key not in first:
                about = segment.kind, list(segment.ops), segment.reason, schedules
                figures = segment.launches, segment.bytes, round(segment.predicted_seconds * 1e6, 2)
                first[key] = Segment(number, 1, *about, *figures, segment.source)
    return [replace(segment, count=counts[key]) for key, segment in first.items()]


def _finite(error: float) -> float | None:
    return float(f"{error:.3g}") if math.isfinite(error) else None
