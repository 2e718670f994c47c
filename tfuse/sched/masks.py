"""What masks say of a fold: guards on positions and conditions on data, outside which its term changes nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import sympy
import torch

from tfuse.graph.extents import bounds, hint
from tfuse.graph.index import ALWAYS, ZERO, Atom, Axis, Guard, Guards, Index, conjunction, guard
from tfuse.sched import values
from tfuse.sched.monoids import WEIGHTED
from tfuse.sched.products import Matrices
from tfuse.sched.values import Value, is_const

MAX_DEPTH = 20
SAMPLES = 1024
LARGEST = 2**30  # No sum of a few such numbers overflows the dtype of the positions that they are compared with.
# Of each comparison: the sign of `a - b` and a bound, such that it holds where their product is below that.
_BELOW = {"lt": (1, 0), "le": (1, 1), "gt": (-1, 0), "ge": (-1, 1)}
# For each monoid, the first component of a term that it ignores.
_IGNORED = {"add": 0.0, "minimum": math.inf} | dict.fromkeys(["maximum", "exponentials", *WEIGHTED], -math.inf)


@dataclass(frozen=True)
class Proviso:
    """The other facts hold only in rows where this does. What a whole row shares is not masked out, and its infinity
    must still give NaN. So must that of a row which is masked whole, in a fold across the rows.
    """

    shared: Value
    holds: Value


Facts = frozenset[Guard | tuple[Value, bool] | Proviso]  # guards, and conditions with their truth


def with_guards(stores: list[Value]) -> list[Value]:
    """Each comparison of positions becomes a test, and each mask that is made of them one test that lets through."""
    new: dict[Value, Value] = {}
    for value in values.in_order(stores):
        simpler = _as_a_test(value) or _as_a_distance(value)
        new[value] = simpler or _as_a_mask(values.rebuild(value, new.__getitem__, {}))
    return [new[store] for store in stores]


def _as_a_distance(value: Value) -> Value | None:
    """A float that is made of positions, with each of those converted. Converting a tile is eight times as slow."""
    if value.op != "convert" or value.dtype != torch.float32 or value.sources[0].op != "map":
        return None
    new: dict[Value, Value] = {}
    most: dict[Value, float] = {}
    for own in values.in_order(value.sources):
        if own.op in ("index", "const") and (index := _position(own, 1)) and index.range:
            new[own] = values.convert(own, value.dtype)
            most[own] = max(abs(end) for limit in index.range for end in bounds(limit))
        elif own.op == "map" and own.arg in ("add", "sub", "neg", "abs", "maximum", "minimum"):
            operands = [values.const(0, value.dtype)] * (own.arg == "neg") + [new[source] for source in own.sources]
            new[own] = values.apply("sub" if own.arg == "neg" else own.name, *operands)  # No 0 becomes -0.
            most[own] = sum(most[source] for source in own.sources)
        else:
            return None
    return new[value.sources[0]] if max(most.values()) <= 2**24 else None


def _as_a_mask(value: Value) -> Value:
    if value.op == "map" and value.arg == "where":
        condition, *pair = value.sources
        for truth, (kept, filling) in ((True, pair), (False, pair[::-1])):
            if filling.op == "const" and (guards := _equivalent(condition, truth, MAX_DEPTH)):
                return values.select(guards, kept, filling)
    return value


def _equivalent(condition: Value, truth: bool, depth: int) -> Guards | None:
    """Guards that hold just where the condition has this truth."""
    if condition.op == "test":
        return condition.guards if truth else _opposite(condition.guards)
    if condition.op == "map" and condition.dtype == torch.bool and depth:
        if condition.arg == "bitwise_not":
            return _equivalent(condition.sources[0], not truth, depth - 1)
        if condition.arg == ("bitwise_and" if truth else "bitwise_or"):
            a, b = (_equivalent(own, truth, depth - 1) for own in condition.sources)
            return a and b and conjunction([a, b])
    return None


def _opposite(guards: Guards) -> Guards | None:
    if len(guards) != 1 or (own := next(iter(guards))).relation == "==":
        return None
    return guard(own.index, ">=" if own.relation == "<" else "<", own.bound)


def _as_a_test(value: Value) -> Value | None:
    if value.op != "map" or value.arg not in _BELOW:
        return None
    (a, b), (sign, bound) = (_position(source, MAX_DEPTH) for source in value.sources), _BELOW[value.name]
    return values.test(guard(Index.sum([(a, sign), (b, -sign)]), "<", bound)) if a and b else None


def _is_linear(index: Index) -> bool:
    return all(isinstance(atom, Axis) for atom in index.terms)


def _position(value: Value, depth: int) -> Index | None:
    index = None
    if value.dtype.is_floating_point or value.dtype.itemsize < 4 or not depth:
        return None
    if value.op == "index" and _is_linear(value.index):
        index = value.index
    elif value.op == "const" and isinstance(value.arg, int | sympy.Expr):
        index = Index(constant=value.arg)
    elif value.op == "convert" or (value.op == "map" and value.arg in ("add", "sub", "mul", "neg")):
        a, b = (_position(source, depth - 1) for source in (value.sources[0], value.sources[-1]))
        if a and b and value.arg == "mul":
            index = None if a.terms and b.terms else a * b.constant if a.terms else b * a.constant
        elif a and b:
            index = {"neg": a * -1, "add": a + b, "sub": a + b * -1}[value.name] if value.op == "map" else a
    is_small = index and index.range and all(abs(end) < LARGEST for own in index.range for end in bounds(own))
    return index if is_small else None


def support(fold: Value) -> Guards:
    """Guards that hold wherever the term of a fold matters. What is masked out may be NaN, and is then not seen."""
    found = (own for own in _necessary(fold) if isinstance(own, Guard))
    return frozenset(g for g in found if g.relation != "==" and g.index.axes & fold.over and _is_linear(g.index))


def provisos(fold: Value, products: Iterable[Matrices]) -> list[Value]:
    """Of the support and the masks on data."""
    facts = _necessary(fold)
    found = [own for own in facts if isinstance(own, Proviso)]
    across = [own for own in found if own.shared.axes & fold.over]
    rows = _rows(fold, products)
    used = (own for own in facts - _provisos(facts) if isinstance(own, Guard) or _is_cheap(own[0], fold, rows))  # type: ignore[index]
    may_be_empty = across and not _opens_every_row(fold, frozenset(used))
    found = [own for own in found if own not in across or (may_be_empty and _is_thin(own.shared, fold, rows))]
    order = values.in_order([fold]) if found else []
    return [own.holds for own in sorted(found, key=lambda own: (order.index(own.shared), str(own.holds.sources[0])))]


def _opens_every_row(fold: Value, facts: Facts) -> bool:
    """Whether the facts hold somewhere at each step of the fold. A span is never empty."""
    spans = {(end, True) for own in values.in_order([fold]) if own.arg == "within" for end in _ends(own)}
    guards = [own for own in facts if isinstance(own, Guard) and own.relation != "==" and _is_linear(own.index)]
    others = {axis for own in guards for axis in own.index.axes} - fold.over
    if len(guards) < len(facts) or len(others) != 1:
        return facts <= spans
    (axis,) = others
    least, most = [ZERO], [Index(constant=axis.extent - 1)]
    for index, relation, bound, _ in guards:
        index, bound = (index, bound) if relation == "<" else (index * -1, 1 - bound)
        if (step := index.terms.get(axis)) not in (1, -1):
            return False
        room = (index + Index.of(axis) * -step) * -1 + (bound - 1)  # step * axis <= room
        (most if step == 1 else least).append(room * step)
    return all((high + low * -1).at_least(0) for low, high in [*itertools.product(least, most)][1:])


def _rows(fold: Value, products: Iterable[Matrices]) -> frozenset[Axis]:
    return values.NO_AXES.union(*(side for own in products for side in own[:2] if not side & fold.over))


def _is_thin(value: Value, fold: Value, rows: frozenset[Axis]) -> bool:
    return not value.axes & rows and _is_cheap(value, fold, rows)


def _is_cheap(value: Value, fold: Value, rows: frozenset[Axis]) -> bool:
    """To try ahead: no load of it varies along both the rows and the fold."""
    return not any(
        own.op in ("fold", "checked") or (own.op == "load" and own.axes & fold.over and own.axes & rows)
        for own in values.in_order([value])
    )


def data_masks(fold: Value, products: Iterable[Matrices]) -> list[Value]:
    """As the support, but conditions on data that are cheap."""
    rows = _rows(fold, products)
    tests = (test for own in values.in_order([fold]) for test in (_ends(own) if own.arg == "within" else [own]))
    found = [own for own in tests if own.axes & fold.over and own.dtype == torch.bool]
    pairs = ((own, truth) for own in found for truth in (True, False) if (own, truth) in _necessary(fold))
    cheap = ((own, truth) for own, truth in pairs if _is_cheap(own, fold, rows))
    return [own if truth else values.apply("bitwise_not", own) for own, truth in cheap]


@lru_cache(maxsize=1 << 10)
def _necessary(fold: Value) -> Facts:
    is_known = fold.op == "fold" and fold.arg in _IGNORED and fold.dtype.is_floating_point
    return _Support().unless(fold.sources[0], _IGNORED[fold.name], MAX_DEPTH) if is_known else ALWAYS


def _provisos(facts: Facts) -> Facts:
    return frozenset(own for own in facts if isinstance(own, Proviso))


class _Support:
    def __init__(self) -> None:
        self.unless = cache(self._unless)

    def _unless(self, value: Value, number: float, depth: int) -> Facts:
        """What holds wherever the value is not the number, which is 0 or an infinity."""
        if not depth or (value.op not in ("map", "test", "convert", "round", "factor") and value.dtype != torch.bool):
            return ALWAYS
        if value.dtype == torch.bool:
            return self.implied(value, True, depth) if number == 0 else ALWAYS
        if value.arg == "where":
            condition, a, b = value.sources
            if is_const(a, number) or is_const(b, number):
                truth = is_const(b, number)
                outer, inner = (
                    self.implied(condition, truth, depth - 1),
                    self.unless(a if truth else b, number, depth - 1),
                )
                return outer if inner - _provisos(inner) <= outer else outer | inner
            left, right = (self.unless(own, number, depth - 1) for own in (a, b))
            return left & right and left & right | _provisos(left | right)
        if value.arg == "within" and number == -math.inf:
            return frozenset((own, True) for own in _ends(value)) | self.unless(value.sources[-1], number, depth - 1)
        if number == 0 and value.arg in ("exp", "fast_exp", "sigmoid", "fast_sigmoid"):
            return self.unless(value.sources[0], -math.inf, depth - 1)
        found: Facts = ALWAYS
        for own in self.deciding(value, number):
            if facts := self.unless(own, number, depth - 1):
                found |= facts | self.provided(value, own, number)
        return found

    def deciding(self, value: Value, number: float) -> tuple[Value, ...]:
        """The operands of which each makes the value the number, if it is that itself."""
        a, b = value.sources[0], value.sources[-1]
        if value.op != "map":
            is_float8 = value.op == "round" and value.arg_as(torch.dtype).itemsize == 1
            return (
                (a,)
                if number == 0 or (a.dtype.is_floating_point and value.dtype.is_floating_point and not is_float8)
                else ()
            )
        joins, undoes = ("mul", "div") if number == 0 else ("add", "sub")
        is_scaled = value.arg in ("mul", "div") and b.op == "const" and isinstance(b.arg, float) and b.arg > 0
        return (a, b) if value.arg == joins else (a,) if value.arg == undoes or is_scaled else ()

    def provided(self, value: Value, deciding: Value, number: float) -> Facts:
        """That its other operand lets the number through."""
        other = value.sources[value.sources[0] is deciding] if len(value.sources) > 1 else deciding
        if other is deciding or not other.dtype.is_floating_point:
            return ALWAYS
        if other.op == "const" and isinstance(other.arg, float) and math.isfinite(other.arg) and other.arg != 0:
            return ALWAYS
        ignored = values.const(number, value.dtype)
        return frozenset([Proviso(other, values.apply("eq", values.apply(value.name, ignored, other), ignored))])

    def implied(self, condition: Value, truth: bool, depth: int) -> Facts:
        """What holds wherever the condition has this truth."""
        if condition.op == "test":
            return _equivalent(condition, truth, depth) or ALWAYS
        if condition.op != "map" or not depth:
            return frozenset([(condition, truth)] if condition.op == "load" else [])
        first, *others = condition.sources
        if condition.arg == "bitwise_not":
            return self.implied(first, not truth, depth - 1)
        if condition.arg == ("bitwise_and" if truth else "bitwise_or"):
            return self.implied(first, truth, depth - 1) | self.implied(others[0], truth, depth - 1)
        if condition.arg == ("ne" if truth else "eq") and is_const(others[0], 0):
            return self.unless(first, 0, depth - 1) or frozenset([(condition, truth)])
        if condition.arg == "where" and is_const(others[1], not truth):
            return self.implied(first, True, depth - 1) | self.implied(others[0], truth, depth - 1)
        return frozenset([(condition, truth)])


def _ends(within: Value) -> tuple[Value, Value]:
    position, first, last, _ = within.sources
    return values.apply("ge", position, first), values.apply("le", position, last)


def span_ends(fold: Value) -> list[Value]:
    """The conditions of the form `position <= last`, where data give `last`."""
    conditions = (own[0] for own in _necessary(fold) if not isinstance(own, Guard | Proviso) and own[1])
    ends = (
        own
        for own in conditions
        if own.arg == "le" and own.sources[1].op == "load" and _position(own.sources[0], MAX_DEPTH)
    )
    return [own for own in ends if own.axes & fold.over]


@lru_cache(maxsize=1 << 10)
def density(guards: Guards) -> float:
    """About the share of all points at which the guards hold."""
    axes = sorted({axis for own in guards for axis in own.index.axes}, key=lambda axis: axis.name)
    # Steps of irrational lengths spread the points evenly, and along no diagonal.
    steps = zip(axes, itertools.cycle(np.sqrt([2, 3, 5, 7, 11, 13])))
    points: dict[Atom, np.ndarray] = {axis: np.arange(SAMPLES) * step % 1 * hint(axis.extent) for axis, step in steps}
    holds = np.ones(SAMPLES, bool)
    for index, relation, bound, _ in guards:
        holds &= (sum(points[axis] * hint(c) for axis, c in index.terms.items()) < hint(bound)) == (relation == "<")
    return float(holds.mean())
