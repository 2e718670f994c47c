"""A program: the steps that compute a graph, and the module that runs them. It is what the cache keeps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from tfuse.graph.node import Graph
from tfuse.planning.planner import Planner, VariantKey
from tfuse.segment.memory import Memory
from tfuse.segment.pricing import Scheduled
from tfuse.segment.steps import Step
from tfuse.triton_gen import launcher
from tfuse.triton_gen.host import Host
from tfuse.triton_gen.launcher import Launcher, as_tuple


class Entry(NamedTuple):
    """A launcher of the source, with what it takes to plan it again."""

    name: str
    step: Step  # without its schedules
    key: VariantKey  # of the traced sizes
    kernels: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Program:
    planner: Planner
    cut: tuple[Step, ...]  # without their schedules
    source: str
    texts: tuple[str, ...]  # each step's lines of the host program
    constants: tuple[Any, ...]  # that the source cannot spell
    entries: tuple[Entry, ...]
    peak: int  # bytes, at the traced sizes

    @staticmethod
    def of(planner: Planner, steps: Sequence[Step]) -> Program:
        launchers = _Launchers(planner)
        host = Host(planner.graph, steps, launchers.expression)
        kernels = (kernel for made in launchers.made for kernel in made.kernels)
        source = launcher.module(kernels, *(made.source for made in launchers.made), *launchers.tables, host.source)
        cut = tuple(map(_unscheduled, steps))
        memory, entries = planner.memory(steps), tuple(launchers.entries)
        program = Program(planner, cut, source, tuple(host.texts), tuple(host.constants), entries, memory.peak)
        vars(program).update(steps=tuple(steps), memory=memory)
        return program

    def __getstate__(self) -> dict[str, Any]:
        """Schedules are left out. Nodes go first, in order, to spare recursion."""
        return {"_nodes": self.graph.nodes} | {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def graph(self) -> Graph:
        return self.planner.graph

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """With their schedules, which a program from the cache has to find again."""
        return tuple(map(self.planner.scheduled, self.cut))

    @cached_property
    def memory(self) -> Memory:
        return self.planner.memory(self.steps)


class _Launchers:
    """Equal steps share a launcher, and symbolic ones pick a variant from a table."""

    def __init__(self, planner: Planner) -> None:
        self.made: list[Launcher] = []
        self.tables: list[str] = []
        self.entries: list[Entry] = []
        self._planner = planner
        self._expressions: dict[Hashable, str] = {}

    def expression(self, step: Step) -> str:
        structure = launcher.structure(step)
        if structure not in self._expressions:
            self._expressions[structure] = self._add(step)
        return self._expressions[structure]

    def _add(self, step: Step) -> str:
        planner, number = self._planner, len(self.entries)
        name, key = f"run_{launcher.label(step)}_{number}", planner.traced_key(step)
        self.made.append(made := planner.traced_launcher(name, step))
        self.entries.append(Entry(name, _unscheduled(step), key, tuple(kernel.name for kernel in made.kernels)))
        if not key:
            return name
        self.tables.append(f"{name} = variants({number}, {{{as_tuple(key)}: {name}}})\n")
        return f"{name}[{as_tuple(f'{planner.classify[s].__name__}({s.name})' for s in launcher.key_symbols(step))}]"


def _unscheduled(step: Step) -> Step:
    return replace(step, scheduled=tuple(Scheduled(one.fragment, ()) for one in step.scheduled))
