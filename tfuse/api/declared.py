"""Declared inputs: checking calls against them, and finding the relations between their symbols."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from tfuse.api.arguments import Invocation
from tfuse.api.interface import Names
from tfuse.errors import ArgumentError, ShapeError
from tfuse.frontend.capture.torch_capture import Scene, capture, new_history
from tfuse.frontend.capture.torch_failures import worded
from tfuse.frontend.patches.torch_table import meta_as_planned
from tfuse.frontend.torch_shapes import as_traced, guards_of
from tfuse.graph.extents import Extent, as_fraction, canonical, substitute, symbol, symbols_in
from tfuse.triton_gen.host import is_reserved
from tfuse.triton_gen.torch_sympy import python


@dataclass(frozen=True)
class Input:
    """A tensor argument of a fused function. Each extent is an int, or a name that stands for any size."""

    shape: Sequence[int | str]
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list) or not isinstance(self.dtype, torch.dtype):
            raise ArgumentError('an Input takes a tuple of extents and a dtype, as in Input(("m", 128), torch.float32)')
        object.__setattr__(self, "shape", tuple(self.shape))
        for extent in self.shape:
            if not (type(extent) is int and extent >= 0) and not (isinstance(extent, str) and _is_usable(extent)):
                raise ArgumentError(f"{extent!r} is not an extent; give a size, or a plain name such as 'm' or 'batch'")


def _is_usable(name: str) -> bool:
    taken = (
        keyword.iskeyword(name)
        or is_reserved(name)
        or re.fullmatch(r"number(s|_\d+)|outputs|type|repr|abs|bool|float", name)
    )
    return name.isascii() and name.isidentifier() and not taken


class Relation(NamedTuple):
    """The function only works if the symbol `name` equals `extent`."""

    name: str
    extent: Extent
    line: str

    def check(self, found: Mapping[str, tuple[int, str]]) -> None:
        """`found` has each symbol's size in a call, and where it was read."""
        (size, place), extent = found[self.name], self.extent
        wanted = max(substitute(extent, {symbol(n): size for n, (size, _) in found.items()}), 0)
        if size != wanted:
            places = {symbol(n): sympy.Symbol(place) for n, (_, place) in found.items()}
            formula = "" if isinstance(extent, int) else f"{extent.xreplace(places)} = "
            raise ShapeError(f"{place} is {size}, but the function needs {formula}{wanted}\n{self.line}")


class Terms(NamedTuple):
    """All that the sizes of a call must satisfy."""

    inputs: Sequence[Input]
    relations: Sequence[Relation]
    hints: Mapping[str, int]  # sizes at which the function works, for the names that no relation gives

    @property
    def solved(self) -> dict[sympy.Symbol, Extent]:
        return {symbol(relation.name): relation.extent for relation in self.relations}

    def examples(self) -> Iterator[torch.Tensor]:
        hints = {symbol(name): size for name, size in self.hints.items()}
        sizes = hints | {name: substitute(extent, hints) for name, extent in self.solved.items()}
        for given in self.inputs:
            shape = [sizes[symbol(n)] if isinstance(n, str) else n for n in given.shape]
            yield torch.empty(shape, dtype=given.dtype, device="meta")

    def imposed_on(self, fakes: Sequence[torch.Tensor]) -> Names:
        """Comparing symbolic sizes makes guards of the terms, so a call that breaks one finds no trace."""
        sizes: dict[str, Any] = {}
        names: Names = {}
        for fake, given in zip(fakes, self.inputs, strict=True):
            for size, extent in zip(fake.shape, given.shape, strict=True):
                if isinstance(extent, str) and isinstance(size, torch.SymInt):
                    names[as_traced(size)] = extent
                bool(size == (sizes.setdefault(extent, size) if isinstance(extent, str) else extent))
        for name, extent, _ in self.relations:
            bool(sizes[name] == eval(python(extent), {"max": torch.sym_max, "min": torch.sym_min}, sizes))
        return names


class _Works(Exception):
    """Ends a capture that has met no error."""


class Declaration:
    def __init__(self, inputs: Sequence[Input]) -> None:
        if not isinstance(inputs, tuple | list) or not all(isinstance(given, Input) for given in inputs):
            raise ArgumentError("inputs must be a list with one tfuse.Input for each tensor argument")
        self.inputs = tuple(inputs)
        self.names = list(dict.fromkeys(n for given in inputs for n in given.shape if isinstance(n, str)))

    def example(self, fn: Callable[..., Any]) -> Invocation:
        """A call with the declared tensors alone."""
        call = Invocation(fn, tuple(torch.empty(0) for _ in self.inputs), {})
        return call.on(self._solve(call).examples())

    def terms(self, call: Invocation) -> Terms:
        """With the call's other arguments. Raises if the call breaks them."""
        sizes, terms = self.check(call), self._solve(call)
        for relation in terms.relations:
            relation.check(sizes)
        return terms

    def _solve(self, call: Invocation) -> Terms:
        """Trace with unrelated sizes. Where that fails, solve the comparison that failed, and try again."""
        terms = Terms(self.inputs, (), {name: 1024 + 256 * n for n, name in enumerate(self.names)})
        for _ in range(4 * len(self.names)):
            failure = _failure(call.on(terms.examples()), terms)
            if failure is None or (better := self._learn(terms, *failure)) is None:
                break
            terms = better
        return terms

    def _learn(self, terms: Terms, guards: Sequence[sympy.Basic], line: str) -> Terms | None:
        for guard in reversed(guards):
            if not isinstance(guard, sympy.Ne):
                continue
            gap = canonical(substitute(guard.lhs - guard.rhs, terms.solved))
            for name in reversed(self.names):
                for sign in (1, -1):
                    extent = canonical(symbol(name) + sign * gap)
                    if symbol(name) not in symbols_in(extent) and (not isinstance(extent, int) or extent > 1):
                        earlier = [
                            r._replace(extent=substitute(r.extent, {symbol(name): extent})) for r in terms.relations
                        ]
                        return terms._replace(relations=[*earlier, Relation(name, extent, line)])
            for dividend, divisor in map(as_fraction, guard.atoms(sympy.floor)):
                if isinstance(divisor, int) and any(terms.hints[s.name] % divisor for s in symbols_in(dividend)):
                    multiples = {s.name: math.lcm(terms.hints[s.name], divisor) for s in symbols_in(dividend)}
                    return terms._replace(hints={**terms.hints, **multiples})
        return None

    def check(self, call: Invocation) -> dict[str, tuple[int, str]]:
        """Each symbol's size in the call, and where it was read. Raises if the call breaks the declaration."""
        tensors = call.arguments
        if len(tensors) != len(self.inputs):
            raise ArgumentError(f"{len(self.inputs)} inputs are declared, but the call has {len(tensors)} tensors")
        found: dict[str, tuple[int, str]] = {}
        for label, tensor, declared in zip(call.labels, tensors, self.inputs, strict=False):
            if tensor.dtype != declared.dtype:
                raise ArgumentError(f"{label} is {tensor.dtype}, but is declared as {declared.dtype}; convert it first")
            if tensor.dim() != len(declared.shape):
                raise ShapeError(f"{label} has shape {tuple(tensor.shape)}, but is declared as {declared.shape}")
            for dim, (size, extent) in enumerate(zip(tensor.shape, declared.shape, strict=True)):
                place = f"{label}.shape[{dim}]"
                wanted, source = found.setdefault(extent, (size, place)) if isinstance(extent, str) else (extent, "")
                if size != wanted:
                    why = f"{extent} = {source} = {wanted}" if source else wanted
                    raise ShapeError(f"{place} is {size}, but is declared as {why}")
        return found


def _failure(call: Invocation, terms: Terms) -> tuple[list[sympy.Basic], str] | None:
    """If the call's sizes do not fit the function: what tracing compared on the way, and the user's line."""

    def backend(*_: Any) -> Any:
        raise _Works

    names: Names = {}
    scene = Scene(lambda fakes: names.update(terms.imposed_on(fakes)))
    try:
        with meta_as_planned(call.tensors):
            capture(call.scope, scene, backend, new_history(), call.leaves, call.numbers)
    except Exception as error:
        if isinstance(failure := worded(error), ShapeError):
            return guards_of(scene.shapes, names), str(failure).rpartition("\n")[2]
    return None
