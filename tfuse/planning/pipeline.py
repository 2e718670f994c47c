"""The passes from a graph to a program, in their order."""

from __future__ import annotations

import math

from tfuse.graph.invariance import invariant
from tfuse.graph.node import Graph
from tfuse.graph.products import with_factors
from tfuse.graph.rewrite import simplify
from tfuse.planning.economy import Planned, economical
from tfuse.planning.planner import Planner
from tfuse.planning.program import Program
from tfuse.planning.steering import Settings
from tfuse.runtime import torch_cuda
from tfuse.segment.memory import Saved
from tfuse.segment.reuse import with_spent_buffers


def compile_program(graph: Graph, settings: Settings, saved: tuple[Saved, ...] = ()) -> Program:
    if settings.batch_invariant:
        has_dots = all(torch_cuda.describe(node.device).has_dots for node in graph.nodes if node.pattern)
        graph = invariant(graph, settings.products != "library", has_dots)
    graph = simplify(graph)
    if settings.products != "library" and settings.contract:
        graph = with_factors(graph)

    def plan(graph: Graph, settings: Settings) -> Planned:
        planner = Planner.of(graph, settings, saved)
        steps = planner.segment()  # cuts, relieves memory, schedules and packs
        planned = Planned(planner, with_spent_buffers(graph, steps, saved))
        if settings.memory_limit == math.inf or planned.memory.peak <= settings.memory_limit:
            return planned
        if settings.autotune:  # What is faster may hold more.
            return plan(graph, settings._replace(autotune=False))
        if not settings.shuns_fleeting and any(root.origin.fleeting for step in steps for root in step.roots):
            return min(planned, plan(graph, settings._replace(shuns_fleeting=True)), key=lambda own: own.memory.peak)
        return planned

    chosen = economical(graph, settings, plan)  # It may plan again, in chunks.
    return Program.of(chosen.planner, chosen.steps)
