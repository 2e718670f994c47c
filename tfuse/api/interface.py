"""How a trace's graph is joined to the call: what it takes, what it assumes, and what the call returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from tfuse.api.arguments import Invocation
from tfuse.frontend import torch_shapes
from tfuse.frontend.capture.torch_capture import Opaque, Scene, place_of_input
from tfuse.frontend.labels import LABEL
from tfuse.frontend.torch_private import pytree
from tfuse.frontend.torch_shapes import SYMBOLIC, hint_of, to_extent
from tfuse.graph.extents import Extent, Shape, symbols_in
from tfuse.triton_gen.host import bind_symbols
from tfuse.triton_gen.torch_sympy import python

Names = dict[sympy.Symbol, str]  # ours for torch's symbols


class Code(str):
    """Python, where a value would be. It reads the call's `tensors`, the graph's `outputs`, and symbols."""


class Layout(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    shape: Shape
    strides: Shape
    offset: Extent


@dataclass(frozen=True)
class Interface:
    """It holds no tensor of the call. The symbol for its number `n` is `number_n`."""

    layouts: dict[int, Layout]  # of the call's tensors that were read, by position
    constants: dict[int, float]  # likewise, the call's numbers that are no symbols
    guards: list[sympy.Basic]
    inputs: list[Code | None]  # of the graph; None for one that the function captures
    labels: list[str]  # of those, for the user
    result: Any  # with `Code` for what is computed
    names: Names

    def reads(self, tensors: Sequence[str]) -> dict[sympy.Symbol, str]:
        """Python that reads each symbol off the tensors, given their names."""
        named = [(tensors[n], layout) for n, layout in self.layouts.items()]
        known = [(size, f"{name}.size({dim})") for name, own in named for dim, size in enumerate(own.shape)]
        known += [(stride, f"{name}.stride({dim})") for name, own in named for dim, stride in enumerate(own.strides)]
        known += [(own.offset, f"{name}.storage_offset()") for name, own in named]
        return bind_symbols(known, symbols_in([extent for extent, _ in known]))

    def sizes(self, call: Invocation) -> dict[str, int]:
        """The value of each integer symbol in a call."""
        found = {f"number_{n}": value for n, value in enumerate(call.numbers.values()) if type(value) is int}
        reads = self.reads([f"tensors[{n}]" for n in range(len(call.tensors))])
        for symbol, text in reads.items():
            found[symbol.name] = eval(text, {"tensors": call.tensors}, found)
        return found


class Reading:
    """Of the scene of a call that has been captured."""

    def __init__(self, call: Invocation, scene: Scene, declared: Names) -> None:
        self._call, self._scene, values = call, scene, scene.values
        places = {n: scene.place_of(tensor) for n, tensor in enumerate(call.tensors)}
        self._fakes: dict[int, Tensor] = {n: values[place] for n, place in places.items() if place in values}
        self._positions = {places[n]: n for n in reversed(self._fakes)}
        self._numbers = {place: n for n, place in enumerate(call.numbers) if place in values}
        named = [(values[place], f"number_{n}") for place, n in self._numbers.items()]
        for n, fake in self._fakes.items():
            named += [(size, f"size_{n}_{dim}") for dim, size in enumerate(fake.shape)]
            named += [(stride, f"stride_{n}_{dim}") for dim, stride in enumerate(fake.stride())]
        symbols = ((torch_shapes.as_traced(value), name) for value, name in reversed(named))
        self.names: Names = {symbol: name for symbol, name in symbols if isinstance(symbol, sympy.Symbol)} | declared

    def interface(self, module: fx.GraphModule | None) -> Interface:
        """Call once the graph is compiled, which may assume more."""
        nodes = module.graph.find_nodes(op="placeholder") if module else []
        outputs = [node.meta.get("example_value") for node in module.graph.output_node().args[0]] if module else []  # type: ignore[union-attr]
        computed = {id(fake): Code(f"tensors[{n}]") for n, fake in self._fakes.items()}
        computed |= {id(value): Code(f"outputs[{n}]") for n, value in enumerate(outputs)}

        def code(value: Any) -> Any:
            if isinstance(value, Tensor):
                return computed.get(id(value), Opaque(Tensor))
            return computed.get(id(value)) or self._code(value) if isinstance(value, SYMBOLIC) else value

        numbers = enumerate(self._call.numbers.items())
        return Interface(
            {n: self._layout(fake) for n, fake in self._fakes.items()},
            {n: value for n, (place, value) in numbers if place not in self._numbers},
            torch_shapes.guards_of(self._scene.shapes, self.names),
            list(map(self._input, nodes)),
            list(map(self._label, nodes)),
            pytree.tree_map(code, self._scene.result),
            self.names,
        )

    def label_inputs(self, module: fx.GraphModule) -> None:
        """Dynamo knows the arguments only by their positions."""
        for node in module.graph.find_nodes(op="placeholder"):
            if place_of_input(node) in self._positions:
                node.meta[LABEL] = self._label(node)

    def _layout(self, fake: Tensor) -> Layout:
        def extent(size: Any) -> Any:
            return torch_shapes.to_sympy(sympy.sympify(torch_shapes.as_traced(size)), self.names)

        shape, strides = tuple(map(extent, fake.shape)), tuple(map(extent, fake.stride()))
        return Layout(fake.dtype, fake.device, fake.requires_grad, shape, strides, extent(fake.storage_offset()))

    def _code(self, number: Any) -> Code:
        return Code(python(to_extent(number, self.names)))

    def _input(self, node: fx.Node) -> Code | None:
        place, value = place_of_input(node), node.meta["example_value"]
        if place in self._positions:
            return Code(f"tensors[{self._positions[place]}]")
        if isinstance(value, torch.SymInt):
            return self._code(value)
        if place in self._numbers:  # Dynamo passes a float in a tensor.
            return Code(f"torch.tensor(number_{self._numbers[place]}, dtype=torch.float64, device='cpu')")
        return None

    def _label(self, node: fx.Node) -> str:
        place, value = place_of_input(node), node.meta["example_value"]
        if place in self._positions:
            return self._call.labels[self._positions[place]]
        if place in self._numbers:
            return self._call.label(place)
        return f"a tensor of shape {tuple(map(hint_of, value.shape))}" if isinstance(value, Tensor) else "a value"
