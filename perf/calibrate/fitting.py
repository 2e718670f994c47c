"""Least squares on the logarithms of times. Ranking a kernel's schedules counts for more than their level."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from perf.calibrate.timings import Timing
from tfuse.sched.cost import CONSTANTS, Constants, Geometry, geometry_of, price
from tfuse.sched.device import H100
from tfuse.sched.nest import lower
from tfuse.sched.profile import Profile, profile

__all__ = ["CONSTANTS", "fit", "judge", "priceable"]

Vector = NDArray[np.float64]

EVENT_MICROSECONDS = 3.0  # what the events measure around a kernel that does nothing
REGISTERS = ("base_registers", "register_factor", "scalar_registers")
# The timings cannot tell these from others, so they keep their physical values.
FIXED = (
    "l2_usable",
    "atomic_factor",
    "processor_bytes",
    "issue_rate",
    "shuffle_instructions",
    "spill_instructions",
    "dram_latency",
)
PULL_TO_PRESENT = 0.08


class Point(NamedTuple):
    profile: Profile
    geometry: Geometry
    timing: Timing

    def predicted(self, constants: Constants) -> float:
        return min(price(self.profile, self.geometry, H100, constants).seconds, 0.1) * 1e6 + EVENT_MICROSECONDS


def priceable(timings: Sequence[Timing]) -> list[Point]:
    nests = (lower(timing.schedule) for timing in timings)
    return [Point(profile(nest), geometry_of(nest), timing) for nest, timing in zip(nests, timings, strict=True)]


def judge(kernels: Sequence[Sequence[Point]], constants: Constants) -> str:
    errors = [abs(p.predicted(constants) / p.timing.microseconds - 1) for points in kernels for p in points]
    regrets = [
        min(points, key=lambda p: p.predicted(constants)).timing.microseconds
        / min(p.timing.microseconds for p in points)
        for points in kernels
    ]
    loss = statistics.geometric_mean(regrets) - 1
    return f"median error {statistics.median(errors):.1%}; its choice is {loss:.1%} slower than the best that was timed"


def fit(kernels: Sequence[Sequence[Point]], steps: int) -> Constants:
    unspilled = [point for points in kernels for point in points if not point.timing.spills]

    def register_errors(constants: Constants) -> Vector:
        return np.log([price(p.profile, p.geometry, H100, constants).registers / p.timing.registers for p in unspilled])

    def time_errors(constants: Constants) -> Vector:
        errors = []
        for points in kernels:
            predicted = np.log([point.predicted(constants) for point in points])
            measured = np.log([point.timing.microseconds for point in points])
            # A schedule matters as far as it is, or seems to be, near the best.
            weights = np.exp(-2 * np.minimum(measured - measured.min(), predicted - predicted.min()))
            gaps = predicted - measured
            errors.append(weights * (gaps - np.average(gaps, weights=weights) / 2))
        return np.concatenate(errors)

    timed = [field.name for field in fields(Constants) if field.name not in REGISTERS + FIXED]
    return _solve(_solve(CONSTANTS, REGISTERS, register_errors, steps), timed, time_errors, steps)


def _solve(start: Constants, names: Sequence[str], errors: Callable[[Constants], Vector], steps: int) -> Constants:
    origin = np.log([getattr(start, name) for name in names])

    def constants(logarithms: Vector) -> Constants:
        return replace(start, **dict(zip(names, map(float, np.exp(logarithms)), strict=True)))

    def residuals(logarithms: Vector) -> Vector:
        return np.concatenate([errors(constants(logarithms)), PULL_TO_PRESENT * (logarithms - origin)])

    return constants(least_squares(residuals, origin, loss="soft_l1", f_scale=0.2, max_nfev=steps).x)
