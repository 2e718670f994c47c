"""Judges the choice between a generated product and the library's, from a run that timed both and the choice."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from rich.console import Console

from .errors import UsageError
from .history import Run
from .records import FORMS, Result
from .report import print_table

CLOSE = 0.05


class Choice(NamedTuple):
    library: Result
    generated: Result
    auto: Result

    @property
    def is_timed(self) -> bool:
        return all(result.gpu_us for result in self)

    @property
    def twin(self) -> Result:
        """The form that has the same plan as the choice, if one has. Their times differ only by noise."""
        return next(result for result in self if _plan(result) == _plan(self.auto))

    def loss(self, result: Result) -> float:
        """Against the better form."""
        return result.median_us / min(self.library.median_us, self.generated.median_us) - 1

    def loss_to_library(self, result: Result) -> float:
        return result.median_us / self.library.median_us - 1


def _plan(result: Result) -> list[tuple[str, list[str], list[str]]]:
    return [(segment.kind, segment.ops, segment.schedules) for segment in result.segments]


def choices(run: Run) -> list[Choice]:
    forms = [run.of(backend) for backend in FORMS]
    found = [Choice(*(form[name] for form in forms)) for name in forms[0] if all(name in form for form in forms)]
    if not found:
        raise UsageError(f"{run.header.name} has no workload that was measured with all of {','.join(FORMS)}")
    return found


def print_choices(found: Sequence[Choice], console: Console, markdown: bool = False) -> None:
    """The worst comes last, beside the summary."""
    timed = sorted((each for each in found if each.is_timed), key=lambda each: each.loss(each.auto))
    rows = [
        [
            each.auto.workload,
            *(f"{us:.1f}" for result in each for us in (result.predicted_us, result.median_us)),
            "neither" if each.twin is each.auto else FORMS[each.twin.backend],
            f"{each.loss(each.auto):+.1%}",
        ]
        for each in timed
    ]
    times = [title for form in FORMS.values() for title in (f">{form}, predicted", ">measured")]
    print_table(["Workload", *times, "Same plan as", ">Over the better"], rows, console, markdown)
    for result in (result for each in found for result in each if result.status != "ok"):
        console.print(f"{result.workload} ({result.backend}) {result.status}: {result.message}", style="red")
    if not timed:
        return
    for how, field in (("By its own time", "auto"), ("By the time of the form with the same plan", "twin")):
        picks = [(each, getattr(each, field)) for each in timed]
        close = sum(each.loss(result) <= CLOSE for each, result in picks)
        worst, name = max((each.loss_to_library(result), result.workload) for each, result in picks)
        share = f"within {CLOSE:.0%} of the better form on {close} of {len(found)} ({close / len(found):.1%})"
        console.print(f"{how}, the choice is {share}, and at worst {worst:+.1%} against the library ({name}).")
    for form, results in zip(FORMS.values(), zip(*timed, strict=True), strict=True):
        error = median(abs(result.predicted_us / result.median_us - 1) for result in results)
        console.print(f"The median error of the prediction for {form} is {error:.1%}.")
