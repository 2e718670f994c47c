"""Ranks the workloads of a run by how far tfuse is from its prediction, from the floor and from Inductor."""

from __future__ import annotations

from statistics import geometric_mean
from typing import NamedTuple

from rich.console import Console

from ..errors import UsageError
from ..history import Run
from ..records import COPY
from ..report import print_table

BACKENDS = "tfuse", "inductor", COPY
BEHIND, BEHIND_US = 0.1, 1.0
MEASURES = "the prediction", "the floor", "Inductor's"


class Timed(NamedTuple):
    name: str
    us: float
    marks: tuple[float, float, float]  # the times of `MEASURES`

    def over(self, measure: int) -> float:
        """0 where nothing was predicted, as for a plan of fallbacks."""
        return self.us / self.marks[measure] if self.marks[measure] else 0

    @property
    def is_behind(self) -> bool:
        return self.over(-1) > 1 + BEHIND and self.us - self.marks[-1] > BEHIND_US


def print_ranking(run: Run, top: int, console: Console, markdown: bool = False) -> bool:
    """Whether tfuse was right on every workload. The worst of each table comes last."""
    ours, theirs, copies = results = [run.of(backend) for backend in BACKENDS]
    names = [name for name in ours if name in theirs and name in copies]
    if not names:
        raise UsageError(f"{run.header.name} has no workload that was measured with both tfuse and inductor")
    timed = [
        Timed(name, ours[name].median_us, (ours[name].predicted_us, copies[name].floor_us, theirs[name].median_us))
        for name in names
        if all(own[name].gpu_us for own in results)
    ]
    columns = ["Workload", ">tfuse, us", *(f">Over {title}" for title in MEASURES)]
    for measure, title in enumerate(MEASURES if timed else ()):
        worst = sorted(timed, key=lambda each: each.over(measure))[-top:]
        rows = [[each.name, f"{each.us:.1f}", *(f"{each.over(n):.2f}" for n in range(len(MEASURES)))] for each in worst]
        console.print(f"By time over {title}:" + "\n" * markdown)
        print_table(columns, rows, console, markdown)
    for result in (result for own in results for result in own.values() if result.status != "ok"):
        message = " ".join(result.message.split())[:200]
        console.print("- " * markdown + f"{result.workload} ({result.backend}) {result.status}: {message}", style="red")
    if timed:
        speed = geometric_mean(1 / each.over(-1) for each in timed)
        behind, last = sum(each.is_behind for each in timed), max(timed, key=lambda each: each.over(-1))
        console.print(
            "\n" * markdown + f"On the {len(timed)} of {len(ours)} workloads that have every time, "
            f"tfuse has {speed:.2f} times Inductor's speed in the geometric mean.\n"
            f"It is over {BEHIND:.0%} and {BEHIND_US:g} us behind on {behind} ({behind / len(timed):.1%}), "
            f"and at worst takes {last.over(-1):.2f} times as long ({last.name})."
        )
    return all(result.status == "ok" for result in ours.values())
