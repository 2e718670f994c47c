"""The public view of one step of a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import sympy

from tfuse.graph.extents import hint, hinting, product
from tfuse.graph.variants import Variant
from tfuse.runtime.support import execute
from tfuse.runtime.triton_compiler import KernelReport, capability
from tfuse.sched import values
from tfuse.sched.cost import cost_of
from tfuse.sched.device import Device
from tfuse.sched.domain import Domain
from tfuse.sched.schedule import Schedule
from tfuse.sched.search import Stage
from tfuse.segment.pricing import Part, bytes_moved, launches, predicted_seconds
from tfuse.segment.steps import Step
from tfuse.triton_gen import launcher
from tfuse.triton_gen.host import source_lines

Kind = Literal["pointwise", "reduction", "normalization", "scan", "no_op", "library", "fallback"]


@dataclass(frozen=True)
class Compiled:
    """What the assembler made of a segment's kernels: the worst of each figure, and the kernels one by one."""

    registers: int  # a thread
    spills: int  # bytes of a thread's stack
    load_widths: tuple[int, ...]  # the distinct sizes of global loads, in bytes
    store_widths: tuple[int, ...]
    kernels: tuple[KernelReport, ...]


class Segment:
    """Kernels that tfuse generates, or one call of PyTorch. With symbolic shapes it shows the traced sizes' variant."""

    def __init__(
        self,
        step: Step,
        device: Device,
        variant: Variant,
        sizes: Mapping[sympy.Symbol, int],
        call_text: str,
        contract: bool,
    ) -> None:
        self._step, self._device, self._variant, self._call_text = step, device, variant, call_text
        self._hints, self._contract = variant.hints(sizes), contract

    @cached_property
    def _parts(self) -> list[Part]:
        """Priced at the traced sizes, where the schedules were chosen for their whole class."""
        if not self._hints:
            return list(self._step.parts)
        with hinting(self._hints):
            return [
                Part(fragment, tuple(tuple(Stage(s.nest, cost_of(s.nest, self._device)) for s in c) for c in chains))
                for fragment, chains in self._step.parts
            ]

    @property
    def kind(self) -> Kind:
        """Describes the result. It selects no code path."""
        if self._step.call is not None:
            kind: Kind = self._step.call.attr.kind
            return kind
        kinds = {_kind(schedule._domain) for schedule in self.schedules}
        order: tuple[Kind, ...] = ("scan", "normalization", "reduction", "pointwise")
        return next((kind for kind in order if kind in kinds), "no_op")

    @property
    def reason(self) -> str:
        """Why the segment is what it is, and ends where it does."""
        return self._step.reason

    @property
    def ops(self) -> tuple[str, ...]:
        """The names of the ATen ops that it computes."""
        step = self._step
        nodes = [step.call] if step.call else [node for part in step.parts for node in part.fragment.body]
        return tuple(dict.fromkeys(node.origin.op for node in sorted(nodes, key=lambda node: node.serial)))

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """One for each domain. Independent domains share a segment to save launches."""
        return tuple(chain[0].nest.schedule for part in self._step.parts for chain in part.chains)

    @property
    def schedule(self) -> Schedule | None:
        """The first of `schedules`, or None if no kernel runs."""
        return next(iter(self.schedules), None)

    @property
    def launches(self) -> int:
        return len(launches(self._step.parts))

    @property
    def bytes(self) -> int:
        """Predicted traffic to and from DRAM. For a call, the size of its operands and results."""
        if self._step.call is None or self.kind == "no_op":
            return round(bytes_moved(self._parts))
        tensors = {*self._step.call.args, *self._step.roots}
        with hinting(self._hints):
            return sum(hint(self._variant(product(node.shape))) * node.dtype.itemsize for node in tensors)

    @property
    def predicted_seconds(self) -> float:
        """The cost model's GPU time. For a call it is only a floor, the time to move its bytes."""
        if self._step.call is None or self.kind == "no_op":
            return predicted_seconds(self._parts, self._device)
        return self.bytes / self._device.bandwidth + self._device.launch_seconds

    @cached_property
    def _launcher(self) -> launcher.Launcher:
        name = f"run_{launcher.label(self._step)}"
        return launcher.launcher(name, self._step, [self._step], self._variant, self._contract)

    @property
    def source(self) -> str:
        return self._call_text if self._step.call else launcher.module([self._launcher])

    def compile(self, target: str = "sm_90") -> Compiled:
        """Compile the segment's kernels for an architecture. It needs no GPU."""
        capability(target)
        names = [kernel.name for kernel in self._launcher.kernels] if self._step.parts else []
        namespace = execute(self.source) if names else {}
        reports = tuple(namespace[name].report(target) for name in names)
        return Compiled(
            max((report.registers for report in reports), default=0),
            max((report.spills for report in reports), default=0),
            tuple(sorted({width for report in reports for width in report.load_widths})),
            tuple(sorted({width for report in reports for width in report.store_widths})),
            reports,
        )

    def __repr__(self) -> str:
        return f"<Segment {self.kind}: {', '.join(self.ops)}>"

    def __str__(self) -> str:
        figures = f" ({self.bytes / 1e6:.3g} MB, {self.predicted_seconds * 1e6:.1f} us)" * bool(self.launches)
        schedules = list(dict.fromkeys(map(repr, self.schedules)))
        lines = [f"{self.kind}: {', '.join(self.ops)}{figures}", *source_lines(self._step), self.reason, *schedules]
        return "\n    ".join(lines)


def _kind(domain: Domain) -> Kind:
    if any(fold.op == "scan" for fold in domain.folds):
        return "scan"
    for store in domain.stores:
        if any(value.op == "fold" and value.over & store.over for value in values.in_order([store])):
            return "normalization"
    return "reduction" if domain.folds else "pointwise"
