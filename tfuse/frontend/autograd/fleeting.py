"""Finds the tensors that need never be in memory: a shallow product's large result, and all that is made of it.

Each element of such a product costs less to compute again than to store and load. So backward recomputes them, and no
padding for a library's sake comes between them.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.autograd.editing import drop_rounding
from tfuse.frontend.autograd.extremes import sought_extreme
from tfuse.frontend.ops import norms
from tfuse.frontend.options import Options
from tfuse.frontend.torch_shapes import likely
from tfuse.frontend.torch_tracing import fake_of
from tfuse.graph.order import post_order
from tfuse.runtime import torch_cuda
from tfuse.sched.tma import LONGEST_SIDE

aten = torch.ops.aten
FLEETING = "tfuse_fleeting"  # in the `meta` of such a tensor's node
FLOATS = {torch.float32, torch.bfloat16, torch.float16}
PLAIN_PRODUCTS = aten.mm.default, aten.bmm.default, torch.ops.tfuse.wide_product.default
PRODUCTS = *PLAIN_PRODUCTS, aten.addmm.default, aten.baddbmm.default
_NORMALIZING = torch.ops.tfuse.exponentials.default, aten._softmax.default, aten._safe_softmax.default
# Of its result over its operands. Stored, the weights of a softmax between two products cross memory several times.
LEAST_GROWTH, LEAST_GROWTH_OF_WEIGHTS = 2, 0.7


def mark_fleeting(graph: fx.Graph, options: Options) -> None:
    """A product of backward's counts if it meets one of forward's, as the gradient of the weights does."""
    backward, reached = torch_tracing.nodes_of_backward(graph), set[fx.Node]()
    for product in (node for node in graph.nodes if is_shallow(node, options)):
        large = made_of(product)
        if product in backward:
            is_fleeting = not reached.isdisjoint(large)
        else:
            is_fleeting = all(_may_go(node, large, backward) for node in large if node not in backward)
            is_fleeting &= not any(_needs_the_same_bits(node, product, large) for node in large if node in backward)
            is_chained = any(own.target in PRODUCTS and own not in backward for node in large for own in node.users)
            is_normalized = any(own.target in _NORMALIZING for node in large for own in node.users)
            # A layer's activation is saved. With its derivative, a second product leaves a kernel no registers.
            is_saved = any(own in backward for node in large for own in node.users)
            is_fleeting &= is_normalized or fake_of(product).dim() > 2 or not is_saved
            is_fleeting &= (is_chained and is_normalized) or _growth(product) >= LEAST_GROWTH
        for node in large if is_fleeting else ():
            node.meta[FLEETING] = True
            reached.add(node)
    if reached:
        _mark_positions(graph)
        _mark_repeats(reached)
        _drop_roundings(reached, backward)


def fleeting_scores(graph: fx.Graph) -> set[fx.Node]:
    """The marked products, and what is made of them."""
    return set[fx.Node]().union(
        *(made_of(own) for own in graph.nodes if own.target in PRODUCTS and own.meta.get(FLEETING))
    )


def count(node: fx.Node) -> int:
    return int(likely(fake_of(node).numel())) if isinstance(fake_of(node), torch.Tensor) else 0


def is_shallow(node: fx.Node, options: Options) -> bool:
    if node.target not in PRODUCTS or fake_of(node.args[-1]).dtype not in (torch.bfloat16, torch.float16):
        return False
    is_large, depth = _growth(node) >= LEAST_GROWTH_OF_WEIGHTS, likely(fake_of(node.args[-1]).size(-2))
    device = fake_of(node).device
    return is_large and 0 < depth <= LONGEST_SIDE and options.fuses_on(device) and torch_cuda.describe(device).has_dots


def _growth(product: Any) -> float:
    return count(product) / max(sum(map(count, product.args[-2:])), 1)


def made_of(product: fx.Node) -> set[fx.Node]:
    """The tensors of about its size that are computed from it, up to the next library call."""
    found, pending = {product}, [product]
    while pending:
        users = (own for own in pending.pop().users if own not in found and not ops.is_library(own.target))
        pending += (new := [own for own in users if 2 * count(own) >= count(product)])
        found.update(new)
    return found


def _may_go(node: fx.Node, large: set[fx.Node], backward: dict[fx.Node, None]) -> bool:
    """Whether kernels compute it and all that forward makes of it, and nothing as large comes out."""
    readers = (own for own in node.users if own not in large and (own not in backward or own.op == "output"))
    is_cheap = node.target in PRODUCTS or ops.is_view(node.target) or is_a_map(node) or node.target in norms.TABLE
    return is_cheap and all(own.target in PRODUCTS or ops.is_fusible(own.target) for own in readers)


def looks_for_its_bits(node: fx.Node) -> bool:
    """As the backward of a maximum does. Other tiles may give a product another last bit."""
    operands = [fake_of(own) for own in node.all_input_nodes]
    return node.target in (aten.eq.Tensor, aten.ne.Tensor) and operands[0].is_floating_point()


def _needs_the_same_bits(node: fx.Node, product: fx.Node, large: set[fx.Node]) -> bool:
    """Whether it looks among the large tensors for something that forward has made of them, and has no other way."""
    if not looks_for_its_bits(node) or sought_extreme(node):
        return False
    small = [own for own in node.all_input_nodes if own not in large]
    return product in post_order(small, lambda own: own.all_input_nodes if own > product else ())


def is_a_map(node: fx.Node) -> bool:
    return ops.is_elementwise(node.target) or node.target in (aten.tril.default, aten.triu.default)


def _drop_roundings(scores: set[fx.Node], backward: Container[fx.Node]) -> None:
    """Of the casts that autograd made, and those to float32 of what eager has rounded more than once."""
    for node in (node for node in scores if node.target is aten._to_copy.default):
        source = operand = node.all_input_nodes[0]
        while ops.is_view(source.target):
            source = source.all_input_nodes[0]
        old, new = fake_of(operand), fake_of(node)
        is_plain = old.device == new.device and "memory_format" not in node.kwargs
        is_derived = node in backward and torch_tracing.CUSTOM_BACKWARD not in node.meta
        is_widened = new.dtype == torch.float32 and source.target not in PRODUCTS
        if is_plain and {old.dtype, new.dtype} <= FLOATS and (is_derived or is_widened):
            drop_rounding(node)


def _mark_repeats(scores: set[fx.Node]) -> None:
    """A factor that only repeats a smaller tensor, as grouped heads do. Backward is given that one."""
    products = (own for node in scores for own in (node, *node.users) if own.target in PRODUCTS)
    for node in (own for product in products for own in product.args[-2:] if own not in scores):
        path: list[Any] = [node]
        while ops.is_view(path[-1].target) or (path[-1].target is aten.clone.default and path[-1].kwargs):
            path.append(path[-1].args[0])
        smallest = min(path, key=count)
        for own in path[: path.index(smallest)]:
            own.meta[FLEETING] = True


def _mark_positions(graph: fx.Graph) -> None:
    """Masks that are made from positions alone. Saved, they would skip no tile in backward."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        tensors = [own for own in node.all_input_nodes if isinstance(fake_of(own), torch.Tensor)]
        is_plain = (ops.is_view(node.target) or is_a_map(node)) if tensors else ops.is_fusible(node.target)
        if is_plain and found.issuperset(tensors) and not node.is_impure():
            found.add(node)
    for node in reversed(graph.nodes):
        if node in found and any(own.meta.get(FLEETING) for own in node.users):
            node.meta[FLEETING] = True
