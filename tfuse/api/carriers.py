"""Which tensors an exported op returns, and how a plan's outputs are taken from those.

A custom op's outputs share no memory with its inputs or with each other. So the op returns one carrier for each
memory, and the caller takes the views of it again, by the ATen ops that took them.

    y = x.exp()
    return y[1:], y.t(), x[0]      ->      outputs[0][1:], outputs[0].t(), tensors[0][0]
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from tfuse.api.interface import Names
from tfuse.errors import ExportError
from tfuse.frontend import ops
from tfuse.frontend.torch_private import pytree
from tfuse.frontend.torch_shapes import to_extent
from tfuse.graph.extents import Shape, dense_strides, hint, symbols_in
from tfuse.graph.node import Graph, Node
from tfuse.triton_gen.launcher import as_tuple
from tfuse.triton_gen.torch_sympy import python

aten = torch.ops.aten


class Place(NamedTuple):
    """Where a tensor is: among the graph's inputs or among the carriers."""

    is_input: bool
    position: int
    template: str = "{}"  # Python that takes it from that one
    symbols: frozenset[sympy.Symbol] = frozenset()  # in the template


class Carrier(NamedTuple):
    node: Node
    is_shared: bool  # whether the op has to copy it

    @property
    def strides(self) -> Shape:
        """A copy has no gaps."""
        shape, strides = self.node.shape, self.node.layout
        order = sorted(range(len(shape)), key=lambda dim: -hint(strides[dim]))
        return dense_strides(shape, order) if self.is_shared else strides

    def returned(self, value: str) -> str:
        """Kernels write the traced layout, but PyTorch's own ops need not."""
        if not self.is_shared and self.node.op != "result":
            return value
        return f"_as_promised({value}, {as_tuple(map(python, self.strides))}{', is_shared=True' * self.is_shared})"

    def blank(self, device: str) -> str:
        shape, strides = (as_tuple(map(python, extents)) for extents in (self.node.shape, self.strides))
        return f"torch.empty_strided({shape}, {strides}, dtype={self.node.buffer_dtype}, device={device})"


def carriers_of(nodes: Sequence[Node]) -> list[Carrier]:
    """Of those that share a memory, its owner or else the first keeps it."""
    keepers = {node.storage: n for n, node in reversed(list(enumerate(nodes)))}
    keepers |= {node: n for n, node in enumerate(nodes) if node.storage is node}
    return [Carrier(node, node.storage.op == "input" or keepers[node.storage] != n) for n, node in enumerate(nodes)]


class Outputs:
    """The `carriers` of a forward graph's tensors, and the `places` of those by their positions."""

    def __init__(
        self, graph: Graph, traced: fx.Graph, names: Names, results: range, differentiated: Sequence[int]
    ) -> None:
        """`graph` was imported from `traced`."""
        self._graph, self._names = graph, names
        sources = pytree.tree_leaves(traced.output_node().args[0])
        self._chains = {n: _chain(sources[n]) for n, own in enumerate(graph.outputs) if isinstance(own, Node)}
        self._inputs = {node: n for n, node in enumerate(traced.find_nodes(op="placeholder"))}
        for copy in traced.find_nodes(op="call_function", target=aten.copy_.default):
            if (written := copy.args[0]) in self._inputs:
                self._inputs |= dict.fromkeys([copy, copy.all_input_nodes[-1]], self._inputs[written])
        # Autograd has to meet these as the op's own outputs.
        self._nodes: list[Node] = [graph.outputs[n] for n in differentiated]
        self._carried = {sources[n]: position for position, n in enumerate(differentiated)}
        self.places = {n: Place(False, position) for position, n in enumerate(differentiated)}
        for n in self._chains:
            self.places[n] = self.places.get(n) or self._place(n)
        self.carriers = carriers_of(self._nodes)
        self._require_aliases([n for n in results if n in self.places], differentiated)

    def _place(self, n: int) -> Place:
        chain, node = self._chains[n], self._graph.outputs[n]
        for depth, source in enumerate(chain):
            if source in self._inputs and node.storage is self._graph.inputs[self._inputs[source]]:
                return self._viewed(True, self._inputs[source], chain[:depth])
            if source in self._carried and (source is chain[-1] or not _sees_storage(chain[:depth])):
                return self._viewed(False, self._carried[source], chain[:depth])
        is_shared = any(own[-1] is chain[-1] and own[0] is not chain[0] for own in self._chains.values())
        if is_shared and node.storage.op != "input" and self._is_alike(node.storage, chain[-1]):
            node = node.storage
        else:
            chain = chain[:1]
        self._carried[chain[-1]] = len(self._nodes)
        self._nodes.append(node)
        return self._viewed(False, len(self._nodes) - 1, chain[:-1])

    def _is_alike(self, node: Node, source: fx.Node) -> bool:
        fake = source.meta["val"]
        shape, strides = (tuple(to_extent(n, self._names) for n in own) for own in (fake.shape, fake.stride()))
        return (node.shape, node.layout, node.buffer_dtype) == (shape, strides, fake.dtype)

    def _viewed(self, is_input: bool, position: int, views: Sequence[fx.Node]) -> Place:
        symbols: set[sympy.Symbol] = set()

        def spelled(value: Any) -> str:
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(spelled, value))}]"
            if not isinstance(value, fx.Node):
                return repr(value)
            symbols.update(symbols_in(extent := to_extent(value.meta["val"], self._names)))
            return python(extent)

        text = "{}"
        for view in reversed(views):
            rest = [*map(spelled, view.args[1:]), *(f"{name}={spelled(own)}" for name, own in view.kwargs.items())]
            op = aten.view.default if view.target is aten._unsafe_view.default else view.target
            text = f"{text}[{rest[0]}]" if op is operator.getitem else f"torch.ops.{op}({', '.join([text, *rest])})"
        return Place(is_input, position, text, frozenset(symbols))

    def _require_aliases(self, results: Sequence[int], differentiated: Sequence[int]) -> None:
        """Differentiable results that share memory are pieces of a split. Nothing may update those, so copies serve."""
        for n in (n for n in results if n not in differentiated):
            root, place = self._chains[n][-1], self.places[n]
            is_parted = any(self._chains[m][-1] is root and self.places[m][:2] != place[:2] for m in results)
            if not place.is_input and (is_parted or root.op == "placeholder"):
                raise ExportError(
                    "a result shares memory with another tensor in a way that an op cannot return; return a clone"
                )


def _chain(output: fx.Node) -> list[fx.Node]:
    """From a view back to the tensor that owns its memory."""
    chain = [output]
    while _is_view(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.all_input_nodes[0])
    return node.op == "call_function" and node.target is not aten.lift_fresh.default and ops.is_alias(node.target)


def _sees_storage(views: Iterable[fx.Node]) -> bool:
    return any(view.target is aten.as_strided.default for view in views)
