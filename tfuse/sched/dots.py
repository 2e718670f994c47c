"""A product on tensor cores. Each operand becomes a tile of two lanes, in the dtype that they take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from tfuse.errors import ScheduleError
from tfuse.graph.extents import dense_strides, product
from tfuse.graph.index import ALWAYS, Axis, Guards, Index, guard
from tfuse.sched import values
from tfuse.sched.codes import in_halves
from tfuse.sched.values import Join, Value

# Triton's least for two-byte and float32 operands. It is twice that for one-byte ones.
LEAST_DEPTH = 16
WARP_GROUP, GROUP_ROWS = 4, 64  # From sm_90 on, four warps multiply 64 rows together.
WARP_ROWS = 16  # Before that, and in smaller tiles, each warp multiplies its own.
SPARE_ROWS, SPARE_COLUMNS = Axis("spare rows", GROUP_ROWS), Axis("spare columns", LEAST_DEPTH)
_SUBSTITUTED = frozenset(["const", "index", "test", "load", "map", "convert", "unpack", "narrow", "round", "checked"])


class Factor(NamedTuple):
    value: Value
    dtype: torch.dtype


def least_depth(dtype: torch.dtype, factors: Iterable[Value]) -> int:
    """Of a factor that joins pairs and comes from bytes, Triton gives each of four threads eight terms. With fewer
    than that it adds some twice.
    """
    sources = values.in_order(factors)
    has_bytes = any(own.op == "load" and own.buffer.dtype.itemsize == 1 for own in sources)
    has_pairs = any(own.op == "test" and g.relation == "==" for own in sources for g in own.guards)
    return LEAST_DEPTH * (2 if dtype.itemsize == 1 or (has_bytes and has_pairs) else 1)


class Dots:
    """Where several lanes play one part in a product, a flat lane stands for them. Where none does, a spare one."""

    def __init__(self, lanes: list[Axis], flats: dict[Axis, tuple[Axis, ...]]) -> None:
        """It adds to both. A flat lane follows the last of its parts."""
        self.lanes, self.flats = lanes, flats

    def product(self, factors: Sequence[Factor], depth: frozenset[Axis], mask: Guards) -> Value:
        """The sum over the `depth` lanes where `mask` holds. The factor with the earlier lanes gives the rows."""
        name = min(axis.name for axis in depth)
        a, b = (factor.value.axes.intersection(self.lanes) - depth for factor in factors)
        if shared := a & b:
            raise ScheduleError(f"a dot along {name!r} cannot have lanes along {min(shared).name!r}: both factors vary")
        if (k := self._flat(depth)).extent < (least := least_depth(factors[0].dtype, (own.value for own in factors))):
            raise ScheduleError(f"a dot along {name!r} needs at least {least} lanes there")
        spares = iter([SPARE_COLUMNS] if a or b else [SPARE_ROWS, SPARE_COLUMNS])
        sides = [self._flat(own) if own else self._spare(next(spares)) for own in (a, b)]
        ordered = sorted(zip(sides, factors, strict=True), key=lambda pair: self.lanes.index(pair[0]))
        operands = tuple(self._operand(factor, (side, k), mask | self._first(side)) for side, factor in ordered)
        return Value("dot", factors[0].value.dtype, None, operands, over=frozenset([k]))

    def unflattened(self, value: Value) -> Value:
        for flat, parts in self.flats.items():
            if flat in value.axes and parts:
                value = _regrouped(value, [flat], parts)
            elif flat in value.axes:
                first = values.select(self._first(flat), value, values.const(0, value.dtype))
                value = Value("reduce", value.dtype, Join("add"), (first,), over=frozenset([flat]))
        return value

    def along(self, value: Value, dot: Value) -> Value:
        """A value for each of the dot's rows or columns, in its lanes."""
        for flat, parts in self.flats.items():
            if flat in dot.axes and not value.axes.isdisjoint(parts):
                value = _regrouped(value, parts, [flat])
        return value

    def _first(self, lane: Axis) -> Guards:
        """Only the first of a spare's lanes counts."""
        return guard(Index.of(lane), "<", 1) if self.flats.get(lane) == () else ALWAYS

    def _spare(self, lane: Axis) -> Axis:
        if lane not in self.flats:
            self.flats[lane] = ()
            self.lanes.insert(len(self.lanes) if lane == SPARE_COLUMNS else 0, lane)
        return lane

    def _flat(self, group: frozenset[Axis]) -> Axis:
        parts = tuple(lane for lane in self.lanes if lane in group)
        if len(parts) == 1:
            return parts[0]
        flat = Axis("*".join(part.name for part in parts), product(part.extent for part in parts))
        if self.flats.setdefault(flat, parts) is parts:
            self.lanes.insert(self.lanes.index(parts[-1]) + 1, flat)
        return flat

    def _operand(self, factor: Factor, lanes: tuple[Axis, Axis], mask: Guards) -> Value:
        """Zero beyond the end of the sum, after all that is computed from the loads: 0 times a NaN would be NaN."""
        value, zero = factor.value, values.const(0, factor.dtype)
        if value.op == "round" and value.arg == factor.dtype:
            value = value.sources[0]
        if value.op == "convert" and value.sources[0].op == "load" and value.sources[0].dtype == factor.dtype:
            value = value.sources[0]
        if value.op == "load" and value.buffer.dtype.itemsize <= factor.dtype.itemsize:
            dtype = factor.dtype if value.buffer.dtype == factor.dtype else value.dtype
            value = Value("load", dtype, value.arg, (zero,), value.index, value.guards | mask)
        else:
            value = in_halves(value, factor.dtype)
            value = values.select(mask, value, Value("const", value.dtype, values.const(0, value.dtype).arg))
        for lane in lanes:
            value = self._flattened(value, lane) if self.flats.get(lane) else value
        return Value("narrow", factor.dtype, None, (value,), over=frozenset(lanes))

    def _flattened(self, value: Value, flat: Axis) -> Value:
        """Computed along the flat lane, so that a load goes straight to the dot, unless it would repeat elements."""
        parts = self.flats[flat]
        strides = dense_strides(tuple(part.extent for part in parts))
        positions = {
            part: Index.of(flat).divmod(stride)[0].divmod(part.extent)[1]
            for part, stride in zip(parts, strides, strict=True)
        }
        new: dict[Value, Value] = {}
        for own in values.in_order([value]):
            if own.axes.isdisjoint(parts):
                new[own] = own
                continue
            new[own] = made = values.rebuild(own, new.__getitem__, positions)
            is_divided = any(flat in atom.operand.axes for atom in made.index.divisions)
            if own.op not in _SUBSTITUTED or (is_divided and parts[-1] not in own.axes):
                return _regrouped(value, parts, [flat])
        return new[value]


def _regrouped(value: Value, old: Sequence[Axis], new: Sequence[Axis]) -> Value:
    return Value("regroup", value.dtype, None, (value,), Index(dict.fromkeys(new, 1)), over=frozenset(old))
