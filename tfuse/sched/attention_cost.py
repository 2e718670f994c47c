"""The time of one call of `scaled_dot_product_attention`, in PyTorch's kernels and in generated ones.

The choice is due before backward is traced, when there are no fragments to price. So one formula prices each form.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from tfuse.sched.device import Device
from tfuse.sched.dot_cost import smoothly


class Attention(NamedTuple):
    matrices: int  # of keys, in all
    group: int  # the heads of queries that share one
    queries: int
    keys: int
    width: int
    value_width: int
    mask: int  # its distinct elements
    is_causal: bool
    drops: bool
    has_backward: bool
    learns_mask: bool
    is_irregular: bool  # in rank or strides, so that no fused kernel of the library takes it


class Rates(NamedTuple):
    """Of one pass in one kind of kernel."""

    multiplying: float  # over the time that forward's two products take at the data sheet's rate
    weighing: float  # cycles of a processor for each score
    masking: float  # more, with a mask
    streaming: float  # over the time of a copy of the operands and the result
    latency: float


class Kernels(NamedTuple):
    rows: int  # of a tile, at least
    columns: int
    forward: Rates
    backward: Rates


KERNELS: Mapping[str, Kernels] = {
    "generated": Kernels(16, 16, Rates(1.4, 0.07, 0.03, 1.2, 3e-6), Rates(4.5, 0.15, 0.06, 3.0, 8e-6)),
    "cudnn": Kernels(128, 128, Rates(1.3, 0.04, 0.15, 1.2, 5e-6), Rates(3.8, 0.1, 0.3, 4.0, 15e-6)),
    "efficient": Kernels(64, 64, Rates(4.0, 0.15, 0.1, 1.5, 5e-6), Rates(12.0, 0.6, 0.5, 5.0, 20e-6)),
}


def library_seconds(work: Attention, device: Device, kernels: Mapping[str, Kernels] = KERNELS) -> float:
    is_older = work.learns_mask or (work.mask and not device.has_tma)
    return _seconds(work, device, kernels["efficient" if is_older else "cudnn"])


def generated_seconds(work: Attention, device: Device, kernels: Mapping[str, Kernels] = KERNELS) -> float:
    return _seconds(work._replace(group=1, queries=work.group * work.queries), device, kernels["generated"])


def _seconds(work: Attention, device: Device, kernels: Kernels) -> float:
    rows, columns = (
        math.ceil(n / tile) * tile for n, tile in ((work.queries, kernels.rows), (work.keys, kernels.columns))
    )
    scores = work.matrices * work.group * rows * columns / (2 if work.is_causal else 1)
    widths, total = work.width + work.value_width, 0.0
    copying = 2 * (work.matrices * (work.group * work.queries + work.keys) * widths + work.mask) / device.bandwidth
    for own in [kernels.forward, kernels.backward][: 1 + work.has_backward]:
        cycles = own.multiplying * 2 * widths / device.flops(2) + own.weighing + own.masking * bool(work.mask)
        total += smoothly(3, scores * cycles / device.processors / device.clock, own.streaming * copying) + own.latency
    return total
