"""From a graph to the steps of its plan: cut it, order the groups, and pack independent kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tfuse.errors import ScheduleError
from tfuse.graph.node import RETURNED_VIEW, Call, Graph, Node
from tfuse.segment.cuts import Cuts
from tfuse.segment.directed import Directions, directed_cuts
from tfuse.segment.forms import Forms
from tfuse.segment.groups import Group
from tfuse.segment.memory import Room
from tfuse.segment.merging import AT_THE_FLOOR, Search
from tfuse.segment.pricing import Pricer, Scheduled, call_seconds, launches, least_bytes, predicted_seconds
from tfuse.segment.relief import Relief

# A launch takes 4 KB of parameters, and Triton's compile time grows with each branch.
MAX_PACKED_BUFFERS, MAX_PACKED_DOMAINS = 256, 64
# A kernel has the registers of its hungriest domain. Up to here that still leaves half the threads resident.
HARMLESS_REGISTERS = 64
FAR_FROM_THE_FLOOR = 2  # about what one more cut costs

# Gives the user a chance to replace a fragment's schedules. It is also told why the fragment ends where it does.
Reschedule = Callable[[Scheduled, str], Scheduled]


@dataclass(frozen=True)
class Step:
    """Independent fragments that share their launches, or a call."""

    scheduled: tuple[Scheduled, ...]
    call: Node | None
    roots: tuple[Node, ...]
    needs: tuple[Node, ...]
    reason: str
    spent: frozenset[Node] = frozenset()  # operands that it may overwrite

    @property
    def nodes(self) -> list[Node]:
        """What it computes."""
        return [self.call] if self.call else [node for one in self.scheduled for node in one.fragment.body]


def segment(graph: Graph, price: Pricer, directions: Directions, reschedule: Reschedule, room: Room) -> list[Step]:
    cuts = directed_cuts(graph, price, directions)
    relief = Relief(cuts, room, directions.join)
    relief.run()
    spare = [relief.limit - held for held in relief.memory.held]
    return _steps(cuts, relief.order, directions, reschedule, spare)


def variant_steps(
    graph: Graph, step: Step, price: Pricer, directions: Directions, reschedule: Reschedule
) -> list[Step]:
    """The step for another class of sizes. It is cut again where its kernels serve badly, or not at all."""
    scheduled, seconds, device = [], math.inf, price.device
    with suppress(ScheduleError):
        scheduled = [price(one.fragment) for one in step.scheduled]
        seconds = predicted_seconds(scheduled, device)
    is_directed = directions.join or any(set(roots) <= set(step.roots) for roots in directions.kernels)
    floor = least_bytes(scheduled) / device.bandwidth + 3 * device.launch_seconds
    if not scheduled or (not is_directed and seconds > FAR_FROM_THE_FLOOR * floor):
        calls = {node.args[0] for node in step.nodes if node.op == "result"}
        generated = {call for call in calls if not _may_call(call, step, directions)}
        cuts = Cuts(graph, graph.in_order([*step.nodes, *calls]), set(step.roots), set(step.needs), price, generated)
        Search(cuts).run()
        Forms(cuts).run()
        groups = cuts.partition.groups
        anew = sum(call_seconds(own.call, price.variant, device) if own.call else own.price.seconds for own in groups)
        if anew < seconds / (1 if calls else AT_THE_FLOOR):
            return _steps(cuts, cuts.partition.in_order(cuts.dag()), directions, reschedule, [math.inf] * len(groups))
    return [replace(step, scheduled=tuple(reschedule(one, step.reason) for one in scheduled))]


def _may_call(product: Node, step: Step, directions: Directions) -> bool:
    """Whether the library is allowed, and the step has all that its call takes."""
    known = set().union(*(one.fragment.symbols for one in step.scheduled))
    is_free = directions.products == "auto" and all(own.args[0] is not product for own in directions.generated)
    is_free &= not product.must_be_generated
    return is_free and product.symbols <= known and {*step.nodes, *step.needs}.issuperset(product.args)


def _steps(
    cuts: Cuts, order: list[Group], directions: Directions, reschedule: Reschedule, spare: list[float]
) -> list[Step]:
    """Packing comes after the queue: it only saves a launch, and an early pack would block better moves.

    A guest's results are made early, so they must fit into the bytes that are `spare` at each group in between.
    """
    dag = cuts.dag()
    steps: list[Step] = []
    position: dict[Group, int] = {}
    starts: list[int] = []  # the first group of each step
    after_call = 0  # Nothing moves up across a call, which would lengthen the lives of buffers.
    for number, group in enumerate(order):
        if group.fragment is None:
            assert group.call is not None
            step = Step(
                (), group.call, group.roots, group.needs, cuts.verdicts.get(group, group.call.attr_as(Call).reason)
            )
            after_call = after_call if group.call.attr_as(Call).kind == "no_op" else len(steps) + 1
            host = None
        else:
            reason = _reason(cuts, directions, group)
            step = Step((reschedule(cuts.price(group.fragment), reason),), None, group.roots, group.needs, reason)
            earliest = max(
                [after_call, *(position[earlier] + 1 for earlier in dag.predecessors(group) if earlier in position)]
            )
            size = cuts.bytes(root for root in group.roots if root.storage is root)
            roomy = (n for n in range(earliest, len(steps)) if min(spare[starts[n] : number]) >= size)
            host = next((n for n in roomy if _packs_well(steps[n], step)), None)
        if host is None:
            position[group] = len(steps)
            steps.append(step)
            starts.append(number)
        else:
            position[group] = host
            steps[host] = _packed(steps[host], step)
            spare[starts[host] : number] = [own - size for own in spare[starts[host] : number]]
    return steps


def _packs_well(host: Step, guest: Step) -> bool:
    scheduled = (*host.scheduled, *guest.scheduled)
    if not host.scheduled or host.roots[0].device != guest.roots[0].device:
        return False
    if sum(len(one.fragment.buffers) for one in scheduled) > MAX_PACKED_BUFFERS:
        return False
    together = launches(scheduled)
    for launch in together:
        costs = [piece.stage.cost for piece in launch]
        longest = max(costs, key=lambda cost: cost.seconds)
        affordable = max(HARMLESS_REGISTERS, longest.registers, min(cost.allowance for cost in costs))
        if len(launch) > MAX_PACKED_DOMAINS or any(cost.registers > affordable for cost in costs):
            return False
    return len(together) < len(launches(host.scheduled)) + len(launches(guest.scheduled))


def _packed(host: Step, guest: Step) -> Step:
    note = "independent kernels share a launch: "
    reasons = dict.fromkeys([*host.reason.removeprefix(note).split(" | "), guest.reason])
    needs = tuple(dict.fromkeys([*host.needs, *guest.needs]))
    return Step(
        (*host.scheduled, *guest.scheduled), None, (*host.roots, *guest.roots), needs, note + " | ".join(reasons)
    )


def _reason(cuts: Cuts, directions: Directions, group: Group) -> str:
    """Why the group is a kernel, and why it ends where it does."""
    if not group.price.domains:
        return "its results have no elements"

    graph = cuts.graph

    def why_stored(root: Node) -> str:
        readers = cuts.partition.readers[root]
        if root.storage.op == "input":
            return "it updates an input"
        if root.op in ("cut", "scatter"):
            forced = "tfuse.cut forces it" if root.origin.op == "cut" else "it is a table for other kernels"
            forced = forced if root.origin.chunk is None else "its source is then overwritten"
            return forced if root.op == "cut" else "it scatters"
        calls = [reader.call for reader in readers if reader.call]
        views = [reader for reader in readers if reader.call and reader.call.attr_as(Call).reason == RETURNED_VIEW]
        if returned := {root, *(result for view in views for result in view.roots)}.intersection(graph.outputs):
            return (
                "it is an output" if returned.intersection(graph.outputs[: graph.first_saved]) else "backward needs it"
            )
        if calls:
            return f"{calls[0].origin.op} needs it in memory"
        if root in directions.cut or group in cuts.fixed:
            return "the recipe says so"
        if root in cuts.pinned:
            return "a scatter updates it"
        return cuts.refusals.get(root, "several kernels read it" if len(readers) > 1 else "fusing it would not pay")

    reasons: dict[str, list[str]] = {}
    for root in group.roots:
        reasons.setdefault(why_stored(root), []).append(directions.names[root])
    ends = (f"stores {' '.join(names)} because {why}" for why, names in reasons.items())
    return "; ".join([*ends, *([f"it takes {cuts.verdicts[group]}"] if group in cuts.verdicts else [])])
