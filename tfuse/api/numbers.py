"""The ints and floats among a fused function's arguments, which may change with no new trace.

The function is traced with stand-ins for them. What it does to those in Python goes on a tape, as Python that each
call runs again. A number that reaches arithmetic on tensors is an operand of the kernels, and any other use pins it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from tfuse.frontend.torch_private import pytree
from tfuse.frontend.torch_shapes import SYMBOLIC, Shapes, hint_of
from tfuse.graph.extents import symbols_in
from tfuse.triton_gen.torch_sympy import python

_OPERATORS = "add sub mul truediv floordiv mod pow eq ne lt le gt ge"
_SIGNS = dict(zip(_OPERATORS.split(), "+ - * / // % ** == != < <= > >=".split(), strict=True))  # noqa: SIM905
# Functions whose numbers are only values, and never a size or a dimension.
# An exponent is left out, since a square is far cheaper than a power.
ARITHMETIC = frozenset(
    f"""{_OPERATORS} div multiply divide subtract true_divide floor_divide remainder fmod clamp clip clamp_min clamp_max
    where masked_fill fill full_like lerp addcmul addcdiv""".split()
) - {"pow"}


def literal(value: Any) -> str:
    return f"float({str(value)!r})" if isinstance(value, float) and not math.isfinite(value) else repr(value)


class Tape:
    """`steps` computes from the arguments, which are `number_0` and on. A step with no name must be true."""

    def __init__(self, values: Sequence[float], loose: bool = False) -> None:
        """If `loose`, an exponent is an operand too, and so is an int from 2 in a shape or a slice."""
        self.loose = loose
        self.steps: dict[str, Number | None] = {}
        self.given = [_KINDS[type(value)](self, f"number_{n}", value) for n, value in enumerate(values)]
        self.operands: dict[str, Number] = {}
        self.pinned: set[str] = set()
        self.sizes: set[sympy.Symbol] = set()  # that the steps read
        self.begin(Shapes())

    def begin(self, shapes: Shapes) -> None:
        """Start an attempt at tracing. It must be made again if it turns out `stale`."""
        self.shapes, self.stale, self.closed = shapes, False, False
        self.symbols: dict[str, Any] = {}

    def close(self) -> list[Any]:
        """The operands, as inputs of the graph."""
        self.operands = {name: number for name, number in self.operands.items() if name not in self.pinned}
        self.symbols = {name: self.operand(number) for name, number in self.operands.items()}
        self.closed = True
        return list(self.symbols.values())

    def arguments(self) -> list[Any]:
        return [number.value if number.name in self.pinned else number for number in self.given]

    def source(self, requiring: Callable[[str], str]) -> list[str]:
        """`requiring` gives the statement that gives up unless a condition holds."""
        return [requiring(text) if made is None else f"{made.name} = {text}" for text, made in self.steps.items()]

    def compute(self, text: str, value: Any, *sources: Any) -> Any:
        if type(value) not in _KINDS:
            self.steps[
                text if value is True else f"not {text}" if value is False else f"repr({text}) == {repr(value)!r}"
            ] = None
            return value
        made = _KINDS[type(value)](self, f"number_{len(self.given) + len(self.steps)}", value)
        numbers = [source for source in sources if isinstance(source, Number)]
        made.origins = {name: given for number in numbers for name, given in number.origins.items()}
        made.is_sized = any(isinstance(source, SYMBOLIC) for source in sources) or any(n.is_sized for n in numbers)
        return self.steps.setdefault(text, made)

    def read(self, value: Any) -> tuple[str, Any] | None:
        """The Python for an operand of a step, and its value in this call."""
        if isinstance(value, Number):
            return value.name, value.value
        if isinstance(value, SYMBOLIC) and hint_of(value) is not None:
            self.sizes |= symbols_in(expression := self.shapes.expression(value))
            return f"({python(expression)})", hint_of(value)
        if type(value) in (bool, int, float):
            return f"({literal(value)})" if literal(value).startswith("-") else literal(value), value
        return None

    def pin(self, number: Number) -> Any:
        """The value, which the trace then assumes. A repr tells 0.0 from -0.0, and matches NaN."""
        if number.is_sized:  # Its value would pin the sizes too, which stay symbolic if only the arguments are pinned.
            self.stale = True
            for origin in number.origins.values():
                self.pin(origin)
            self.operands.pop(number.name, None)
            return number.value
        self.steps[f"repr({number.name}) == {repr(number.value)!r}"] = None
        self.pinned.add(number.name)
        self.stale |= number.name in self.symbols and self.operands.pop(number.name, None) is not None
        return number.value

    def pin_all(self) -> bool:
        """Whether any argument was not pinned yet."""
        loose = [number for number in self.given if number.name not in self.pinned]
        self.stale |= bool(loose or self.operands)
        self.operands.clear()
        return bool([self.pin(number) for number in loose])

    def pin_guarded(self, guards: Iterable[sympy.Basic]) -> None:
        """PyTorch has looked at these operands, and a constant makes a better kernel than a guarded symbol."""
        for symbol in symbols_in(list(guards)):
            number = self.operands.get(symbol.name)
            if number is not None and not self._is_size(number):
                self.pin(number)

    def _is_size(self, number: Number) -> bool:
        return self.loose and type(number.value) is int and 2 <= number.value < 2**31

    def operand(self, number: Number) -> Any:
        name, value = number.name, number.value
        if name in self.pinned or (type(value) is int and abs(value) >= 2**63):
            return self.pin(number)
        if name not in self.symbols:
            self.operands[name] = number
            if self.closed:  # Only backward uses it.
                self.stale = True
                return value
            self.steps[f"type({name}) is {type(value).__name__}"] = None
            if type(value) is int:
                self.steps[f"2 <= {name} < 2**31" if self._is_size(number) else f"abs({name}) < 2**63"] = None
            self.symbols[name] = (self.shapes.size if self._is_size(number) else self.shapes.number)(name, value)
        return self.symbols[name]

    def resolved(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The arguments of a function of torch, with a symbol or the value in the place of each stand-in."""
        name = getattr(func, "__name__", "").strip("_").removeprefix("foreach_")
        computes = name in ARITHMETIC or (name[:1] in ("r", "i") and name[1:] in ARITHMETIC)

        if self.loose and name in ("pow", "ipow", "lerp") and isinstance(args[-1], Number) and _is_float_array(args[0]):
            # PyTorch looks at such a number, but not at a 0-d tensor.
            dtype = torch.promote_types(args[0].dtype, torch.float32)
            args = *args[:-1], torch.full((), self.operand(args[-1]), dtype=dtype, device=args[0].device)

        def resolve(value: Any) -> Any:
            if isinstance(value, slice):
                return slice(*map(resolve, (value.start, value.stop, value.step)))
            if isinstance(value, Number):
                return self.operand(value) if computes or self._is_size(value) else self.pin(value)
            return value

        return pytree.tree_map(resolve, (args, kwargs))


def _is_float_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 0


class Number:
    """Passes for the int or the float that it stands for."""

    def __init__(self, tape: Tape, name: str, value: Any) -> None:
        self.tape, self.name, self.value = tape, name, value
        self.origins, self.is_sized = {name: self}, False  # the arguments that it comes from, and whether sizes too

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)
        return getattr(self.tape.pin(self), name)

    def __bool__(self) -> bool:
        return bool(self.tape.compute(f"bool({self.name})", bool(self.value)))

    def __neg__(self) -> Any:
        return self.tape.compute(f"-{self.name}", -self.value, self)

    def __abs__(self) -> Any:
        return self.tape.compute(f"abs({self.name})", abs(self.value), self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For a custom backward, which no mode watches."""
        tape = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Number)).tape
        args, kwargs = tape.resolved(func, args, kwargs or {})
        return func(*args, **kwargs)


def _binary(name: str, reflected: bool) -> Callable[[Number, Any], Any]:
    function, order = getattr(operator, name), -1 if reflected else 1

    def method(self: Number, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        if known := self.tape.read(other):
            texts, values = (self.name, known[0])[::order], (self.value, known[1])[::order]
            return self.tape.compute(f" {_SIGNS[name]} ".join(texts), function(*values), self, other)
        is_unequal = name in ("eq", "ne") and isinstance(other, str | None)
        return function(*(self.value if is_unequal else self.tape.pin(self), other)[::order])

    return method


def _pinning(name: str) -> Callable[..., Any]:
    def method(self: Number, *args: Any) -> Any:
        values = (x.tape.pin(x) if isinstance(x, Number) else x for x in args)
        return getattr(self.tape.pin(self), name)(*values)

    return method


for _name in _SIGNS:
    setattr(Number, f"__{_name}__", _binary(_name, reflected=False))
    if hasattr(int, f"__r{_name}__"):
        setattr(Number, f"__r{_name}__", _binary(_name, reflected=True))
_PINNING = """int float index hash repr str format round trunc floor ceil pos invert divmod rdivmod reduce_ex
and rand or ror xor rxor lshift rlshift rshift rrshift"""
_KINDS: dict[type, type[Number]] = {
    kind: type(
        f"Traced{kind.__name__.title()}",
        (Number,),
        {name: _pinning(name) for name in map("__{}__".format, _PINNING.split()) if hasattr(kind, name)},
    )
    for kind in (int, float)
}
