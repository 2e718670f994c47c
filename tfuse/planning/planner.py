"""What it takes to schedule a graph's steps: at the traced sizes, and later for any other class of sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import sympy
import torch

from tfuse.graph.extents import DEFAULT_HINT, hinting
from tfuse.graph.naming import value_names
from tfuse.graph.node import Graph
from tfuse.graph.variants import inner_class, inner_symbols, outer_class
from tfuse.planning.segment import Segment
from tfuse.planning.steering import Settings, Sizes, Steering
from tfuse.runtime import progress, torch_cuda
from tfuse.sched.device import Device
from tfuse.segment.memory import Memory, Room, Saved, buffer_bytes
from tfuse.segment.pricing import Pricer, Scheduled, scratch_bytes
from tfuse.segment.reuse import overwritten
from tfuse.segment.steps import Step, variant_steps
from tfuse.triton_gen import launcher
from tfuse.triton_gen.launcher import Launcher

VariantKey = tuple[tuple[int, int, int], ...]  # the size class of each of a step's symbols


@dataclass(frozen=True, eq=False)
class Planner:
    graph: Graph
    settings: Settings
    device: torch.device
    classify: Mapping[sympy.Symbol, Callable[[int], tuple[int, int, int]]]  # gives a size its class
    price: Pricer  # for the classes of the traced sizes
    steering: Steering
    saved: tuple[Saved, ...]

    @staticmethod
    def of(graph: Graph, settings: Settings, saved: tuple[Saved, ...]) -> Planner:
        devices = [node.device for node in graph.nodes] or [torch.device("cpu")]
        device = next((device for device in devices if device.type == "cuda"), devices[0])
        inner, symbols = inner_symbols(graph), set().union(*(node.symbols for node in graph.nodes))
        classify = {s: inner_class if s in inner else outer_class for s in symbols if s.is_integer}
        classes = {s: own(graph.hints.get(s, DEFAULT_HINT - 1)) for s, own in classify.items()}
        price = Pricer(torch_cuda.describe(device), classes)
        return Planner(graph, settings, device, classify, price, Steering(settings, value_names(graph)), saved)

    @property
    def room(self) -> Room:
        return Room(self.device, self.saved, self.settings.memory_limit)

    def segment(self) -> list[Step]:
        return self.steering.steps(self.graph, self.price, self._steered, self.room)

    def scheduled(self, step: Step) -> Step:
        """The step with the schedules that it had when it was cut."""
        return replace(
            step, scheduled=tuple(self._steered(self.price(one.fragment), step.reason) for one in step.scheduled)
        )

    def shown(self, step: Step, text: str = "") -> Segment:
        return self._shown(self.price, self.graph.hints, step, text)

    def memory(self, steps: Sequence[Step]) -> Memory:
        """At the traced sizes."""
        successors = {new: old for step in steps for new, old in overwritten(step).items()}
        with hinting({**self.graph.hints, **self.price.variant.hints(self.graph.hints)}):
            scratch = [scratch_bytes(step.scheduled) for step in steps]
            return Memory(self.graph, steps, self.room, buffer_bytes, successors, scratch)

    def traced_key(self, step: Step) -> VariantKey:
        return tuple(self.price.classes[s] for s in launcher.key_symbols(step))

    def traced_launcher(self, name: str, step: Step) -> Launcher:
        variant = self.price.variant_for(launcher.key_symbols(step))
        return launcher.launcher(name, step, [step], variant, self.settings.contract)

    @progress.stage("planning for new sizes")
    def launcher(self, name: str, step: Step, key: VariantKey, sizes: Sizes, device: Device) -> Launcher:
        """For other classes of sizes, or another GPU. The step may be cut again."""
        price = Pricer(device, dict(zip(launcher.key_symbols(step), key, strict=True)))
        steer = self.steering.lenient(price, sizes, partial(self._shown, price, sizes))
        steps = variant_steps(self.graph, step, price, self.steering.directions, steer)
        return launcher.launcher(name, step, steps, price.variant, self.settings.contract)

    def _steered(self, one: Scheduled, reason: str) -> Scheduled:
        return self.steering(self.price, self.graph.hints, self.shown, one, reason)

    def _shown(self, price: Pricer, sizes: Sizes, step: Step, text: str = "") -> Segment:
        variant = price.variant if step.call else price.variant_for(launcher.key_symbols(step))
        return Segment(step, price.device, variant, sizes, text, self.settings.contract)
