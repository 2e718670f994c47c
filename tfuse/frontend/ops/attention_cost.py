"""The time of one call of `scaled_dot_product_attention`, in PyTorch's kernels and in generated ones.

The choice is due before backward is traced, when there are no fragments to price. So one formula prices each form.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tfuse.graph.extents import power_of_two
from tfuse.sched.device import Device
from tfuse.sched.dot_cost import smoothly
from tfuse.sched.dots import GROUP_ROWS, LEAST_DEPTH


class Attention(NamedTuple):
    matrices: int  # of keys, in all
    group: int  # the heads of queries that share one
    queries: int
    keys: int
    width: int
    value_width: int
    mask: int  # its distinct elements
    is_causal: bool
    has_backward: bool
    learns_mask: bool
    is_irregular: bool  # in rank, strides or broadcasting, so that no fused kernel of the library takes it


@dataclass(frozen=True)
class Rates:
    """Of one kind of kernel. Fitted to timings on an H100 by `perf.calibrate`."""

    multiplying: float  # over the time that the two products take at the data sheet's rate
    widest: float  # times that, for heads of over 128
    weighing: float  # cycles of a processor for each score
    masking: float  # more, with a mask
    streaming: float  # over the time of a copy of the operands and the result
    latency: float
    # What backward adds, over forward's.
    more_computing: float
    more_streaming: float
    more_latency: float


RATES = {
    "generated": Rates(2.46, 1.22, 0.0288, 0.0313, 0.904, 7.95e-06, 3.85, 2.08, 1.61e-05),
    "cudnn": Rates(0.628, 2.21, 0.0722, 0.2, 1.22, 9.8e-06, 2.47, 5.19, 2.16e-05),
    "efficient": Rates(3.58, 5.14, 0.154, 0.102, 2.2, 9.32e-06, 4.05, 6.27, 1.75e-05),
}
LIBRARY_TILES = {"cudnn": 128, "efficient": 64}  # queries and keys
PLAIN_BYTES, PLAIN_BACKWARD = 28, 3  # that PyTorch's plain form moves for each score, and the factor for both passes


def library_kernel(work: Attention, device: Device) -> str | None:
    """As PyTorch chooses. None stands for its plain form, which stores the scores in float32."""
    is_older = work.learns_mask or (work.mask and not device.has_tma)
    is_refused = work.is_irregular or work.width % 8 or work.value_width % 8 or (is_older and work.group > 1)
    return None if is_refused else "efficient" if is_older else "cudnn"


def library_seconds(work: Attention, device: Device, rates: Mapping[str, Rates] = RATES) -> float:
    if (kernel := library_kernel(work, device)) is None:
        scores = work.matrices * work.group * work.queries * work.keys
        storing = scores * PLAIN_BYTES * (PLAIN_BACKWARD if work.has_backward else 1) / device.bandwidth
        return storing + generated_seconds(work, device, rates)
    if work.queries == 1:  # It has kernels for decoding.
        return _seconds(_in_rows(work), device, rates[kernel], LEAST_DEPTH, LEAST_DEPTH, 1)
    tile = LIBRARY_TILES[kernel]
    programs = work.matrices * work.group * math.ceil(work.queries / tile)
    return _seconds(work, device, rates[kernel], tile, tile, min(programs / device.processors, 1))


def generated_seconds(work: Attention, device: Device, rates: Mapping[str, Rates] = RATES) -> float:
    padded = work._replace(width=power_of_two(work.width), value_width=power_of_two(work.value_width))
    rows, columns = (min(max(power_of_two(n), LEAST_DEPTH), GROUP_ROWS) for n in (work.group * work.queries, work.keys))
    return _seconds(_in_rows(padded) if work.queries < rows else padded, device, rates["generated"], rows, columns, 1)


def _in_rows(work: Attention) -> Attention:
    return work._replace(group=1, queries=work.group * work.queries)


def _seconds(work: Attention, device: Device, k: Rates, rows: int, columns: int, busy: float) -> float:
    """With tiles of these rows and columns, on the share of the processors that is `busy`."""
    down, across = math.ceil(work.queries / rows), math.ceil(work.keys / columns)
    tiles = work.matrices * work.group * down * (min(across, (down + 1) / 2) if work.is_causal else across)
    widths = work.width + work.value_width
    multiplying = k.multiplying * 2 * widths / device.flops(2) * (k.widest if widths > 256 else 1)
    cycles = tiles * rows * columns * (multiplying + k.weighing + k.masking * bool(work.mask))
    computing = cycles / (busy * device.processors * device.clock)
    elements = work.matrices * (work.group * work.queries + work.keys) * widths + work.mask
    streaming = k.streaming * 2 * elements / device.bandwidth
    backward = smoothly(2, k.more_computing * computing, k.more_streaming * streaming) + k.more_latency
    return smoothly(2, computing, streaming) + k.latency + backward * work.has_backward
