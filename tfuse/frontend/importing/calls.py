"""The part of a graph under construction that PyTorch runs: calls, their results, and the symbols that those give."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sympy
import torch

from tfuse.frontend import torch_private
from tfuse.frontend.torch_shapes import hint_of, hints_of, to_extent
from tfuse.graph.extents import Shape, canonical, symbols_in
from tfuse.graph.node import ALLOCATES, Attr, Call, Named, Node, Op, Operand, Origin, Result

Kind = Literal["library", "fallback", "no_op"]


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor of the ATen graph. A view has the `base` whose memory it would share in eager."""

    node: Node
    fake: torch.Tensor
    base: Traced | None = None


def _expression(node: Node) -> Hashable:
    call = node.args[0] if node.op == "result" else node
    if call is node or call.attr_as(Call).kind != "no_op" or not call.args:
        return node
    return (
        call.attr_as(Call).target,
        repr(call.attr_as(Call).arguments),
        node.attr_as(Result).path,
        *map(_expression, call.args),
    )


class Calls:
    def __init__(self, names: Mapping[sympy.Symbol, str]) -> None:
        self.names = names
        self.effects: list[Node] = []
        self.defined: dict[sympy.Symbol, Node] = {}
        self.hints: dict[sympy.Symbol, int] = {}
        self.known: set[sympy.Symbol] = set()
        self.uninitialized: set[Node] = set()
        self.origin = Origin()
        self._items: dict[Hashable, sympy.Symbol] = {}

    def number(self, value: Any) -> Any:
        self.hints |= hints_of(value, self.names)
        return to_extent(value, self.names)

    def shape(self, sizes: Sequence[Any]) -> Shape:
        """A size that was 1 may have been broadcast, and only the constant 1 broadcasts here. `==` adds the guard."""
        return tuple(1 if hint_of(size) == 1 and size == 1 else self.number(size) for size in sizes)

    def unknown(self, value: Any) -> set[sympy.Symbol]:
        return symbols_in(self.number(value)) - self.known

    def described(self, op: Op, args: Sequence[Node], attr: Attr, fake: torch.Tensor) -> Node:
        strides = tuple(map(self.number, fake.stride())) if fake.layout == torch.strided else None
        return Node(op, tuple(args), attr, self.shape(fake.shape), fake.dtype, fake.device, self.origin, strides)

    def call_node(self, op: Any, args: Any, kwargs: Any, kind: Kind, reason: str, **traits: Any) -> Node:
        """`traits` are further fields of the `Call`."""
        tensors: list[Node] = []

        def argument(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return (list if isinstance(value, list) else tuple)(map(argument, value))
            if isinstance(value, dict):
                return Named(tuple((name, argument(item)) for name, item in value.items()))
            if not isinstance(value, Traced):
                return self.number(value)
            tensors.append((value.base or value).node)
            if value.base is None:
                return Operand(len(tensors) - 1)
            offset = canonical(self.number(value.fake.storage_offset()) - self.number(value.base.fake.storage_offset()))
            return Operand(
                len(tensors) - 1, (self.shape(value.fake.shape), tuple(map(self.number, value.fake.stride())), offset)
            )

        call = Call(op, argument(tuple(args)), argument(dict(kwargs)).items, kind, reason, **traits)
        if torch_private.is_mutable(op) and tensors and tensors[0].op == "input":
            call = call._replace(mutates=(0,))
        device = tensors[0].device if tensors else torch.device("cpu")
        return Node("call", tuple(tensors), call, (), torch.bool, device, self.origin)

    def call(self, op: Any, args: Any, kwargs: Any, fake: Any, kind: Kind, reason: str, **traits: Any) -> Any:
        call = self.call_node(op, args, kwargs, kind, reason, **traits)
        if kind != "no_op" or fake is None:
            self.effects.append(call)
        return args[0] if op is torch.ops.aten.copy_.default else self.results(call, fake, ())

    def item(self, scalar: Traced) -> sympy.Symbol:
        """The symbol for what a 0-d CPU tensor holds. Equal expressions share one, and so are evaluated once."""
        key, dtype = _expression(scalar.node), scalar.fake.dtype
        if key not in self._items:
            kind = {"real": True} if dtype.is_floating_point else {"integer": True}
            symbol = self._items[key] = sympy.Symbol(f"item_{len(self.defined)}", **kind)
            read = torch.ops.aten._local_scalar_dense.default
            call = self.call_node(read, (scalar,), {}, "no_op", "it reads a CPU scalar")
            how = Result((), ((symbol, "{}" if dtype.is_floating_point else "int({})"),), is_tensor=False)
            self.defined[symbol] = Node("result", (call,), how, (), dtype, scalar.fake.device, self.origin)
        return self._items[key]

    def own(self, tensor: Traced) -> Traced:
        """A copy that a call may overwrite. `in_place.py` spares it where the original will do."""
        fake = tensor.fake
        if (tensor.base or tensor).node in self.uninitialized:
            like = {"dtype": fake.dtype, "device": fake.device}
            arguments = list(fake.shape), list(fake.stride())
            new: Traced = self.call(torch.ops.aten.empty_strided.default, arguments, like, fake, "no_op", ALLOCATES)
            return new
        return Traced(self.described("map", (tensor.node,), "copy", fake), fake)

    def overwriting(self, call: Node, owned: Sequence[Traced], fakes: Sequence[Any]) -> tuple[Node, list[Traced]]:
        """The call, made to overwrite copies from `own`, and what it leaves in each."""
        nodes = [tensor.node for tensor in owned]
        call = replace(
            call, attr=call.attr_as(Call)._replace(mutates=tuple(n for n, a in enumerate(call.args) if a in nodes))
        )
        self.effects.append(call)
        hows = (Result((), updates=call.args.index(node)) for node in nodes)
        made = (self.described("result", (call,), how, tensor.fake) for how, tensor in zip(hows, owned, strict=True))
        return call, list(map(Traced, made, fakes))

    def results(self, call: Node, fake: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(fake, list | tuple):
            return [self.results(call, item, (*path, n)) for n, item in enumerate(fake)]
        if isinstance(fake, dict):
            return {name: self.results(call, item, (*path, repr(name))) for name, item in fake.items()}
        is_tensor = isinstance(fake, torch.Tensor)
        numbers = [(fake, "int({})" if isinstance(fake, torch.SymBool) else "{}")]
        if is_tensor:
            numbers = [(size, f"{{}}.size({dim})") for dim, size in enumerate(fake.shape)]
            if fake.layout == torch.strided:
                numbers += [(stride, f"{{}}.stride({dim})") for dim, stride in enumerate(fake.stride())]
                numbers.append((fake.storage_offset(), "{}.storage_offset()"))
        defines = []
        for number, template in numbers:
            if len(new := self.unknown(number)) == 1 and (not is_tensor or self.number(number) in new):
                self.known |= new
                defines.append((new.pop(), template))
        how = Result(path, tuple(defines), is_tensor)
        node = (
            self.described("result", (call,), how, fake)
            if is_tensor
            else Node("result", (call,), how, (), call.dtype, call.device, call.origin)
        )
        self.defined |= {symbol: node for symbol, _ in defines}
        return Traced(node, fake) if is_tensor else fake
