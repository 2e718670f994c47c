"""Sums that algebra makes cheaper."""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

from tfuse.graph.index import Axis
from tfuse.sched import values
from tfuse.sched.monoids import MONOIDS
from tfuse.sched.products import simpler_product
from tfuse.sched.values import Value, apply

# Multiplying out grows exponentially with an expression's depth.
MAX_TERMS, MAX_DEPTH = 8, 12
_DERIVED = "map", "part", "convert", "round"


def simpler_sum(term: Value, over: frozenset[Axis]) -> Value | None:
    """The sum of `term` over the axes, if there is a better way to it than adding the terms up."""
    return simpler_product(term, over) or _one_hot_sum(term, over) or _softmax_weighted_sum(term, over)


def _one_hot_sum(term: Value, over: frozenset[Axis]) -> Value | None:
    """`sum(where(i == k, x, 0))` over `i` is `x` if `k` is in range, where `k` and `x` do not vary with `i`."""
    if len(over) != 1 or term.op != "map" or term.arg != "where":
        return None
    (axis,), (condition, x, zero) = over, term.sources
    if condition.op != "map" or condition.arg != "eq" or not values.is_const(zero, 0):
        return None
    i, k = condition.sources
    if i.op != "index" or i.index.atom != axis or axis in k.axes | x.axes:
        return None
    ends = values.apply("ge", k, values.const(0, k.dtype)), values.apply("lt", k, values.const(axis.extent, k.dtype))
    return values.apply("where", values.apply("bitwise_and", *ends), x, zero)


class _Term(NamedTuple):
    """`scale * exp(x - shift) * (factor - centre)`. The fold `weight` gives x and its shift, and any may be absent."""

    scale: Value  # the same for all elements
    weight: Value | None = None
    factor: Value | None = None  # known before any fold along the axes is
    centre: Value | None = None  # a fold whose shift is subtracted from the factor


def _softmax_weighted_sum(summand: Value, over: frozenset[Axis]) -> Value | None:
    """Entropy, KL divergence and the like need a softmax's statistics first, and so a second sweep.

    Multiplied out, each term is a sum that can be rescaled as the maximum grows, as the softmax's own is.
    """
    late: set[Value] = set()
    scales: set[Value] = set()  # Other data may be infinite, and must then meet each weight of 0 to give NaN.
    for value in values.in_order([summand]):
        is_statistic = value.op == "fold" and value.over == over
        if is_statistic or not late.isdisjoint(value.needs):
            late.add(value)
        is_number = value.op == "const" and value.arg not in (math.inf, -math.inf)
        if is_statistic or is_number or (value.op in _DERIVED and scales.issuperset(value.needs)):
            scales.add(value)
    terms = _multiplied_out(summand, late, scales, MAX_DEPTH) if summand in late else None
    if not terms or any(term.weight is None for term in terms):
        return None
    return reduce(lambda a, b: apply("add", a, b), (apply("mul", term.scale, _sum_of(term)) for term in terms))


def _sum_of(term: _Term) -> Value:
    assert term.weight is not None
    if term.factor is None:
        return values.part(term.weight, 1)
    name = "weighted" if term.centre is None else "centred" if term.centre is term.weight else "crossed"
    state = MONOIDS[name].lift(term.weight.sources[0], term.factor)
    return values.part(Value("fold", term.weight.dtype, name, state, over=term.weight.over), 2)


def _multiplied_out(value: Value, late: set[Value], scales: set[Value], depth: int) -> list[_Term] | None:
    one = values.const(1, value.dtype)
    if value in scales:
        return [_Term(value)]
    if value not in late:
        return [_Term(one, factor=value)]
    if value.op != "map" or value.arg not in ("add", "sub", "neg", "mul", "div", "exp", "fast_exp") or not depth:
        return None
    if value.arg == "sub" and (shift := value.sources[1]).op == "part" and shift.arg == 0:
        fold = shift.sources[0]
        if fold in scales and (fold.arg, fold.sources[0]) == ("exponentials", value.sources[0]):
            return None if value.sources[0] in late else [_Term(one, factor=value.sources[0], centre=fold)]
    operands = [terms for source in value.sources if (terms := _multiplied_out(source, late, scales, depth - 1))]
    if len(operands) < len(value.sources):
        return None
    a, b = operands[0], operands[-1]
    if value.arg in ("add", "sub", "neg"):
        signed = b if value.arg == "add" else [term._replace(scale=apply("neg", term.scale)) for term in b]
        return _collected([*(a if value.arg != "neg" else []), *signed])
    if value.arg == "div":
        divisor = value.sources[1]
        return [term._replace(scale=apply("div", term.scale, divisor)) for term in a] if divisor in scales else None
    if value.arg == "mul":
        products = [_product(x, y) for x in a for y in b]
        return None if None in products else _collected([term for term in products if term])
    varying = [term for term in a if term.factor or term.weight]
    if len(varying) != 1 or varying[0].centre is None or varying[0].weight or varying[0].scale is not one:
        return None
    return [_Term(next((apply("exp", term.scale) for term in a if term not in varying), one), varying[0].centre)]


def _product(a: _Term, b: _Term) -> _Term | None:
    if (a.weight and b.weight) or (a.factor and b.factor and (a.centre or b.centre)):
        return None
    factor = apply("mul", a.factor, b.factor) if a.factor and b.factor else a.factor or b.factor
    return _Term(apply("mul", a.scale, b.scale), a.weight or b.weight, factor, a.centre or b.centre)


def _collected(terms: list[_Term]) -> list[_Term] | None:
    scales: dict[tuple[Value | None, ...], Value] = {}
    for scale, *kind in terms:
        scales[tuple(kind)] = apply("add", scales[tuple(kind)], scale) if tuple(kind) in scales else scale
    return [_Term(scale, *kind) for kind, scale in scales.items()] if len(scales) <= MAX_TERMS else None
