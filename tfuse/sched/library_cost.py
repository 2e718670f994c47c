"""The time that cuBLAS takes for a matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tfuse.graph.extents import hint
from tfuse.graph.node import Call, Node, Operand
from tfuse.graph.variants import Variant
from tfuse.sched.device import VECTOR_BYTES, Device
from tfuse.sched.dot_cost import LINE_BYTES, SECTOR_BYTES, smoothly

TILE = 128  # rows and columns


class Matmul(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    loaded: int  # bytes
    stored: int
    factor_bytes: int  # of an element on tensor cores, or 0 if they do not take it
    alignments: tuple[int, ...]  # of the rows of both operands and the result, in bytes up to a cache line


def matmul_of(call: Node, variant: Variant) -> Matmul:
    assert call.product is not None
    flops, stored, factor_bytes, first = call.product
    shapes, loaded, alignments = [], 0, []
    for position, view in (own for own in call.attr_as(Call).args if isinstance(own, Operand)):
        node = call.args[position]
        shape, strides = ([hint(variant(n)) for n in own] for own in (view or (node.shape, node.layout))[:2])
        moving = [(n, step) for n, step in zip(shape, strides, strict=True) if step and n != 1]
        shapes.append(shape)
        loaded += math.prod(n for n, _ in moving) * node.dtype.itemsize
        alignments.append(math.gcd(LINE_BYTES, *(step * node.dtype.itemsize for _, step in moving if step > 1)))
    (*_, rows, depth), (*_, columns) = [1, *shapes[first]], [1, *shapes[first + 1][1:]]
    batch, result = hint(variant(flops)) // max(2 * rows * columns * depth, 1), hint(variant(stored))
    pitch = math.gcd(LINE_BYTES, result // max(batch * rows, 1) if batch * rows > 1 and columns > 1 else 0)
    return Matmul(batch, rows, columns, depth, loaded, result, factor_bytes, (*alignments[first : first + 2], pitch))


@dataclass(frozen=True)
class LibraryConstants:
    """Fitted to timings on an H100 by `perf.calibrate`."""

    slowdown: float = 1.09  # over the data sheet's rate
    line_slowdown: float = 0.102  # more, for each operand whose rows start inside a cache line
    sector_slowdown: float = 0.0263  # or inside a sector
    padding: float = 21.6  # rows and columns that the last tiles compute in vain
    loading: float = 0.0462  # the share of those bytes' time that its arithmetic does not hide
    storing: float = 0.577
    ragged_storing: float = 0.406  # more, where the result's rows start inside a sector
    streaming: float = 1.02  # over a copy's time
    smoothness: float = 4.55  # of the maximum of the two
    latency: float = 2.94e-06
    splitting: float = 1.82e-06  # for the launch that adds the parts of a long sum

    # Rows off a 16-byte boundary get older kernels, which load a few bytes at a time.
    older_slowdown: float = 5.19
    older_streaming: float = 1.36
    older_step: float = 3.17e-10  # for each term of a sum, however few the tiles
    older_latency: float = 5.68e-06
    narrowest_slowdown: float = 1.86  # again, where they load single elements


LIBRARY_CONSTANTS = LibraryConstants()


def library_seconds(product: Matmul, device: Device, k: LibraryConstants = LIBRARY_CONSTANTS) -> float:
    """Launch included."""
    batch, rows, columns, depth, loaded, stored, factor_bytes, (*operands, result) = product
    rate = device.flops(factor_bytes) * device.processors * device.clock
    computing = 2 * batch * depth * math.prod(n + k.padding * (n > 1) for n in (rows, columns)) / rate
    streaming = (loaded + stored) / device.bandwidth
    is_split = 2 * batch * math.ceil(rows / TILE) * math.ceil(columns / TILE) < device.processors and depth > 8 * TILE
    if factor_bytes and (least := min(*operands, result)) < VECTOR_BYTES and min(rows, columns) > 1:
        limits = computing * k.older_slowdown, streaming * k.older_streaming, depth * k.older_step
        busy = smoothly(k.smoothness, *limits) * (k.narrowest_slowdown if least <= factor_bytes else 1)
        return busy + k.older_latency + k.splitting * is_split + device.launch_seconds
    ragged = (k.line_slowdown * (own < LINE_BYTES) + k.sector_slowdown * (own < SECTOR_BYTES) for own in operands)
    computing *= k.slowdown + sum(ragged)
    storing = k.storing + k.ragged_storing * (result < SECTOR_BYTES)
    computing += (k.loading * loaded + storing * stored) / device.bandwidth
    busy = smoothly(k.smoothness, computing, k.streaming * streaming)
    return busy + k.latency + k.splitting * is_split + device.launch_seconds
