"""Cuts a backward graph down to the gradients that arrive.

Eager never runs the backward of a result that nobody uses. Zeros in the place of its gradient would cost work, give
zeros where eager gives None, and turn into NaN where a derivative is infinite.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

from torch import fx

from tfuse.frontend.torch_shapes import SYMBOLIC
from tfuse.frontend.torch_tracing import CUSTOM_BACKWARD
from tfuse.graph.extents import dense_strides
from tfuse.graph.node import Call, Graph, Node, Serial

Gradients = int  # a set of the gradients that backward takes, with a bit for each

# A transformer layer's backward has about 300. A smaller graph may end inside a layer, where all its results live on.
NODES_OF_A_MODEL = 500


class Case(NamedTuple):
    """What one run of backward is given, and what it must give."""

    arriving: Gradients
    staged: bool = False  # whether a result's gradient already has the shares of the results computed from it
    shares: tuple[int, ...] = ()  # if any, it gives its shares of these results' gradients, and nothing else
    zeros: bool = False  # whether it gives zeros, and not None, where no gradient reaches
    hooked: bool = False  # whether a hook has been given the saved tensors, and so may still hold them


class Flow:
    """Which of a backward graph's nodes each gradient reaches."""

    def __init__(
        self, graph: Graph, aten: fx.Graph, given: list[fx.Node], totals: Mapping[fx.Node, int], hidden: Sequence[int]
    ) -> None:
        """`graph` was imported from `aten`, which takes the `given` gradients. The `hidden` ones never arrive.

        Each of the `totals` adds, to one of those, what reaches the same result from inside the graph.
        """
        self._nodes, self.graph = graph.nodes, graph  # Pickling them in order spares recursion.
        positions = {node: n for n, node in enumerate(aten.find_nodes(op="placeholder"))}
        self.inputs = [positions[node] for node in given]
        self._totals = {node.meta.get("tfuse_serial"): n for node, n in totals.items()}
        self._sources = [_sources(aten, given, {}), _sources(aten, given, totals)]
        reached = {self._totals[node.serial]: node for node in graph.nodes if node.serial in self._totals}
        staged = self._reach(True)
        shares = {n: _union(staged[arg] for arg in total.args) & ~(1 << n) for n, total in reached.items()}
        # For each result that is computed from others, those others.
        self.feeders = {n: own for n in range(len(given)) if (own := tuple(m for m in shares if shares[m] >> n & 1))}
        self.everything = Case(_union(1 << n for n in range(len(given)) if n not in hidden))

    @property
    def likely(self) -> Case:
        """Beside a scalar, which is likely a loss, the other results are seldom differentiated.

        Nor are the hidden states, keys and values that a whole model returns beside what it computes from them.
        """
        shown = self.everything.arriving
        scalars = _union(1 << n for n, at in enumerate(self.inputs) if getattr(self.graph.inputs[at], "shape", 0) == ())
        inner = _union(1 << m for n, own in self.feeders.items() if shown >> n & 1 for m in own)
        return Case(scalars & shown or (len(self.graph.nodes) > NODES_OF_A_MODEL and shown & ~inner) or shown)

    @cached_property
    def reaching(self) -> list[Gradients]:
        """For each output."""
        reach = self._reach(False)
        return [reach[output] if isinstance(output, Node) else 0 for output in self.graph.outputs]

    def _reach(self, staged: bool) -> dict[Node, Gradients]:
        reach: dict[Node, Gradients] = {}
        for node in self.graph.nodes:
            reach[node] = self._sources[staged].get(node.serial) or _union(reach[arg] for arg in node.args)
        return reach

    def _absent(self, case: Case) -> set[Node]:
        return {node for node, own in self._reach(case.staged).items() if own and not own & case.arriving}

    def unreached(self, case: Case) -> list[int]:
        """The positions of the outputs that no gradient reaches."""
        absent = self._absent(case)
        return [n for n, output in enumerate(self.graph.outputs) if isinstance(output, Node) and output in absent]

    def pruned(self, case: Case) -> Graph:
        graph, absent = self.graph, self._absent(case)
        if not (absent or case.staged):
            return graph
        new: dict[Node, Node] = {}
        shares: dict[int, Node] = {}
        for node in graph.nodes:
            args = tuple(new[arg] for arg in node.args)
            terms = [new[arg] for arg in node.args if arg not in absent]
            if node.op == "map" and node.attr == "add" and len(terms) == 1:
                new[node] = _in_place_of(node, terms[0])
            else:
                new[node] = node if args == node.args else replace(node, args=args)
            if case.staged and (result := self._totals.get(node.serial)) is not None:
                shares[result], new[node] = new[node], _in_place_of(node, graph.inputs[self.inputs[result]])
            if node in absent:
                new[node] = _zeros_like(node)

        def output(value: Any) -> Any:
            return value if not isinstance(value, Node) else new[value] if case.zeros or value not in absent else None

        missing = {at for n, at in enumerate(self.inputs) if not case.arriving >> n & 1}
        inputs = [None if at in missing else given for at, given in enumerate(graph.inputs)]
        outputs = [shares[n] for n in case.shares] or list(map(output, graph.outputs))
        effects = [new[node] for node in graph.effects if not (case.shares or node in absent or _is_pure(node))]
        defined = {symbol: new[node] for symbol, node in graph.defined.items() if node not in absent}
        return Graph(inputs, outputs, effects, defined, graph.hints, graph.inputs_may_move)


def _union(sets: Any) -> Gradients:
    return reduce(operator.or_, sets, 0)


def _sources(aten: fx.Graph, given: list[fx.Node], totals: Mapping[fx.Node, int]) -> dict[Serial, Gradients]:
    """By serial. The ATen graph still shows what a `zeros_like` was made for."""
    starts = {node: n for n, node in enumerate(given)} | dict(totals)
    custom: defaultdict[int | None, Gradients] = defaultdict(int)  # what reaches any node of each custom backward
    while True:
        reach: dict[fx.Node, Gradients] = {}
        known = dict(custom)
        for node in aten.nodes:
            is_number, within = isinstance(node.meta.get("val"), SYMBOLIC), node.meta.get(CUSTOM_BACKWARD)
            operands = () if is_number else node.all_input_nodes
            reach[node] = 1 << starts[node] if node in starts else _union(reach[operand] for operand in operands)
            if within is not None and not is_number and node.op != "placeholder":
                reach[node] = custom[within] = custom[within] | reach[node]
        if custom == known:
            return {node.meta.get("tfuse_serial", -1): own for node, own in reversed(reach.items())}


def _in_place_of(node: Node, value: Any) -> Node:
    is_alike = (value.shape, value.strides, value.dtype) == (node.shape, node.strides, node.dtype)
    return value if is_alike else replace(node, op="map", attr="copy", args=(value,))


def _zeros_like(node: Node) -> Node:
    zero = Node("constant", (), 0, (), node.dtype, node.device, node.origin, serial=node.serial)
    is_expanded = node.strides is not None and 0 in node.strides  # Many lanes would store each element.
    strides = dense_strides(node.shape) if is_expanded else node.strides
    return replace(node, op="map", attr="copy", args=(zero,), strides=strides)


def _is_pure(node: Node) -> bool:
    """Whether it is a call that need only run if its results are read."""
    return (
        node.op == "call"
        and node.attr_as(Call).kind == "library"
        and not (node.attr_as(Call).mutates or node.attr_as(Call).transfer)
    )
