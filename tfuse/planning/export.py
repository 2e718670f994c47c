"""The part of an exported file that plans make: host programs, launchers, kernels, and the runtime that they need."""

from __future__ import annotations

import ast
import inspect
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from tfuse.errors import ExportError
from tfuse.graph.extents import symbols_in
from tfuse.planning.planner import Planner, VariantKey
from tfuse.planning.program import Program
from tfuse.planning.steering import Sizes
from tfuse.runtime import overlap, support, triton_standalone, triton_target
from tfuse.segment.steps import Step
from tfuse.triton_gen import launcher, prelude
from tfuse.triton_gen.host import Host, source_lines

HEADER = """\
from __future__ import annotations

import math
import operator

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
LARGEST_SIZE = 2**31 - 1
MAX_CONSTANT_ELEMENTS = 4096
LEAST_SHARED_BYTES = 64 << 10  # sm_75's
_PEELED_PRODUCT = "tfuse.peeled_product.default"
_COPIED = support.strided, support.conform, support.peeled_product, support.unless_retained


class Programs:
    """Host programs that have a kernel for each of `calls`, and a general one for any other size."""

    def __init__(self, calls: Sequence[Mapping[str, int]]) -> None:
        self._calls = calls
        self._texts: list[str] = []
        self._launchers: list[launcher.Launcher] = []
        self._names: dict[Hashable, str] = {}

    def add(self, name: str, program: Program) -> None:
        """`name(args)` will run the program."""
        planner = program.planner
        for step in program.steps:
            if step.call and not _can_be_written(step.call.attr.target):
                where = "".join(f"\n  {line}" for line in source_lines(step)[:1])
                raise ExportError(
                    f"{step.call.origin.op} is not an op of PyTorch itself, so a file cannot hold it{where}"
                )
        position = len(self._texts)
        host = Host(planner.graph, program.steps, partial(self._function, planner))
        text = host.source.replace("def call(", f"def {name}(", 1).replace(
            f"torch.device('{planner.device}')", "DEVICE"
        )
        text = text.replace(f"torch.ops.{_PEELED_PRODUCT}(", "peeled_product(")
        # Comments quote the user's lines, which may look like anything.
        text = re.sub(
            r"#.*|constants\[(\d+)\]", lambda m: _constant(host.constants[int(m[1])], planner) if m[1] else m[0], text
        )
        self._texts.insert(position, text)

    def _function(self, planner: Planner, step: Step) -> str:
        key = planner, launcher.structure(step)
        if key in self._names:
            return self._names[key]
        name = self._names[key] = f"run_{launcher.label(step)}_{len(self._names)}"
        symbols = launcher.key_symbols(step)
        traced = planner.traced_launcher(f"{name}_v0" if symbols else name, step)
        made = {planner.traced_key(step): traced}
        for classes, sizes in self._variants(planner, step) if symbols else ():
            if classes not in made:
                with warnings.catch_warnings():
                    if not sizes:  # A schedule of the user's need not suit sizes that were never asked for.
                        warnings.simplefilter("ignore")
                    made[classes] = planner.launcher(f"{name}_v{len(made)}", step, classes, sizes, planner.price.device)
        for classes, own in made.items():
            self._launchers += _for_every_gpu(own, planner, step, classes)
        if not symbols:
            return name
        parameters = traced.source.partition("(")[2].partition(")")[0]
        lines = [f"def {name}({parameters}):"]
        for classes, own in made.items():
            condition = " and ".join(_within(s.name, *limits) for s, limits in zip(symbols, classes, strict=True))
            lines += [f"if {condition}:", f"    return {own.name}({parameters})"]
        given = ", ".join(f"{s.name} = {{{s.name}}}" for s in symbols)
        self._texts.append("\n    ".join([*lines, f'raise _unserved(f"other sizes than {given}")']) + "\n")
        return name

    def _variants(self, planner: Planner, step: Step) -> Iterator[tuple[VariantKey, Sizes]]:
        """From the most special: each call's classes, those with any number of rows, and any sizes at all."""
        symbols = launcher.key_symbols(step)
        keys = [planner.traced_key(step)]
        for call in self._calls:
            if all(s.name in call for s in symbols):
                keys.append(tuple(planner.classify[s](call[s.name]) for s in symbols))
                yield keys[-1], {s: call[s.name] for s in symbols}
        # A size that a trace takes from its arguments is at least 2, unlike one that data gives.
        widest = tuple((0 if s in planner.graph.defined else 2, LARGEST_SIZE, 1) for s in symbols)
        # Rows are what only the outermost dimension of a tensor counts.
        buffers = [node for part in step.parts for node in part.fragment.buffers]
        within = symbols_in([node.layout for node in buffers])
        outer = symbols_in([node.shape for node in buffers if sum(n != 1 for n in node.shape) > 1]) - within
        counts_rows = [s in outer for s in symbols]
        for key in keys:
            yield tuple(wide if rows else own for rows, wide, own in zip(counts_rows, widest, key, strict=True)), {}
        yield widest, {}

    def parts(self, entry: str) -> list[str]:
        """The rest of a file that starts with `entry`."""
        launchers = [re.sub(r"(= empty\(.*), (?:None|\d+)\)", r"\1)", own.source) for own in self._launchers]
        kernels = list(dict.fromkeys(made.source for own in self._launchers for made in own.kernels))
        own = "\n".join([entry, *self._texts, *launchers])
        runtime = _definitions(triton_target) + _definitions(triton_standalone)
        runtime += [inspect.getsource(f) for f in _COPIED if f"{f.__name__}(" in own]
        runtime += _definitions(overlap) * ("overlapping(" in entry)
        # Kernels are decorated as the file is read.
        split = runtime.index(inspect.getsource(triton_standalone.launchable)) + 1
        early, late = runtime[:split], runtime[split:]
        return [*self._texts, *launchers, *early, *prelude.definitions("\n".join(kernels)), *kernels, *late]


def _for_every_gpu(
    own: launcher.Launcher, planner: Planner, step: Step, classes: VariantKey
) -> list[launcher.Launcher]:
    """A file cannot plan again. So a launcher that may not fit every GPU comes with one that does."""
    if all(kernel.shared <= LEAST_SHARED_BYTES for kernel in own.kernels):
        return [own]
    with warnings.catch_warnings():  # A schedule of the user's need not suit another GPU.
        warnings.simplefilter("ignore")
        least = replace(planner.price.device, shared_bytes=LEAST_SHARED_BYTES)
        small = planner.launcher(f"{own.name}_small", step, classes, {}, least)
    header, body = own.source.split("\n", 1)
    kernels = ", ".join(kernel.name for kernel in own.kernels)
    turn = f"    if not _fits({kernels}):\n        return {small.name}{header[header.index('(') : -1]}"
    return [own._replace(source=f"{header}\n{turn}\n{body}"), small]


def _within(name: str, low: int, high: int, divisor: int) -> str:
    return (
        f"{name} == {low}"
        if low == high
        else f"{low} <= {name} <= {high}" + f" and {name} % {divisor} == 0" * (divisor > 1)
    )


def _is_identity(function: Any) -> bool:
    return getattr(function, "__qualname__", None) == "identity" and function.__module__.startswith("tfuse.")


def _can_be_written(target: Any) -> bool:
    is_op = getattr(target, "namespace", None) in ("aten", "prims") or str(target) == _PEELED_PRODUCT
    return is_op or _is_identity(target.func if isinstance(target, partial) else target)


def _constant(value: Any, planner: Planner) -> str:
    """Python for what a host program cannot print itself."""
    if _is_identity(value):
        return ""  # The brackets of its call are left.
    if isinstance(value, float | complex):
        return f"{type(value).__name__}({str(value)!r})"
    if isinstance(value, partial) and (tensor := value.args[0]).numel() <= MAX_CONSTANT_ELEMENTS:
        values = re.sub(r"\b(inf|nan)\b", r"math.\1", repr(tensor.flatten().tolist()))
        device = "DEVICE" if tensor.device == planner.device else repr(str(tensor.device))
        return f"(lambda: torch.tensor({values}, dtype={tensor.dtype}, device={device}).view({tuple(tensor.shape)}))"
    what = "a large constant tensor" if isinstance(value, partial) else f"a {type(value).__name__}"
    raise ExportError(
        f"the function uses {what}, which a file cannot hold; compute without it, or pass a tensor instead"
    )


def _definitions(module: ModuleType) -> list[str]:
    """The module's source, less its docstring and imports."""
    lines = inspect.getsource(module).splitlines(keepends=True)
    nodes = (n for n in ast.parse("".join(lines)).body if not isinstance(n, ast.Expr | ast.Import | ast.ImportFrom))
    return ["".join(lines[node.lineno - 1 : node.end_lineno]) for node in nodes]
