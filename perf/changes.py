"""Change points: the neighbouring commits of a series between which a workload's figure moved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from .figures import FIGURES, Figure
from .history import Run
from .noise import Band
from .records import Header, Result


@dataclass(frozen=True)
class Shift:
    """The cause lies after the run `last` and no later than the run `first`, which measured `before` and `after`."""

    workload: str
    figure: Figure
    last: Header
    first: Header
    before: float
    after: float

    @property
    def commits(self) -> str:
        return f"{self.last.commit[:7]}..{self.first.commit[:7]}"


@dataclass(frozen=True)
class _Point:
    header: Header
    result: Result
    band: Band


def shifts(series: Sequence[Run], backend: str = "tfuse") -> list[Shift]:
    """The change points of every figure of every workload, in runs of one environment."""
    return [
        Shift(name, figure, last.header, first.header, last.band.median, first.band.median)
        for figure in FIGURES
        for name, line in _lines(series, backend, figure).items()
        for last, first in _steps(line)
    ]


def _lines(series: Sequence[Run], backend: str, figure: Figure) -> dict[str, list[_Point]]:
    """For each workload, one point for each commit that has the figure."""
    lines: dict[str, dict[str, list[_Point]]] = {}
    for run in series:
        commit = run.header.commit[:7]
        for name, result in run.of(backend).items():
            line = lines.setdefault(name, {})
            if band := figure.of(result):
                line.setdefault(commit, []).append(_Point(run.header, result, band))
    return {name: list(map(_for_commit, line.values())) for name, line in lines.items()}


def _for_commit(points: Sequence[_Point]) -> _Point:
    """Its run without a label, or else its latest. Repeats of that run show more of the noise, and widen the band."""
    chosen = next((point for point in points if not point.header.label), points[-1])
    repeats = [point.band for point in points if point.band.overlaps(chosen.band)]
    band = replace(chosen.band, low=min(each.low for each in repeats), high=max(each.high for each in repeats))
    return replace(chosen, band=band)


def _steps(line: Sequence[_Point]) -> Iterator[tuple[_Point, _Point]]:
    """Neighbours whose bands are apart. Unless their kernels differ too, neither may be a stray measurement."""

    def are_apart(a: int, b: int) -> bool:
        return not line[a].band.overlaps(line[b].band)

    def may_stray(n: int) -> bool:
        """No later run bears it out yet, or those on both sides of it agree with each other and not with it."""
        if n in (0, len(line) - 1):
            return n > 0
        return are_apart(n - 1, n) and are_apart(n, n + 1) and not are_apart(n - 1, n + 1)

    for n in range(1, len(line)):
        has_cause = line[n - 1].result.sources != line[n].result.sources
        if are_apart(n - 1, n) and (has_cause or not (may_stray(n - 1) or may_stray(n))):
            yield line[n - 1], line[n]
