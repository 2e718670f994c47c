"""What a history file holds: a `Header` on its first line and a `Result` or a `Planning` on each other."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

# Raise it when a field changes its meaning or goes. A reader ignores fields that it does not know.
FORMAT = 1

COPY = "copy"
FORMS = {f"tfuse-{form}": form for form in ("library", "generated", "auto")}  # with that value of `products`
BACKENDS = ("tfuse", *FORMS, "tfuse-tuned", "eager", "inductor", "inductor-tuned", COPY)
# Families that were collected for being hard, or that a copy is no yardstick for. Each has a mean of its own.
APART = "cliff", "stencil", "convolution", "sdpa"

Record = TypeVar("Record")


@dataclass(frozen=True)
class Header:
    """What was measured, and on what. Files that agree on all but the last four fields are parts of one run."""

    commit: str
    label: str  # tells runs of one commit apart
    device: str
    torch: str
    triton: str
    started: str  # ISO 8601, as `committed` is
    committed: str = ""
    subject: str = ""
    format: int = FORMAT

    def __post_init__(self) -> None:
        for moment in (self.started, self.committed or self.started):
            datetime.fromisoformat(moment)

    @property
    def name(self) -> str:
        return self.commit[:7] + (f"+{self.label}" if self.label else "")

    @property
    def environment(self) -> str:
        """Runs form a series only if they agree on this."""
        return f"{self.device}, torch {self.torch}, Triton {self.triton}"


@dataclass(frozen=True)
class Kernel:
    """What the profiler saw of one kernel, copy or fill during one call."""

    name: str
    launches: int
    us: float


@dataclass(frozen=True)
class Segment:
    """A segment of one of tfuse's plans. The figures are for one of its `count` occurrences."""

    plan: int  # in the order of first use, so forward comes before backward
    count: int
    kind: str
    ops: list[str]
    reason: str
    schedules: list[str]
    launches: int
    bytes: int
    predicted_us: float
    source: str


@dataclass(frozen=True)
class Result:
    """One workload under one backend. Only a result that is "ok" has times."""

    workload: str
    backend: str
    suite: str  # its name, or the path of the user's file
    family: str
    status: Literal["ok", "wrong", "failed"]
    message: str = ""
    sweep: tuple[str, str, int] | None = None
    bytes: int | None = None  # what the copy moves
    flops_us: float | None = None  # beside the copy: the workload's flops at a large library product's rate
    gpu_us: list[float] = field(default_factory=list)
    host_us: float | None = None
    cold_compile_s: float | None = None
    warm_compile_s: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    eager_error: float | None = None
    kernels: list[Kernel] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)

    def __post_init__(self) -> None:
        if bool(self.gpu_us) != (self.status == "ok") or any(sample <= 0 for sample in self.gpu_us):
            raise ValueError("a result must have positive times if its status is 'ok', and none otherwise")

    @property
    def median_us(self) -> float:
        return statistics.median(self.gpu_us)

    @property
    def floor_us(self) -> float:
        """Of the copy's result: the time that no compiler is expected to beat."""
        return max(self.median_us, self.flops_us or 0)

    @property
    def launches(self) -> int:
        return sum(kernel.launches for kernel in self.kernels)

    @property
    def generated_launches(self) -> int:
        """Those of tfuse's own kernels."""
        return sum(kernel.launches for kernel in self.kernels if kernel.name.startswith("tfuse_"))

    @property
    def sources(self) -> list[str]:
        return [segment.source for segment in self.segments]

    @property
    def predicted_us(self) -> float:
        return sum(segment.count * segment.predicted_us for segment in self.segments)


@dataclass(frozen=True)
class Planning:
    """Tracing and planning one graph of a family that grows with `size`."""

    graph: str
    size: int
    cpu_s: float
    grown_bytes: int  # of the process's peak resident memory
    launches: int


def encode(record: Header | Result | Planning) -> str:
    fields = {name: value for name, value in dataclasses.asdict(record).items() if value not in (None, [])}
    return json.dumps(fields, separators=(",", ":"), allow_nan=False) + "\n"


def decode(kind: type[Record], value: Any) -> Record:
    """Build a dataclass from parsed JSON. ValueError says which field does not fit its annotation."""
    record: Record = _fit(kind, value, kind.__name__.lower())
    return record


_hints = cache(get_type_hints)


def _fit(kind: Any, value: Any, where: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _fit(parts[0], value, where)
    if origin is Literal and value in parts:
        return value
    if origin is list and isinstance(value, list):
        return [_fit(parts[0], item, where) for item in value]
    if origin is tuple and isinstance(value, list) and len(value) == len(parts):
        return tuple(_fit(part, item, where) for part, item in zip(parts, value, strict=True))
    if origin is dict and isinstance(value, dict):
        return {key: _fit(parts[1], item, key) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        given = {name: _fit(hint, value[name], name) for name, hint in _hints(kind).items() if name in value}
        try:
            return kind(**given)
        except TypeError as error:
            raise ValueError(f"{where} is {str(error).partition('() ')[2]}") from None
    if kind in (int, str) and type(value) is kind:
        return value
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return value
    raise ValueError(f"{where} cannot be {json.dumps(value)[:40]}")
