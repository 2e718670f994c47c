"""The plan of one graph: the whole pipeline, from the graph to a program that can be called."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import sympy
import torch

from tfuse.errors import ScheduleError
from tfuse.graph.extents import DEFAULT_HINT
from tfuse.graph.node import Graph, Node
from tfuse.graph.rewrite import simplify
from tfuse.graph.variants import inner_class, inner_symbols, outer_class
from tfuse.runtime import torch_cuda
from tfuse.runtime.segment import Segment
from tfuse.runtime.support import Launchable, execute, load_all
from tfuse.sched.schedule import Schedule
from tfuse.sched.search import stages_of
from tfuse.segment.pricing import Part, Pricer
from tfuse.segment.steps import Step, segment, variant_steps
from tfuse.triton_gen import launcher
from tfuse.triton_gen.host import Host

ScheduleHook = Callable[[Segment], Schedule | None]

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


class Plan:
    """How tfuse runs one graph."""

    def __init__(self, graph: Graph, hook: ScheduleHook | None = None) -> None:
        self._graph, self._hook = simplify(graph), hook
        devices = [node.device for node in self._graph.nodes] or [torch.device("cpu")]
        self.device: torch.device = next((device for device in devices if device.type == "cuda"), devices[0])
        inner = inner_symbols(self._graph)
        symbols = set().union(*(node.symbols for node in self._graph.nodes))
        self._classify = {s: inner_class if s in inner else outer_class for s in symbols if s.is_integer}
        classes = {s: classify(graph.hints.get(s, DEFAULT_HINT - 1)) for s, classify in self._classify.items()}
        self._price = Pricer(torch_cuda.describe(self.device), classes)
        self._steps = segment(self._graph, self._price, partial(self._reschedule, self._price))
        self._output_shapes = [node.shape for node in self._graph.outputs if isinstance(node, Node)]

        self._launchers: dict[Hashable, tuple[launcher.Launcher, str]] = {}
        self._tables: list[str] = []
        self._symbolic: list[Step] = []
        self._host = Host(self._graph, self._steps, self._function)
        functions = (function for function, _ in self._launchers.values())
        self.source: str = launcher.module(functions, *self._tables, self._host.source)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(map(partial(self._segment, self._price), self._steps, self._host.texts))

    @property
    def output_shapes(self) -> tuple[tuple[sympy.Expr, ...], ...]:
        """The shape of each tensor that the graph returns."""
        return tuple(tuple(map(sympy.sympify, shape)) for shape in self._output_shapes)

    @property
    def launches(self) -> int:
        """Triton launches a call."""
        return sum(segment.launches for segment in self.segments)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """The ATen ops that are left to PyTorch, library calls aside."""
        calls = (step.call.attr for step in self._steps if step.call)
        return tuple(dict.fromkeys(str(call.target) for call in calls if call.kind == "fallback"))

    def __repr__(self) -> str:
        return f"<Plan for {self.device}: {len(self._steps)} segments, {self.launches} launches>"

    def __str__(self) -> str:
        summary = f"plan for {self.device}: {self.launches} launches, fallbacks: {', '.join(self.fallbacks) or 'none'}"
        return "\n".join(
            [summary, *(f"{n:>3} {segment}".replace("\n", "\n  ") for n, segment in enumerate(self.segments))]
        )

    def _run(self, args: list[Any]) -> list[Any]:
        if _recordings:
            with _recording_lock:
                for plans in _recordings:
                    plans += [self] * (self not in plans)
        return self._call(args)

    @cached_property
    def _call(self) -> Callable[[list[Any]], list[Any]]:
        call: Callable[[list[Any]], list[Any]] = self._load(self.source)["call"]
        return call

    def _load(self, source: str) -> dict[str, Any]:
        namespace = execute(source, constants=self._host.constants, variants=partial(_Variants, self))
        if self.device.type == "cuda":
            load_all((v for v in namespace.values() if isinstance(v, Launchable)), self.device.index or 0)
        return namespace

    def _segment(self, price: Pricer, step: Step, text: str = "") -> Segment:
        classes = price.classes if step.call else {s: price.classes[s] for s in launcher.key_symbols(step)}
        return Segment(step, price.device, Pricer(price.device, classes).variant, self._graph.hints, text)

    def _function(self, step: Step) -> str:
        """The expression for a step's launcher. Equal steps share one, and symbolic ones pick a variant."""
        key = launcher.structure(step)
        if key not in self._launchers:
            name = expression = f"run_{launcher.label(step)}_{len(self._launchers)}"
            symbols = launcher.key_symbols(step)
            if symbols:
                classes = launcher.as_tuple(self._price.classes[s] for s in symbols)
                self._tables.append(f"{name} = variants({len(self._symbolic)}, {{{classes}: {name}}})\n")
                self._symbolic.append(step)
                expression += f"[{launcher.as_tuple(f'{self._classify[s].__name__}({s.name})' for s in symbols)}]"
            variant = self._segment(self._price, step)._variant
            self._launchers[key] = launcher.launcher(name, step, [step], variant), expression
        return self._launchers[key][1]

    def _variant(self, number: int, key: tuple[tuple[int, int, int], ...]) -> Callable[..., Any]:
        step = self._symbolic[number]
        price = Pricer(self._price.device, dict(zip(launcher.key_symbols(step), key, strict=True)))
        steps = variant_steps(self._graph, step, price, partial(self._reschedule, price))
        function: Callable[..., Any] = self._load(
            launcher.module([launcher.launcher("run", step, steps, price.variant)])
        )["run"]
        return function

    def _reschedule(self, price: Pricer, part: Part, reason: str) -> Part:
        """Show the user's hook each domain as a segment of its own."""
        if self._hook is None:
            return part
        chains = []
        for chain in part.chains:
            alone = Step((Part(part.fragment, (chain,)),), None, part.fragment.roots, part.fragment.loads, reason)
            schedule = self._hook(self._segment(price, alone))
            if schedule is not None and not isinstance(schedule, Schedule):
                raise ScheduleError(
                    f"the schedule option must return a Schedule or None, not {type(schedule).__name__}"
                )
            if schedule is not None and schedule._domain != chain[0].nest.schedule._domain:
                raise ScheduleError("the schedule belongs to another segment; derive it from segment.schedule")
            chains.append(chain if schedule is None else stages_of(schedule, price.device))
        return Part(part.fragment, tuple(chains))


class _Variants(dict[Any, Callable[..., Any]]):
    """A step's launchers by the classes of its symbols. A missing one is planned on first use."""

    def __init__(self, plan: Plan, number: int, first: dict[Any, Callable[..., Any]]) -> None:
        super().__init__(first)
        self._plan, self._number = plan, number

    def __missing__(self, key: Any) -> Callable[..., Any]:
        return self.setdefault(key, self._plan._variant(self._number, key))
