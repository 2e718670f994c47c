"""The passes from a graph to a program, in their order."""

from __future__ import annotations

from collections.abc import Container

from tfuse.graph.invariance import invariant
from tfuse.graph.node import Graph
from tfuse.graph.products import with_factors
from tfuse.graph.rewrite import simplify
from tfuse.planning.planner import Planner
from tfuse.planning.program import Program
from tfuse.planning.steering import Settings
from tfuse.runtime import torch_cuda
from tfuse.segment.reuse import with_spent_buffers


def compile_program(graph: Graph, settings: Settings, donated: Container[int] = ()) -> Program:
    """The program may overwrite the `donated` inputs."""
    if settings.batch_invariant:
        has_dots = all(torch_cuda.describe(node.device).has_dots for node in graph.nodes if node.product)
        graph = invariant(graph, settings.products != "library", has_dots)
    graph = simplify(graph)
    if settings.products != "library" and settings.contract:
        graph = with_factors(graph)
    planner = Planner.of(graph, settings)
    steps = planner.segment()  # cuts, schedules and packs
    steps = with_spent_buffers(graph, steps, donated)
    return Program.of(planner, steps)
