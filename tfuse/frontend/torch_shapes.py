"""Adapts torch's symbolic shapes, and turns traced sizes into extents."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, guard_or_false, statically_known_true, sym_eq
from torch.utils._sympy import functions

from tfuse.graph import extents
from tfuse.graph.extents import Extent

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
aten = torch.ops.aten
# Their result is a changed copy of the whole storage of their first operand, unless that is expanded.
KEEP_STORAGE = frozenset(
    op.default
    for op in (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.as_strided_scatter)
)


def hint_of(value: Any) -> Any:
    """A number's value in the traced call, or None if it depends on data."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def as_traced(value: Any) -> Any:
    """A number's expression, before any symbol in it was found to equal something else."""
    return value.node._expr if isinstance(value, SYMBOLIC) else value


def symbols_of(values: Iterable[Any]) -> set[sympy.Symbol]:
    return {symbol for value in values if isinstance(value, SYMBOLIC) for symbol in value.node.expr.free_symbols}


def guards_of(shapes: ShapeEnv, names: Mapping[sympy.Symbol, str]) -> list[sympy.Basic]:
    """What tracing has assumed, in the order that it did."""
    guards = dict.fromkeys(to_sympy(guard.expr, names) for guard in shapes.guards)
    return [guard for guard in guards if guard.free_symbols]


def likely(value: Any) -> Any:
    """The hint, or a guess where there is none."""
    return extents.DEFAULT_HINT if hint_of(value) is None else hint_of(value)


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Of two shapes. Later calls are held to the answer."""
    return len(a) == len(b) and guard_or_false(sym_eq(tuple(a), tuple(b)))


def has_spare_storage(x: Any) -> bool:
    """Whether it is a tensor whose storage holds more than its elements."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return False
    return bool(likely(x.untyped_storage().nbytes()) > likely(x.numel()) * x.element_size())


def is_expanded(tensor: torch.Tensor) -> bool:
    """The one overlap that eager notices. It gives a changed copy of such a tensor fresh, dense memory."""
    if tensor.layout != torch.strided:
        return False
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return any(hint_of(stride) == 0 and likely(size) > 1 for size, stride in dims) and not tensor.is_contiguous()


def may_overlap(tensor: torch.Tensor) -> bool:
    """Whether two of its elements may share memory."""
    if tensor.layout != torch.strided:
        return False
    sizes, reach = [likely(n) for n in tensor.shape], 0
    strides = [stride for stride in map(hint_of, tensor.stride()) if stride is not None]
    if len(strides) < len(sizes) or 0 in sizes:
        return False
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def is_dense_as_traced(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory in some order. Torch's `is_dense` would add guards."""
    if tensor.layout != torch.strided or may_overlap(tensor):
        return False
    span = 1 + sum(likely(stride) * (likely(n) - 1) for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(span == math.prod(map(likely, tensor.shape)))


def lie_apart(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of two dense views of one storage, at all sizes."""
    return any(statically_known_true(x.storage_offset() + x.numel() <= y.storage_offset()) for x, y in ((a, b), (b, a)))


def hints_of(value: Any, names: Mapping[sympy.Symbol, str]) -> dict[sympy.Symbol, int]:
    """The values in the traced call of the symbols in a number. That of a jagged dimension has none."""
    if not isinstance(value, torch.SymInt):
        return {}
    known = value.node.shape_env.backed_var_to_val
    sizes = (s for s in value.node.expr.free_symbols if s.is_integer and isinstance(known.get(s), sympy.Integer))
    return {to_sympy(s, names): int(known[s]) for s in sizes}


def rounded_floats(value: Any) -> list[sympy.Expr]:
    """The parts of a size, or of a tensor's sizes, that round a traced float, as `int(n * scale)` does.

    Of a float that is computed from others, the whole. Backward is given either, but not the floats in it.
    """
    if isinstance(value, torch.SymFloat):
        return [value.node.expr] if value.node.expr.args else []
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    kinds = functions.TruncToInt, functions.FloorToInt, functions.CeilToInt, functions.RoundToInt
    parts = (part for size in sizes if isinstance(size, torch.SymInt) for part in size.node.expr.atoms(*kinds))
    return sorted((part for part in parts if not all(s.is_integer for s in part.free_symbols)), key=str)


def to_extent(value: Any, names: Mapping[sympy.Symbol, str]) -> Any:
    """A traced number as an int, a float, a bool or a sympy expression over our symbols."""
    if not isinstance(value, SYMBOLIC):
        return value
    converted = to_sympy(value.node.expr, names)
    if isinstance(converted, sympy.logic.boolalg.BooleanAtom):
        return bool(converted)
    return float(converted) if isinstance(converted, sympy.Float) else converted


def _modulo(a: Extent, b: Extent) -> Extent:
    return extents.canonical(a - b * extents.floor_divide(a, b))


_OWN_FORMS: list[tuple[Any, Callable[..., Extent]]] = [
    (functions.FloorDiv, extents.floor_divide),
    ((functions.Mod, functions.PythonMod, sympy.Mod), _modulo),
    ((functions.Max, sympy.Max), lambda *args: reduce(extents.maximum, args)),
    ((functions.Min, sympy.Min), lambda *args: reduce(extents.minimum, args)),
    (functions.Identity, lambda arg: arg),
    (sympy.Add, lambda *args: extents.canonical(sympy.Add(*args))),
    (sympy.Mul, lambda *args: extents.canonical(math.prod(args))),
]


def to_sympy(expr: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> Any:
    """Torch's symbols are positive and its functions private. Ours may be zero, and use sympy's functions."""
    if isinstance(expr, sympy.Symbol):
        name = names.get(expr, expr.name)
        if not expr.is_integer:
            return sympy.Symbol(name, real=True)
        return extents.symbol(name) if expr.is_nonnegative else sympy.Symbol(name, integer=True)
    if expr in names:
        return extents.symbol(names[expr]) if expr.is_integer else sympy.Symbol(names[expr], real=True)
    if not expr.args:
        return int(expr) if expr.is_Integer else expr
    args = [to_sympy(arg, names) for arg in expr.args]
    for kinds, form in _OWN_FORMS:
        if isinstance(expr, kinds) and expr.is_integer:
            return form(*args)
    return expr.func(*map(sympy.sympify, args))
