"""The least that a domain is likely to take with its products on tensor cores, found from its values alone.

It assumes the largest tile. An operand is then computed again for each tile of the other, and a product that is needed
both for and after a fold along more than a tile is computed twice.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict

from tfuse.sched.device import Device
from tfuse.sched.domain import Domain
from tfuse.sched.dot_cost import DOT_CONSTANTS, smoothly
from tfuse.sched.estimate import Estimate, size_of
from tfuse.sched.masks import density, support
from tfuse.sched.products import factor_dtype, flops_of
from tfuse.sched.profile import footprints, instructions
from tfuse.sched.tma import LONGEST_SIDE
from tfuse.sched.values import Value, in_order

WEIGHING = 8  # instructions for each weight of a softmax


def dot_estimate(domain: Domain, device: Device) -> Estimate:
    k, products = DOT_CONSTANTS, domain.products
    long = [fold for fold in products if size_of(fold.over) > LONGEST_SIDE]
    if any(a.over & b.axes and b.over & a.axes for a, b in itertools.combinations(long, 2)):
        return Estimate(math.inf, 2, 0)  # One of the two would store partial results for each tile.
    repeats: dict[Value, float] = defaultdict(float, dict.fromkeys(domain.stores, 1.0))
    repeats |= dict.fromkeys(_computed_twice(domain), 2.0)
    cycles = issued = 0.0
    for value in reversed(domain.values):
        repeats[value] *= density(support(value)) if value.op == "fold" else 1
        if value in products:
            cycles += flops_of(value) * repeats[value] * k.dot_slowdown / device.flops(factor_dtype(value).itemsize)
            (rows, columns, _), (*weight, term) = products[value], value.sources
            issued += WEIGHING * size_of(weight[0].axes) * repeats[value] if weight else 0
            for own, others in (*zip(term.sources, (columns, rows), strict=True), *((x, columns) for x in weight)):
                repeats[own] = max(repeats[own], repeats[value] * math.ceil(size_of(others) / LONGEST_SIDE))
        else:
            issued += (instructions(value) + (value.op == "fold")) * size_of(value.axes | value.over) * repeats[value]
            repeats |= {needed: max(repeats[needed], repeats[value]) for needed in value.needs}
    moved = footprints(domain.accesses)
    cycles += issued / k.instruction_rate
    cycles += sum(count for (_, is_store), count in moved.items() if is_store) / k.stored_bytes
    total = sum(moved.values())
    seconds = smoothly(
        k.dram_smoothness, cycles / (device.processors * device.clock), total / (device.bandwidth * k.dram_speedup)
    )
    return Estimate(seconds, 1, total)


def seconds_without_dots(domain: Domain, device: Device) -> float:
    """The least that the ordinary cores take for its products. Masks spare them nothing."""
    return sum(map(flops_of, domain.products)) / (device.flops(0) * device.processors * device.clock)


def _computed_twice(domain: Domain) -> list[Value]:
    long = {fold for fold in domain.folds if fold not in domain.products and size_of(fold.over) > LONGEST_SIDE}
    first, waiting = domain.waiting_for(long)
    before = set(in_order(first))
    return [
        own for own in in_order(waiting.intersection(domain.stores), long) if own in before and own in domain.products
    ]
