"""The command line. A command imports only what it needs, so that measuring needs no charting library."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from . import COMMAND, analysis, choice, figures, history, noise, report, suites
from .errors import UsageError, needing_extra
from .gate import baseline
from .gate import command as gate
from .hunt import rank
from .records import BACKENDS, COPY, FORMS

Command = Callable[[argparse.Namespace, Console], bool]
RUN_HELP = "COMMIT, COMMIT+LABEL, latest, previous, or a file or folder that holds one run"
# Each worker holds a CUDA context and one workload's tensors.
MOST_WORKERS = 16


def main(argv: Sequence[str] | None = None) -> int:
    """0 if all is well, 1 on a regression or a failed workload, 2 on bad input, 130 if stopped."""
    options = parser().parse_args(argv)
    try:
        return 0 if options.command(options, report.new_console()) else 1
    except (UsageError, OSError) as error:
        report.new_console(stderr=True).print(f"error: {error}", style="red")
        return 2
    except KeyboardInterrupt:
        return 130


def _run(options: argparse.Namespace, console: Console) -> bool:
    from .measure import command, gpu

    request = command.Request(*(getattr(options, field.name) for field in dataclasses.fields(command.Request)))
    return command.run(request, gpu.Cuda(), console)


def _planning(options: argparse.Namespace, console: Console) -> bool:
    from .measure import command, planning

    header = command.header_for(options.commit, options.label, "CPU")
    writer, measured = history.Writer(options.out, header), []
    for each in planning.measurements(options.jobs):
        writer.add(each)
        measured.append(each)
    report.print_planning(measured, console)
    return True


def _list(options: argparse.Namespace, console: Console) -> bool:
    entries = suites.select(options.suite, options.pattern)
    rows = ([entry.name, entry.load().family, entry.source] for entry in entries)
    report.print_table(["Workload", "Family", "Suite"], rows, console)
    return True


def _load(options: argparse.Namespace, *names: str) -> tuple[history.History, list[history.Run]]:
    """The history and the named runs. Warnings go to stderr, so that Markdown can be piped."""
    if options.history != history.default_folder() and not options.history.exists():
        raise UsageError(f"{options.history} does not exist")
    found = history.load([options.history] if options.history.exists() else [], options.environment)
    try:
        return found, [history.resolve(name, found, options.environment) for name in names]
    finally:
        report.print_problems(found.problems, report.new_console(stderr=True))


def _compare(options: argparse.Namespace, console: Console) -> bool:
    before, after = _load(options, options.before, options.after)[1]
    judged = [figures.gpu_time(options.tolerance / 100) if each is figures.GPU else each for each in options.figures]
    differences = analysis.compare(before, after, options.backend, judged)
    report.print_comparison(before, after, differences, console, options.markdown, options.all)
    return not any(difference.verdict in analysis.REGRESSIONS for difference in differences)


def _show(options: argparse.Namespace, console: Console) -> bool:
    report.print_run(_load(options, options.run)[1][0], console, options.markdown)
    return True


def _choice(options: argparse.Namespace, console: Console) -> bool:
    found = choice.choices(_load(options, options.run)[1][0])
    choice.print_choices(found, console, options.markdown)
    return all(each.is_timed for each in found)


def _collect(options: argparse.Namespace, console: Console) -> bool:
    from .hunt.collect import collect

    collect(options.out, options.pattern, options.models, options.pieces, options.seed, options.jobs, console)
    return True


def _rank(options: argparse.Namespace, console: Console) -> bool:
    return rank.print_ranking(_load(options, options.run)[1][0], options.top, console, options.markdown)


def _history(options: argparse.Namespace, console: Console) -> bool:
    found = _load(options)[0]
    report.print_history(found, console, options.markdown)
    if not found.runs:
        console.print(
            f"There are no runs in {options.history}{f' on {options.environment!r}' * bool(options.environment)}."
        )
    return True


def _add(options: argparse.Namespace, console: Console) -> bool:
    problems: list[str] = []
    for path in history.add(options.paths, options.history, problems):
        console.print(f"Added {path}")
    report.print_problems(problems, report.new_console(stderr=True))
    return True


def _gate(options: argparse.Namespace, console: Console) -> bool:
    if options.against:
        return gate.verify(_load(options, options.against)[1][0], options.baseline, console)
    action = gate.update if options.update else gate.check
    return action(options.suite, options.pattern, options.baseline, options.jobs, console)


def _dashboard(options: argparse.Namespace, console: Console) -> bool:
    with needing_extra():
        from .dashboard import page

    page.write(_load(options)[0], options.out)
    console.print(f"Wrote {options.out.resolve().as_uri()}")
    if options.screenshot:
        with needing_extra():
            from .dashboard import browser

        browser.screenshot(options.out, options.screenshot)
        console.print(f"Wrote {options.screenshot}")
    return True


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer


def _positive(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _word(text: str) -> str:
    if not re.fullmatch(r"\w[\w.~^/-]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be letters, digits, dots and dashes")
    return text


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not K/N with K from 1 to N")
    return int(match[1]), int(match[2])


def _backends(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in BACKENDS]:
        raise argparse.ArgumentTypeError(f"unknown backend {unknown[0]!r}; choose from {', '.join(BACKENDS)}")
    return list(dict.fromkeys([*names, COPY]))


def _figures(text: str) -> list[figures.Figure]:
    names, known = text.split(","), [figure.name for figure in figures.FIGURES]
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"unknown figure {unknown[0]!r}; choose from {', '.join(known)}")
    return [figure for figure in figures.FIGURES if figure.name in names]


def _choosing(default: list[str]) -> argparse.ArgumentParser:
    choosing = argparse.ArgumentParser(add_help=False)
    choosing.add_argument("pattern", nargs="?", default="", help="only workloads whose name this regex is found in")
    about = f"any of {', '.join(suites.SUITES)} and your own files, with commas between (default: {','.join(default)})"
    choosing.add_argument("--suite", type=lambda text: text.split(","), default=default, help=about)
    return choosing


def parser() -> argparse.ArgumentParser:
    folder = history.default_folder()
    choosing, gated = _choosing(["workloads"]), _choosing(baseline.SUITES)
    reading, writing, printing, working = (argparse.ArgumentParser(add_help=False) for _ in range(4))
    reading.add_argument("--history", type=Path, default=folder, metavar="DIR", help="default: perf/history")
    about = "only runs whose device, torch or Triton version contains this"
    reading.add_argument("--environment", default="", metavar="TEXT", help=about)
    about = "where the file goes (default: perf/history)"
    writing.add_argument("--out", type=Path, default=folder, metavar="DIR", help=about)
    writing.add_argument("--commit", type=_word, help="the commit to file the run under (default: HEAD)")
    writing.add_argument("--label", type=_word, help="keep this run apart from others of the same commit")
    printing.add_argument("--markdown", action="store_true", help="print Markdown")
    cores = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    working.add_argument(
        "--jobs", type=_at_least(1), default=cores, help="processes that compile (default: %(default)s)"
    )

    root = argparse.ArgumentParser(prog=COMMAND, description="tfuse's benchmarks. The manual is docs/perf.md.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, action: Command, about: str, *shared: argparse.ArgumentParser, among: Any = commands
    ) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = among.add_parser(name, help=about, description=about, parents=shared)
        added.set_defaults(command=action)
        return added

    add = command("run", _run, "measure workloads on the GPU", choosing, writing, working).add_argument
    usual = [backend for backend in BACKENDS if backend not in FORMS]
    about = f"default: {','.join(usual)}; there are also {','.join(FORMS)}; the copy always runs"
    add("--backends", type=_backends, default=usual, help=about)
    add("--part", type=_part, default=(1, 1), metavar="K/N", help="take every Nth workload, starting at the Kth")
    add("--resume", action="store_true", help="skip what this run has already measured in the folder")
    add("--samples", type=_at_least(5), default=25, help="timings of each workload (default: %(default)s)")
    add("--timeout", type=_positive, default=400, metavar="SECONDS", help="for one job (default: %(default)s)")

    command("planning", _planning, "measure how planning scales with the graph, with no GPU", writing, working)
    command("list", _list, "name the workloads", choosing)
    add = command("show", _show, "print one run", reading, printing).add_argument
    add("run", nargs="?", default="latest", help=RUN_HELP)
    add = command("choice", _choice, "judge the choice of each product's form", reading, printing).add_argument
    add("run", nargs="?", default="latest", help=RUN_HELP)

    about = "look for pieces of real models on which tfuse is slow"
    steps = commands.add_parser("hunt", help=about, description=about).add_subparsers(required=True, metavar="STEP")
    about = "write a random sample of pieces as a suite file, with no GPU"
    add = command("collect", _collect, about, working, among=steps).add_argument
    add("pattern", nargs="?", default="", help="only models whose name, such as timm/resnet50, this regex is found in")
    add("--out", type=Path, default=Path("build/pieces.py"), metavar="FILE", help="default: %(default)s")
    add("--models", type=_at_least(1), default=60, help="how many to draw (default: %(default)s)")
    add("--pieces", type=_at_least(1), default=200, help="how many to keep (default: %(default)s)")
    add("--seed", type=int, default=0, help="of the models, their sizes and the sample (default: %(default)s)")
    add = command("rank", _rank, "rank a run's workloads by their time", reading, printing, among=steps).add_argument
    add("run", nargs="?", default="latest", help=RUN_HELP)
    add("--top", type=_at_least(1), default=15, help="rows in each table (default: %(default)s)")

    add = command(
        "compare", _compare, "compare two runs, and exit with 1 on a regression", reading, printing
    ).add_argument
    add("before", help=RUN_HELP)
    add("after", help="likewise")
    add("--backend", choices=BACKENDS, default="tfuse")
    every = ",".join(figure.name for figure in figures.FIGURES)
    add("--figures", type=_figures, default=every, metavar="A,B", help="those to judge (default: %(default)s)")
    about = "how far GPU times may differ beyond their samples' spread (default: %(default)s)"
    add("--tolerance", type=_positive, default=noise.TOLERANCE * 100, metavar="PERCENT", help=about)
    add("--all", action="store_true", help="also list the workloads that did not change")

    command("history", _history, "list the runs and their change points", reading, printing)
    add = command("add", _add, "copy files measured on another machine into the history").add_argument
    add("paths", type=Path, nargs="+", help="files or folders")
    add("--history", type=Path, default=folder, metavar="DIR", help="default: perf/history")

    gating = command("gate", _gate, "check the plans against the baseline, with no GPU", gated, working, reading)
    gating.add_argument("--baseline", type=Path, default=baseline.DEFAULT, metavar="FILE")
    add = gating.add_mutually_exclusive_group().add_argument
    add("--update", action="store_true", help="write the baseline instead")
    add("--against", metavar="RUN", help="instead, check the baseline's launch counts against a recorded run")

    add = command("dashboard", _dashboard, "write the dashboard, one page that opens offline", reading).add_argument
    add("--out", type=Path, default=Path("build/dashboard.html"), metavar="FILE", help="default: %(default)s")
    add("--screenshot", type=Path, metavar="PNG", help="also save a picture of it, with headless Chromium")
    return root
