"""Sums that algebra makes cheaper."""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import NamedTuple

import torch

from tfuse.graph.extents import hint
from tfuse.graph.index import Axis
from tfuse.sched import values
from tfuse.sched.monoids import MONOIDS
from tfuse.sched.products import has_a_products_digits, has_factors, rebalanced, summed_product
from tfuse.sched.values import Value, apply

# Multiplying out grows exponentially with an expression's depth.
MAX_TERMS, MAX_DEPTH = 8, 12
LONGEST_HELD = 32768  # of a row in registers
_DERIVED = "map", "part", "convert", "round"


def simpler_sum(term: Value, over: frozenset[Axis]) -> Value | None:
    """The sum of `term` over the axes, if there is a better way to it than adding the terms up."""
    if has_factors(term):
        return _softmax_weighted_product(term, over) or _balanced_product(term, over) or summed_product(term, over)
    return _one_hot_sum(term, over) or _softmax_weighted_sum(term, over) or _written_out_sum(term, over)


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
    terms = _weighted_terms(summand, over)
    return reduce(_plus, (apply("mul", term.scale, _sum_of(term)) for term in terms)) if terms else None


def _written_out_sum(summand: Value, over: frozenset[Axis]) -> Value | None:
    """The same for `sum(exp(x - max(x)))` and its kin, where a second sweep would load or multiply again."""
    late = _late(summand, over)
    if not late or any(value.op == "round" for value in late):
        return None
    if not has_a_products_digits(summand) and math.prod(hint(axis.extent) for axis in over) <= LONGEST_HELD:
        return None
    total = _softmax_weighted_sum(_in_terms_of_exponentials(summand, over), over)
    gaps = [own for own in late if own.arg == "sub" and _is_shifted(own.sources[0], own.sources[1], over)]
    if total is None or all(_is_infinite_with_the_maximum(own.sources[1]) for own in gaps):
        return total
    if summand.arg not in ("exp", "fast_exp") or summand.sources[0] not in gaps:
        return None
    # The sum of a row with +inf is then that element's term, and not the NaN that the monoid gives.
    x, highest = summand.sources[0].sources
    shift = _shift_of(x, over)
    is_infinite = apply("eq", shift, values.const(math.inf, x.dtype))
    return apply("where", is_infinite, apply("exp", apply("sub", shift, highest)), total)


def _is_infinite_with_the_maximum(value: Value) -> bool:
    """Or NaN, as a log-sum-exp is. One that is clamped, or has its infinities replaced, is not."""
    if value.op == "map" and value.arg in ("add", "maximum", "log"):
        return any(map(_is_infinite_with_the_maximum, value.sources))
    if value.op == "map" and value.arg == "where":
        return all(map(_is_infinite_with_the_maximum, value.sources[1:]))
    return value.op == "part" and value.sources[0].arg in ("maximum", "exponentials")


def _shift_of(x: Value, over: frozenset[Axis]) -> Value:
    return values.part(Value("fold", x.dtype, "exponentials", MONOIDS["exponentials"].lift(x), over=over), 0)


def _softmax_weighted_product(summand: Value, over: frozenset[Axis]) -> Value | None:
    """The same where one factor of a product has the softmax. Its weights are then rounded before they are divided.

    sum(softmax(x) * h * v)   ->   sum(exp(x - shift) * h * v) / sum(exp(x - shift))
    """
    for weights, other in itertools.permutations(summand.sources):
        dtype, given = other.arg_as(torch.dtype), weights.arg_as(torch.dtype)
        if (
            not 1 < dtype.itemsize <= given.itemsize
            or other in _late(other, over)
            or weights not in _late(weights, over)
        ):
            continue
        terms = _weighted_terms(_in_terms_of_exponentials(weights.sources[0], over), over)
        if terms and all(not own.centre and _has_room(own.factor, dtype) for own in terms):
            monoid = "weighted" if given == dtype else "balanced"
            return reduce(_plus, (_product_of(own, other, monoid) for own in terms))
    return None


def _balanced_product(summand: Value, over: frozenset[Axis]) -> Value | None:
    """Of two factors, the wider is rounded to the other's dtype. Its own sum is kept."""
    other, weights = sorted(summand.sources, key=lambda own: own.arg_as(torch.dtype).itemsize)
    if (dtype := other.arg_as(torch.dtype)).itemsize == weights.arg_as(torch.dtype).itemsize:
        return None
    if not over:
        return apply("mul", weights.sources[0], other.sources[0])
    both = weights.sources[0], values.rounded(weights.sources[0], dtype)
    total = summed_product(apply("mul", values.factor(both[1], dtype, other.dtype), other), over)
    exact, rounded = (values.part(Value("fold", own.dtype, "add", (own,), over=over), 0) for own in both)
    return rebalanced(total, exact, rounded, dtype)


def _has_room(factor: Value | None, dtype: torch.dtype) -> bool:
    """Undivided weights reach 1, so float16 must hold any factor of theirs."""
    if factor is None or dtype != torch.float16:
        return True
    if factor.op == "map" and factor.arg == "where":
        return all(_has_room(own, dtype) for own in factor.sources[1:])
    return values.is_const(factor, 0) or values.is_const(factor, 1) or values.fits(factor, dtype)


def _product_of(term: _Term, other: Value, monoid: str) -> Value:
    assert term.weight is not None
    own = values.factor(term.factor or values.const(1, other.dtype), other.arg_as(torch.dtype), other.dtype)
    state = MONOIDS[monoid].lift(term.weight.sources[0], apply("mul", own, other))
    return apply("mul", term.scale, values.part(Value("fold", other.dtype, monoid, state, over=term.weight.over), 2))


def _in_terms_of_exponentials(weights: Value, over: frozenset[Axis]) -> Value:
    """Without its roundings, and with that monoid in the place of a maximum and a sum that are written out."""
    late = _late(weights, over)
    new = {value: value for value in values.in_order([weights])}
    for value in [value for value in new if value in late]:
        made = values.rebuild(value, new.__getitem__, {})
        if made.op == "round" and made.arg_as(torch.dtype).itemsize == 2 and made.axes & over:
            made = made.sources[0]
        elif made.arg == "sub" and _is_shifted(made.sources[0], made.sources[1], over):
            x, highest = made.sources
            shift = _shift_of(x, over)
            made = made if highest is shift else apply("add", apply("sub", x, shift), apply("sub", shift, highest))
        elif made.op == "part" and (made.sources[0].arg, made.sources[0].over) == ("add", over):
            made = _softmax_weighted_sum(made.sources[0].sources[0], over) or made
        new[value] = made
    return new[weights]


def _is_shifted(x: Value, by: Value, over: frozenset[Axis]) -> bool:
    """By something made of its own maximum, as a log-sum-exp is."""
    folds = (own for own in values.in_order([by]) if own.op == "fold" and own.over == over and own.sources[0] is x)
    return by.axes.isdisjoint(over) and any(fold.arg in ("maximum", "exponentials") for fold in folds)


def _plus(a: Value, b: Value) -> Value:
    return apply("add", a, b)


def _late(root: Value, over: frozenset[Axis]) -> set[Value]:
    """What must wait for a fold along the axes."""
    late: set[Value] = set()
    for value in values.in_order([root]):
        if (value.op == "fold" and value.over == over) or not late.isdisjoint(value.needs):
            late.add(value)
    return late


def _weighted_terms(summand: Value, over: frozenset[Axis]) -> list[_Term] | None:
    late = _late(summand, over)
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
    is_a_shift = shift.op == "part" and (shift.sources[0].arg, shift.arg) == ("exponentials", 0)
    return is_a_shift and (highest.op, highest.arg) == ("map", "maximum") and not scales.isdisjoint(highest.sources)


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
        return _collected([*(a if value.arg != "neg" else []), *signed])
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
