"""Sums that algebra makes cheaper."""

from __future__ import annotations

import itertools
import math
from functools import reduce

import torch

from tfuse.graph.extents import bounds, hint, known_le, power_of_two
from tfuse.graph.index import Axis
from tfuse.sched import values
from tfuse.sched.device import H100
from tfuse.sched.monoids import MONOIDS
from tfuse.sched.products import has_a_products_digits, has_factors, rebalanced, summed_product
from tfuse.sched.terms import Term, late_values, weighted_terms
from tfuse.sched.values import Value, apply

LONGEST_HELD = H100.max_tile  # of a row in registers
HUGE = 1e20  # as the lowest float is, which masks use


def simpler_sum(term: Value, over: frozenset[Axis]) -> Value | None:
    """The sum of `term` over the axes, if there is a better way to it than adding the terms up."""
    if has_factors(term):
        return _softmax_weighted_product(term, over) or _balanced_product(term, over) or summed_product(term, over)
    return _one_hot_sum(term, over) or _softmax_weighted_sum(term, over) or _written_out_sum(term, over)


def _one_hot_sum(term: Value, over: frozenset[Axis]) -> Value | None:
    """`sum(where(i == k, x, 0))` over `i` is `x` if `k` is in range, where `k` and `x` do not vary with `i`."""
    if len(over) != 1 or term.op != "map":
        return None
    (axis,) = over
    if term.arg == "add" and term.dtype.is_floating_point and known_le(1, axis.extent):
        for same, other in itertools.permutations(term.sources):  # Smoothed labels add the same to each.
            if axis not in same.axes and (total := _one_hot_sum(other, over)):
                return _plus(total, apply("mul", same, values.const(axis.extent, term.dtype)))
    if term.arg != "where":
        return None
    condition, x, zero = term.sources
    if condition.op != "map" or condition.arg != "eq" or not values.is_const(zero, 0):
        return None
    i, k = condition.sources
    if i.op != "index" or i.index.atom != axis or axis in k.axes | x.axes:
        return None
    ends = values.apply("ge", k, values.const(0, k.dtype)), values.apply("lt", k, values.const(axis.extent, k.dtype))
    return values.apply("where", values.apply("bitwise_and", *ends), x, zero)


def _softmax_weighted_sum(summand: Value, over: frozenset[Axis]) -> Value | None:
    """Entropy, KL divergence and the like need a softmax's statistics first, and so a second sweep.

    Multiplied out, each term is a sum that can be rescaled as the maximum grows, as the softmax's own is.
    """
    terms = weighted_terms(summand, over)
    return reduce(_plus, map(_sum_of, terms)) if terms else None


def _written_out_sum(summand: Value, over: frozenset[Axis]) -> Value | None:
    """The same for `sum(exp(x - max(x)))` and its kin, where a second sweep would load or multiply again."""
    late = late_values(summand, over)
    if not late or any(value.op == "round" for value in late):
        return None
    if not has_a_products_digits(summand) and math.prod(hint(axis.extent) for axis in over) <= LONGEST_HELD:
        return None
    total = _softmax_weighted_sum(_in_terms_of_exponentials(summand, over), over)
    if total is None or not (gaps := _guarded_gaps(late, over)):
        return total
    if summand.arg not in ("exp", "fast_exp") or summand.sources[0] not in gaps:
        return None
    # The sum of a row with +inf is then that element's term, and not the NaN that the monoid gives.
    x, highest = summand.sources[0].sources
    shift = _shift_of(x, over)
    is_infinite = apply("eq", shift, values.const(math.inf, x.dtype))
    return apply("where", is_infinite, apply("exp", apply("sub", shift, highest)), total)


def _guarded_gaps(late: set[Value], over: frozenset[Axis]) -> list[Value]:
    """Each `x - highest` that may be +inf, where the monoid's own gap is NaN."""
    gaps = (own for own in late if own.arg == "sub" and _is_shifted(own.sources[0], own.sources[1], over))
    return [own for own in gaps if not _is_infinite_with_the_maximum(own.sources[1])]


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
        late = late_values(weights, over)
        if not 1 < dtype.itemsize <= given.itemsize or other in late_values(other, over) or weights not in late:
            continue
        is_divided = any(own.arg in ("div", "reciprocal") and own.sources[-1] in late for own in late)
        if not is_divided and _guarded_gaps(late, over):  # Divided, an infinite weight is NaN in eager too.
            continue
        terms = weighted_terms(_in_terms_of_exponentials(weights.sources[0], over), over)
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


def _product_of(term: Term, other: Value, monoid: str) -> Value:
    assert term.weight is not None
    dtype, factor = other.arg_as(torch.dtype), term.factor or values.const(1, other.dtype)
    room = 1 if dtype == torch.float16 else _room(factor, term.weight.over)
    return _folded(term, monoid, apply("mul", values.factor(_times(factor, 1 / room), dtype, other.dtype), other), room)


def _in_terms_of_exponentials(weights: Value, over: frozenset[Axis]) -> Value:
    """Without its roundings, and with that monoid in the place of a maximum and a sum that are written out."""
    late = late_values(weights, over)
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


def _sum_of(term: Term) -> Value:
    assert term.weight is not None
    if term.factor is None:
        return apply("mul", term.scale, values.part(term.weight, 1))
    name = "weighted" if term.centre is None else "centred" if term.centre is term.weight else "crossed"
    room = 1 if name == "centred" else _room(term.factor, term.weight.over)
    return _folded(term, name, _times(term.factor, 1 / room), room)


def _folded(term: Term, monoid: str, weighed: Value, room: int) -> Value:
    assert term.weight is not None
    state = MONOIDS[monoid].lift(term.weight.sources[0], weighed)
    total = values.part(Value("fold", weighed.dtype, monoid, state, over=term.weight.over), 2)
    return _times(apply("mul", term.scale, total), room)


def _room(factor: Value, over: frozenset[Axis]) -> int:
    """What a factor is divided by while it is summed.

    Elements that are masked with the lowest number could overflow the sum before they turn out to weigh nothing.
    """
    floats = [own for own in values.in_order([factor]) if own.dtype.is_floating_point]
    may_be_huge = any(own.op == "load" or (isinstance(own.arg, float) and abs(own.arg) > HUGE) for own in floats)
    return power_of_two(2 * int(min(math.prod(bounds(axis.extent)[1] for axis in over), 2**31))) if may_be_huge else 1


def _times(value: Value, number: float) -> Value:
    return apply("mul", value, values.const(number, value.dtype))
