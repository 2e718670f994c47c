"""Scalar expressions over axes: what one element of a segment's output is.

Values are interned, so equal expressions are one object and common subexpressions need no pass.

| op        | meaning                                                                        |
|-----------|--------------------------------------------------------------------------------|
| `const`   | `arg`, a number or a sympy expression                                          |
| `index`   | the value of `index`                                                           |
| `test`    | whether `guards` hold                                                          |
| `load`    | buffer `arg` at `index` where `guards` hold, and anything elsewhere            |
| `map`     | pointwise op `arg`                                                             |
| `convert` | the source as `dtype`                                                          |
| `unpack`  | a `Field` of the source, which is a byte, as a float                           |
| `round`   | the source rounded to the narrow float `arg`                                   |
| `factor`  | the source, which tensor cores may round to `arg`, or to TF32 if that is float32 |
| `checked` | the source as a coordinate that passes a `Check`, asserted where `guards` hold |
| `fold`    | the states in `sources`, joined `over` some axes by monoid `arg`               |
| `part`    | component `arg` of a fold or a carry                                           |
| `scan`    | the running join by pointwise op `arg`, `over` one axis or its leaves          |
| `store`   | makes a `Store` once for each point `over`                                     |

Applying a schedule replaces each `fold` with these:

| `reduce`  | a `Join` `over` lanes of a tile                                                |
| `carry`   | a fold `over` loops, of the states in `sources` where `guards` hold            |
| `state`   | a `Component` of a carry's accumulator, inside its loops                       |
| `update`  | sets the accumulator of carry `arg` to `sources`                               |

A product on tensor cores needs these too:

| `load`    | with a source, gives that where `guards` fail, and may keep its buffer's dtype |
| `narrow`  | the source in the tensor cores' `dtype`, as a tile `over` two lanes for a dot  |
| `dot`     | the product of two such `over` one lane, added to any third source             |
| `regroup` | the source with the lanes of `index` in the place of those that it is `over`   |
| `running` | component `arg` of a carry's state so far                                      |

A carry of a dot starts from its third source. If its sources need `running`, they are its next state: a recurrence.
"""

from __future__ import annotations

import atexit
import math
import operator
from collections.abc import Callable, Container, Iterable, Mapping
from functools import lru_cache
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import sympy
import torch

from tfuse.graph.extents import Extent
from tfuse.graph.index import ALWAYS, NEVER, ZERO, Axis, Guards, Index, Loaded, substitute_guards
from tfuse.graph.order import post_order
from tfuse.graph.pointwise import NARROW_FLOATS, OPS, compute_dtype

NO_AXES: frozenset[Axis] = frozenset()
LOOK_BACK = 5  # how many ops deep a value's range or digits are looked for
_BINDING = frozenset(["fold", "reduce", "carry", "dot", "regroup", "part"])  # None varies along what it is over.
_FOLDED: dict[str, Callable[..., Any]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "maximum": max}


class Buffer(NamedTuple):
    """Memory that a kernel addresses: one of its fragment's buffers, or of a fold's partial results."""

    slot: int  # among those of its kind
    dtype: torch.dtype
    span: Extent  # elements from the first to the last
    is_partial: bool = False


class Store(NamedTuple):
    buffer: Buffer
    atomic: str | None  # the pointwise op that joins old and new


class Check(NamedTuple):
    extent: Extent
    wrap: bool  # whether a negative index counts from the end
    complaint: str


class Field(NamedTuple):
    """`((byte >> shift & mask) ^ flip) - zero`, of the byte's bits with no sign."""

    shift: int
    mask: int
    flip: int
    zero: int


class Join(NamedTuple):
    op: str
    is_pairwise: bool = False


class Component(NamedTuple):
    carry: Value
    position: int


Op: TypeAlias = Literal[
    "const", "index", "test", "load", "map", "convert", "round", "checked", "fold", "part", "tuple", "scan", "store",
    "unpack", "factor", "reduce", "carry", "state", "update", "narrow", "dot", "running", "regroup",
]  # fmt: skip
Arg: TypeAlias = (
    "str | float | sympy.Expr | torch.dtype | Buffer | Store | Check | Field | Join | Component | Value | None"
)
Kind = TypeVar("Kind")


class Value:
    __slots__ = ("__weakref__", "arg", "axes", "dtype", "guards", "index", "needs", "op", "over", "sources")
    op: Op
    arg: Arg
    sources: tuple[Value, ...]
    dtype: torch.dtype
    index: Index
    guards: Guards
    over: frozenset[Axis]
    axes: frozenset[Axis]  # those it varies along
    needs: tuple[Value, ...]  # the sources, and the values inside its index and guards

    _interned: ClassVar[WeakValueDictionary[tuple[Any, ...], Value]] = WeakValueDictionary()

    def __new__(
        cls,
        op: Op,
        dtype: torch.dtype,
        arg: Arg = None,
        sources: tuple[Value, ...] = (),
        index: Index = ZERO,
        guards: Guards = ALWAYS,
        over: frozenset[Axis] = NO_AXES,
    ) -> Value:
        key = (op, dtype, arg.hex() if isinstance(arg, float) else arg, sources, index, guards, over)
        self = cls._interned.get(key)
        if self is not None:
            return self
        self = object.__new__(cls)
        self.op, self.dtype, self.arg, self.sources = op, dtype, arg, sources
        self.index, self.guards, self.over, self.needs = index, guards, over, sources
        axes = NO_AXES
        for source in sources:
            axes = source.axes if axes <= source.axes else axes | source.axes
        if index.terms or guards:
            indices = [index, *(g.index for g in (sorted(guards, key=str) if len(guards) > 1 else guards))]
            self.needs += tuple(leaf.value for i in indices for leaf in i.leaves if isinstance(leaf, Loaded))
            axes = axes.union(*(i.axes for i in indices))
        self.axes = axes - over if op in _BINDING else axes | over if over else axes
        return cls._interned.setdefault(key, self)

    def __repr__(self) -> str:
        return f"<{self.op} {self.arg if self.op not in ('state', 'update') else ''}>"

    def arg_as(self, kind: type[Kind]) -> Kind:
        """The argument, where the op is known to have one of this type."""
        assert isinstance(self.arg, kind), f"{self} has no {kind.__name__}"
        return self.arg

    @property
    def name(self) -> str:
        """Of its pointwise op or monoid."""
        return self.arg_as(str)

    @property
    def number(self) -> float:
        assert isinstance(self.arg, int | float), f"{self} is no number"
        return self.arg

    @property
    def buffer(self) -> Buffer:
        return self.arg.buffer if isinstance(self.arg, Store) else self.arg_as(Buffer)

    @property
    def atomic(self) -> str | None:
        return self.arg.atomic if isinstance(self.arg, Store) else None


# Dropping an entry hashes its key, which sympy cannot do for a float once Python is shutting down.
atexit.register(Value._interned.clear)


def const(value: Any, dtype: torch.dtype) -> Value:
    """A number as a tensor of `dtype` holds it, except that narrow floats keep float32's digits."""
    dtype = compute_dtype(dtype)
    if isinstance(value, sympy.Basic):
        return Value("const", dtype, value)
    if dtype == torch.bool:
        value = bool(value)
    elif dtype.is_floating_point:
        value = _rounded(value, dtype)
    else:
        limits = torch.iinfo(dtype)
        value = (int(value) - limits.min) % (1 << limits.bits) + limits.min
    return Value("const", dtype, value)


def _rounded(value: float, dtype: torch.dtype) -> float:
    return _rounded_text(float(value).hex(), dtype)


@lru_cache(maxsize=4096)
def _rounded_text(text: str, dtype: torch.dtype) -> float:
    """Keyed by text, because -0.0 equals 0.0."""
    return float(torch.tensor(float.fromhex(text), dtype=torch.float64, device="cpu").to(dtype))


def is_const(value: Value, number: float) -> bool:
    return value.op == "const" and not isinstance(value.arg, sympy.Basic) and value.arg == number


def _is_number(value: Value) -> bool:
    return value.op == "const" and not isinstance(value.arg, sympy.Basic)


def apply(op: str, *sources: Value) -> Value:
    if op == "where" and _is_number(sources[0]):
        return sources[1] if sources[0].arg else sources[2]
    is_both = op == "where" and sources[0].op == "test" and sources[2].dtype == torch.bool and is_const(sources[2], 0)
    if is_both and (sources[1].op == "test" or is_const(sources[1], 1)):
        return test(sources[0].guards | sources[1].guards)
    if op in _FOLDED and sources[0].op == "const" and all(_is_number(s) and math.isfinite(s.number) for s in sources):
        return const(_FOLDED[op](*(source.arg for source in sources)), sources[0].dtype)
    if op == "mul" and (is_const(sources[0], 1) or is_const(sources[1], 1)):
        return sources[is_const(sources[0], 1)]
    hoisted = op == "div" and sources[1].dtype == torch.float32 and NO_AXES < sources[1].axes < sources[0].axes
    if hoisted and (sources[1].arg == "sqrt" or _least(sources[1], LOOK_BACK) >= torch.finfo(torch.float32).tiny):
        # The GPU multiplies by a reciprocal anyway, after two steps that only a subnormal divisor needs.
        return apply("mul", sources[0], apply("reciprocal", sources[1]))
    return Value("map", torch.bool if OPS[op].predicate else sources[-1].dtype, op, sources)


def convert(value: Value, dtype: torch.dtype) -> Value:
    dtype = compute_dtype(dtype)
    if value.dtype == dtype:
        return value
    if _is_number(value) and (dtype.is_floating_point or not value.dtype.is_floating_point):
        return const(value.arg, dtype)
    return Value("convert", dtype, None, (value,))


def rounded(value: Value, dtype: torch.dtype) -> Value:
    """What a tensor of `dtype` would hold of a value that was computed for it."""
    if dtype not in NARROW_FLOATS or fits(value, dtype):
        return value
    if _is_number(value):
        return const(_rounded(value.number, dtype), dtype)
    return Value("round", value.dtype, dtype, (value,))


def factor(value: Value, dtype: torch.dtype, wide: torch.dtype) -> Value:
    value = convert(value, wide)
    return Value("factor", value.dtype, dtype, (value,))


def fits(value: Value, dtype: torch.dtype, depth: int = LOOK_BACK) -> bool:
    """Whether the value is known to need no rounding."""
    if value.op in ("round", "load"):
        return dtype == (value.arg if value.op == "round" else value.buffer.dtype)
    if value.op in ("convert", "unpack"):
        return value.sources[0].dtype.itemsize == 1 and dtype.itemsize == 2
    picks = value.op == "part" or (value.op in ("map", "fold") and value.arg in ("abs", "neg", "maximum", "minimum"))
    return picks and depth > 0 and all(fits(source, dtype, depth - 1) for source in value.sources)


def _least(value: Value, depth: int) -> float:
    """A number that the value is not below, unless it is NaN."""
    if _is_number(value):
        return float(value.number)
    if value.op != "map" or not depth:
        return -math.inf
    a, b = (_least(source, depth - 1) for source in (value.sources[0], value.sources[-1]))
    if value.arg in ("mul", "div") and _is_number(value.sources[1]) and b > 0:
        return a * b if value.arg == "mul" else a / b
    return {"abs": 0.0, "maximum": max(a, b), "add": a + b, "sqrt": math.sqrt(max(a, 0))}.get(value.name, -math.inf)


def test(guards: Guards) -> Value:
    if guards in (ALWAYS, NEVER):
        return const(guards == ALWAYS, torch.bool)
    return Value("test", torch.bool, guards=guards)


def select(guards: Guards, then: Value, otherwise: Value) -> Value:
    return apply("where", test(guards), then, otherwise)


def load(buffer: Buffer, index: Index, guards: Guards = ALWAYS) -> Value:
    if guards == NEVER:
        return const(0, buffer.dtype)
    return Value("load", compute_dtype(buffer.dtype), buffer, (), index, guards)


def store(
    buffer: Buffer, index: Index, value: Value, over: Iterable[Axis], guards: Guards = ALWAYS, atomic: str | None = None
) -> Value:
    if value.op == "round" and value.arg == buffer.dtype:
        value = value.sources[0]
    return Value("store", buffer.dtype, Store(buffer, atomic), (value,), index, guards, frozenset(over))


def part(whole: Value, position: int, lacking: frozenset[Axis] = NO_AXES) -> Value:
    """It may be `lacking` lanes that other components have."""
    return Value("part", whole.sources[position].dtype, position, (whole,), over=lacking)


def rebuild(
    value: Value,
    new: Callable[[Value], Value],
    axes: Mapping[Axis, Index],
    *,
    guards: Guards = ALWAYS,
    over: frozenset[Axis] | None = None,
) -> Value:
    """The value with `new` of what it needs, `axes` substituted, and `guards` added."""

    def replace(leaf: Axis | Loaded) -> Index | None:
        if isinstance(leaf, Axis):
            return axes.get(leaf)
        return Index.of(Loaded(new(leaf.value), leaf.extent))

    sources = tuple(map(new, value.sources))
    if value.op == "map":
        return apply(value.name, *sources)
    if value.op in ("convert", "round"):
        return (
            convert(sources[0], value.dtype)
            if value.op == "convert"
            else rounded(sources[0], value.arg_as(torch.dtype))
        )
    index, guards = value.index.substitute(replace), guards | substitute_guards(value.guards, replace)
    guards = NEVER if guards >= NEVER else guards
    if value.op == "test":
        return test(guards)
    if value.op == "load" and (not sources or guards == NEVER):
        return load(value.buffer, index, guards)
    return Value(value.op, value.dtype, value.arg, sources, index, guards, value.over if over is None else over)


def in_order(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    return post_order(roots, operator.attrgetter("needs"), known)
