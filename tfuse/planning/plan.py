"""`Plan`: the public view of a program."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

import sympy
import torch

from tfuse.errors import ExportError
from tfuse.graph.extents import Shape, hinting
from tfuse.graph.node import Call, Node
from tfuse.planning.footprint import footprint
from tfuse.planning.loading import load
from tfuse.planning.program import Program
from tfuse.planning.recipe import recipe_text
from tfuse.planning.segment import Segment

_recordings: list[list[Plan]] = []
_recording_lock = threading.Lock()


@contextmanager
def record() -> Iterator[list[Plan]]:
    """Collects each plan that runs inside, on any thread, once and in the order of first use."""
    plans: list[Plan] = []
    with _recording_lock:
        _recordings.append(plans)
    try:
        yield plans
    finally:
        with _recording_lock:
            _recordings[:] = [other for other in _recordings if other is not plans]


def note_use(plan: Plan) -> None:
    if _recordings:
        with _recording_lock:
            for plans in _recordings:
                plans += [plan] * (plan not in plans)


class Function(Protocol):
    """What `fuse` knows of the function around a graph."""

    @property
    def result_shapes(self) -> Sequence[Shape] | None: ...

    def export(self, path: str | os.PathLike[str]) -> None: ...


class Plan:
    """How tfuse runs one graph."""

    def __init__(self, program: Program, function: Function | None = None) -> None:
        self._program, self._function = program, function

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self._program,)

    @property
    def device(self) -> torch.device:
        return self._program.planner.device

    @property
    def source(self) -> str:
        """The kernels and the host program."""
        return self._program.source

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(map(self._program.planner.shown, self._program.steps, self._program.texts))

    @property
    def output_shapes(self) -> tuple[tuple[sympy.Expr, ...], ...]:
        """The shape of each tensor that the graph returns, or that the fused function does."""
        planner = self._program.planner
        shapes = self._function.result_shapes if self._function and not planner.settings.backward else None
        if shapes is None:
            shapes = [node.shape for node in planner.graph.outputs if isinstance(node, Node)]
        return tuple(tuple(map(sympy.sympify, shape)) for shape in shapes)

    @property
    def launches(self) -> int:
        """Triton launches a call."""
        return sum(segment.launches for segment in self.segments)

    @property
    def peak_bytes(self) -> int:
        """The most memory that it holds at once, at the traced sizes. What forward saved counts for backward too."""
        return self._program.peak

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The ATen ops that are left to PyTorch, library calls aside."""
        calls = (step.call.attr_as(Call) for step in self._program.cut if step.call)
        return tuple(dict.fromkeys(str(call.target) for call in calls if call.kind == "fallback"))

    @property
    def recipe(self) -> str:
        """Its cuts and schedules, as Python for the `recipe` option."""
        planner = self._program.planner
        with hinting(planner.price.variant.hints(planner.graph.hints)):
            names, settings = planner.steering.directions.names, planner.settings
            return recipe_text(self._program.steps, names, settings.products, settings.backward)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Python file that runs the fused function, backward too, and needs only torch and Triton."""
        if self._function is None:
            raise ExportError(
                "only a fused function's plan can be exported: use tfuse.fuse(fn).plan(*args).export(path)"
            )
        self._function.export(path)

    def __repr__(self) -> str:
        return f"<Plan device={self.device} segments={len(self._program.cut)} launches={self.launches}>"

    def __str__(self) -> str:
        summary = f"plan for {self.device}: {self.launches} launches, fallbacks: {', '.join(self.fallbacks) or 'none'}"
        segments = (f"{n:>3} {segment}".replace("\n", "\n  ") for n, segment in enumerate(self.segments))
        return "\n".join([summary, *segments, *footprint(self._program)])

    @cached_property
    def _namespace(self) -> dict[str, Any]:
        return load(self._program)

    @property
    def _call(self) -> Callable[[list[Any]], list[Any]]:
        """The host program. It empties the list of arguments that it is given."""
        call: Callable[[list[Any]], list[Any]] = self._namespace["call"]
        return call

    def _start_compiling(self) -> None:
        if self.device.type == "cuda":
            self._namespace  # noqa: B018
