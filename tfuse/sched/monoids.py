"""The monoids that folds use. Each is defined once, over tuples, in terms of pointwise ops.

The first component of a state is always joined without regard to the others.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from tfuse.graph.invariance import PAIRWISE
from tfuse.sched.values import Value, apply, const, is_const

State = tuple[Value, ...]
# Joins a value across some axes with a pointwise op, skipping elements that are masked off.
Reduce = Callable[[str, Value], Value]


class Monoid(NamedTuple):
    lift: Callable[..., State]  # the state of one element
    identity: Callable[[State], State]  # given a state, for its dtypes
    combine: Callable[[State, State], State]
    reduce: Callable[[State, Reduce], State]  # joins many states at once, in fewer steps than `combine` takes


def is_pairwise(fold: Value) -> bool:
    return bool(fold.arg.startswith(PAIRWISE))


def identity(op: str, dtype: torch.dtype) -> Value:
    """The element that pointwise `op` leaves every other unchanged with."""
    if op.removeprefix(PAIRWISE) in ("add", "mul"):
        return const(op.endswith("mul"), dtype)
    if dtype == torch.bool:
        return const(op == "minimum", dtype)
    if dtype.is_floating_point:
        return const(math.inf if op == "minimum" else -math.inf, dtype)
    return const(torch.iinfo(dtype).max if op == "minimum" else torch.iinfo(dtype).min, dtype)


def _plain(op: str) -> Monoid:
    return Monoid(
        lift=lambda x: (x,),
        identity=lambda like: (identity(op, like[0].dtype),),
        combine=lambda a, b: (apply(op.removeprefix(PAIRWISE), a[0], b[0]),),
        reduce=lambda state, reduce: (reduce(op, state[0]),),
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


def _lowest(like: Value) -> Value:
    return const(torch.finfo(like.dtype).min, like.dtype)


def _rescaled(state: State, shift: Value) -> Value:
    return apply("mul", state[1], apply("fast_exp", apply("sub", state[0], shift)))


def _combine_exponentials(a: State, b: State) -> State:
    shift = apply("maximum", a[0], b[0])
    return shift, apply("add", _rescaled(a, shift), _rescaled(b, shift))


def _reduce_exponentials(state: State, reduce: Reduce) -> State:
    shift = apply("maximum", reduce("maximum", state[0]), _lowest(state[0]))
    return shift, reduce("add", _rescaled(state, shift))


def _weighted(centred: bool) -> Monoid:
    """The exponentials, and the sum of `exp(x - shift) * u`; if `centred`, of `exp(x - shift) * (u - shift)`."""

    def rescaled(state: State, shift: Value) -> Value:
        gap = apply("sub", state[0], shift)
        total = state[2] if is_const(state[2], 0) else apply("mul", state[2], apply("fast_exp", gap))
        return _plus(total, apply("mul", _rescaled(state, shift), gap)) if centred else total

    def lift(x: Value, u: Value) -> State:
        return x, const(1, x.dtype), u if not centred else const(0, x.dtype) if u is x else apply("sub", u, x)

    def combine(a: State, b: State) -> State:
        shift, total = _combine_exponentials(a, b)
        return shift, total, apply("add", rescaled(a, shift), rescaled(b, shift))

    def reduce(state: State, reduce: Reduce) -> State:
        shift, total = _reduce_exponentials(state, reduce)
        return shift, total, reduce("add", rescaled(state, shift))

    return Monoid(lift, lambda like: (_lowest(like[0]), *[const(0, like[0].dtype)] * 2), combine, reduce)


MONOIDS = {
    **{op: _plain(op) for op in ("add", "mul", "maximum", "minimum", f"{PAIRWISE}add", f"{PAIRWISE}mul")},
    "argmax": _arg("maximum"),
    "argmin": _arg("minimum"),
    # (count, mean, sum of squared distances from the mean), joined as Chan, Golub and LeVeque do.
    "moments": Monoid(
        lift=lambda x: (const(1, x.dtype), x, const(0, x.dtype)),
        identity=lambda like: (const(0, like[0].dtype),) * 3,
        combine=_combine_moments,
        reduce=_reduce_moments,
    ),
    # (shift, sum of exp(x - shift)). The shift is the maximum, but never -inf: a row of -inf then sums to 0.
    "exponentials": Monoid(
        lift=lambda x: (x, const(1, x.dtype)),
        identity=lambda like: (_lowest(like[0]), const(0, like[0].dtype)),
        combine=_combine_exponentials,
        reduce=_reduce_exponentials,
    ),
    "weighted": _weighted(centred=False),
    "centred": _weighted(centred=True),
}
