"""The host function of a fused step: it allocates the step's results and launches its kernels."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import sympy

from tfuse.graph.extents import Extent, definitions
from tfuse.graph.node import VIEWS, Call, Node, Operand
from tfuse.graph.variants import Variant
from tfuse.sched.device import VECTOR_BYTES
from tfuse.sched.fragment import target
from tfuse.sched.values import Buffer
from tfuse.segment.pricing import Launched, launches
from tfuse.segment.reuse import overwritten
from tfuse.segment.steps import Step
from tfuse.triton_gen import prelude
from tfuse.triton_gen.kernel import Kernel, kernel
from tfuse.triton_gen.naming import fresh, with_names, word_for
from tfuse.triton_gen.torch_sympy import python
from tfuse.triton_gen.writer import Part

HEADER = """\
import math

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tfuse.graph.variants import inner_class, outer_class
from tfuse.runtime.support import Conformer, conform, empty, launchable, strided, tfuse_view, unless_retained
from tfuse.runtime.triton_target import compiles_for
"""


class Launcher(NamedTuple):
    """`name(*parameters(step), *symbols(step))` returns the tuple of `results(step)`."""

    name: str
    parameters: str
    lines: tuple[str, ...]
    kernels: tuple[Kernel, ...]  # one for each launch

    @property
    def call(self) -> str:
        return f"{self.name}({self.parameters})"

    @property
    def source(self) -> str:
        return "\n    ".join([f"def {self.call}:", *self.lines]) + "\n"


def results(step: Step) -> list[Node]:
    """The step's new buffers."""
    return [root for root in step.roots if target(root) is root]


def parameters(step: Step) -> list[Node]:
    return list(dict.fromkeys(n for one in step.scheduled for n in one.fragment.buffers if n not in step.roots))


def symbols(step: Step) -> list[sympy.Symbol]:
    return sorted(set().union(*(one.fragment.symbols for one in step.scheduled)), key=str)


def key_symbols(step: Step) -> list[sympy.Symbol]:
    """The symbols whose classes pick the step's variant."""
    found = set().union(*(one.fragment.size_symbols for one in step.scheduled))
    return sorted((symbol for symbol in found if symbol.is_integer), key=str)


def structure(step: Step) -> Hashable:
    """Equal for steps that one function serves."""
    order = {node: n for n, node in enumerate((*parameters(step), *step.roots))}
    scheduled = tuple((one.fragment.key, tuple(order[node] for node in one.fragment.buffers)) for one in step.scheduled)
    schedules = tuple(stages[0].nest.schedule.calls for one in step.scheduled for stages in one.domains)
    return scheduled, schedules, step.roots[0].device, frozenset((order.get(n), n.op == "input") for n in step.spent)


def label(step: Step) -> str:
    """Names a step after the ATen ops that do most of its work."""
    nodes = step.nodes
    work = Counter(node.origin.op for node in nodes if node.op not in VIEWS and node.op != "constant")
    chosen = {op for op, _ in work.most_common(3)}
    words = dict.fromkeys(node.origin.op.strip("_") for node in nodes if node.origin.op in chosen or not chosen)
    return re.sub(r"\W", "_", "_".join(words), flags=re.ASCII).replace("native_", "")[:48].strip("_") or "copy"


def as_tuple(items: Iterable[Any]) -> str:
    texts = list(map(str, items))
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def viewed(name: str, operand: Operand, call: Call) -> str:
    if operand.view is None:
        return name
    shape, strides, offset = operand.view
    function = "tfuse_view" if call.kind == "library" and not (call.aliases or call.mutates) else "strided"
    return f"{function}({name}, {as_tuple(map(python, shape))}, {as_tuple(map(python, strides))}, {python(offset)})"


def _product(node: Node, names: Mapping[Hashable, str], result: Node) -> str:
    """By its library, for sizes at which that has become the faster."""

    def text(value: Any) -> str:
        return viewed(names[node.args[value.position]], value, call) if isinstance(value, Operand) else repr(value)

    call = node.attr_as(Call)
    arguments = [*map(text, call.args), *(f"{name}={text(value)}" for name, value in call.kwargs)]
    return f"conform(torch.ops.{call.target}({', '.join(arguments)}), {as_tuple(map(python, result.layout))})"


def _partial_results(step: Step) -> dict[tuple[int, int, Buffer], Part]:
    """By fragment and domain. They share a tensor if that leaves all aligned, since allocating takes the host 3 us.

    The copy engine, which only dots use, cannot address a part of one.
    """
    pools: dict[Hashable, list[tuple[int, int, Buffer]]] = defaultdict(list)
    for own, one in enumerate(step.scheduled):
        for domain, stages in enumerate(one.domains):
            found = {buffer for stage in stages for buffer in stage.nest.schedule.domain.loaded if buffer.is_partial}
            for buffer in sorted(found, key=lambda buffer: buffer.slot):
                is_aligned = isinstance(buffer.span, int) and buffer.span * buffer.dtype.itemsize % VECTOR_BYTES == 0
                key = own, domain, buffer
                pools[buffer.dtype if is_aligned and not stages[0].nest.schedule.dots else key].append(key)
    parts: dict[tuple[int, int, Buffer], Part] = {}
    for slot, keys in enumerate(pools.values()):
        *starts, span = itertools.accumulate((buffer.span for *_, buffer in keys), initial=0)
        whole = keys[0][2]._replace(slot=slot, span=span)
        parts |= {key: Part(whole, start) for key, start in zip(keys, starts, strict=True)}
    return parts


def kernels_of(step: Step, tensor: Callable[[Node, Buffer], Hashable], contract: bool) -> Iterator[Kernel]:
    """One for each launch. A `Buffer` stands for partial results, and what `tensor` gives for each of the others."""
    parts = _partial_results(step)

    def key(launch: Sequence[Launched], n: int, buffer: Buffer) -> Hashable:
        own, domain, _ = launch[n]
        nodes = step.scheduled[own].fragment.buffers
        return parts[own, domain, buffer] if buffer.is_partial else tensor(nodes[buffer.slot], buffer)

    for launch in launches(step.scheduled):
        yield kernel([piece.stage for piece in launch], label(step), partial(key, launch), contract)


def launcher(name: str, whole: Step, steps: Sequence[Step], variant: Variant, contract: bool) -> Launcher:
    """The function for `whole`, which `steps` compute under the variant."""
    names: dict[Hashable, str] = {}
    taken = {symbol.name for symbol in (*symbols(whole), *variant.quotients)}

    def name_as(key: Hashable, stem: str) -> None:
        names[key] = fresh(f"{stem}_{word_for(key)}" if isinstance(key, Node) else stem, taken)
        taken.add(names[key])

    for node in parameters(whole):
        name_as(node, "in")
    signature = ", ".join([*names.values(), *map(python, symbols(whole))])
    lines = sorted(f"{q.name} = {s.name} // {divisor}" for q, (s, divisor) in variant.quotients.items() if divisor > 1)
    body = len(lines)
    extents: list[Extent] = []
    gpu, kernels = (whole.roots[0].device.index or 0) if whole.roots[0].device.type == "cuda" else None, []

    reused = {new: old for step in steps for new, old in overwritten(step).items()}

    def allocate(key: Any, stem: str, shape: Sequence[Extent], strides: Sequence[Extent], dtype: object) -> None:
        name_as(key, stem)
        extents.extend([*shape, *strides])
        sizes = f"{as_tuple(map(python, shape))}, {as_tuple(map(python, strides))}"
        made = f"empty({sizes}, {dtype}, {gpu})"
        if old := reused.get(key):
            made = (
                f"unless_retained({names[old]}, {sizes})" if old.op == "input" else f"{names[old]}.as_strided_({sizes})"
            )
        lines.append(f"{names[key]} = {made}")

    for step in steps:
        if step.call:
            (result,) = step.roots
            name_as(result, "out")
            lines.append(f"{names[result]} = {_product(step.call, names, result)}")
            extents += step.call.symbols
        for node in results(step) if step.scheduled else ():
            allocate(node, "out", variant.shape(node.shape), variant.shape(node.layout), node.buffer_dtype)
        for made in (with_names(own, variant) for own in kernels_of(step, lambda node, _: node, contract)):
            for key in (own for own in made.tensors if isinstance(own, Buffer) and own not in names):
                allocate(key, "partial_results", [key.span], [1], key.dtype)
            arguments = [python(made.programs), *(names[key] for key in made.tensors), *map(python, made.scalars)]
            lines.append(f"{made.name}({', '.join(arguments)})")
            kernels.append(made)
            extents += [made.programs, *made.scalars]
    lines[body:body] = [f"{total.name} = {python(terms)}" for total, terms in definitions(extents).items()]
    lines.append(f"return {as_tuple(names[node] for node in results(whole))}")
    return Launcher(name, signature, tuple(lines), tuple(kernels))


def module(kernels: Iterable[Kernel], *rest: str) -> str:
    """A whole Python file: imports, kernels, and the rest."""
    return "\n\n".join([HEADER, *kernel_definitions(kernels), *rest])


def kernel_definitions(kernels: Iterable[Kernel]) -> list[str]:
    """Each once, after the functions that they call."""
    sources = list({made.name: made.source for made in kernels}.values())
    return [*prelude.definitions("\n".join(sources)), *sources]
