"""Prints runs and comparisons, as tables for a terminal or as Markdown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import get_args

from rich import box
from rich.console import Console
from rich.table import Table

from . import analysis, changes
from .analysis import REGRESSIONS, Difference
from .figures import GPU, Figure
from .history import History, Run
from .records import APART, BACKENDS, COPY, Planning, Result

_STYLES = dict.fromkeys([*REGRESSIONS, "worse", "differs"], "red")
_STYLES |= dict.fromkeys(["faster", "smaller", "better"], "green")

ASIDE = {"sweep", "control", "host"}  # families that count towards no mean


def new_console(stderr: bool = False) -> Console:
    """Names and messages are printed as they are, and a log's lines are not cut to a terminal's width."""
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    return console


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], console: Console, markdown: bool = False
) -> None:
    """A column whose title starts with `>` is aligned to the right."""
    if markdown:
        rule = ["---:" if column.startswith(">") else "---" for column in columns]
        escaped = [[" ".join(cell.split()).replace("|", r"\|").replace("<", "&lt;") for cell in row] for row in rows]
        for row in ([column.lstrip(">") for column in columns], rule, *escaped):
            console.print(f"| {' | '.join(row)} |")
        console.print()
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column.lstrip(">"), justify="right" if column.startswith(">") else "left", overflow="fold")
    for cells in rows:
        table.add_row(*cells, style=next((_STYLES[cell] for cell in cells if cell in _STYLES), None))
    console.print(table)


def print_problems(problems: Iterable[str], console: Console) -> None:
    for problem in problems:
        console.print(f"warning: {problem}", style="yellow")


def _time(result: Result | None) -> str:
    return "" if result is None else f"{result.median_us:.1f}" if result.gpu_us else result.status


def print_standing(run: Run, console: Console, markdown: bool = False) -> None:
    """Each backend's time over the floor, by family. Workloads with products are a group of their own."""
    plain: dict[str, list[str]] = {}
    products: dict[str, list[str]] = {}
    apart: dict[str, list[str]] = {}
    decoders: dict[str, list[str]] = {}
    for name, result in run.of(COPY).items():
        if result.family == "decoder":
            decoders[name] = [name]
        elif result.family in APART:
            apart.setdefault(result.family, []).append(name)
        else:
            group = products if result.suite in ("products", "attention") or result.family == "shape" else plain
            group.setdefault(result.family, []).append(name)
    together = [name for family, names in plain.items() if family not in ASIDE for name in names]
    if len(plain.keys() - ASIDE) > 1:
        plain["all but the sweep and controls" if plain.keys() & ASIDE else "all"] = together

    def print_means(title: str, groups: dict[str, list[str]], shown: Callable[[float], str] = "{:.2f}".format) -> None:
        def cell(backend: str, names: list[str]) -> str:
            mean, count = analysis.over_floor(run, backend, names) or (0, 0)
            return "" if not count else shown(mean) + (f" (of {count})" if count < len(names) else "")

        members = {name for names in groups.values() for name in names}
        if backends := [backend for backend in BACKENDS if backend != COPY and members & run.of(backend).keys()]:
            rows = [[group, str(len(names)), *(cell(b, names) for b in backends)] for group, names in groups.items()]
            console.print(f"\n{title}:" + "\n" * markdown)
            print_table(["Family", ">Workloads", *(f">{backend}" for backend in backends)], rows, console, markdown)

    print_means("GPU time over a copy's, geometric mean", plain)
    print_means("Products' GPU time over the floor, geometric mean", products)
    print_means("Other suites' GPU time over the floor, geometric mean", apart)
    print_means("The rate at which the weights stream, over a copy's", decoders, lambda mean: f"{1 / mean:.0%}")


def print_run(run: Run, console: Console, markdown: bool = False) -> None:
    console.print(f"{run.header.name} on {run.header.environment}. GPU microseconds:" + "\n" * markdown)
    backends = [backend for backend in BACKENDS if run.of(backend)]
    has_flops = any(result.flops_us for result in run.results.values())
    rows = []
    for name in dict.fromkeys(name for name, _ in run.results):
        ours = run.results.get((name, "tfuse"))
        details = [""] * 5
        if ours and ours.gpu_us:
            figures = ours.host_us, ours.cold_compile_s, ours.warm_compile_s, (ours.peak_bytes or 0) / 1e6
            details = [str(ours.launches), *("" if figure is None else f"{figure:.1f}" for figure in figures)]
        copy = run.results.get((name, COPY))
        floor = [f"{copy.floor_us:.1f}" if copy and copy.gpu_us else ""] * has_flops
        rows.append([name, *(_time(run.results.get((name, backend))) for backend in backends), *floor, *details])
    columns = [*backends, *["floor"] * has_flops, "tfuse's launches", "host us", "cold s", "warm s", "peak MB"]
    print_table(["Workload", *(f">{column}" for column in columns)], rows, console, markdown)
    print_standing(run, console, markdown)


def print_planning(plannings: Sequence[Planning], console: Console) -> None:
    smallest: dict[str, Planning] = {}
    rows = []
    for each in plannings:
        base = smallest.setdefault(each.graph, each)
        figures = (
            each.cpu_s,
            each.grown_bytes / 1e6,
            each.cpu_s / base.cpu_s,
            each.grown_bytes / (base.grown_bytes or 1),
        )
        rows.append([each.graph, str(each.size), str(each.launches), *(f"{figure:.1f}" for figure in figures)])
    print_table(["Graph", ">Size", ">Launches", ">CPU s", ">MB", ">Time, times", ">Memory, times"], rows, console)


def print_comparison(
    before: Run, after: Run, differences: list[Difference], console: Console, markdown: bool, everything: bool
) -> None:
    a, b = before.header, after.header
    where = a.environment if a.environment == b.environment else f"{a.environment}, and then {b.environment}"
    console.print(f"{a.name} -> {b.name} on {where}" + "\n" * markdown)
    order = get_args(analysis.Verdict)
    shown = [each for each in differences if everything or each.verdict not in ("same", "not measured", "new")]
    shown.sort(key=lambda each: (order.index(each.verdict), -(each.ratio or 0)))
    rows = [
        [
            each.workload,
            each.figure.title,
            _value(each.figure, each.before),
            _value(each.figure, each.after),
            _change(each.ratio),
            each.verdict,
            "; ".join(_clues(each, before, after)),
        ]
        for each in shown
    ]
    if rows:
        print_table(["Workload", "Figure", ">Before", ">After", ">Change", "Verdict", "Clues"], rows, console, markdown)
    for figure in dict.fromkeys(each.figure for each in differences):
        tally = _tally([each for each in differences if each.figure is figure])
        console.print("- " * markdown + f"{figure.title}: {tally}.")
    regressed = len({each.workload for each in differences if each.verdict in REGRESSIONS})
    outcome = f"Regression in {regressed} workload{'s' * (regressed > 1)}." if regressed else "No regression."
    console.print("\n" * markdown + outcome)


def _value(figure: Figure, result: Result | None) -> str:
    if band := figure.of(result):
        return figure.text(band.median)
    return result.status if result and result.status != "ok" else ""


def _change(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio - 1:+.1%}"


def _tally(differences: Sequence[Difference]) -> str:
    verdicts = Counter(each.verdict for each in differences)
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in get_args(analysis.Verdict) if verdicts[verdict])
    if not (ratios := [each.ratio for each in differences if each.ratio]):
        return counts
    extremes = f"from {_change(min(ratios))} to {_change(max(ratios))}"
    return f"{counts}; {_change(geometric_mean(ratios))} in the geometric mean, {extremes}"


def _clues(difference: Difference, before: Run, after: Run) -> Iterable[str]:
    """What else differs, which may say why."""
    old, new = difference.before, difference.after
    if new and new.message:
        yield new.message.splitlines()[0][:120]
    if not (old and new and old.gpu_us and new.gpu_us):
        return
    if old.suite != new.suite:
        yield f"now defined in {new.suite}"
    if old.launches != new.launches:
        yield f"launches {old.launches} -> {new.launches}"
    if old.segments and new.segments:
        yield (
            f"kernels changed, predicted {old.predicted_us:.0f} -> {new.predicted_us:.0f} us"
            if old.sources != new.sources
            else "same kernels"
        )
    copies = [run.results.get((difference.workload, COPY)) for run in (before, after)]
    drift = analysis.verdict(copies[0], copies[1])
    if difference.figure.name == GPU.name and drift in ("slower", "faster"):
        yield f"the copy is {drift} too" if drift == difference.verdict else f"the copy is {drift}"


def print_history(history: History, console: Console, markdown: bool = False) -> None:
    for environment, series in history.series().items():
        console.print(environment + "\n" * markdown)
        rows = []
        for run in series:
            bad = sum(result.status != "ok" for result in run.results.values())
            date = (run.header.committed or run.header.started)[:10]
            rows.append([run.header.name, date, str(len(run.results)), str(bad), run.header.subject])
        print_table(["Run", "Date", ">Results", ">Wrong or failed", "Subject"], rows, console, markdown)
        rows = [
            [
                shift.workload,
                shift.figure.title,
                shift.commits,
                shift.figure.text(shift.before),
                shift.figure.text(shift.after),
                _change(shift.after / shift.before if shift.before else None),
            ]
            for shift in changes.shifts(series)
        ]
        if rows:
            print_table(["Change point", "Figure", "Commits", ">Before", ">After", ">Change"], rows, console, markdown)
        else:
            console.print("No change points.\n")
