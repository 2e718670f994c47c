"""What runs say: how tfuse stands against its peers, and what differs between two runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from .errors import UsageError
from .figures import FIGURES, GPU, Figure
from .history import Run
from .records import COPY, Result

Verdict = Literal[
    "broke", "slower", "larger", "faster", "smaller", "fixed", "still broken", "same", "new", "not measured"
]
REGRESSIONS = ("broke", "slower", "larger")


@dataclass(frozen=True)
class Difference:
    workload: str
    figure: Figure
    before: Result | None
    after: Result | None
    verdict: Verdict

    @property
    def ratio(self) -> float | None:
        old, new = self.figure.of(self.before), self.figure.of(self.after)
        return new.median / old.median if old and new and old.median else None


def verdict(before: Result | None, after: Result | None, figure: Figure = GPU) -> Verdict:
    """A figure has changed if the two noise bands do not overlap."""
    if after is None:
        return "not measured"
    if after.status != "ok":
        return "still broken" if before and before.status != "ok" else "broke"
    if before and before.status != "ok":
        return "fixed"
    old, new = figure.of(before), figure.of(after)
    if not (old and new):
        return "new" if new else "not measured"
    return "same" if old.overlaps(new) else figure.rise if new.median > old.median else figure.fall


def compare(before: Run, after: Run, backend: str = "tfuse", figures: Sequence[Figure] = FIGURES) -> list[Difference]:
    """The first figure is given for every workload, so it also tells of those that broke; the others where known."""
    if before.header.device != after.header.device:
        devices = f"{before.header.device} and {after.header.device}"
        raise UsageError(f"the runs are from different devices, {devices}, so their times cannot be compared")
    old, new = before.of(backend), after.of(backend)
    if not old.keys() & new.keys():
        raise UsageError(f"{before.header.name} and {after.header.name} share no workload measured with {backend}")
    return [
        Difference(name, figure, old.get(name), new.get(name), verdict(old.get(name), new.get(name), figure))
        for figure in figures
        for name in {**old, **new}
        if figure is figures[0] or (figure.of(old.get(name)) and figure.of(new.get(name)))
    ]


def over_floor(run: Run, backend: str, names: Iterable[str]) -> tuple[float, int] | None:
    """The geometric mean of time over the floor, and over how many of the workloads both are known."""
    results, copies = run.of(backend), run.of(COPY)
    pairs = [(results[name], copies[name]) for name in names if name in results and name in copies]
    ratios = [a.median_us / b.floor_us for a, b in pairs if a.gpu_us and b.gpu_us]
    return (geometric_mean(ratios), len(ratios)) if ratios else None
