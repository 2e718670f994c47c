"""Tells a change from noise: between two runs by their noise bands, and along a series by change points."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

CONFIDENCE = 0.99
# Samples of one run share their buffers' addresses and the GPU's temperature, so they understate how runs differ.
# Two runs must be at least this far apart, each contributing half.
TOLERANCE = 0.05
TOLERANCE_US = 1.0


@dataclass(frozen=True)
class Band:
    """Where another run's median may fall without anything having changed."""

    low: float
    median: float
    high: float


def band(samples: Sequence[float], tolerance: float = TOLERANCE) -> Band:
    """The median's confidence interval, widened by the drift between runs."""
    ordered, rank = sorted(samples), _rank(len(samples))
    median = statistics.median(ordered)
    drift = max(median * tolerance, TOLERANCE_US) / 2
    return Band(max(ordered[rank] - drift, 0), median, ordered[-1 - rank] + drift)


@cache
def _rank(count: int) -> int:
    """Which order statistic, from either end, bounds the median. With few samples it is the extreme one."""
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
    return max(sum(tail < (1 - CONFIDENCE) / 2 for tail in tails) - 1, 0)


@dataclass(frozen=True)
class ChangePoint:
    index: int  # of the first value at the new level
    before: float
    after: float


def change_points(values: Sequence[float], tolerance: float = TOLERANCE) -> list[ChangePoint]:
    """Where a series moves to a new level and stays there for two runs or more, by PELT on its logarithm."""
    # A machine that only measures need not have it.
    import ruptures  # type: ignore[import-untyped]

    if len(values) < 4:
        return []
    signal = np.log(values)
    # Most neighbours share a level, so their differences give the noise: the median of |N(0, 2 s^2)| is 0.954 s.
    deviation = max(float(np.median(np.abs(np.diff(signal)))) / 0.954, tolerance / 5)
    penalty = 4 * deviation**2 * math.log(len(values))
    ends = ruptures.KernelCPD(kernel="linear", min_size=2).fit(signal).predict(pen=penalty)
    spans = list(pairwise([0, *map(int, ends)]))
    levels = [statistics.median(values[start:end]) for start, end in spans]
    points = []
    for (start, _), (before, after) in zip(spans[1:], pairwise(levels), strict=True):
        # A lone outlier gets a span of two with a neighbour, which is still at the old level.
        lasts = all(abs(math.log(value / before)) > tolerance / 2 for value in values[start : start + 2])
        held = all(abs(math.log(value / after)) > tolerance / 2 for value in values[start - 2 : start])
        if lasts and held and abs(after - before) > max(tolerance * min(before, after), TOLERANCE_US):
            points.append(ChangePoint(start, before, after))
    return points
