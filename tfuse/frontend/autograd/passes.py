"""Plans as AOTAutograd calls them and caches them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.autograd import forward_ad

from tfuse.errors import ArgumentError, MemoryLimitError
from tfuse.frontend import torch_private
from tfuse.frontend.autograd import program_cache, torch_cudagraphs
from tfuse.frontend.autograd.gradients import Case, Flow
from tfuse.frontend.autograd.torch_cudagraphs import Capture
from tfuse.frontend.autograd.torch_joins import Views
from tfuse.frontend.importing.in_place import in_place
from tfuse.frontend.torch_private import IS_ON, PROFILER, has_function_modes, in_forward_mode, is_autocasting
from tfuse.graph.node import Graph
from tfuse.planning.pipeline import compile_program
from tfuse.planning.plan import Function, Plan, note_use
from tfuse.planning.profiling import profiled
from tfuse.planning.program import Program
from tfuse.planning.steering import Settings
from tfuse.runtime import progress, workers
from tfuse.segment.memory import Saved

NODES_FOR_WORKERS = 1000  # Such a graph has many kernels, and takes longer to plan than workers take to start.


@dataclass
class Pass:
    """A forward, or one case of a backward. It empties the list of arguments."""

    plan: Plan
    capture: Capture | None
    warns: bool = False
    _run: Callable[[list[Any]], Any] | None = field(default=None, init=False)

    @property
    def programs(self) -> list[Program]:
        return [self.plan._program]

    def __call__(self, args: list[Any]) -> Any:
        if is_autocasting() or has_function_modes():  # The graph has what they did while it was traced.
            with torch_private.plain_ops():
                return self(args)
        if in_forward_mode() and any(map(_has_a_tangent, args)):
            raise ArgumentError("kernels would drop forward-mode AD's tangents; compile a call of torch.func.jvp")
        note_use(self.plan)
        if self._run is None:
            if self.plan.peak_bytes > (limit := self.plan._program.planner.settings.memory_limit):
                raise MemoryLimitError(limit, self.plan.peak_bytes)  # It is a case of backward that was planned late.
            if self.warns:
                _warn_of_the_interpreter()
            call = self.plan._call
            self._run = torch_cudagraphs.replayed(call, self.capture, args) if self.capture else call
        return profiled(self.plan)(args) if PROFILER[IS_ON] and not self.capture else self._run(args)


def planned(graph: Graph, settings: Settings, is_kept: bool, saved: tuple[Saved, ...] = ()) -> Program:
    def plan() -> Program:
        if is_kept and len(graph.nodes) > NODES_FOR_WORKERS and any(own.device.type == "cuda" for own in graph.nodes):
            workers.start()
        return compile_program(in_place(graph), settings, saved)

    with progress.stage("planning backward" if settings.backward else "planning forward"), torch_private.real_tensors():
        return program_cache.kept(graph, settings, saved, plan) if is_kept else plan()


class _Request(threading.local):
    """AOTAutograd's wrappers lie between the code that knows the case and the pass."""

    case: Case | None = None
    shares: list[Any]


_request = _Request()


@dataclass(eq=False, repr=False)
class Backward:
    """A pass for each case that it meets."""

    flow: Flow
    views: Views
    _settings: Settings
    _is_kept: bool
    _saved: tuple[Saved, ...]
    _capture: Capture | None
    _function: Function | None
    _passes: dict[Case, Pass] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self[self.flow.everything].plan

    @property
    def programs(self) -> list[Program]:
        return [own.plan._program for own in self._passes.values()]

    def __getitem__(self, case: Case) -> Pass:
        if case.hooked and not any(own.is_donated for own in self._saved):
            return self[case._replace(hooked=False)]
        if case not in self._passes:
            # After shares, backward proper will still read what was saved.
            is_shared = case.shares or case.hooked
            saved = tuple(own._replace(is_donated=False) if is_shared else own for own in self._saved)
            plan = Plan(planned(self.flow.pruned(case), self._settings, self._is_kept, saved), self._function)
            self._passes[case] = Pass(plan, None if case.shares else self._capture)
        return self._passes[case]

    @contextmanager
    def running(self, case: Case) -> Iterator[list[Any]]:
        """A call inside runs this case. If that gives shares, they go to the list."""
        outer, _request.case, _request.shares = _request.case, case, []
        try:
            yield _request.shares
        finally:
            _request.case = outer

    def __call__(self, args: list[Any]) -> Any:
        case = _request.case or self.flow.everything
        for n, position in enumerate(self.flow.inputs):
            if not case.arriving >> n & 1:
                args[position] = 0  # A CUDA graph takes tensors and ints.
        if not case.shares:
            return self[case](args)
        _request.shares += self[case](args)
        return [None] * len(self.flow.graph.outputs)


def _has_a_tangent(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None


@cache
def _warn_of_the_interpreter() -> None:
    warnings.warn(
        "tfuse found no GPU, so CPU tensors run its kernels in Triton's interpreter. "
        "That is for checking and not for speed; the option cpu='eager' leaves them to PyTorch.",
        stacklevel=2,
    )
