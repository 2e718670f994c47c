"""Products in a domain: which folds tensor cores can take, and the algebra that makes one cheaper."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from tfuse.graph.extents import hint
from tfuse.graph.index import Axis
from tfuse.sched import values
from tfuse.sched.values import LOOK_BACK, Value, apply

LEAST_GROUP = 16  # elements that share a scale; tensor cores add no fewer in one step


class Matrices(NamedTuple):
    """The axes of a sum of `a * b`."""

    rows: frozenset[Axis]  # that only `a` varies along
    columns: frozenset[Axis]  # that only `b` does
    depth: frozenset[Axis]  # that are summed


def matrices(fold: Value) -> Matrices | None:
    """If the fold multiplies two factors that each have an axis which the other lacks."""
    is_sum = fold.op == "fold" and fold.arg == "add"
    return _matrices(fold.sources[0], fold.over) if is_sum and _has_factors(fold.sources[0]) else None


def factor_dtype(product: Value) -> torch.dtype:
    return product.sources[0].sources[0].arg_as(torch.dtype)


def flops_of(product: Value) -> int:
    return 2 * math.prod(hint(axis.extent) for axis in product.axes | product.over)


def _has_factors(term: Value) -> bool:
    return term.op == "map" and term.arg == "mul" and all(source.op == "factor" for source in term.sources)


def _matrices(term: Value, over: frozenset[Axis]) -> Matrices | None:
    a, b = (source.axes for source in term.sources)
    return found if all(found := Matrices(a - b - over, b - a - over, over)) and over & a & b else None


def simpler_product(term: Value, over: frozenset[Axis]) -> Value | None:
    """The sum of a product of two factors, with the scales of quantized ones moved out of it.

    sum(x * (code * scale[group]), over groups and members)   ->   sum(sum(x * code, over members) * scale, over groups)
    """
    if not _has_factors(term):
        return None
    for position, factor in enumerate(term.sources):
        code, scale = _scaled(factor.sources[0])
        members = over - scale.axes
        if scale is not code and math.prod(hint(axis.extent) for axis in members) >= LEAST_GROUP:
            sources = list(term.sources)
            sources[position] = Value("factor", factor.dtype, factor.arg, (code,))
            inner = simpler_product(apply("mul", *sources), members)
            return inner and _sum(apply("mul", inner, scale), over - members)
    return _sum(term if _matrices(term, over) else apply("mul", *(own.sources[0] for own in term.sources)), over)


def _sum(term: Value, over: frozenset[Axis]) -> Value:
    return values.part(Value("fold", term.dtype, "add", (term,), over=over), 0) if over else term


def _scaled(value: Value) -> tuple[Value, Value]:
    """A code and its scale, or else the value twice."""
    if value.op == "map" and value.arg == "mul" and value.dtype.is_floating_point:
        for code, scale in (value.sources, value.sources[::-1]):
            if scale.axes < code.axes and _is_a_code(code, LOOK_BACK):
                return code, scale
    return value, value


def _is_a_code(value: Value, depth: int) -> bool:
    """Whether it was held in a byte or less, so that no narrow float overflows on it."""
    if value.op == "load":
        return value.buffer.dtype.itemsize == 1
    if value.op == "map" and value.arg == "bitwise_and" and value.sources[1].op == "const":
        return isinstance(mask := value.sources[1].arg, int) and 0 <= mask < 256
    if not depth or value.op not in ("map", "convert", "round"):
        return False
    if value.op != "map" or value.arg in ("sub", "bitwise_right_shift"):
        return _is_a_code(value.sources[0], depth - 1)
    return value.arg == "where" and all(_is_a_code(source, depth - 1) for source in value.sources[1:])
