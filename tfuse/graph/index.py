"""Index algebra: linear forms over axes, with div, mod and loaded-value atoms, and guards on them.

The operand of a div or mod is non-negative wherever the guards of its index hold. There,
truncating and flooring division agree, and elsewhere the index is never used.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from tfuse.graph.extents import Extent, bounds, canonical, exact_quotient, floor_divide, hint, known_le


class Axis(NamedTuple):
    """A coordinate that runs from 0 to `extent - 1`. Equal extents do not make two axes one."""

    name: str
    extent: Extent


@dataclass(frozen=True)
class Div:
    operand: Index
    divisor: Extent


@dataclass(frozen=True)
class Mod:
    operand: Index
    divisor: Extent


@dataclass(frozen=True)
class Loaded:
    """A coordinate that the kernel computes from data. `value` has `axes`, and lies below `extent`."""

    value: Any
    extent: Extent


Atom: TypeAlias = Axis | Div | Mod | Loaded
Substitution: TypeAlias = "Callable[[Axis | Loaded], Index | None]"


class Index:
    """`constant + sum(coefficient * atom)`. Immutable and interned, so equal indices are one object."""

    terms: dict[Atom, Extent]
    constant: Extent

    _interned: ClassVar[WeakValueDictionary[Hashable, Index]] = WeakValueDictionary()

    def __new__(cls, terms: Mapping[Atom, Extent] = {}, constant: Extent = 0) -> Index:
        key = frozenset(terms.items()), constant
        if (self := cls._interned.get(key)) is not None:
            return self
        self = object.__new__(cls)
        # In one order, whichever way it was first made.
        self.terms = {atom: terms[atom] for atom in (sorted(terms, key=_text) if len(terms) > 1 else terms)}
        self.constant = constant
        return cls._interned.setdefault(key, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.terms, self.constant)

    @staticmethod
    @lru_cache(maxsize=1 << 12)
    def of(atom: Atom) -> Index:
        return Index({atom: 1})

    @staticmethod
    def sum(parts: Iterable[tuple[Index, Extent]], constant: Extent = 0) -> Index:
        """`constant + sum(index * scale)`."""
        return _sum(tuple(parts), constant)

    def __repr__(self) -> str:
        return " + ".join([*(f"{_text(c)}*{_text(atom)}" for atom, c in self.terms.items()), _text(self.constant)])

    def __add__(self, other: Index | Extent) -> Index:
        if isinstance(other, Index):
            return Index.sum([(self, 1), (other, 1)])
        return Index(self.terms, canonical(self.constant + other))

    def __mul__(self, scale: Extent) -> Index:
        return Index.sum([(self, scale)])

    @cached_property
    def leaves(self) -> tuple[Axis | Loaded, ...]:
        """The axes and loaded values that it is built from."""
        nested = (atom.operand.leaves if isinstance(atom, Div | Mod) else (atom,) for atom in self.terms)
        return tuple(dict.fromkeys(leaf for leaves in nested for leaf in leaves))

    @property
    def is_loaded(self) -> bool:
        """Whether it depends on data."""
        return any(isinstance(leaf, Loaded) for leaf in self.leaves)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(leaf.value.axes if isinstance(leaf, Loaded) else [leaf] for leaf in self.leaves))

    @cached_property
    def divisions(self) -> tuple[Div | Mod, ...]:
        return tuple(atom for atom in self.terms if isinstance(atom, Div | Mod))

    @cached_property
    def intricacy(self) -> int:
        """Its number of terms, where those under a div or a mod count twice."""
        return sum(1 + 2 * atom.operand.intricacy if isinstance(atom, Div | Mod) else 1 for atom in self.terms)

    @cached_property
    def range(self) -> tuple[Extent, Extent] | None:
        """The least and the greatest value, unless the sign of a coefficient is unknown."""
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            ends, (least, most) = _atom_range(atom), bounds(coefficient)
            if ends is None or least < 0 < most:
                return None
            low += coefficient * ends[least < 0]
            high += coefficient * ends[least >= 0]
        return canonical(low), canonical(high)

    def at_least(self, bound: Extent) -> bool:
        return self.range is not None and known_le(bound, self.range[0])

    def below(self, bound: Extent) -> bool:
        return self.range is not None and known_le(self.range[1] + 1, bound)

    def substitute(self, replace: Substitution) -> Index:
        """Put `replace(leaf)` in the place of each leaf for which it is not None."""
        changed: dict[Atom, Index] = {}
        for atom in self.terms:
            if isinstance(atom, (Div, Mod)):
                operand = atom.operand.substitute(replace)
                new = None if operand is atom.operand else operand.divmod(atom.divisor)[isinstance(atom, Mod)]
            else:
                new = replace(atom)
            if new is not None:
                changed[atom] = new
        if not changed:
            return self
        return Index.sum([(changed.get(atom) or Index.of(atom), c) for atom, c in self.terms.items()], self.constant)

    @lru_cache(maxsize=1 << 14)  # noqa: B019 - bounded, and equal indices are many
    def divmod(self, divisor: Extent) -> tuple[Index, Index]:
        """Quotient and remainder, with as little as possible left under a div or a mod."""
        if divisor == 1 or divisor == 0:
            return self, ZERO
        parts = self._separate(divisor)
        if parts is None:
            return Index.of(Div(self, divisor)), Index.of(Mod(self, divisor))
        whole, rest = parts
        if rest.below(divisor):
            return whole, rest
        for factor in sorted(rest.terms.values(), key=hint, reverse=True):
            # (g*a + b) / (g*d) is a / d when b < g.
            smaller = exact_quotient(divisor, factor) if factor != 1 and known_le(0, factor) else None
            if smaller is not None and (inner := rest._separate(factor)) and inner[1].below(factor):
                quotient, remainder = inner[0].divmod(smaller)
                if inner[0].at_least(0):
                    return whole + quotient, remainder * factor + inner[1]
        match rest.atom:
            case Div(operand, first):
                return whole + Index.of(Div(operand, canonical(first * divisor))), Index.of(Mod(rest, divisor))
            case Mod(operand, first) if (count := exact_quotient(first, divisor)) is not None:
                quotient, remainder = operand.divmod(divisor)
                if quotient.at_least(0):
                    return whole + quotient.divmod(count)[1], remainder
        return whole + Index.of(Div(rest, divisor)), Index.of(Mod(rest, divisor))

    def _separate(self, divisor: Extent) -> tuple[Index, Index] | None:
        """`whole, rest` with `self == whole * divisor + rest` and `rest >= 0`, if there are such."""
        quotients = {atom: exact_quotient(c, divisor) for atom, c in self.terms.items()}
        rest = Index({atom: c for atom, c in self.terms.items() if quotients[atom] is None}, self.constant)
        if rest.range is None:
            return None
        low = rest.range[0]
        moved = low // divisor if isinstance(low, int) and isinstance(divisor, int) else exact_quotient(low, divisor)
        if moved is None and not known_le(0, low):
            return None
        moved = moved or 0
        return Index({atom: q for atom, q in quotients.items() if q is not None}, moved), rest + -moved * divisor

    @property
    def atom(self) -> Atom | None:
        """The atom, if the index is nothing else."""
        if self.constant == 0 and len(self.terms) == 1:
            [(atom, coefficient)] = self.terms.items()
            if coefficient == 1:
                return atom
        return None


ZERO = Index()
_text = lru_cache(maxsize=1 << 14)(str)  # Guards are sorted by their text, and sympy prints slowly.


def _atom_range(atom: Atom) -> tuple[Extent, Extent] | None:
    if isinstance(atom, Div):
        ends = atom.operand.range
        return None if ends is None else (0, floor_divide(ends[1], atom.divisor))
    return 0, canonical((atom.divisor if isinstance(atom, Mod) else atom.extent) - 1)


@lru_cache(maxsize=1 << 14)
def _sum(parts: tuple[tuple[Index, Extent], ...], constant: Extent) -> Index:
    terms: dict[Atom, Extent] = {}
    for index, scale in parts:
        constant += index.constant * scale
        for atom, coefficient in index.terms.items():
            terms[atom] = canonical(terms.get(atom, 0) + coefficient * scale)
    return _recombine({atom: c for atom, c in terms.items() if c != 0}, canonical(constant))


def _recombine(terms: dict[Atom, Extent], constant: Extent) -> Index:
    """Undo divisions: `x / d * d + x % d` is `x`, and `x / d % e * d + x % d` is `x % (d * e)`."""
    for atom, scale in terms.items():
        if not isinstance(atom, Mod):
            continue
        quotient = atom.operand.divmod(atom.divisor)[0]
        step = canonical(scale * atom.divisor)
        for other, coefficient in terms.items():
            if coefficient != step:
                continue
            if other == quotient.atom:
                joined = atom.operand
            elif isinstance(other, Mod) and other.operand == quotient:
                joined = Index.of(Mod(atom.operand, canonical(atom.divisor * other.divisor)))
            else:
                continue
            rest = Index({a: c for a, c in terms.items() if a is not atom and a is not other}, constant)
            return Index.sum([(rest, 1), (joined, scale)])
    return Index(terms, constant)


Relation: TypeAlias = Literal["<", ">=", "=="]


class Guard(NamedTuple):
    """`index relation bound`. A `tail` guard only masks the overhang of a tile."""

    index: Index  # type: ignore[assignment]
    relation: Relation
    bound: Extent
    tail: bool = False

    def __str__(self) -> str:
        return f"{_text(self.index)}, {self.relation!r}, {_text(self.bound)}, {self.tail}"


Guards: TypeAlias = frozenset[Guard]
ALWAYS: Guards = frozenset()
NEVER: Guards = frozenset([Guard(ZERO, "<", 0)])


@lru_cache(maxsize=1 << 14)
def guard(index: Index, relation: Relation, bound: Extent, tail: bool = False) -> Guards:
    """The condition `index relation bound`, decided here if the ranges of the axes decide it."""
    if relation == "==":
        if index.below(bound) or index.at_least(bound + 1):
            return NEVER
        if index.at_least(bound) and index.below(bound + 1):
            return ALWAYS
    elif index.below(bound):
        return ALWAYS if relation == "<" else NEVER
    elif index.at_least(bound):
        return NEVER if relation == "<" else ALWAYS
    index, bound = Index(index.terms), canonical(bound - index.constant)
    if relation != "==" and isinstance(atom := index.atom, Div):
        return guard(atom.operand, relation, canonical(bound * atom.divisor), tail)
    return frozenset([Guard(index, relation, bound, tail)])


def conjunction(parts: Iterable[Guards]) -> Guards:
    joined = ALWAYS.union(*parts)
    return NEVER if joined >= NEVER else joined


def substitute_guards(guards: Guards, replace: Substitution) -> Guards:
    return guards and conjunction(guard(g.index.substitute(replace), g.relation, g.bound, g.tail) for g in guards)
