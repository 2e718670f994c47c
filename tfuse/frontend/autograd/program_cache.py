"""Keeps programs on disk by the graph that they were planned from, for where AOTAutograd's cache has no entry."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

import sympy
import torch

from tfuse.frontend.torch_private import OpOverload, pickled, unpickled
from tfuse.graph.node import Fold, Graph, Node, Serial
from tfuse.graph.pointwise import OPS
from tfuse.planning.plan import Plan
from tfuse.planning.program import Program
from tfuse.planning.steering import Settings
from tfuse.runtime import cache, torch_cuda
from tfuse.sched.monoids import MONOIDS
from tfuse.segment.memory import Saved

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, RecursionError)
_VALUES = (type, tuple, list, sympy.Basic, torch.dtype, torch.device, torch.layout, torch.memory_format)


def kept(graph: Graph, settings: Settings, saved: tuple[Saved, ...], plan: Callable[[], Program]) -> Program:
    """What `plan` gives, from the cache if it can be. A `schedule` function may do anything, and so never is."""
    recipes = [recipe._fingerprint for recipe in settings.recipes]
    if settings.hook or None in recipes or _has_a_foreign_fold(graph) or torch.compiler.config.force_disable_caches:
        return plan()
    try:
        spelled = _Spelled(graph)
    except _UNPICKLABLE:
        return plan()
    devices = [torch_cuda.describe(device) for device in dict.fromkeys(node.device for node in graph.nodes)]
    untuned = settings.autotune and torch.are_deterministic_algorithms_enabled()
    name = cache.key(spelled.text, settings._replace(recipes=()), recipes, untuned, saved, devices, OPS)
    left_out = [*settings.recipes, *spelled.opaque]
    if entry := cache.read("plans", name):
        serials, program = unpickled(entry, left_out)
        _renumber(program, dict(zip(serials, spelled.serials, strict=True)))
        return program  # type: ignore[no-any-return]
    program = plan()
    with suppress(*_UNPICKLABLE):
        cache.write("plans", name, pickled((spelled.serials, program), left_out))
    return program


def _has_a_foreign_fold(graph: Graph) -> bool:
    """The key covers tfuse's own source, and not a monoid that a script defines."""
    monoids = {MONOIDS[node.attr_as(Fold).monoid] for node in graph.nodes if node.op == "fold"}
    parts = (part for monoid in monoids for part in monoid if callable(part))
    return any(not (part.__module__ or "").startswith("tfuse.") for part in parts)


class _Spelled(pickle.Pickler):
    """All of a graph, source lines too, as bytes that are the same in every process. It refuses what it does not know.

    Constant tensors and the plans of bodies are `opaque`: planning only passes them on, so each process uses its own.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(stream := io.BytesIO())
        self.fast = True  # Or the bytes would tell which equal values are one object.
        nodes = list(dict.fromkeys([*graph.nodes, *(own for own in graph.inputs if isinstance(own, Node))]))
        self.serials = sorted({node.serial for node in nodes})
        self.opaque: dict[object, int] = {}
        self._positions, ranks = ({own: n for n, own in enumerate(some)} for some in (nodes, self.serials))
        self.dump({name: value for name, value in vars(graph).items() if name not in ("dag", "position")})
        names = [field.name for field in fields(Node) if field.name != "serial"]
        self.dump([(ranks[node.serial], *map(partial(getattr, node), names)) for node in nodes])
        self.text = stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Node):  # One that has no position is in the pattern of a product.
            return Node, (self._positions[value],) if value in self._positions else (value.signature, value.args)
        if isinstance(value, OpOverload):
            return OpOverload, (str(value), str(value._schema))
        if isinstance(value, partial | Plan):
            return type(value), (self.opaque.setdefault(value, len(self.opaque)),)
        if isinstance(value, _VALUES) or type(value).__module__.partition(".")[0] in ("builtins", "tfuse"):
            return NotImplemented
        raise pickle.PicklingError(f"{type(value)} may not mean the same in another process")


def _renumber(program: Program, serials: dict[Serial, Serial]) -> None:
    """`tfuse.check` matches nodes to this trace's ATen graph by their serials. Those that passes made match none."""
    for node in {*program.graph.nodes, *(node for step in program.steps for node in step.nodes)}:
        whole, part = divmod(node.serial, 1)
        object.__setattr__(node, "serial", serials.get(whole, whole + (1 << 60)) + part)
