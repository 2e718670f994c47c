"""The figures of a result that are judged, each with its noise band."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from . import noise
from .noise import Band
from .records import Result

# The origin of these is the H100's history: one commit measured twice, and Inductor and eager measured again unchanged.
# A forward call's host time moved by up to 1.8 times.
HOST_FACTOR, HOST_US = 2.0, 10.0
# Backward waits for autograd's thread to wake, so the same call took 300 us in one run and 1000 us in another.
WAKING_US = 600.0
# Small workloads compile beside other workers, and 99% moved by under 3 times. Models moved by up to 1.4 times.
COMPILE_FACTOR, MODEL_COMPILE_FACTOR, COMPILE_S = 3.0, 2.0, 0.5
# Only the allocator's rounding moves it: by up to 2.1 MB, or by 1% of a large peak.
MEMORY_FACTOR, MEMORY_MB = 1.05, 2.5


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    unit: str
    digits: int
    band: Callable[[Result], Band | None]  # None if the result lacks the figure
    rise: Literal["slower", "larger"] = "slower"
    fall: Literal["faster", "smaller"] = "faster"

    def of(self, result: Result | None) -> Band | None:
        return self.band(result) if result and result.status == "ok" else None

    def text(self, value: float) -> str:
        return f"{value:.{self.digits}f} {self.unit}"


def gpu_time(tolerance: float = noise.TOLERANCE) -> Figure:
    return Figure("gpu", "GPU time", "us", 1, lambda result: noise.band(result.gpu_us, tolerance))


def _host(result: Result) -> Band | None:
    if result.host_us is None:
        return None
    band = noise.around(result.host_us, HOST_FACTOR, HOST_US)
    # A peer records no plans, so it may have a backward.
    is_forward = len({segment.plan for segment in result.segments}) == 1
    return band if is_forward else replace(band, high=max(band.high, result.host_us + WAKING_US))


def _compile(field: str, result: Result) -> Band | None:
    seconds, factor = getattr(result, field), MODEL_COMPILE_FACTOR if result.family == "model" else COMPILE_FACTOR
    return None if seconds is None else noise.around(seconds, factor, COMPILE_S)


def _memory(result: Result) -> Band | None:
    return None if result.peak_bytes is None else noise.around(result.peak_bytes / 1e6, MEMORY_FACTOR, MEMORY_MB)


GPU = gpu_time()
FIGURES = (
    GPU,
    Figure("host", "Host time", "us", 1, _host),
    Figure("cold", "Cold compile time", "s", 2, partial(_compile, "cold_compile_s")),
    Figure("warm", "Warm compile time", "s", 2, partial(_compile, "warm_compile_s")),
    Figure("memory", "Peak memory", "MB", 1, _memory, "larger", "smaller"),
)
