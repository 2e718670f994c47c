"""One launch as a Triton kernel: its parameters, and a range of programs for each of its loop nests."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from tfuse.graph.extents import Extent, bounds, canonical, ceil_divide, hint, minimum, product
from tfuse.graph.index import Div, Index, Mod
from tfuse.sched.nest import Nest
from tfuse.sched.search import SMALLEST_L2, Stage
from tfuse.sched.values import Buffer, Value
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
    writer = Writer(any(map(_needs_64_bits, nests)))
    printers = [
        (DotPrinter if nest.schedule.dots else Printer)(writer, nest, partial(tensor, number))
        for number, nest in enumerate(nests)
    ]
    total = _alone(stages[0], printers[0], writer) if len(stages) == 1 else _side_by_side(stages, printers, writer)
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


def _alone(stage: Stage, printer: Printer, writer: Writer) -> Extent:
    """Prints it, and gives the number of programs."""
    count = canonical(_programs(stage.nest))
    last = f"{writer.size(canonical(count - 1))} - " if stage.is_backwards else ""
    writer.line(f"program = {last}{_program_id(writer)}")
    if stage.is_backwards and len(stage.nest.grid) > 1:
        writer.line("tl.assume(program >= 0)")  # Or each division of it would allow for a sign.
    printer.print("program")
    return count


def _side_by_side(stages: Sequence[Stage], printers: Sequence[Printer], writer: Writer) -> Extent:
    """Each has a range of the programs, or of each turn's."""
    turns, counts = _turns(stages), [_programs(stage.nest) for stage in stages]
    shares = [ceil_divide(count, turns) for count in counts]
    width, start = canonical(sum(shares)), canonical(0)
    writer.line(f"program = {_program_id(writer)}")
    if turns > 1:
        writer.line(f"turn = program // {writer.size(width)}")
        writer.line(f"program = program % {writer.size(width)}")
    for stage, printer, count, share in zip(stages, printers, counts, shares, strict=True):
        end = canonical(start + share)
        is_own = f"(program >= {writer.size(start)}) & (program < {writer.size(end)})"
        last = writer.size(canonical(start + count - 1)) if stage.is_backwards or turns > 1 else None
        place = f"({last} - program)" if last else f"(program - {writer.size(start)})"
        if turns > 1:
            place = f"({last} - program - turn * {writer.size(share)})"
            is_own += f" & ({place} >= 0)"
        with writer.indented(f"if {is_own}:"):
            printer.print(place)
        start = end
    return canonical(width * turns)


def _turns(stages: Sequence[Stage]) -> int:
    """Maps that fill each other's gaps, as the pieces of a cat do, go backwards in step.

    A sector that two of them share is then whole before L2 writes it, and DRAM need not read it first.
    """
    domains = [stage.nest.schedule.domain for stage in stages]
    take_turns = all(not own.folds and any(map(_has_gaps, (own.unpeeled or own).stores)) for own in domains)
    return max(int(sum(stage.cost.bytes for stage in stages) / SMALLEST_L2), 1) if take_turns else 1


def _has_gaps(store: Value) -> bool:
    ends = None if store.index.is_loaded else store.index.range
    return bool(ends and hint(ends[1]) - hint(ends[0]) >= hint(product(axis.extent for axis in store.index.axes)))


def _program_id(writer: Writer) -> str:
    return "tl.program_id(0)" + ".to(tl.int64)" * writer.wide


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
