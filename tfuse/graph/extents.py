"""Extents: ints, or expanded sympy expressions over non-negative integer symbols.

Questions about symbolic extents are answered by interval arithmetic, never by `sympy.simplify`,
which takes about 90 ms on a small expression.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import sympy

Extent: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Extent, ...]

# What a symbol is taken to be worth when nothing is known of it. It decides speed only.
DEFAULT_HINT = 1024

_assumed: ContextVar[frozenset[tuple[sympy.Symbol, int]]] = ContextVar("assumed", default=frozenset())
_cached = lru_cache(maxsize=1 << 16)


class Bounded(sympy.Symbol):  # type: ignore[misc]
    """A symbol that is known to lie in `low..high`."""

    __slots__ = ("high", "low")
    low: int
    high: int

    def __new__(cls, name: str, low: int, high: int) -> Bounded:
        self: Bounded = sympy.Symbol.__xnew__(cls, name, integer=True)
        self.low, self.high = low, high
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Bounded, (self.name, self.low, self.high)

    def _hashable_content(self) -> tuple[Any, ...]:
        return (*super()._hashable_content(), self.low, self.high)


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def canonical(extent: Extent) -> Extent:
    """The one spelling of an extent, so that `==` compares extents."""
    return extent if isinstance(extent, int) else _expand(extent)


@_cached
def _expand(extent: sympy.Expr) -> Extent:
    if extent.is_integer and not extent.is_Atom:
        extent = sympy.expand(extent, deep=True, power_base=False, power_exp=False, log=False)
    return int(extent) if extent.is_Integer else extent


def product(extents: Iterable[Extent]) -> Extent:
    return canonical(math.prod(extents))


def symbols_in(*extents: object) -> set[sympy.Symbol]:
    """The symbols in extents, and in tuples of them at any depth."""
    found: set[sympy.Symbol] = set()
    for extent in extents:
        if isinstance(extent, sympy.Basic):
            found |= extent.free_symbols
        elif isinstance(extent, tuple | list):
            found |= symbols_in(*extent)
    return found


def as_fraction(extent: sympy.floor) -> tuple[Extent, Extent]:
    """The dividend and divisor of a floor division."""
    dividend, divisor = sympy.together(extent.args[0]).as_numer_denom()
    return canonical(dividend), canonical(divisor)


def bounds(extent: Extent) -> tuple[float, float]:
    """An interval that holds the extent. Its ends are ints, or infinite."""
    return (extent, extent) if isinstance(extent, int) else _bounds(extent)


@_cached
def _bounds(extent: sympy.Expr) -> tuple[float, float]:
    if isinstance(extent, Bounded):
        return extent.low, extent.high
    if extent.is_Integer:
        return int(extent), int(extent)
    if isinstance(extent, sympy.floor):
        (low, high), (least, most) = map(bounds, as_fraction(extent))
        if low >= 0 and least >= 0:
            return (low // most if most < math.inf else 0), (high // max(least, 1) if high < math.inf else high)
    elif extent.is_Pow and extent.exp.is_Integer and extent.exp > 0:
        return reduce(_times, [_bounds(extent.base)] * int(extent.exp))
    elif extent.is_Mul:
        return reduce(_times, map(_bounds, extent.args))
    elif extent.is_Add or isinstance(extent, sympy.Max | sympy.Min):
        lows, highs = zip(*map(_bounds, extent.args), strict=True)
        join: Any = sum if extent.is_Add else max if isinstance(extent, sympy.Max) else min
        return join(lows), join(highs)
    return (0 if extent.is_nonnegative else -math.inf), math.inf


def _times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def known_le(a: Extent, b: Extent) -> bool:
    """Whether `a <= b` for every value of the symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return bounds(canonical(b - a))[0] >= 0


def exact_quotient(a: Extent, b: Extent) -> Extent | None:
    """`a / b` where `b` is known to divide `a`."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    return _exact_quotient(a, b)


@_cached
def _exact_quotient(a: Extent, b: Extent) -> Extent | None:
    if b == 0:
        return None
    quotient = sympy.cancel(a / b) if isinstance(b, sympy.Add) else sympy.expand(a / b)
    return canonical(quotient) if quotient.is_integer else None


@_cached
def floor_divide(a: Extent, b: Extent) -> Extent:
    if b == 0:  # Only sizes of empty tensors get here, and nothing is addressed with them.
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    exact = exact_quotient(a, b)
    return canonical(sympy.floor(sympy.expand(a / b))) if exact is None else exact


def ceil_divide(a: Extent, b: Extent) -> Extent:
    exact = exact_quotient(a, b)
    return floor_divide(canonical(a + b - 1), b) if exact is None else exact


def maximum(a: Extent, b: Extent) -> Extent:
    return b if known_le(a, b) else a if known_le(b, a) else sympy.Max(a, b, evaluate=False)


def minimum(a: Extent, b: Extent) -> Extent:
    return a if known_le(a, b) else b if known_le(b, a) else sympy.Min(a, b, evaluate=False)


def divisibility(extent: Extent) -> int:
    """The greatest int that is known to divide the extent, or 0 for 0."""
    return abs(extent) if isinstance(extent, int) else int(extent.as_content_primitive()[0].p)


def substitute(extent: Extent, values: Mapping[sympy.Symbol, Extent]) -> Extent:
    """Replace symbols, and resolve each floor, maximum and minimum that the new bounds decide."""
    if isinstance(extent, int):
        return extent
    if not extent.args:
        return canonical(values.get(extent, extent))
    if isinstance(extent, sympy.floor) and extent.args[0].is_rational is not False:
        return floor_divide(*(substitute(part, values) for part in as_fraction(extent)))
    args = [substitute(arg, values) for arg in extent.args]
    if isinstance(extent, sympy.Max | sympy.Min):
        return reduce(maximum if isinstance(extent, sympy.Max) else minimum, args)
    return canonical(extent.func(*map(sympy.sympify, args)))


def hint(extent: Extent) -> int:
    """A likely value, to price with. It never decides correctness."""
    return extent if isinstance(extent, int) else _hint(extent, _assumed.get())


@_cached
def _hint(extent: sympy.Expr, assumed: frozenset[tuple[sympy.Symbol, int]]) -> int:
    likely = {s: (s.low + s.high + 1) // 2 if isinstance(s, Bounded) else DEFAULT_HINT for s in extent.free_symbols}
    return int(substitute(extent, likely | dict(assumed)))


@contextmanager
def hinting(values: Mapping[sympy.Symbol, int]) -> Iterator[None]:
    """Take these values as hints, to report the figures of one call. Schedules are never chosen so."""
    token = _assumed.set(frozenset(values.items()))
    try:
        yield
    finally:
        _assumed.reset(token)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the dimensions from the outermost, and is row-major by default."""
    strides: list[Extent] = [1] * len(shape)
    step: Extent = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = canonical(step * shape[dim])
    return tuple(strides)
