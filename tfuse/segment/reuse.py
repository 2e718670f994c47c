"""Which results are written over a buffer that their kernel is the last to read. That lowers the peak of memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tfuse.graph.extents import hinting
from tfuse.graph.node import ALLOCATES, Call, Graph, Node
from tfuse.sched.device import WARP
from tfuse.sched.nest import Nest
from tfuse.sched.values import in_order
from tfuse.segment.memory import Saved, buffer_bytes
from tfuse.segment.steps import Step


def with_spent_buffers(graph: Graph, steps: Sequence[Step], saved: Iterable[Saved]) -> list[Step]:
    """Each fused step learns which of its operands the plan owns and never reads again."""
    donated = {position for own in saved if own.is_donated for position in own.positions}
    last = {node.storage: step for step in steps for node in step.needs}
    held = _held(graph) | {node.storage for node in graph.outputs if isinstance(node, Node)}
    held |= {node for node in graph.nodes if node.op == "input" and node.attr not in donated}

    def spent(step: Step) -> frozenset[Node]:
        owners = [node.storage for node in step.needs] if step.scheduled else []
        own = (node for node in step.needs if owners.count(node) == 1)
        return frozenset(node for node in own if last[node] is step and node not in held)

    return [replace(step, spent=spent(step)) for step in steps]


def saved_buffers(graph: Graph) -> list[Saved]:
    """Those that a forward graph makes for backward. One is donated if nothing else can see its memory."""
    seen: dict[Node, list[int]] = defaultdict(list)
    for position, node in enumerate(graph.outputs):
        if isinstance(node, Node) and node.storage.op != "input":
            seen[node.storage].append(position)
    held = _held(graph)
    with hinting(graph.hints):
        return [
            Saved(tuple(positions), buffer_bytes(node), len(positions) == 1 and node not in held)
            for node, positions in seen.items()
            if positions[0] >= graph.first_saved
        ]


def _held(graph: Graph) -> set[Node]:
    """Other calls than PyTorch's libraries may return memory that they keep, or still use their operands later."""
    strangers = (node for node in graph.nodes if node.op == "call" and not _keeps_nothing(node.attr_as(Call)))
    return {node.storage for call in strangers for node in (*call.args, *graph.dag.successors(call))}


def _keeps_nothing(call: Call) -> bool:
    is_of_a_library = call.kind == "library" and getattr(call.target, "namespace", "") == "aten"
    return is_of_a_library or call.aliases or call.reason == ALLOCATES


def overwritten(step: Step) -> dict[Node, Node]:
    """For some of the step's results, the spent buffer that each may take."""
    taken: dict[Node, Node] = {}
    for old in (node for node in step.needs if node in step.spent):
        readers = [
            (one.fragment, stage.nest)
            for one in step.scheduled
            if old in one.fragment.loads
            for stages in one.domains
            for stage in stages
            if any(not b.is_partial and one.fragment.buffers[b.slot] is old for b in stage.nest.schedule.domain.loaded)
        ]
        if len(readers) == 1:
            [(fragment, nest)], slot = readers, readers[0][0].buffers.index
            free = (root for root in fragment.roots if root.previous is None and root not in taken)
            if new := next((root for root in free if _may_share(nest, slot(old), slot(root))), None):
                taken[new] = old
    return taken


def _may_share(nest: Nest, old: int, new: int) -> bool:
    """Whether each element is loaded by one thread alone, and the store to its place waits for that load."""
    order = [value for value, _ in nest.body.walk() if value.op in ("load", "store") and not value.buffer.is_partial]
    loads = {value: n for n, value in enumerate(order) if value.buffer.slot == old}
    stores = {value.index: (value, n) for n, value in enumerate(order) if value.buffer.slot == new}
    everywhere = [s for s in nest.schedule.domain.stores if s.buffer.slot == new]
    if nest.schedule.dots:  # Several threads may then hold an element.
        return False
    if len(everywhere) != 1 or not loads or len(loads) != len(stores) or {v.index for v in loads} != stores.keys():
        return False
    for load, position in loads.items():
        store, later = stores[load.index]
        elements = math.prod(lane.extent for lane in nest.lanes if lane in load.index.axes)
        alike = load.buffer[1:] == store.buffer[1:] and load.guards >= store.guards
        whole = store.over <= load.index.axes and store.over.issuperset(nest.grid)
        if not (alike and whole and position < later and elements >= nest.schedule.warp_count * WARP):
            return False
        if load not in in_order([store]):
            return False
    return True
