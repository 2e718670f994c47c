"""`compare`: one function or model under eager, Inductor and tfuse, measured in the caller's process."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from ..errors import UsageError, summary
from ..records import BACKENDS, COPY, Result
from ..report import print_table
from ..workload import Function, tensors
from . import gpu
from .backends import COMPILERS, keeping_caches
from .bench import Bench, Job
from .given import Given, workload_of

LEAST_SAMPLES = 5
# Rounding alone seldom takes eager this far from the reference.
UNSTEADY_ERROR = 0.05


@dataclass(frozen=True, repr=False)
class Comparison:
    """It prints as a table."""

    title: str
    results: dict[str, Result]  # by backend
    floor_us: float

    def __repr__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=100, markup=False, color_system=None, force_jupyter=False)
        columns = ["", ">GPU us", ">Over floor", ">Host us", ">Peak MB", ">Compile s", ">Error"]
        rows = [*map(self._row, self.results.values()), ["floor", f"{self.floor_us:.1f}"]]
        print_table(columns, rows, console)
        table = [line.rstrip() for line in text.getvalue().splitlines() if line.strip()]
        faults = [f"{name}: {each.message.splitlines()[0]}" for name, each in self.results.items() if each.message]
        if any((each.eager_error or 0) > UNSTEADY_ERROR for each in self.results.values()):
            faults.append("The error says little: eager's is large too, as with random numbers.")
        return "\n".join([self.title, *table, *faults])

    def _row(self, result: Result) -> list[str]:
        def shown(value: float | None, form: str, unit: float = 1) -> str:
            return "" if value is None else format(value / unit, form)

        time = result.median_us if result.gpu_us else None
        return [
            result.backend,
            shown(time, ".1f") or result.status,
            shown(time, ".2f", self.floor_us),
            shown(result.host_us, ".1f"),
            shown(result.peak_bytes, ".1f", 1e6),
            shown(result.cold_compile_s, ".1f"),
            shown(result.error, ".1e"),
        ]


def compare(
    fn: Function,
    /,
    *args: Any,
    backends: Sequence[str] = ("eager", "inductor", "tfuse"),
    samples: int = 25,
    **kwargs: Any,
) -> Comparison:
    """Measure `fn(*args, **kwargs)` on the GPU under each backend, with its backward pass if autograd records one.

    The arguments, a module's state and the random state do not change. Functions that `torch.compile` has compiled
    in this process compile again at their next call.
    """
    known = [name for name in BACKENDS if name != COPY]
    if not backends or any(name not in known for name in backends):
        raise UsageError(f"backends={backends!r} is not valid; give a list of any of {', '.join(known)}")
    if not isinstance(samples, int) or samples < LEAST_SAMPLES:
        raise UsageError(f"samples={samples!r} is not valid; give an integer of at least {LEAST_SAMPLES}")
    instruments = gpu.Cuda()
    places = [tensor.get_device() for tensor in tensors((fn, args, kwargs)) if tensor.is_cuda]
    with torch.cuda.device(places[0] if places else -1), torch.random.fork_rng(range(torch.cuda.device_count())):
        device = instruments.name()
        workload = workload_of(fn, args, kwargs, instruments.device)
        with tempfile.TemporaryDirectory(prefix="tfuse-perf-", ignore_cleanup_errors=True) as scratch, keeping_caches():
            bench, entry = Bench(instruments, Path(scratch), samples), Given("", workload.name, workload)
            _prepare(bench, entry)
            floor_us = bench.measure(Job(entry, COPY), None).floor_us
            results = {name: _measure(bench, Job(entry, name)) for name in backends}
            bench.release(collect=True)
    passes = "forward and backward" if workload.train else "forward"
    return Comparison(f"{workload.name}, {passes}, on {device}", results, floor_us)


def _prepare(bench: Bench, entry: Given) -> None:
    try:
        bench.reference(entry)
    except Exception as error:
        raise UsageError(
            f"{entry.name} fails on wider floats, which its error is measured against: {summary(error)}. "
            "Pass every tensor and module that it uses as an argument, and cast to their dtypes and not to fixed ones"
        ) from error


def _measure(bench: Bench, job: Job) -> Result:
    """One backend's failure is a row of the table."""
    try:
        return bench.measure(job, bench.compile(job, alone=True, again=False) if job.backend in COMPILERS else None)
    except Exception as error:
        return job.result("failed", message=summary(error))
