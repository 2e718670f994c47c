"""Has forward take the gradients through a large product that a scalar is made of, so that nothing as large is saved.

Backward is linear in the scalar's gradient. So forward can compute that part of it for a gradient of 1, in the same
chunks as the loss, and leave to backward only a multiplication.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from tfuse.frontend import ops, torch_private, torch_tracing
from tfuse.frontend.autograd.editing import ZEROS, is_zero
from tfuse.frontend.autograd.fleeting import FLEETING, PRODUCTS, count, made_of
from tfuse.frontend.autograd.torch_wiring import GRADIENT_OF
from tfuse.frontend.importing.checks import keep
from tfuse.frontend.options import Options
from tfuse.frontend.torch_shapes import likely
from tfuse.frontend.torch_tracing import fake_of
from tfuse.graph.order import post_order

aten, prims = torch.ops.aten, torch.ops.prims
ADVANCED = "tfuse_advanced"  # in the `meta` of what forward gives backward to scale
# A gradient of 1 is not scaled against underflow, so float16 would lose what the user's scale was meant to keep.
_WIDE_RANGE = torch.bfloat16, torch.float32, torch.float64
# For each op, the sets of arguments that it is linear in. An argument of a set may also be zeros.
_LINEAR: dict[Any, tuple[tuple[int, ...], ...]] = {
    **dict.fromkeys([aten.mul.Tensor, aten.mm.default, aten.bmm.default], ((0,), (1,))),
    **dict.fromkeys([aten.add.Tensor, aten.sub.Tensor, aten.slice_scatter.default], ((0, 1),)),
    aten.where.self: ((1, 2),),
    aten.masked_fill.Scalar: ((0, 2),),
    aten.scatter_add.default: ((0, 3),),
    **dict.fromkeys(
        [aten.neg.default, aten.mul.Scalar, aten.div.Scalar, aten.div.Tensor, aten.sum.default, aten.sum.dim_IntList,
         aten.cumsum.default, aten.flip.default, aten.clone.default, aten._to_copy.default,
         prims.convert_element_type.default],
        ((0,),),
    ),
}  # fmt: skip


class Advance(NamedTuple):
    least_bytes: float  # of a product
    sums_rows: bool  # whether forward also takes the gradients that sum over its rows, as a weight's does


def advance_gradients(graph: fx.Graph, options: Options, advance: Advance) -> None:
    backward = torch_tracing.nodes_of_backward(graph)
    tangents = [node for node in graph.find_nodes(op="placeholder") if "tangents" in node.name]
    scalars = [node for node in tangents if isinstance(fake_of(node), torch.Tensor) and not fake_of(node).dim()]
    for product in [node for node in graph.nodes if scalars and node.target in PRODUCTS and node not in backward]:
        if (
            _bytes(product) >= advance.least_bytes
            and options.fuses_on(fake_of(product).device)
            and FLEETING not in product.meta
        ):
            late = set(post_order(tangents, lambda node: node.users))
            if found := _Part.around(product, late, scalars, advance.sums_rows):
                found.advance()


def _bytes(node: fx.Node) -> int:
    return count(node) and count(node) * int(fake_of(node).element_size())


def _sums_columns(end: Any, product: fx.Node) -> bool:
    return end.target in PRODUCTS and likely(fake_of(end.args[-1]).size(-2)) == likely(fake_of(product).size(-1))


class _Part:
    """The nodes of backward from a scalar's gradient to the `ends`, where the large tensors are summed."""

    def __init__(self, large: set[fx.Node], late: Container[fx.Node], scalar: fx.Node, ends: list[fx.Node]) -> None:
        self.large, self.scalar, self.ends, self.graph = large, scalar, ends, scalar.graph
        found = set(post_order(ends, lambda node: (own for own in node.all_input_nodes if own in late)))
        self.nodes = [node for node in self.graph.nodes if node in found and node is not scalar]

    @staticmethod
    def around(product: fx.Node, late: Container[fx.Node], scalars: list[fx.Node], sums_rows: bool) -> _Part | None:
        large = made_of(product)
        readers = {user for node in large for user in node.users if user not in large}
        ends = [node for node in product.graph.nodes if node in readers and node in late]
        ends = [node for node in ends if sums_rows or _sums_columns(node, product)]
        # Scaling reads and writes the ends. That must cost no more than the read that one sweep for both passes spares.
        if not ends or 2 * sum(map(_bytes, ends)) > _bytes(product) or any(node.op == "output" for node in readers):
            return None
        if not all(node.target in PRODUCTS or ops.is_known(node.target) for node in (*large, *readers)):
            return None
        parts = (_Part(large, late, scalar, ends) for scalar in scalars)
        return next((part for part in parts if part.is_linear() and part.is_by_rows(product)), None)

    def is_linear(self) -> bool:
        varying = {self.scalar, *self.nodes}
        for node in self.nodes:
            given = {n for n, arg in enumerate(node.args) if isinstance(arg, fx.Node) and arg in varying}
            is_plain = not node.meta.get(GRADIENT_OF) and torch_tracing.CUSTOM_BACKWARD not in node.meta
            if not is_plain or getattr(fake_of(node), "dtype", None) not in _WIDE_RANGE:
                return False
            if len(varying.intersection(node.all_input_nodes)) != len({node.args[n] for n in given}):
                return False  # It is in a list or a keyword.
            if (node.target in PRODUCTS and node not in self.ends) or not any(
                given <= set(own) and all(n in given or is_zero(node.args[n]) for n in own) for own in _linear_in(node)
            ):
                return False
        return True

    def is_by_rows(self, product: fx.Node) -> bool:
        """Whether no gradient waits for a sum over the product's rows, as that of a ranking of sequences does."""
        made = set(post_order([product], lambda node: (own for own in node.users if not _counts_labels(own))))
        rows = count(product) // max(int(likely(fake_of(product).size(-1))), 1)
        return all(not 0 < count(node) < rows // 2 for node in self._operands() if node in made)

    def _operands(self) -> Iterator[fx.Node]:
        inside = {self.scalar, *self.nodes}
        return (own for node in self.nodes for own in node.all_input_nodes if own not in inside)

    def advance(self) -> None:
        """The copies follow the last node of forward that they need or that reads a large tensor."""
        graph, backward = self.graph, torch_tracing.nodes_of_backward(self.graph)
        needed = set(post_order(self._operands(), lambda node: node.all_input_nodes))
        needed |= {user for node in self.large for user in node.users if user not in backward}
        place = next(node for node in reversed(graph.nodes) if node in needed and node not in backward).next
        moved = [node for node in backward if node in needed and node.op != "placeholder"]
        earlier = itertools.takewhile(lambda node: node is not place, graph.nodes)
        if not all(map(torch_tracing.is_repeatable, moved)) or any(torch_private.is_mutable(n.target) for n in earlier):
            return
        for node in moved:
            if node is place:
                place = place.next
            else:
                place.prepend(node)
            torch_tracing.move_to_forward(node)
        like = {"dtype": fake_of(self.scalar).dtype, "device": fake_of(self.scalar).device}
        with graph.inserting_before(place):
            copies = {self.scalar: self._call(self.nodes[0], aten.ones.default, [], **like)}
            for node in self.nodes:
                copies[node] = graph.node_copy(node, lambda own: copies.get(own, own))
        for node in copies.values():
            torch_tracing.move_to_forward(node)
        for end in self.ends:
            copies[end].meta[ADVANCED] = True
            with graph.inserting_before(end):
                end.replace_all_uses_with(self._scaled(copies[end], end))
        self._keep_inputs([*moved, *self.nodes])
        graph.eliminate_dead_code()

    def _keep_inputs(self, readers: list[fx.Node]) -> None:
        """Backward is still given the inputs that these read, so that autograd refuses it if one was updated."""
        operands = (own for node in readers if isinstance(fake_of(node), torch.Tensor) for own in node.all_input_nodes)
        viewed = post_order(operands, lambda node: node.all_input_nodes[:1] if ops.is_view(node.target) else [])
        inputs = [node for node in viewed if node.op == "placeholder" and isinstance(fake_of(node), torch.Tensor)]
        with self.graph.inserting_before(self.graph.output_node()):
            reader = self.graph.call_function(keep, ([self.scalar, *inputs],))
        reader.meta["val"] = None
        torch_tracing.hold_in("backward", reader)

    def _scaled(self, unit: fx.Node, end: fx.Node) -> fx.Node:
        """What nothing contributes to stays 0, whatever the scalar's gradient is."""
        scaled = self._call(end, aten.mul.Tensor, unit, self.scalar)
        return self._call(end, aten.where.self, self._call(end, aten.eq.Scalar, unit, 0), unit, scaled)

    def _call(self, like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return torch_tracing.add_call(self.graph, like, op, *args, **kwargs)


def _linear_in(node: fx.Node) -> tuple[tuple[int, ...], ...]:
    is_a_view = ops.is_view(node.target) and node.target is not aten.view.dtype
    is_padding = node.target is aten.constant_pad_nd.default and not any(node.args[2:])
    is_first = is_a_view or is_padding or node.target in ZEROS or torch_tracing.is_a_derivative(node.target)
    return ((0,),) if is_first else _LINEAR.get(node.target, ())


def _counts_labels(node: fx.Node) -> bool:
    """The second result of a negative log-likelihood is the weight of its labels."""
    return node.args[1:] == (1,) and "nll_loss" in ops.name(getattr(node.args[0], "target", ""))
