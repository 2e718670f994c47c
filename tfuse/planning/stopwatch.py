"""Times ways to cut a part of a graph: each as a launcher of tuned kernels and library calls, on made-up tensors."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from tfuse.graph.extents import hint, hinting
from tfuse.graph.node import Call, Graph, Node
from tfuse.planning import tuning
from tfuse.runtime import cache, triton_compiler
from tfuse.runtime.launchable import shared_bytes
from tfuse.runtime.support import execute
from tfuse.sched.domain import Domain
from tfuse.sched.fragment import Fragment
from tfuse.sched.values import Buffer
from tfuse.segment.groups import Group, Partition
from tfuse.segment.memory import buffer_bytes
from tfuse.segment.pricing import Pricer, Scheduled
from tfuse.segment.rivals import Way
from tfuse.segment.steps import Step
from tfuse.triton_gen import launcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stopwatch:
    graph: Graph
    price: Pricer
    contract: bool

    def __call__(self, ways: Sequence[Way]) -> list[float] | None:
        """At the traced sizes. Equal parts, of any graph, share an entry in the cache."""
        gpu, ways = ways[0][0].roots[0].device, [self._in_order(way) for way in ways]
        if not tuning.may_time(gpu) or not all(self._stands_alone(group, way) for way in ways for group in way):
            return None
        texts = [repr(list(map(self._described, way))) for way in ways]
        card = torch.cuda.get_device_name(gpu), triton_compiler.settings(self.price.device.architecture)
        name = cache.key(sorted(texts), card, self.contract, torch.backends.cuda.matmul.fp32_precision)
        times = cache.read("tuned", name)
        if times is None and not torch.cuda.is_current_stream_capturing():
            try:
                if measured := self._measured(ways, gpu):
                    cache.write("tuned", name, times := dict(zip(texts, measured, strict=True)))
            except RuntimeError as error:  # Memory is short, or the library refuses what a kernel computes.
                log.warning("other forms or cuts cannot be timed, so the model's choice stands: %s", error)
        return [times[text] for text in texts] if times else None

    def _in_order(self, way: Way) -> Way:
        partition = Partition(self.graph)
        partition.exchange([], way)
        return tuple(partition.in_order(partition.dag()))

    def _stands_alone(self, group: Group, way: Way) -> bool:
        """Whether a launcher has all that it takes, and its time is that on real data, whose masks may skip tiles."""
        fragment = _fragment(group)
        updated = {root for other in way for root in other.roots if root.previous}
        if not fragment.symbols <= self.graph.hints.keys() or not updated.isdisjoint(group.needs):
            return False
        if group.call:
            return group.call.symbols <= fragment.symbols and set(group.call.args) <= set(fragment.loads)
        domains = self.price(fragment).domains
        return bool(domains) and not any(stages[0].nest.schedule.skipped for stages in domains)

    def _described(self, group: Group) -> object:
        fragment, call = _fragment(group), group.call and group.call.attr_as(Call)
        sizes = sorted((s.name, self.graph.hints[s], self.price.classes.get(s)) for s in fragment.size_symbols)
        return fragment.key, sizes, call and (str(call.target), call.arguments)

    def _measured(self, ways: Sequence[Way], gpu: torch.device) -> list[float] | None:
        hints, device = self.graph.hints, self.price.device
        wholes, steps = list(map(_whole, ways)), [[self._step(group, gpu) for group in way] for way in ways]
        made = [
            launcher.launcher("run", whole, own, self.price.variant_for(launcher.key_symbols(whole)), self.contract)
            for whole, own in zip(wholes, steps, strict=True)
        ]
        kernels = {kernel.name: tuning.unchecked(kernel) for own in made for kernel in own.kernels}
        if shared_bytes([*kernels.values()], device.architecture) > device.shared_bytes:
            return None
        scheduled = (one for own in steps for step in own for one in step.scheduled)
        domains = [stages[0].nest.schedule.domain for one in scheduled for stages in one.domains]
        generator, needed = torch.Generator(gpu), dict.fromkeys(n for own in wholes for n in launcher.parameters(own))
        with hinting({**hints, **self.price.variant.hints(hints)}):
            tensors = {node: _made_up(node, domains, generator) for node in needed}
        runs = [
            partial(
                execute(launcher.module([], own.source), **kernels)[own.name],
                *(tensors[node] for node in launcher.parameters(whole)),
                *(hints[symbol] for symbol in launcher.symbols(whole)),
            )
            for whole, own in zip(wholes, made, strict=True)
        ]
        with torch.autocast(gpu.type, enabled=False):  # Or a kernel would misread the library's result.
            return tuning.median_seconds(runs, gpu, steps=max(map(len, ways)))

    def _step(self, group: Group, gpu: torch.device) -> Step:
        if group.fragment is None:
            return Step((), group.call, group.roots, group.needs, "")
        price, hints = self.price, self.price.variant.hints(self.graph.hints)
        domains = (tuning.tuned(own, price.device, gpu, hints, self.contract) for own in price(group.fragment).domains)
        return Step((Scheduled(group.fragment, tuple(domains)),), None, group.roots, group.needs, "")


def _fragment(group: Group) -> Fragment:
    """For a call, the one that spells its product."""
    return group.fragment or Fragment(group.roots, group.needs.__contains__)


def _whole(way: Way) -> Step:
    """It gives the way's launcher its parameters and its results."""
    roots = tuple(root for group in way for root in group.roots)
    return Step(tuple(Scheduled(_fragment(group), ()) for group in way), None, roots, (), "")


def _made_up(node: Node, domains: Sequence[Domain], generator: torch.Generator) -> torch.Tensor:
    buffer = Buffer(0, node.buffer_dtype, buffer_bytes(node) // node.buffer_dtype.itemsize)
    flat = tuning.filled(buffer, domains, generator).view(buffer.dtype)
    return flat.as_strided(list(map(hint, node.shape)), list(map(hint, node.layout)))
