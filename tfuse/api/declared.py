"""Declared inputs: checking calls against them, and finding the relations between their symbols."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from tfuse.api.arguments import Call
from tfuse.api.numbers import Tape
from tfuse.api.signature import planned_device
from tfuse.api.tracer import Trace, trace
from tfuse.errors import ArgumentError, ShapeError
from tfuse.frontend.options import Options
from tfuse.frontend.torch_shapes import Shapes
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
        keyword.iskeyword(name) or is_reserved(name) or re.fullmatch(r"number(s|_\d+)|type|repr|abs|bool|float", name)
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


class Declaration:
    def __init__(self, inputs: Sequence[Input]) -> None:
        if not isinstance(inputs, tuple | list) or not all(isinstance(given, Input) for given in inputs):
            raise ArgumentError("inputs must be a list with one tfuse.Input for each tensor argument")
        self.inputs = tuple(inputs)
        self.names = list(dict.fromkeys(n for given in inputs for n in given.shape if isinstance(n, str)))
        self.relations: list[Relation] = []
        self._latest: tuple[Hashable, Trace] | None = None

    def examples(self) -> list[torch.Tensor]:
        shapes = ([n if isinstance(n, int) else 2 for n in given.shape] for given in self.inputs)
        return [torch.empty(shape, dtype=i.dtype, device="meta") for shape, i in zip(shapes, self.inputs, strict=True)]

    def trace(self, call: Call, options: Options) -> tuple[Trace, list[Relation]]:
        """The trace for the declared sizes, and the relations between them, with the call's other arguments."""
        key = call.structure, repr(call.numbers)
        if self._latest is None or self._latest[0] != key:
            self._latest, self.relations = None, []
            self._latest = key, self._solve(call, options)
        return self._latest[1], self.relations

    def _solve(self, call: Call, options: Options) -> Trace:
        """Trace with unrelated sizes. Where that fails, solve the comparison that failed, and try again."""
        hints = {name: 1024 + 256 * n for n, name in enumerate(self.names)}
        for _ in range(4 * len(self.names)):
            shapes = Shapes()
            try:
                return self._attempt(call, options, shapes, hints)
            except ShapeError as error:
                if not self._learn(shapes, hints, str(error).rpartition("\n")[2]):
                    raise
        return self._attempt(call, options, Shapes(), hints)

    def _attempt(self, call: Call, options: Options, shapes: Shapes, hints: dict[str, int]) -> Trace:
        solved = {relation.name: relation.extent for relation in self.relations}
        sizes: dict[str, Any] = {name: shapes.size(name, hints[name]) for name in self.names if name not in solved}
        sizes |= {
            name: eval(python(extent), {"max": torch.sym_max, "min": torch.sym_min}, sizes)
            for name, extent in solved.items()
        }
        with shapes.mode:
            device = planned_device(torch.device("meta"))
            fakes = [torch.empty([sizes.get(n, n) for n in i.shape], dtype=i.dtype, device=device) for i in self.inputs]
        tape = Tape(call.numbers)
        tape.pin_all()
        tape.begin(shapes)
        return trace(call, fakes, tape, options, None)

    def _learn(self, shapes: Shapes, hints: dict[str, int], line: str) -> bool:
        for guard in reversed(shapes.guards):
            if not isinstance(guard, sympy.Ne):
                continue
            gap = canonical(guard.lhs - guard.rhs)
            for name in reversed(self.names):
                for sign in (1, -1):
                    extent = canonical(symbol(name) + sign * gap)
                    if symbol(name) not in symbols_in(extent) and (not isinstance(extent, int) or extent > 1):
                        known = {symbol(name): extent}
                        self.relations = [r._replace(extent=substitute(r.extent, known)) for r in self.relations]
                        self.relations.append(Relation(name, extent, line))
                        return True
            for dividend, divisor in map(as_fraction, guard.atoms(sympy.floor)):
                if isinstance(divisor, int) and any(hints[s.name] % divisor for s in symbols_in(dividend)):
                    hints |= {s.name: math.lcm(hints[s.name], divisor) for s in symbols_in(dividend)}
                    return True
        return False

    def check(self, call: Call) -> dict[str, tuple[int, str]]:
        """Each symbol's size in the call, and where it was read. Raises if the call breaks the declaration."""
        tensors = call.tensors[: call.argument_count]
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
