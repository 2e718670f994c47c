"""The accesses that the copy engine (TMA) can make: a box in a matrix, whose edges take the place of the guards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tfuse.graph.extents import Extent, bounds, canonical, divisibility, exact_quotient, known_le
from tfuse.graph.index import Axis, Index
from tfuse.sched.device import VECTOR_BYTES
from tfuse.sched.values import Value

LONGEST_SIDE = 256


class Box(NamedTuple):
    """Rows come first. Loads beyond the matrix give 0, and stores there are dropped."""

    lanes: tuple[Axis, Axis]
    start: Extent  # of the matrix in its buffer
    shape: tuple[Extent, Extent]
    stride: Extent
    corner: tuple[Index, Index]


def box_of(access: Value, lanes: Sequence[Axis]) -> Box | None:
    terms, own = access.index.terms, [lane for lane in lanes if lane in access.axes]
    if access.atomic or len(own) != 2 or not all(isinstance(atom, Axis) for atom in terms):
        return None
    row, column = sorted(own, key=lambda lane: terms.get(lane) == 1)
    stride, width = terms.get(row, 0), VECTOR_BYTES // access.buffer.dtype.itemsize
    if terms.get(column) != 1 or column.extent < width or max(row.extent, column.extent) > LONGEST_SIDE:
        return None
    sides: dict[Axis, tuple[Index, Extent]] = {}  # each lane's coordinate in the matrix, and its bound
    for index, relation, bound, _ in access.guards:
        along = [lane for lane in own if lane in index.axes]
        if relation != "<" or len(along) != 1 or index.terms.get(along[0]) != 1 or along[0] in sides or not index.range:
            return None
        sides[along[0]] = index + -(low := index.range[0]), canonical(bound - low)
    steps = {row: stride, column: 1}
    rest = Index.sum([(access.index, 1), *((index, -steps[lane]) for lane, (index, _) in sides.items())])
    for lane in (lane for lane in steps if lane not in sides):
        index = Index({atom: q for atom, c in rest.terms.items() if (q := exact_quotient(c, steps[lane]))})
        if index.range is None or index.terms.get(lane) != 1:
            return None
        low, high = index.range
        sides[lane], rest = (index + -low, canonical(high - low + 1)), rest + (index + -low) * -steps[lane]
    (down, height), (across, length) = sides[row], sides[column]
    corner = down + Index({row: -1}), across + Index({column: -1})
    aligned = [
        stride,
        rest.constant,
        corner[1].constant,
        *corner[1].terms.values(),
        length if access.op == "store" else 0,
    ]
    is_plain = all(index.at_least(0) and index.axes.isdisjoint(lanes) for index in corner) and not rest.terms
    is_sized = known_le(1, height) and known_le(1, length) and known_le(length, stride) and bounds(height)[1] < 2**30
    if not (is_plain and is_sized and bounds(stride)[1] < 2**30) or any(divisibility(n) % width for n in aligned):
        return None
    return Box((row, column), rest.constant, (height, length), stride, corner) if known_le(0, rest.constant) else None
