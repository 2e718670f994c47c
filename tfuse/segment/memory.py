"""The memory that a sequence of steps holds: when each buffer comes and goes, and so the peak."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import torch

from tfuse.graph.extents import Extent, hint
from tfuse.graph.node import VIEWS, Graph, Node, Result

Size = Callable[[Node], int]

PATIENCE = 0.03  # the share of a graph's time that a large saving may cost
LARGE_SHARE = 0.1  # of the peak


class Work(Protocol):
    @property
    def roots(self) -> tuple[Node, ...]: ...

    @property
    def needs(self) -> tuple[Node, ...]: ...


class Saved(NamedTuple):
    """A buffer that forward made for backward alone, which frees it."""

    positions: tuple[int, ...]  # of the outputs of forward, or the inputs of backward, that see it
    bytes: int
    is_donated: bool  # whether backward may also overwrite it


class Room(NamedTuple):
    """The memory that a graph is planned for."""

    device: torch.device
    saved: tuple[Saved, ...] = ()
    bound: float = math.inf  # on its peak, in bytes


class Life(NamedTuple):
    """From the step that makes a buffer to the last that uses it."""

    buffer: Node
    bytes: int
    first: int
    last: int


def buffer_bytes(node: Node, value: Callable[[Extent], int] = hint) -> int:
    if isinstance(node.attr, Result) and not node.attr.is_tensor:
        return 0
    sizes = [(value(n), value(stride)) for n, stride in zip(node.shape, node.layout, strict=True)]
    span = all(n for n, _ in sizes) * (1 + sum((n - 1) * stride for n, stride in sizes))
    return span * node.buffer_dtype.itemsize


class Memory:
    """On one device. The caller's own tensors do not count, and neither does a library's workspace."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Work],
        room: Room,
        size: Size,
        successors: Mapping[Node, Node] = {},
        scratch: Sequence[int] = (),
    ) -> None:
        """Each of the `successors` is written over an older buffer. A step holds its `scratch` only while it runs."""
        self._count, self._scratch = len(steps), scratch or [0] * len(steps)
        device, saved, _ = room
        owners: dict[Node, Node] = {}
        lives: dict[Node, Life] = {}
        for positions, count, _ in saved:
            seen = [own for n in positions if isinstance(own := graph.inputs[n], Node) and own in graph.position]
            if seen := [own for own in seen if own.device == device]:
                owners |= dict.fromkeys(seen, seen[0])
                lives[seen[0]] = Life(seen[0], count, 0, 0)

        def use(nodes: Iterable[Node], number: int) -> None:
            for node in nodes:
                if life := lives.get(owners.get(node.storage, node.storage)):
                    lives[life.buffer] = life._replace(last=number)

        for number, step in enumerate(steps):
            for root in (root for root in step.roots if root.storage is root and root.device == device):
                if root in successors:
                    owners[root] = owners.get(successors[root], successors[root])
                else:
                    lives[root] = Life(root, size(root), number, number)
            use((*step.needs, *step.roots), number)
        use((node for node in graph.outputs if isinstance(node, Node)), len(steps))
        self.lives = [life for life in lives.values() if life.bytes]

    @cached_property
    def held(self) -> list[int]:
        """While each step runs."""
        changes = [0] * (self._count + 2)
        for life in self.lives:
            changes[life.first] += life.bytes
            changes[life.last + 1] -= life.bytes
        return [sum(own) for own in zip(itertools.accumulate(changes), self._scratch, strict=False)]

    @property
    def peak(self) -> int:
        return max(self.held, default=0)

    def alive(self, number: int) -> list[Life]:
        """From the largest."""
        return sorted((own for own in self.lives if own.first <= number <= own.last), key=lambda own: -own.bytes)


class _Op(NamedTuple):
    roots: tuple[Node, ...]
    needs: tuple[Node, ...]


def eager_peak(graph: Graph, room: Room, size: Size) -> int:
    """Were each op to store its results, in the program's order, and each result to go after its last use."""
    ops = [list(own) for _, own in itertools.groupby(graph.nodes, key=lambda node: node.origin[:2])]
    outputs = {node for node in graph.outputs if isinstance(node, Node)}
    seen: dict[Node, tuple[Node, ...]] = {}  # the buffers that hold what a later op reads
    steps = []
    for nodes in ops:
        inside = set(nodes)
        for node in nodes:
            is_read = node in outputs or not inside.issuperset(graph.dag.succ[node]) or node.op in ("input", "result")
            is_stored = is_read and (node.op not in (*VIEWS, "constant", "call") or node in outputs)
            seen[node] = (node,) if is_stored else tuple({own: None for arg in node.args for own in seen[arg]})
        needs = tuple(own for node in nodes for arg in node.args for own in seen[arg])
        steps.append(_Op(tuple(node for node in nodes if seen[node] == (node,) and node.op != "input"), needs))
    return Memory(graph, steps, room, size).peak
