"""A run from start to end: its header, its jobs, the file that it writes, and its progress on the terminal."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import entry_points
from pathlib import Path

import torch
import triton
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from .. import commits, history, suites
from ..errors import UsageError
from ..records import COPY, Header, Result
from ..report import print_problems, print_standing
from .bench import Job
from .gpu import Instruments
from .runner import Runner, compiles_ahead


@dataclass(frozen=True)
class Request:
    """The options of `run`."""

    pattern: str
    suite: list[str]
    backends: list[str]
    out: Path
    commit: str | None
    label: str | None
    part: tuple[int, int]
    resume: bool
    jobs: int
    samples: int
    timeout: float


def run(request: Request, instruments: Instruments, console: Console) -> bool:
    """Whether every job gave a right result."""
    began = time.monotonic()
    part, parts = request.part
    entries = suites.select(request.suite, request.pattern)[part - 1 :: parts]
    header = header_for(request.commit, request.label, instruments.name())
    is_needed = any(backend.startswith("tfuse") for backend in request.backends)
    if is_needed and not entry_points(group="torch_dynamo_backends", name="tfuse"):
        raise UsageError("torch.compile does not know tfuse; install it with `pip install --no-deps -e .`")
    jobs = [Job(entry, backend) for entry in entries for backend in request.backends]
    jobs = [job for job in jobs if not (job.backend == COPY and job.entry.load().model)]
    if request.resume:
        done = {key for key, result in _recorded(request.out, header, console).results.items() if result.gpu_us}
        jobs = [job for job in jobs if (job.entry.name, job.backend) not in done]
    if not jobs:
        console.print(f"Nothing is left to measure for {header.name}.")
        return True
    writer = history.Writer(request.out, header)
    console.print(f"Run {header.name} on {header.environment}: {len(jobs)} measurements into {writer.path}")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = _measure(jobs, request, instruments, writer, console)
    except KeyboardInterrupt:
        console.print(f"Stopped. {writer.path} keeps what was measured, and --resume takes the rest.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    print_standing(_recorded(request.out, header, console), console)
    bad = [f"{result.workload} ({result.backend})" for result in results if result.status != "ok"]
    console.print(f"{len(results) - len(bad)} of {len(results)} measured in {time.monotonic() - began:.0f} s.")
    if bad:
        console.print(f"Wrong or failed: {', '.join(bad)}", style="red")
    return not bad


def header_for(revision: str | None, label: str | None, device: str) -> Header:
    commit = commits.look_up(revision or "HEAD")
    if commit is None and not revision:
        raise UsageError("git cannot tell which commit this is; name it with --commit")
    commit = commit or commits.Commit(str(revision))
    if label is None:
        label = "edited" if revision is None and commits.is_edited() else ""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return Header(
        commit.sha, label, device, str(torch.__version__), triton.__version__, now, commit.date, commit.subject
    )


def _recorded(folder: Path, header: Header, console: Console) -> history.Run:
    """All the parts of this run that the folder holds."""
    found = history.load([folder] if folder.is_dir() else [])
    print_problems(found.problems, console)
    return next((run for run in found.runs if history.same_run(run.header, header)), history.Run(header))


def _measure(
    jobs: Sequence[Job], request: Request, instruments: Instruments, writer: history.Writer, console: Console
) -> list[Result]:
    results: list[Result] = []
    began = time.monotonic()
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        compiling = progress.add_task("compiling", total=sum(map(compiles_ahead, jobs)))
        measuring = progress.add_task("measuring", total=len(jobs))

        def on_compiled(job: Job) -> None:
            progress.advance(compiling)
            task = progress.tasks[compiling]
            if not console.is_terminal and (task.completed % 10 == 0 or task.finished):
                console.print(f"{time.monotonic() - began:4.0f} s  compiled {task.completed:.0f} of {task.total}")

        def on_result(result: Result) -> None:
            writer.add(result)
            results.append(result)
            progress.advance(measuring)
            line = f"{time.monotonic() - began:4.0f} s  {result.workload:30} {result.backend:15} {_outcome(result)}"
            console.print(line, style=None if result.status == "ok" else "red")

        Runner(instruments, request.jobs, request.samples, request.timeout, on_compiled, on_result).run(jobs)
    return results


def _outcome(result: Result) -> str:
    if result.status != "ok":
        return f"{result.status}: {' '.join(result.message.split())[:300]}"
    return f"{result.median_us:9.1f} us" + (f" in {result.launches}" if result.kernels else "")
