"""Multiplies out what a softmax weights, into terms that can each be summed in the softmax's own sweep."""

from __future__ import annotations

import math
from typing import NamedTuple

from tfuse.graph.index import Axis
from tfuse.sched import values
from tfuse.sched.values import Value, apply

# Multiplying out grows exponentially with an expression's depth.
MAX_TERMS, MAX_DEPTH = 8, 12
_DERIVED = "map", "part", "convert", "round"


class Term(NamedTuple):
    """`scale * exp(x - shift) * (factor - centre)`. The fold `weight` gives x and its shift, and any may be absent."""

    scale: Value  # the same for all elements
    weight: Value | None = None
    factor: Value | None = None  # known before any fold along the axes is
    centre: Value | None = None  # a fold whose shift is subtracted from the factor


def late_values(root: Value, over: frozenset[Axis]) -> set[Value]:
    """What must wait for a fold along the axes."""
    late: set[Value] = set()
    for value in values.in_order([root]):
        if (value.op == "fold" and value.over == over) or not late.isdisjoint(value.needs):
            late.add(value)
    return late


def weighted_terms(summand: Value, over: frozenset[Axis]) -> list[Term] | None:
    late = late_values(summand, over)
    scales: set[Value] = set()  # Other data may be infinite, and must then meet each weight of 0 to give NaN.
    for value in values.in_order([summand]) if late else ():
        is_statistic = value.op == "fold" and value.over == over
        is_number = value.op == "const" and value.arg not in (math.inf, -math.inf)
        needs = [own for own in value.needs if own.op != "const" or value.arg != "eq"]
        is_derived = value.op in _DERIVED and scales.issuperset(needs)
        if is_statistic or is_number or is_derived or _is_a_gap_to_a_wider_maximum(value, scales, over):
            scales.add(value)
        elif _is_a_wider_sum(value, scales, over):
            scales.add(apply("reciprocal", value))
    terms = _multiplied_out(summand, late, scales, MAX_DEPTH) if summand in late else None
    return terms if terms and all(term.weight for term in terms) else None


def _is_a_gap_to_a_wider_maximum(gap: Value, scales: set[Value], over: frozenset[Axis]) -> bool:
    """From a softmax's shift to the larger of a statistic and something else. Its exponential is then a scale."""
    if gap.op != "map" or gap.arg != "sub" or gap.axes & over or gap.sources[0] not in scales:
        return False
    shift, highest = gap.sources
    is_wider = (highest.op, highest.arg) == ("map", "maximum") and not scales.isdisjoint(highest.sources)
    return _is_a_shift(shift) and is_wider


def _is_a_wider_sum(total: Value, scales: set[Value], over: frozenset[Axis]) -> bool:
    """A sum of exponentials with more of them added. It is 0 only if that sum is."""
    is_a_sum = total.op == "map" and total.arg == "add" and total.axes.isdisjoint(over)
    return is_a_sum and not scales.isdisjoint(total.sources) and _is_never_negative(total)


def _is_never_negative(value: Value) -> bool:
    if value.op == "map" and value.arg in ("add", "mul"):
        return all(map(_is_never_negative, value.sources))
    if value.op == "part":
        return (value.sources[0].arg, value.arg) == ("exponentials", 1)
    return (value.op == "map" and value.arg in ("exp", "fast_exp")) or values.is_const(value, 1)


def _multiplied_out(value: Value, late: set[Value], scales: set[Value], depth: int) -> list[Term] | None:
    one = values.const(1, value.dtype)
    if value in scales:
        return [Term(value)]
    if value not in late:
        return [Term(one, factor=value)]
    if value.op != "map" or value.arg not in ("add", "sub", "neg", "mul", "div", "exp", "fast_exp") or not depth:
        return None
    if value.arg == "sub" and _is_a_shift(value.sources[1]):
        fold = value.sources[1].sources[0]
        if fold in scales and fold.sources[0] is value.sources[0]:
            return None if value.sources[0] in late else [Term(one, factor=value.sources[0], centre=fold)]
    if value.arg == "div":
        dividend, divisor = value.sources
        divides = divisor in scales or apply("reciprocal", divisor) in scales
        terms = _multiplied_out(dividend, late, scales, depth - 1) if divides else None
        return terms and [term._replace(scale=apply("div", term.scale, divisor)) for term in terms]
    operands = [terms for source in value.sources if (terms := _multiplied_out(source, late, scales, depth - 1))]
    if len(operands) < len(value.sources):
        return None
    a, b = operands[0], operands[-1]
    if value.arg in ("add", "sub", "neg"):
        signed = b if value.arg == "add" else [term._replace(scale=apply("neg", term.scale)) for term in b]
        terms = [*(a if value.arg != "neg" else []), *signed]
        return None if _may_cancel(terms) else _collected(terms)
    if value.arg == "mul":
        if all(len(own) > 1 and any(term.factor for term in own) for own in (a, b)):
            return None  # The terms of a square cancel.
        products = [_product(x, y) for x in a for y in b]
        return None if None in products else _collected([term for term in products if term])
    varying = [term for term in a if term.factor or term.weight]
    if len(varying) != 1 or varying[0].centre is None or varying[0].weight or varying[0].scale is not one:
        return None
    return [Term(next((apply("exp", term.scale) for term in a if term not in varying), one), varying[0].centre)]


def _may_cancel(terms: list[Term]) -> bool:
    """As data and their mean do. Summed apart, they would lose the digits of their difference."""
    has_data = any(term.factor and not term.centre for term in terms)
    return has_data and not all(term.factor or _is_small(term.scale) for term in terms)


def _is_small(scale: Value) -> bool:
    """Whether it is made of sums of exponentials and gaps from their shifts, which no offset of the data changes."""
    if scale.op == "part":
        return (scale.sources[0].arg, scale.arg) == ("exponentials", 1)
    return (scale.arg == "sub" and _is_a_shift(scale.sources[0])) or all(map(_is_small, scale.sources))


def _is_a_shift(value: Value) -> bool:
    return value.op == "part" and (value.sources[0].arg, value.arg) == ("exponentials", 0)


def _product(a: Term, b: Term) -> Term | None:
    if (a.weight and b.weight) or (a.factor and b.factor and (a.centre or b.centre)):
        return None
    factor = apply("mul", a.factor, b.factor) if a.factor and b.factor else a.factor or b.factor
    return Term(apply("mul", a.scale, b.scale), a.weight or b.weight, factor, a.centre or b.centre)


def _collected(terms: list[Term]) -> list[Term] | None:
    """Terms with a factor stay apart. It may be infinite, and their sum then NaN."""
    scales: dict[Value | None, Value] = {}
    for scale, weight, *_ in (term for term in terms if not term.factor):
        scales[weight] = apply("add", scales[weight], scale) if weight in scales else scale
    terms = [*(term for term in terms if term.factor), *(Term(scale, weight) for weight, scale in scales.items())]
    return terms if len(terms) <= MAX_TERMS else None
