"""Extents: ints, or expanded sympy expressions over non-negative integer symbols.

Questions about symbolic extents are answered by interval arithmetic, never by `sympy.simplify`,
which takes about 90 ms on a small expression. Even sympy's `+` takes time for each term of a sum, so a
long sum, such as the place of a piece in a cat, is held as one symbol: a `Total`.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import sympy

Extent: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Extent, ...]
Terms: TypeAlias = dict[sympy.Expr, int]  # the coefficient of each product

# What a symbol is taken to be worth when nothing is known of it. It decides speed only.
DEFAULT_HINT = 1024
# A sum of more terms, in more symbols, becomes a `Total`. The sizes of one tensor, which has at most 5, never do.
MAX_TERMS = 8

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


class Total(Bounded):
    """A long sum over bounded symbols. It is named after its terms, so equal sums are one symbol."""

    __slots__ = ("terms",)
    terms: Terms

    def __new__(cls, terms: Terms) -> Total:
        lows, highs = zip(*(_scaled_bounds(*term) for term in terms.items()), strict=True)
        digest = sum(_digest(*term) for term in terms.items()) % 2**64
        self: Any = Bounded.__new__(cls, f"size_{digest}", sum(lows), sum(highs))
        self.terms = terms
        return self  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Total, (self.terms,)


@_cached
def _scaled_bounds(term: sympy.Expr, coefficient: int) -> tuple[float, float]:
    return _times(bounds(term), bounds(coefficient))


@_cached
def _digest(term: sympy.Expr, coefficient: int) -> int:
    ranges = sorted((s.name, s.low, s.high) for s in _symbols(term))
    return int.from_bytes(hashlib.sha256(f"{coefficient} {term} {ranges}".encode()).digest()[:8])


def symbol(name: str) -> sympy.Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def canonical(extent: Extent) -> Extent:
    """The one spelling of an extent, so that `==` compares extents."""
    return extent if isinstance(extent, int) else _expand(extent)


@_cached
def _expand(extent: sympy.Expr) -> Extent:
    if not _is_expanded(extent):
        if not extent.is_integer:
            return extent
        extent = sympy.expand(extent, deep=True, power_base=False, power_exp=False, log=False)
    if extent.is_Add and _needs_totals(extent):
        extent = _with_totals(extent)
    return int(extent) if extent.is_Integer else extent


@_cached
def _is_expanded(extent: sympy.Expr) -> bool:
    """Whether it is an integer with nothing to multiply out. Most are, and sympy is slow to find that out."""
    if extent.is_Add or extent.is_Mul:
        return all(_is_expanded(arg) and not arg.is_Add for arg in extent.args)
    if isinstance(extent, sympy.floor) and _is_expanded(extent.args[0].primitive()[1]):
        return True
    if extent.is_Atom or not extent.is_integer:
        return bool(extent.is_integer)
    return bool(extent == sympy.expand(extent, deep=True, power_base=False, power_exp=False, log=False))


def _needs_totals(extent: sympy.Add) -> bool:
    found = _symbols(extent)
    is_long = min(len(extent.args), len(found)) > MAX_TERMS
    if not is_long and not any(isinstance(s, Total) for s in found):
        return False
    return all(isinstance(s, Bounded) for s in found) and _is_expanded(extent)


def _with_totals(extent: sympy.Add) -> sympy.Expr:
    """Gather the terms that have the same common factors, and total each long sum of what they leave.

    2*n*a + 2*n*b + ... + 3*n + 1   ->   2*n*Total(a + b + ...) + 3*n + 1
    """
    products = [(int(c), sympy.Mul.make_args(rest)) for c, rest in (term.as_coeff_Mul() for term in extent.args)]
    counts = Counter(factor for _, factors in products for factor in factors)
    common = {factor for factor, count in counts.items() if count > MAX_TERMS}
    common.update(*(factors for _, factors in products if any(isinstance(f, Total) for f in factors)))
    common = {factor for factor in common if not isinstance(factor, Total)}
    parts: list[sympy.Expr] = []
    groups: dict[sympy.Expr, list[tuple[sympy.Expr, int]]] = defaultdict(list)
    for coefficient, factors in products:
        shared = sympy.Mul(*(factor for factor in factors if factor in common))
        own = sympy.Mul(*(factor for factor in factors if factor not in common))
        if own == 1:
            parts.append(coefficient * shared)
        else:
            groups[shared].append((own, coefficient))
    parts += [shared * part for shared, group in groups.items() for part in _totalled(tuple(group))]
    return sympy.Add(*parts)


@_cached
def _totalled(group: tuple[tuple[sympy.Expr, int], ...]) -> list[sympy.Expr]:
    """The terms of a sum: only one, if it is long. Totals are opened first, so that what they share cancels."""
    if len(group) == 1:
        return [own * coefficient for own, coefficient in group]
    terms: Terms = {}
    for own, coefficient in group:
        for term, scale in own.terms.items() if isinstance(own, Total) else [(own, 1)]:
            terms[term] = terms.get(term, 0) + coefficient * scale
    terms = {term: scale for term, scale in terms.items() if scale}
    if min(len(terms), len(set().union(*map(_symbols, terms)))) <= MAX_TERMS:
        return [term * scale for term, scale in terms.items()]
    content = math.gcd(*terms.values()) * (1 if max(terms.values()) > 0 else -1)
    return [Total({term: scale // content for term, scale in terms.items()}) * content]


def definitions(extents: Iterable[Extent]) -> dict[Total, sympy.Expr]:
    """The totals in the extents, each from earlier ones. One that is near another only adds the difference."""
    found: dict[Total, sympy.Expr] = {}

    def define(symbols: set[sympy.Symbol]) -> None:
        for total in sorted((s for s in symbols if isinstance(s, Total)), key=lambda s: (len(s.terms), s.name)):
            if total not in found:
                terms = min(_spellings(total, list(found)[-MAX_TERMS:]), key=len)
                define(symbols_in(*terms) - found.keys())
                found[total] = sympy.Add(*(term * scale for term, scale in terms.items()))

    define(symbols_in(*extents))
    return found


def _spellings(total: Total, known: list[Total]) -> Iterator[Terms]:
    yield total.terms
    for other in known:
        differing = dict(total.terms.items() ^ other.terms.items())
        if len(differing) <= MAX_TERMS:
            yield {other: 1} | {term: total.terms.get(term, 0) - other.terms.get(term, 0) for term in differing}


def product(extents: Iterable[Extent]) -> Extent:
    return canonical(math.prod(extents))


def symbols_in(*extents: object) -> set[sympy.Symbol]:
    """The symbols in extents, and in tuples of them at any depth."""
    found: set[sympy.Symbol] = set()
    for extent in extents:
        if isinstance(extent, sympy.Basic):
            found |= _symbols(extent)
        elif isinstance(extent, tuple | list):
            found |= symbols_in(*extent)
    return found


@_cached
def _symbols(extent: sympy.Basic) -> frozenset[sympy.Symbol]:
    if extent.is_Add or extent.is_Mul:
        return frozenset().union(*map(_symbols, extent.args))
    return frozenset(extent.free_symbols)


@_cached
def as_fraction(extent: sympy.floor) -> tuple[Extent, Extent]:
    """The dividend and divisor of a floor division."""
    content, rest = extent.args[0].primitive()
    if _is_expanded(rest):
        return canonical(rest * content.p), content.q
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
    if b == 0 or (a != 0 and not symbols_in(b) <= symbols_in(a)):
        return None
    if isinstance(a, sympy.Expr) and isinstance(b, int) and _is_expanded(a):
        return None if divisibility(a) % b else canonical(a / b)
    quotient = sympy.cancel(a / b) if isinstance(b, sympy.Add) else sympy.expand(a / b)
    return canonical(quotient) if quotient.is_integer else None


@_cached
def floor_divide(a: Extent, b: Extent) -> Extent:
    if b == 0:  # Only sizes of empty tensors get here, and nothing is addressed with them.
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    exact = exact_quotient(a, b)
    if exact is not None:
        return exact
    if isinstance(a, sympy.Expr) and isinstance(b, int) and _is_expanded(a):
        # Sympy's own result, less the milliseconds that it spends on asking whether each term is real.
        whole, rest = sympy.sift(sympy.Add.make_args(a / b), _is_expanded, binary=True)
        fraction = sympy.Add(*rest)
        return canonical(sympy.Add(*whole, sympy.floor(fraction, evaluate=fraction.is_Rational)))
    return canonical(sympy.floor(sympy.expand(a / b)))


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
    if isinstance(extent, Total) and extent not in values:
        return canonical(sympy.Add(*(substitute(term, values) * scale for term, scale in extent.terms.items())))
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
    if isinstance(extent, Total):
        return sum(_hint(term, assumed) * scale for term, scale in extent.terms.items())
    if extent.is_Symbol:
        likely = (extent.low + extent.high + 1) // 2 if isinstance(extent, Bounded) else DEFAULT_HINT
        return _as_dict(assumed).get(extent, likely)
    value = int(substitute(extent, {s: _hint(s, assumed) for s in _symbols(extent)}))
    if value > 0 or assumed or (most := bounds(extent)[1]) <= 0:
        return value
    # A class may hold sizes that the program refuses, as `n` below `k` for the `n - k + 1` places of a window.
    return 1 if most == math.inf else (int(most) + 1) // 2


_as_dict = lru_cache(maxsize=16)(dict[sympy.Symbol, int])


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
