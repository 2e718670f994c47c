"""The monoids that folds use. Each is defined once, over tuples, in terms of pointwise ops.

The first component of a state is always joined without regard to the others.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tfuse.graph.invariance import IN_ORDER, PAIRWISE
from tfuse.sched.values import Value, apply, const, is_const

State = tuple[Value, ...]
# Joins a value across some axes with a pointwise op, skipping elements that are masked off.
Reduce = Callable[[str, Value], Value]


class Monoid(NamedTuple):
    lift: Callable[..., State]  # the state of one element
    identity: Callable[[State], State]  # given a state, for its dtypes
    combine: Callable[[State, State], State]
    reduce: Callable[[State, Reduce], State]  # joins many states at once, in fewer steps than `combine` takes
    finish: Callable[[State], State] | None = None  # of the last state, once
    is_tuple: bool = True  # whether `part` nodes read its result
    is_pairwise: bool = False  # whether it must join neighbours first
    compares: bool = False  # whether its first operand is rounded to its dtype, so that ties fall as in eager
    of_the_first: str | None = None  # a monoid that gives its first component alone


def is_pairwise(fold: Value) -> bool:
    return fold.op == "fold" and MONOIDS[fold.name].is_pairwise


def identity(op: str, dtype: torch.dtype) -> Value:
    """The element that pointwise `op` leaves every other unchanged with."""
    if op in ("add", "mul"):
        return const(op == "mul", dtype)
    if dtype == torch.bool:
        return const(op == "minimum", dtype)
    if dtype.is_floating_point:
        return const(math.inf if op == "minimum" else -math.inf, dtype)
    return const(torch.iinfo(dtype).max if op == "minimum" else torch.iinfo(dtype).min, dtype)


def _plain(op: str) -> Monoid:
    return Monoid(
        lift=lambda x: (x,),
        identity=lambda like: (identity(op, like[0].dtype),),
        combine=lambda a, b: (apply(op, a[0], b[0]),),
        reduce=lambda state, reduce: (reduce(op, state[0]),),
        is_tuple=False,
    )


def _arg(op: str) -> Monoid:
    """(value, position). A NaN beats every number, and the first of equals wins."""

    def combine(a: State, b: State) -> State:
        best = apply(op, a[0], b[0])
        return best, apply("minimum", position(a, best), position(b, best))

    def position(state: State, best: Value) -> Value:
        value, at = state
        return apply("where", apply("reaches", value, best), at, identity("minimum", at.dtype))

    def reduce(state: State, reduce: Reduce) -> State:
        best = reduce(op, state[0])
        return best, reduce("minimum", position(state, best))

    return Monoid(
        lift=lambda value, at: (value, at),
        identity=lambda like: (identity(op, like[0].dtype), identity("minimum", like[1].dtype)),
        combine=combine,
        reduce=reduce,
        compares=True,
        of_the_first=op,
    )


def _plus(a: Value, b: Value) -> Value:
    return b if is_const(a, 0) else a if is_const(b, 0) else apply("add", a, b)


def _share(count: Value, total: Value) -> Value:
    return apply("div", count, apply("maximum", total, const(1, total.dtype)))


def _combine_moments(a: State, b: State) -> State:
    count = apply("add", a[0], b[0])
    gap = apply("sub", b[1], a[1])
    step = apply("mul", gap, _share(b[0], count))
    spread = apply("mul", apply("mul", gap, a[0]), step)
    return count, apply("add", a[1], step), apply("add", _plus(a[2], b[2]), spread)


def _reduce_moments(state: State, reduce: Reduce) -> State:
    count = reduce("add", state[0])
    mean = _share(reduce("add", apply("mul", state[0], state[1])), count)
    gap = apply("sub", state[1], mean)
    return count, mean, reduce("add", _plus(state[2], apply("mul", apply("mul", gap, state[0]), gap)))


def _finish_moments(state: State) -> State:
    """An infinity that is joined last leaves the squares infinite, where any other order gives NaN."""
    return *state[:2], apply("add", state[2], apply("mul", state[1], const(0, state[1].dtype)))


def _lowest(like: Value) -> Value:
    return const(torch.finfo(like.dtype).min, like.dtype)


def _rescaled(state: State, shift: Value) -> Value:
    return apply("mul", state[1], apply("fast_exp", apply("sub", state[0], shift)))


def _combine_exponentials(a: State, b: State) -> State:
    shift = apply("maximum", a[0], b[0])
    return shift, apply("add", _rescaled(a, shift), _rescaled(b, shift))


def _highest(x: Value, reduce: Reduce) -> Value:
    return apply("maximum", reduce("maximum", x), _lowest(x))


def _reduce_exponentials(state: State, reduce: Reduce) -> State:
    shift = _highest(state[0], reduce)
    return shift, reduce("add", _rescaled(state, shift))


def _weighted(centre: int | None) -> Monoid:
    """The exponentials, and the sum of `exp(x - shift) * (u - c)`.

    `c` is 0, or component `centre` of the state: the shift, where `u` is `x`, or else a fourth, the maximum of `u`.
    """

    def rescaled(state: State, joined: State) -> Value:
        total, scale = state[2], apply("fast_exp", apply("sub", state[0], joined[0]))
        total = total if is_const(total, 0) else apply("mul", total, scale)
        if centre is None:
            return total
        return _plus(total, apply("mul", _rescaled(state, joined[0]), apply("sub", state[centre], joined[centre])))

    def lift(x: Value, u: Value) -> State:
        state = x, const(1, x.dtype), u if centre is None else const(0, x.dtype)
        return (*state, u) if centre == 3 else state

    def combine(a: State, b: State) -> State:
        joined = (
            *_combine_exponentials(a, b),
            a[2],
            *(apply("maximum", *pair) for pair in zip(a[3:], b[3:], strict=True)),
        )
        return *joined[:2], apply("add", rescaled(a, joined), rescaled(b, joined)), *joined[3:]

    def reduce(state: State, reduce: Reduce) -> State:
        joined = *_reduce_exponentials(state, reduce), state[2], *(_highest(u, reduce) for u in state[3:])
        return *joined[:2], reduce("add", rescaled(state, joined)), *joined[3:]

    def start(like: State) -> State:
        rest = (_lowest(own) if k == centre else const(0, like[0].dtype) for k, own in enumerate(like[1:], 1))
        return _lowest(like[0]), *rest

    return Monoid(lift, start, combine, reduce)


WEIGHTED = "weighted", "balanced"  # Where a dot rounds the weights of the second, it keeps their sum.
MONOIDS = {
    **{op: _plain(op) for op in ("add", "mul", "maximum", "minimum")},
    **{name: _plain(op)._replace(is_pairwise=True) for op, name in PAIRWISE.items()},
    IN_ORDER: _plain("add"),
    "argmax": _arg("maximum"),
    "argmin": _arg("minimum"),
    # (count, mean, sum of squared distances from the mean), joined as Chan, Golub and LeVeque do.
    "moments": Monoid(
        lift=lambda x: (const(1, x.dtype), x, const(0, x.dtype)),
        identity=lambda like: (const(0, like[0].dtype),) * 3,
        combine=_combine_moments,
        reduce=_reduce_moments,
        finish=_finish_moments,
    ),
    # (shift, sum of exp(x - shift)). The shift is the maximum, but never -inf: a row of -inf then sums to 0.
    "exponentials": Monoid(
        lift=lambda x: (x, const(1, x.dtype)),
        identity=lambda like: (_lowest(like[0]), const(0, like[0].dtype)),
        combine=_combine_exponentials,
        reduce=_reduce_exponentials,
    ),
    **dict.fromkeys(WEIGHTED, _weighted(centre=None)),
    "centred": _weighted(centre=0),
    "crossed": _weighted(centre=3),
}
