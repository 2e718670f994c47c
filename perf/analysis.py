"""What runs say: how tfuse stands against its peers, what differs between two runs, and where a series changed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from . import noise
from .errors import UsageError
from .history import Run
from .records import COPY, Header, Result

Verdict = Literal["broke", "slower", "faster", "fixed", "still broken", "same", "new", "not measured"]
REGRESSIONS = ("broke", "slower")


@dataclass(frozen=True)
class Difference:
    workload: str
    before: Result | None
    after: Result | None
    verdict: Verdict

    @property
    def ratio(self) -> float | None:
        if self.before and self.after and self.before.gpu_us and self.after.gpu_us:
            return self.after.median_us / self.before.median_us
        return None


def verdict(before: Result | None, after: Result | None, tolerance: float = noise.TOLERANCE) -> Verdict:
    """A time has changed if the two noise bands do not overlap."""
    if after is None:
        return "not measured"
    if after.status != "ok":
        return "still broken" if before and before.status != "ok" else "broke"
    if before is None:
        return "new"
    if before.status != "ok":
        return "fixed"
    old, new = noise.band(before.gpu_us, tolerance), noise.band(after.gpu_us, tolerance)
    return "slower" if new.low > old.high else "faster" if new.high < old.low else "same"


def compare(before: Run, after: Run, backend: str = "tfuse", tolerance: float = noise.TOLERANCE) -> list[Difference]:
    if before.header.device != after.header.device:
        devices = f"{before.header.device} and {after.header.device}"
        raise UsageError(f"the runs are from different devices, {devices}, so their times cannot be compared")
    old, new = before.of(backend), after.of(backend)
    if not old.keys() & new.keys():
        raise UsageError(f"{before.header.name} and {after.header.name} share no workload measured with {backend}")
    return [
        Difference(name, old.get(name), new.get(name), verdict(old.get(name), new.get(name), tolerance))
        for name in {**old, **new}
    ]


def over_floor(run: Run, backend: str, names: Iterable[str]) -> tuple[float, int] | None:
    """The geometric mean of time over the floor, and over how many of the workloads both are known."""
    results, copies = run.of(backend), run.of(COPY)
    pairs = [(results[name], copies[name]) for name in names if name in results and name in copies]
    ratios = [a.median_us / b.floor_us for a, b in pairs if a.gpu_us and b.gpu_us]
    return (geometric_mean(ratios), len(ratios)) if ratios else None


@dataclass(frozen=True)
class Shift:
    """A change point of one workload. The cause lies after the run `last` and no later than the run `first`."""

    workload: str
    last: Header
    first: Header
    before_us: float
    after_us: float

    @property
    def commits(self) -> str:
        return f"{self.last.commit[:7]}..{self.first.commit[:7]}"


def shifts(series: Sequence[Run], backend: str = "tfuse") -> list[Shift]:
    """The change points of every workload, in runs of one environment."""
    points: dict[str, list[tuple[Header, float]]] = {}
    for run in series:
        for name, result in run.of(backend).items():
            if result.gpu_us:
                points.setdefault(name, []).append((run.header, result.median_us))
    return [
        Shift(name, line[point.index - 1][0], line[point.index][0], point.before, point.after)
        for name, line in points.items()
        for point in noise.change_points([median for _, median in line])
    ]
