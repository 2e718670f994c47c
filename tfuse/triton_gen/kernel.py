"""One launch as a Triton kernel: its parameters, and a range of programs for each of its loop nests."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from tfuse.graph.extents import Extent, bounds, canonical, minimum, product
from tfuse.graph.index import Div, Index, Mod
from tfuse.sched.nest import Nest
from tfuse.sched.search import Stage
from tfuse.sched.values import Buffer
from tfuse.triton_gen.body import Printer
from tfuse.triton_gen.dots import DotPrinter
from tfuse.triton_gen.writer import Writer


class Kernel(NamedTuple):
    name: str
    source: str
    programs: Extent
    tensors: tuple[Hashable, ...]  # what each pointer parameter stands for
    scalars: tuple[Extent, ...]
    shared: float  # bytes of shared memory, as the cost model estimates them


def kernel(stages: Sequence[Stage], label: str, tensor: Callable[[int, Buffer], Hashable], contract: bool) -> Kernel:
    """`tensor(n, buffer)` identifies a buffer of nest `n`. With `contract`, a product and a sum may round only once.

    The kernel's name ends in a hash of its source.
    """
    nests = [stage.nest for stage in stages]
    counts = list(map(_programs, nests))
    total = canonical(sum(counts))
    writer = Writer(any(map(_needs_64_bits, nests)))
    is_reversed = len(stages) == 1 and stages[0].is_backwards
    last = f"{writer.size(canonical(total - 1))} - " if is_reversed else ""
    writer.line(f"program = {last}tl.program_id(0){'.to(tl.int64)' * writer.wide}")
    if is_reversed and len(nests[0].grid) > 1:
        writer.line("tl.assume(program >= 0)")  # Or each division of it would allow for a sign.
    start: Extent = 0
    for number, (stage, count) in enumerate(zip(stages, counts, strict=True)):
        end = canonical(start + count)
        printer = (DotPrinter if stage.nest.schedule.dots else Printer)(writer, stage.nest, partial(tensor, number))
        if len(stages) == 1:
            printer.print("program")
            continue
        with writer.indented(f"if (program >= {writer.size(start)}) & (program < {writer.size(end)}):"):
            edge = writer.size(canonical(end - 1) if stage.is_backwards else start)
            printer.print(f"({edge} - program)" if stage.is_backwards else f"(program - {edge})")
        start = end
    parameters = [*writer.pointers.values(), *((name, kind) for (_, kind), name in writer.scalars.items())]
    options = f"num_warps={nests[0].schedule.warp_count}"
    # Or Triton would pipeline each loop with a dot in it, whatever the schedule says.
    options += ", num_stages=1" * any(nest.schedule.dots for nest in nests)
    if any(stage.cost.batched for stage in stages):
        options += f", maxnreg={max(stage.cost.allowance for stage in stages)}"
    options += ", debug=True" * any("tl.device_assert" in line for line in writer.lines)
    options += ", enable_fp_fusion=False" * (not contract)
    if writer.matrices:
        described = ", ".join(description for description, _ in writer.matrices)
        options += f", matrices=lambda {', '.join(name for name, _ in parameters)}: [{described}]"
        parameters += [(name, kind) for (_, kind), name in writer.matrices.items()]
    decorator = f'@launchable("{" ".join(kind for _, kind in parameters)}", {options})'
    text = f"({', '.join(name for name, _ in parameters)}):\n" + "\n".join(writer.lines) + "\n"
    name = f"tfuse_{label}_{hashlib.sha256((decorator + text).encode()).hexdigest()[:10]}"
    source = f"{decorator}\n@triton.jit\ndef {name}{text}"
    scalars, shared = tuple(value for value, _ in writer.scalars), max(stage.cost.shared for stage in stages)
    return Kernel(name, source, total, tuple(writer.pointers), scalars, shared)


def _programs(nest: Nest) -> Extent:
    tiles = product(axis.extent for axis in nest.grid)
    return minimum(tiles, nest.schedule.programs) if nest.schedule.programs else tiles


def _needs_64_bits(nest: Nest) -> bool:
    def reach(index: Index) -> float:
        total = max(map(abs, bounds(index.constant)))
        for atom, coefficient in index.terms.items():
            ends = Index.of(atom).range
            total += max(map(abs, bounds(coefficient))) * (max(bounds(ends[1])[1], 1) if ends else float("inf"))
            if isinstance(atom, Div | Mod):
                total = max(total, reach(atom.operand), bounds(atom.divisor)[1])
        return total

    values = [value for value, _ in nest.body.walk()]
    values += [prefetch.ahead for block in nest.body.blocks() for prefetch in block.prefetched.values()]
    indices = {index for value in values for index in (value.index, *(g.index for g in value.guards))}
    indices |= {bound.numerator for block in nest.body.blocks() for bound in block.bounds}
    limits = {g.bound for value in values for g in value.guards} | {leaf.axis.extent for leaf in nest.schedule.leaves}
    return any(reach(index) >= 2**31 for index in indices) or any(max(map(abs, bounds(n))) >= 2**31 for n in limits)
