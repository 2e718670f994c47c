"""Says what a program holds at its peak, and what it saves for backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from tfuse.graph.node import Node
from tfuse.planning.program import Program
from tfuse.segment.pricing import in_bytes
from tfuse.segment.reuse import saved_buffers


def footprint(program: Program, lines: int = 5) -> Iterator[str]:
    memory, graph = program.memory, program.graph
    if not memory.peak:
        return
    at = memory.held.index(memory.peak)
    yield f"  peak: {in_bytes(memory.peak)}, during step {at}"
    yield from _by_origin(((life.buffer, life.bytes) for life in memory.alive(at)), lines)
    if scratch := memory.peak - sum(life.bytes for life in memory.alive(at)):
        yield f"    {in_bytes(scratch):>8}  partial results of that step"
    if saved := saved_buffers(graph):
        yield f"  saved for backward: {in_bytes(sum(own.bytes for own in saved))}"
        yield from _by_origin(((graph.outputs[own.positions[0]].storage, own.bytes) for own in saved), lines)


def _by_origin(buffers: Iterable[tuple[Node, int]], lines: int) -> Iterator[str]:
    """Those of equal layers count together."""
    sizes: dict[tuple[str, str], list[int]] = defaultdict(list)
    for node, count in buffers:
        sizes["saved" if node.op == "input" else node.origin.op, node.origin.line].append(count)
    ranked = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    for (op, line), counts in ranked[:lines]:
        yield f"    {in_bytes(sum(counts)):>8}  {op}{f' x{len(counts)}' * (len(counts) > 1)}  {line}".rstrip()
    if rest := [count for _, counts in ranked[lines:] for count in counts]:
        yield f"    {in_bytes(sum(rest)):>8}  in {len(rest)} more"
