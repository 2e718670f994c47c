"""The part of an exported file that plans make: host programs, launchers, kernels, and the runtime that they need."""

from __future__ import annotations

import copy
import math
import textwrap
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import sympy
import torch

from tfuse.errors import ExportError
from tfuse.graph.build import identity
from tfuse.graph.extents import symbols_in
from tfuse.graph.node import Call, Graph
from tfuse.planning.excerpt import Excerpt
from tfuse.planning.planner import Planner, VariantKey
from tfuse.planning.program import Program
from tfuse.planning.steering import Sizes
from tfuse.runtime import (
    expecting,
    overlap,
    standalone_op,
    support,
    triton_corrections,
    triton_integers,
    triton_standalone,
    triton_target,
    triton_wgmma,
)
from tfuse.segment.steps import Step
from tfuse.triton_gen import launcher
from tfuse.triton_gen.host import Host, in_torch, source_lines
from tfuse.triton_gen.kernel import Kernel
from tfuse.triton_gen.launcher import Launcher

Calls = Sequence[Mapping[str, int]]  # the value of each symbol, in the calls that were planned

_IMPORTS = """\
import math
import operator
import triton.language as tl
from triton.language.extra import libdevice
"""
# A function keeps its names from the user's, and its imports from a run on a GPU.
_INTERPRETER = """\
def _corrections():
{}
    return run_corrected


if DEVICE == "cpu":
    run_corrected = _corrections()
"""
LARGEST_SIZE = 2**31 - 1
MAX_CONSTANT_ELEMENTS = 4096
LEAST_SHARED_BYTES = 64 << 10  # sm_75's
_OF_SUPPORT = {f"tfuse.{name}.default": name for name in ("peeled_product", "wide_product")}
_SUPPORT = triton_target, triton_integers, triton_wgmma, triton_standalone, expecting, standalone_op, overlap, support


class Programs:
    """Host programs, with their launchers and kernels."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._launchers: list[Launcher] = []
        self._names: dict[Hashable, str] = {}
        self._of_data: set[sympy.Symbol] = set()  # A backward is given these by its forward.

    def add(self, name: str, program: Program, outputs: Sequence[Any], calls: Calls) -> None:
        """`name(args)` will run the program and return these values.

        It has kernels for each of the calls, and general ones for any other size.
        """
        planner = program.planner
        self._of_data.update(planner.graph.defined)
        for step in program.steps:
            if step.call and not _can_be_written(step.call.attr_as(Call).target):
                where = "".join(f"\n  {line}" for line in source_lines(step)[:1])
                raise ExportError(
                    f"{step.call.origin.op} is not an op of PyTorch itself, so a file cannot hold it{where}"
                )
        position, graph = len(self._texts), copy.copy(planner.graph)
        graph.outputs = tuple(outputs)
        host = Host(graph, program.steps, partial(self._function, planner, calls), name, partial(_spelled, planner))
        self._texts.insert(position, host.source)

    def _function(self, planner: Planner, calls: Calls, step: Step) -> str:
        key = planner, launcher.structure(step)
        if key in self._names:
            return self._names[key]
        name = self._names[key] = f"run_{launcher.label(step)}_{len(self._names)}"
        symbols = launcher.key_symbols(step)
        traced = planner.traced_launcher(f"{name}_v0" if symbols else name, step)
        made = {planner.traced_key(step): traced}
        for classes, sizes in self._variants(planner, calls, step) if symbols else ():
            if classes not in made:
                with warnings.catch_warnings():
                    if not sizes:  # A schedule of the user's need not suit sizes that were never asked for.
                        warnings.simplefilter("ignore")
                    made[classes] = planner.launcher(f"{name}_v{len(made)}", step, classes, sizes, planner.price.device)
        for classes, own in made.items():
            self._launchers += _for_every_gpu(own, planner, step, classes)
        if not symbols:
            return name
        lines = []
        for classes, own in made.items():
            condition = " and ".join(_within(s.name, *limits) for s, limits in zip(symbols, classes, strict=True))
            lines += [f"if {condition}:", f"    return {own.call}"]
        given = ", ".join(f"{s.name} = {{{s.name}}}" for s in symbols)
        lines.append(f'raise _unserved(f"other sizes than {given}")')
        self._texts.append(Launcher(name, traced.parameters, tuple(lines), ()).source)
        return name

    def _variants(self, planner: Planner, calls: Calls, step: Step) -> Iterator[tuple[VariantKey, Sizes]]:
        """From the most special: each call's classes, those with any number of rows, and any sizes at all."""
        symbols = launcher.key_symbols(step)
        keys = [planner.traced_key(step)]
        for call in calls:
            if all(s.name in call for s in symbols):
                keys.append(tuple(planner.classify[s](call[s.name]) for s in symbols))
                yield keys[-1], {s: call[s.name] for s in symbols}
        # A size that a trace takes from its arguments is at least 2, unlike one that data gives.
        widest = tuple((0 if s in self._of_data else 2, LARGEST_SIZE, 1) for s in symbols)
        # Rows are what only the outermost dimension of a tensor counts.
        buffers = [node for one in step.scheduled for node in one.fragment.buffers]
        within = symbols_in([node.layout for node in buffers])
        outer = symbols_in([node.shape for node in buffers if sum(n != 1 for n in node.shape) > 1]) - within
        counts_rows = [s in outer for s in symbols]
        for key in keys:
            yield tuple(wide if rows else own for rows, wide, own in zip(counts_rows, widest, key, strict=True)), {}
        yield widest, {}

    def file(self, first: str, last: str) -> str:
        """All but a docstring. `first` only defines functions, and `last` may call the support code as it is read."""
        kernels = [_decorated(kernel) for own in self._launchers for kernel in own.kernels]
        definitions = "\n\n".join(launcher.kernel_definitions(kernels))
        hosts = [first, *self._texts, *(own.source for own in self._launchers)]
        corrections = Excerpt([triton_corrections], "run_corrected", definitions)
        inside = textwrap.indent(f"{corrections.imports}\n{corrections.source}", "    ")
        rest = [definitions, last, _INTERPRETER.format(inside)] if kernels else [last]
        used = Excerpt([_IMPORTS, *_SUPPORT], "\n".join([*hosts, *rest, "DEVICE"]), definitions)
        # Kernels are decorated as the file is read, so the support code comes before them.
        return "\n\n".join([f"from __future__ import annotations\n\n{used.imports}", *hosts, used.source, *rest])


def calls_pytorch(graph: Graph) -> bool:
    return any(node.op == "call" and node.attr_as(Call).kind != "no_op" for node in graph.nodes)


def draws(program: Program) -> bool:
    """Whether it takes numbers from PyTorch's generator. Attention only does with dropout."""
    calls = (step.call.attr_as(Call) for step in program.cut if step.call)
    seeded = (call for call in calls if torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ()))
    return any("attention" not in str(call.target) or _has_a_probability(call) for call in seeded)


def _has_a_probability(call: Call) -> bool:
    return any(isinstance(value, float) and value > 0 for value in (*call.args, dict(call.kwargs).get("dropout_p")))


def _is_demanding(kernel: Kernel) -> bool:
    """The estimate is for aligned pointers, and others can take more shared memory."""
    return "tl.dot(" in kernel.source or kernel.shared > LEAST_SHARED_BYTES / 4


def _decorated(kernel: Kernel) -> Kernel:
    return (
        kernel._replace(source=kernel.source.replace("@launchable", "@demanding")) if _is_demanding(kernel) else kernel
    )


def _for_every_gpu(own: Launcher, planner: Planner, step: Step, classes: VariantKey) -> list[Launcher]:
    """A file cannot plan again. So a launcher that may not fit every GPU comes with one that does."""
    if all(kernel.shared <= LEAST_SHARED_BYTES for kernel in own.kernels):
        return [own]
    with warnings.catch_warnings():  # A schedule of the user's need not suit another GPU.
        warnings.simplefilter("ignore")
        least = replace(planner.price.device, shared_bytes=LEAST_SHARED_BYTES)
        small = planner.launcher(f"{own.name}_small", step, classes, {}, least)
    kernels = ", ".join(kernel.name for kernel in own.kernels if _is_demanding(kernel))
    return [own._replace(lines=(f"if not _fits({kernels}):", f"    return {small.call}", *own.lines)), small]


def _within(name: str, low: int, high: int, divisor: int) -> str:
    return (
        f"{name} == {low}"
        if low == high
        else f"{low} <= {name} <= {high}" + f" and {name} % {divisor} == 0" * (divisor > 1)
    )


def _can_be_written(target: Any) -> bool:
    is_op = getattr(target, "namespace", None) in ("aten", "prims") or str(target) in _OF_SUPPORT
    return is_op or (target.func if isinstance(target, partial) else target) is identity


def _spelled(planner: Planner, value: Any) -> str:
    """Python for what has no literal. The file chooses its own device, and has no ops of tfuse."""
    if text := in_torch(value):
        return "DEVICE" if value == planner.device else _OF_SUPPORT.get(str(value), text)
    if isinstance(value, int | float | complex):
        has_literal = not isinstance(value, complex) and math.isfinite(value)
        return repr(value) if has_literal else f"{type(value).__name__}('{value}')"
    if isinstance(value, partial) and (tensor := value.args[0]).numel() <= MAX_CONSTANT_ELEMENTS:
        values = ", ".join(_spelled(planner, number) for number in tensor.flatten().tolist())
        device = _spelled(planner, tensor.device)
        return f"(lambda: torch.tensor([{values}], dtype={tensor.dtype}, device={device}).view({tuple(tensor.shape)}))"
    what = "a large constant tensor" if isinstance(value, partial) else f"a {type(value).__name__}"
    raise ExportError(
        f"the function uses {what}, which a file cannot hold; compute without it, or pass a tensor instead"
    )
