"""Least squares on the logarithms of times. Ranking a kernel's schedules counts for more than their level."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from tfuse.frontend.ops.attention_cost import Rates
from tfuse.sched.cost import CONSTANTS, Constants, Cost, Geometry, geometry_of, price
from tfuse.sched.device import H100
from tfuse.sched.dot_cost import DOT_CONSTANTS, DotConstants, dot_price
from tfuse.sched.library_cost import LIBRARY_CONSTANTS, LibraryConstants, Matmul, library_seconds
from tfuse.sched.nest import lower
from tfuse.sched.profile import Profile, profile

from .timings import Timing

__all__ = [
    "CONSTANTS",
    "DOT_CONSTANTS",
    "LIBRARY_CONSTANTS",
    "fit",
    "fit_library",
    "judge",
    "judge_library",
    "priceable",
]

Vector = NDArray[np.float64]
Fitted = TypeVar("Fitted", Constants, DotConstants)
Solved = TypeVar("Solved", Constants, DotConstants, LibraryConstants, Rates)
Calls = Sequence[tuple[Matmul, float]]  # of the library, with their microseconds

EVENT_MICROSECONDS = 3.0  # what the events measure around a kernel that does nothing
# The timings cannot tell these from others, so they keep their physical values.
FIXED = (
    "ragged_store",
    "l2_usable",
    "atomic_factor",
    "processor_bytes",
    "issue_rate",
    "shuffle_instructions",
    "spill_instructions",
    "dram_latency",
    "dot_slowdown",
    "gulped_bytes",
    "stored_bytes",
    "copied_bytes",
    "describing",
    "mixing",
    "across_rows",
)
PULL_TO_PRESENT = 0.08
LEVEL_DISCOUNT = 0.3  # of the error that all schedules of a kernel share


class Point(NamedTuple):
    profile: Profile
    geometry: Geometry
    timing: Timing

    def cost(self, constants: Constants | DotConstants) -> Cost:
        if isinstance(constants, DotConstants):
            return dot_price(self.profile, self.geometry, H100, constants)
        return price(self.profile, self.geometry, H100, constants)

    def predicted(self, constants: Constants | DotConstants) -> float:
        return min(self.cost(constants).seconds, 0.1) * 1e6 + EVENT_MICROSECONDS


def priceable(timings: Sequence[Timing]) -> list[Point]:
    nests = (lower(timing.schedule) for timing in timings)
    return [Point(profile(nest), geometry_of(nest), timing) for nest, timing in zip(nests, timings, strict=True)]


def judge(kernels: Sequence[Sequence[Point]], constants: Constants | DotConstants) -> str:
    errors = [abs(p.predicted(constants) / p.timing.microseconds - 1) for points in kernels for p in points]
    regrets = [
        min(points, key=lambda p: p.predicted(constants)).timing.microseconds
        / min(p.timing.microseconds for p in points)
        for points in kernels
    ]
    loss = statistics.geometric_mean(regrets) - 1
    return f"median error {statistics.median(errors):.1%}; its choice is {loss:.1%} slower than the best that was timed"


def fit(kernels: Sequence[Sequence[Point]], start: Fitted, steps: int) -> Fitted:
    """The points all have dots, or none has, and `start` is of their model."""
    every = [point for points in kernels for point in points]

    def register_errors(constants: Fitted) -> Vector:
        """A kernel that spills only tells that it needs more than it got."""
        errors = np.log([p.cost(constants).registers / (p.timing.registers + bool(p.timing.spills)) for p in every])
        return np.where([p.timing.spills for p in every], np.minimum(errors, 0), errors)

    def time_errors(constants: Fitted) -> Vector:
        errors = []
        for points in kernels:
            predicted = np.log([point.predicted(constants) for point in points])
            measured = np.log([point.timing.microseconds for point in points])
            # A schedule matters as far as it is, or seems to be, near the best.
            weights = np.exp(-2 * np.minimum(measured - measured.min(), predicted - predicted.min()))
            gaps = predicted - measured
            errors.append(weights * (gaps - np.average(gaps, weights=weights) * LEVEL_DISCOUNT))
        return np.concatenate(errors)

    counted = solve(start, lambda name: "register" in name, register_errors, steps)
    return solve(counted, lambda name: "register" not in name and name not in FIXED, time_errors, steps)


def _library_errors(calls: Calls, constants: LibraryConstants) -> Vector:
    busy = np.array([library_seconds(product, H100, constants) - H100.launch_seconds for product, _ in calls])
    errors: Vector = np.log((busy * 1e6 + EVENT_MICROSECONDS) / [measured for _, measured in calls])
    return errors


def judge_library(calls: Calls, constants: LibraryConstants) -> str:
    typical, most = np.percentile(abs(np.expm1(_library_errors(calls, constants))), [50, 90])
    return f"median error {typical:.1%}; nine in ten are within {most:.1%}"


def fit_library(calls: Calls, start: LibraryConstants, steps: int) -> LibraryConstants:
    return solve(start, lambda name: True, lambda own: _library_errors(calls, own), steps)


def solve(start: Solved, is_free: Callable[[str], bool], errors: Callable[[Solved], Vector], steps: int) -> Solved:
    names = [field.name for field in fields(start) if is_free(field.name) and getattr(start, field.name) > 0]
    origin = np.log([getattr(start, name) for name in names])

    def constants(logarithms: Vector) -> Solved:
        return replace(start, **dict(zip(names, map(float, np.exp(logarithms)), strict=True)))

    def residuals(logarithms: Vector) -> Vector:
        return np.concatenate([errors(constants(logarithms)), PULL_TO_PRESENT * (logarithms - origin)])

    return constants(least_squares(residuals, origin, loss="soft_l1", f_scale=0.2, max_nfev=steps).x)
