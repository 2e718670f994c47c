"""Checks or updates the baseline, and holds it against a run on a real GPU."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from rich.console import Console
from rich.progress import track

from .. import commits, suites
from ..errors import UsageError
from ..history import Run
from ..report import print_table
from . import baseline
from .baseline import Baseline, Figures


def _plan(sources: list[str], pattern: str, jobs: int, console: Console) -> dict[str, Figures | str]:
    # tfuse traces for the GPU that it finds. The driver reads this once, at the latest when a suite file asks for one.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    entries = suites.select(sources, pattern)
    from .planning import figures

    with ExitStack() as stack:
        if min(jobs, len(entries)) > 1:
            pool = ProcessPoolExecutor(min(jobs, len(entries)), multiprocessing.get_context("spawn"))
            found = stack.enter_context(pool).map(figures, entries)
        else:
            found = map(figures, entries)
        shown = track(found, "planning", len(entries), console=console, transient=True, disable=not console.is_terminal)
        return {entry.name: each for entry, each in zip(entries, shown, strict=True)}


def check(sources: list[str], pattern: str, path: Path, jobs: int, console: Console) -> bool:
    """Whether every workload can be planned, is in the baseline, and is no worse than it says."""
    expected = baseline.read(path)
    found = _plan(sources, pattern, jobs, console)
    rows = []
    for name, figures in found.items():
        if isinstance(figures, str):
            rows.append([name, "", "", "", "broke"])
            console.print(f"{name} cannot be planned: {figures}", style="red")
        elif name not in expected.workloads:
            rows.append([name, "", "", "", "not in the baseline"])
        else:
            rows += [
                [name, change.figure, f"{change.before:,}", f"{change.after:,}", "worse" if change.worse else "better"]
                for change in baseline.changes(expected.workloads[name], figures)
            ]
    failed = {row[0] for row in rows if row[-1] != "better"}
    if rows:
        print_table(["Workload", "Figure", ">Baseline", ">Now", "Verdict"], rows, console)
    if rows and (expected.torch, expected.triton) != _versions():
        console.print(f"The baseline is from other versions: torch {expected.torch} and Triton {expected.triton}.")
    console.print(
        f"Gate {'failed' if failed else 'passed'}: {len(found) - len(failed)} of {len(found)} workloads hold."
    )
    if rows and not any(isinstance(own, str) for own in found.values()):
        console.print("If these changes are meant, run the same command with --update and commit the baseline.")
    return not failed


def update(sources: list[str], pattern: str, path: Path, jobs: int, console: Console) -> bool:
    """With a pattern, the other workloads keep their figures. Nothing is written unless all can be planned."""
    kept = baseline.read(path).workloads if pattern and path.exists() else {}
    if path == baseline.DEFAULT and sources != baseline.SUITES:
        raise UsageError(f"the default baseline is for {','.join(baseline.SUITES)}; give others their own --baseline")
    if path == baseline.DEFAULT and not commits.is_own_checkout():
        raise UsageError("the default baseline is part of tfuse; outside its checkout, name your own with --baseline")
    found = _plan(sources, pattern, jobs, console)
    planned = {name: figures for name, figures in found.items() if isinstance(figures, Figures)}
    for name in found.keys() - planned.keys():
        console.print(f"{name} cannot be planned, so the baseline stays as it is: {found[name]}", style="red")
    if len(planned) == len(found):
        baseline.write(path, Baseline(baseline.FORMAT, *_versions(), kept | planned))
        console.print(f"Wrote {len(planned)} workloads to {path}.")
    return len(planned) == len(found)


def _versions() -> tuple[str, str]:
    return version("torch").partition("+")[0], version("triton")


def verify(run: Run, path: Path, console: Console) -> bool:
    """Whether the profiler counted, for every workload, the launches that the baseline plans."""
    expected, measured = baseline.read(path).workloads, run.of("tfuse") | run.of("tfuse-auto")
    rows = []
    for name, figures in expected.items():
        result = measured.get(name)
        if result is None or result.status != "ok":
            rows.append([name, str(figures.launches), "", "", result.status if result else "not measured"])
        else:
            ours = result.generated_launches
            verdict = "equal" if ours == figures.launches else "differs"
            rows.append([name, str(figures.launches), str(ours), str(result.launches - ours), verdict])
    print_table(["Workload", ">Gate", ">Generated, on the GPU", ">PyTorch's own", "Verdict"], rows, console)
    equal = sum(row[-1] == "equal" for row in rows)
    console.print(f"{equal} of {len(rows)} launch counts equal those of {run.header.name} on {run.header.environment}.")
    return equal == len(rows)
