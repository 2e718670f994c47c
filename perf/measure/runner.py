"""Orders the work of a run. It goes in waves: the workers compile side by side, and then measure one at a time.

A worker keeps what it has compiled, so tfuse plans nothing while the GPU waits, and a stopped run loses at most the
compilations of one wave.
"""

from __future__ import annotations

import os
import queue
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from ..records import Result
from .backends import COMPILERS, SELF_TUNING
from .bench import Compilation, Job
from .gpu import Instruments
from .worker import JobError, Settings, Worker

WORKLOADS_PER_WORKER = 4  # in one wave
EXIT_SECONDS = 1.0  # enough to clean up; tearing torch down takes longer and gains nothing
_OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC(ATION)?_FAILED")


@dataclass(frozen=True)
class Runner:
    instruments: Instruments
    workers: int
    samples: int
    timeout: float
    on_compiled: Callable[[Job], None]
    on_result: Callable[[Result], None]

    def run(self, jobs: Sequence[Job]) -> None:
        """The jobs of one workload must be next to each other."""
        workloads = [list(group) for _, group in groupby(jobs, key=lambda job: job.entry)]
        small = [group for group in workloads if not group[0].entry.load().model]
        models = [group for group in workloads if group[0].entry.load().model]
        with tempfile.TemporaryDirectory(prefix="tfuse-perf-", ignore_cleanup_errors=True) as scratch:
            self._run(small, Path(scratch), WORKLOADS_PER_WORKER, threads=1)
            self._run(models, Path(scratch), 1, threads=len(os.sched_getaffinity(0)))

    def _run(self, workloads: list[list[Job]], scratch: Path, share: int, threads: int) -> None:
        settings = Settings(self.instruments, scratch, self.samples, self.timeout, threads)
        workers = [Worker(settings) for _ in range(self.workers)]
        size = self.workers * share
        with ThreadPoolExecutor(self.workers) as pool:
            deadline = 0.0
            try:
                for start in range(0, len(workloads), size):
                    _Wave(self, workers).run(workloads[start : start + size], pool)
                for worker in workers:
                    worker.finish()
                deadline = time.monotonic() + EXIT_SECONDS
            finally:
                for worker in workers:
                    worker.kill(after=deadline)


def compiles_ahead(job: Job) -> bool:
    """To tune a model again in quiet takes nearly as long as to compile it, so that is done once, in its turn."""
    return job.backend in COMPILERS and not (job.backend in SELF_TUNING and job.entry.load().model)


class _Wave:
    def __init__(self, runner: Runner, workers: list[Worker]) -> None:
        self._runner, self._workers = runner, workers
        self._waiting: queue.SimpleQueue[list[Job]] = queue.SimpleQueue()
        self._compiled: dict[Job, Compilation] = {}
        self._failed: dict[Job, str] = {}
        self._holders: dict[Job, Worker] = {}

    def run(self, workloads: list[list[Job]], pool: ThreadPoolExecutor) -> None:
        for jobs in workloads:
            ahead = list(filter(compiles_ahead, jobs))
            # One worker will measure them all, so it must hold all that are kept.
            kept = [job for job in ahead if job.backend not in SELF_TUNING]
            for batch in filter(None, [kept, *([job] for job in ahead if job not in kept)]):
                self._waiting.put(batch)
        list(pool.map(self._compile_waiting, self._workers[: self._waiting.qsize()]))
        for jobs in workloads:
            self._measure(jobs)

    def _compile_waiting(self, worker: Worker) -> None:
        while True:
            try:
                batch = self._waiting.get_nowait()
            except queue.Empty:
                return
            for job in batch:
                self._compile(worker, job)

    def _compile(self, worker: Worker, job: Job) -> None:
        try:
            self._compiled[job] = worker.compile(job)
            if job.backend not in SELF_TUNING:
                self._holders[job] = worker
        except JobError as error:
            # The memory may have gone to the other workers, so such a job gets another try, alone.
            if not _OUT_OF_MEMORY.search(str(error)):
                self._failed[job] = str(error)
        self._runner.on_compiled(job)

    def _measure(self, jobs: list[Job]) -> None:
        """One worker takes all the backends, so that they share a reference and meet the same conditions."""
        worker = next((self._holders[job] for job in jobs if job in self._holders), self._workers[0])
        garbage = False
        for job in sorted(jobs, key=lambda job: job not in self._holders):
            try:
                if job in self._failed:
                    raise JobError(self._failed[job])
                result = worker.measure(job, self._compiled.get(job))
            except JobError as error:
                result = job.result("failed", message=str(error))
            garbage |= result.status != "ok" or (job.backend in COMPILERS and job not in self._holders)
            self._runner.on_result(result)
        worker.release(collect=garbage)
