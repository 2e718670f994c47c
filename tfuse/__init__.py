"""A fusion compiler for PyTorch. Every name here is a promise for good."""

from tfuse.api.check import check
from tfuse.api.declared import Input
from tfuse.api.explain import explain
from tfuse.api.fuse import fuse
from tfuse.errors import (
    ArgumentError,
    Error,
    ExportError,
    IndexRangeError,
    InternalError,
    MemoryLimitError,
    MismatchError,
    OptionError,
    ScheduleError,
    ShapeError,
    TraceError,
)
from tfuse.frontend.custom_ops import cut
from tfuse.planning.plan import Plan, record
from tfuse.planning.recipe import Recipe
from tfuse.planning.segment import Segment
from tfuse.sched.schedule import Schedule

__all__ = [
    "ArgumentError",
    "Error",
    "ExportError",
    "IndexRangeError",
    "Input",
    "InternalError",
    "MemoryLimitError",
    "MismatchError",
    "OptionError",
    "Plan",
    "Recipe",
    "Schedule",
    "ScheduleError",
    "Segment",
    "ShapeError",
    "TraceError",
    "check",
    "cut",
    "explain",
    "fuse",
    "record",
]
