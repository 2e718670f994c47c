"""Noise bands, which tell a change between two runs from chance."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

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

    def overlaps(self, other: Band) -> bool:
        return self.low <= other.high and other.low <= self.high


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


def around(value: float, factor: float, least: float) -> Band:
    """For a figure with no samples. Two such bands part where their values are `factor` times and `least` apart."""
    half = math.sqrt(factor)
    return Band(max(min(value / half, value - least / 2), 0), value, max(value * half, value + least / 2))
