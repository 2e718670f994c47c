"""The public view of one step of a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import sympy
import torch

from tfuse.graph.extents import hint, hinting, product
from tfuse.graph.node import VIEWS, Call, Node
from tfuse.graph.variants import Variant
from tfuse.planning import tuning
from tfuse.runtime.support import execute
from tfuse.runtime.triton_compiler import KernelReport, capability
from tfuse.sched import values
from tfuse.sched.device import Device
from tfuse.sched.domain import Domain
from tfuse.sched.products import factor_dtype, flops_of
from tfuse.sched.schedule import Schedule
from tfuse.sched.search import Stage, Stages
from tfuse.sched.values import Buffer
from tfuse.segment.pricing import (
    Scheduled,
    bytes_moved,
    call_seconds,
    in_bytes,
    launches,
    microseconds,
    predicted_seconds,
)
from tfuse.segment.steps import Step
from tfuse.triton_gen import launcher
from tfuse.triton_gen.host import source_lines
from tfuse.triton_gen.kernel import Kernel

Kind = Literal["pointwise", "reduction", "normalization", "scan", "product", "no_op", "library", "fallback"]


@dataclass(frozen=True)
class Compiled:
    """What the assembler made of a segment's kernels: the worst of each figure, and the kernels one by one."""

    registers: int  # a thread
    spills: int  # bytes of a thread's stack
    load_widths: tuple[int, ...]  # the distinct sizes of global loads, in bytes
    store_widths: tuple[int, ...]
    shared: int  # bytes of a program's shared memory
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
        self._sized = set(sizes)

    @cached_property
    def _scheduled(self) -> list[Scheduled]:
        """Priced at the traced sizes, where the schedules were chosen for their whole class."""
        if not self._hints:
            return list(self._step.scheduled)

        def repriced(stages: Stages) -> Stages:
            return tuple(Stage.of(nest, self._device) for nest, _ in stages)

        with hinting(self._hints):
            return [Scheduled(fragment, tuple(map(repriced, domains))) for fragment, domains in self._step.scheduled]

    @property
    def kind(self) -> Kind:
        """Describes the result. It selects no code path."""
        if self._step.call is not None:
            kind: Kind = self._step.call.attr_as(Call).kind
            return kind
        kinds = set(map(_kind, self._domains))
        if kinds and any(node.op == "result" for node in self._step.nodes):
            return "product"
        order: tuple[Kind, ...] = ("product", "scan", "normalization", "reduction", "pointwise")
        return next((kind for kind in order if kind in kinds), "no_op")

    @property
    def reason(self) -> str:
        """Why the segment is what it is, and ends where it does."""
        return self._step.reason

    @property
    def ops(self) -> tuple[str, ...]:
        """The names of the ATen ops that it computes."""
        return tuple(dict.fromkeys(node.origin.op for node in sorted(self._step.nodes, key=lambda node: node.serial)))

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """One for each domain. Independent domains share a segment to save launches."""
        return tuple(stages[0].nest.schedule for one in self._step.scheduled for stages in one.domains)

    @property
    def schedule(self) -> Schedule | None:
        """The first of `schedules`, or None if no kernel runs."""
        return next(iter(self.schedules), None)

    @property
    def launches(self) -> int:
        return len(launches(self._step.scheduled))

    @property
    def bytes(self) -> int:
        """Predicted traffic to and from DRAM. For a call, the size of its operands and results."""
        if self._step.call is None or self.kind == "no_op":
            return round(bytes_moved(self._scheduled))
        return self._size(self._step.call.args, self._step.roots)

    @property
    def predicted_seconds(self) -> float:
        """The cost model's GPU time. For a call other than a matrix product it is a floor, the time of its bytes."""
        if self._step.call is None or self.kind == "no_op":
            return predicted_seconds(self._scheduled, self._device)
        if self._step.call.product:
            with hinting(self._hints):
                return call_seconds(self._step.call, self._variant, self._device)
        return self.bytes / self._device.bandwidth + self._device.launch_seconds

    @cached_property
    def _launcher(self) -> launcher.Launcher:
        name = f"run_{launcher.label(self._step)}"
        return launcher.launcher(name, self._step, [self._step], self._variant, self._contract)

    @property
    def source(self) -> str:
        return self._call_text if self._step.call else launcher.module(self._launcher.kernels, self._launcher.source)

    def compile(self, target: str = "sm_90") -> Compiled:
        """Compile the segment's kernels for an architecture. It needs no GPU."""
        capability(target)
        names = [kernel.name for kernel in self._launcher.kernels] if self._step.scheduled else []
        namespace = execute(self.source) if names else {}
        reports = tuple(namespace[name].report(target) for name in names)
        return Compiled(
            max((report.registers for report in reports), default=0),
            max((report.spills for report in reports), default=0),
            tuple(sorted({width for report in reports for width in report.load_widths})),
            tuple(sorted({width for report in reports for width in report.store_widths})),
            max((report.shared for report in reports), default=0),
            reports,
        )

    def __repr__(self) -> str:
        return f"<Segment {self.kind}: {', '.join(self.ops)}>"

    def __str__(self) -> str:
        return self._described()

    def _described(self, measured: float | None = None) -> str:
        figures, schedules = self._figures(measured), dict.fromkeys(map(repr, self.schedules))
        heading = f"{self.kind}: {', '.join(self.ops)}" + f" ({figures})" * bool(figures)
        return "\n    ".join([heading, *source_lines(self._step), self.reason, *schedules])

    def _figures(self, measured: float | None) -> str:
        if self.kind == "no_op":
            return ""
        size = in_bytes(self.bytes)
        if self._step.call:
            how = "predicted" if self._step.call.product else "at least"
            return f"{size}, {how} {microseconds(self.predicted_seconds)}"
        times = {"predicted": self.predicted_seconds, "measured": measured}
        shares = (f"{how} {microseconds(t)}, {self._floor / t:.0%} of the roofline" for how, t in times.items() if t)
        return "; ".join([size, *shares])

    @property
    def _floor(self) -> float:
        """In seconds. Traffic beyond the operands' size is the schedule's own doing, and so does not count as work."""
        operands = self._size({node for one in self._step.scheduled for node in one.fragment.buffers}, self._step.roots)
        with hinting(self._hints):
            return max(min(self.bytes, operands) / self._device.bandwidth, sum(map(self._multiplying, self._domains)))

    @property
    def _working_ops(self) -> tuple[str, ...]:
        """Those that are no mere views or constants, unless it only moves data."""
        working = {node.origin.op for node in self._step.nodes if node.op not in VIEWS and node.op != "constant"}
        return tuple(op for op in self.ops if op in working) or self.ops

    @property
    def _shapes(self) -> str:
        """Of the two largest kinds of tensor that it reads, and of those that it writes."""

        def described(nodes: Iterable[Node]) -> str:
            ranked = sorted(nodes, key=lambda node: -self._size([node]))
            with hinting(self._hints):
                kinds = Counter(
                    f"{_short(node.buffer_dtype)}[{','.join(str(hint(self._variant(n))) for n in node.shape)}]"
                    for node in ranked
                )
            texts = [f"{count}x " * (count > 1) + kind for kind, count in kinds.items()]
            return ", ".join(texts[:2] + ["..."] * (len(texts) > 2))

        return f"{described(dict.fromkeys(self._step.needs))} -> {described(self._step.roots)}".strip()

    def _multiplying(self, domain: Domain) -> float:
        """The least time of its products on tensor cores."""
        device = self._device
        cycles = (flops_of(fold) / device.flops(factor_dtype(fold).itemsize) for fold in domain.products)
        return sum(cycles) / (device.processors * device.clock)

    def _size(self, tensors: Iterable[Node], results: Iterable[Node] = ()) -> int:
        with hinting(self._hints):
            nodes = {*tensors, *results}
            return sum(hint(self._variant(product(node.shape))) * node.buffer_dtype.itemsize for node in nodes)

    def _measure(self) -> float | None:
        """None unless kernels run on a GPU, and the traced call gives every size, so that no address strays."""
        gpu, scheduled = self._step.roots[0].device if self._step.roots else None, self._step.scheduled
        if not self.launches or gpu is None or gpu.type != "cuda":
            return None
        if any(not one.fragment.size_symbols <= self._sized for one in scheduled):
            return None
        with hinting(self._hints):
            return tuning.seconds([self._apart()], max(self._domains, key=_checks), gpu)[0]

    @property
    def _domains(self) -> list[Domain]:
        return [schedule.domain for schedule in self.schedules]

    def _apart(self) -> list[Kernel]:
        """Its kernels, with the buffers that made-up tensors must stand for."""
        slots: dict[Node, int] = {}

        def tensor(node: Node, buffer: Buffer) -> Buffer:
            return buffer._replace(slot=slots.setdefault(node, len(slots)))

        return list(launcher.kernels_of(self._step, tensor, self._contract))


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("float", "f").replace("int", "i")


def _checks(domain: Domain) -> int:
    return sum(value.op == "checked" for value in domain.values)


def _kind(domain: Domain) -> Kind:
    if domain.products:
        return "product"
    if any(fold.op == "scan" for fold in domain.folds):
        return "scan"
    for store in domain.stores:
        if any(value.op == "fold" and value.over & store.over for value in values.in_order([store])):
            return "normalization"
    return "reduction" if domain.folds else "pointwise"
