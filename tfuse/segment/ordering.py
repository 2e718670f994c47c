"""Lets a product overtake its neighbours where that lowers the peak of memory.

The two gradients of a linear layer come in either order. If the weight's goes first, its saved input is freed before
the input's gradient takes as much again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import networkx as nx

from tfuse.graph.node import Call
from tfuse.segment.groups import Group, Partition
from tfuse.segment.memory import Memory

REACH, MOST_MOVES = 3, 16  # the steps that one overtakes, and how many do
LEAST_BYTES = 1 << 20


def eased(
    order: list[Group], memory: Memory, partition: Partition, measure: Callable[[Sequence[Group]], Memory]
) -> tuple[list[Group], Memory]:
    """Only products' steps count here, since a kernel may yet be given its operand's buffer."""
    for _ in range(MOST_MOVES):
        held = memory.held
        at = max((n for n, group in enumerate(order) if _is_a_product(group)), key=held.__getitem__, default=None)
        if at is None or held[at] < LEAST_BYTES:
            break
        for rival, span in _overtakings(order, at, partition):
            if max((own := measure(rival)).held[span]) < held[at] - LEAST_BYTES:
                order, memory = rival, own
                break
        else:
            break
    return order, memory


def _overtakings(order: list[Group], at: int, partition: Partition) -> Iterator[tuple[list[Group], slice]]:
    """Other orders around a step, each with the part that differs. A product takes along what it needs."""
    products = [n for n in range(max(at - REACH, 0), min(at + REACH + 1, len(order))) if _is_a_product(order[n])]
    for first, last in ((a, b) for a in products for b in products if a <= at <= b and a < b <= a + REACH):
        window = order[first : last + 1]
        needs = nx.DiGraph([(group, earlier) for group in window for earlier in partition.before(group)])
        needs.add_node(order[last])
        ahead = {order[last], *nx.descendants(needs, order[last])}
        if order[first] not in ahead and all(_is_a_product(own) or _may_move(own) for own in window):
            moved = sorted(window, key=lambda group: group not in ahead)
            yield [*order[:first], *moved, *order[last + 1 :]], slice(first, last + 1)


def _is_a_product(group: Group) -> bool:
    return bool(group.call and group.call.product and not group.overwrites)


def _may_move(group: Group) -> bool:
    return group.call is None or (group.call.attr_as(Call).kind == "no_op" and not group.awaits)
