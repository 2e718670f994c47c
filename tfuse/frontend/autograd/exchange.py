"""Exchanges two sums in the backward of a softmax whose weights a product takes. That spares a sweep over them.

With `O = P @ V` and `dP = dO @ V.T`, each row's `sum(P * dP)` is `sum(O * dO)`. So it is if both are also multiplied by
the same tensors, as by a dropout's mask.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from tfuse.frontend import ops
from tfuse.frontend.autograd.editing import CASTS, CONVERT, Call, calls, is_last
from tfuse.frontend.autograd.fleeting import FLEETING, FLOATS, PLAIN_PRODUCTS
from tfuse.frontend.torch_shapes import likely
from tfuse.frontend.torch_tracing import add_call, fake_of, note_on
from tfuse.graph.order import post_order

aten = torch.ops.aten
LOST = "tfuse_lost"  # in the `meta` of what the rounding of `O` loses. Forward saves it, and not `O` in float32.
SHORT_ROW = 128  # One tile holds it, so its sum takes no sweep.
_MULTIPLYING = aten.mul.Tensor, aten.mul.Scalar, aten.native_dropout_backward.default
_SAME = *CASTS, aten.detach.default, aten.alias.default, aten.clone.default, aten.expand.default
_RESHAPES = aten.view.default, aten._unsafe_view.default
_PRODUCTS = aten.mm.default, aten.bmm.default


class _Chain(NamedTuple):
    """A tensor is its `source` times the `factors`, row for row."""

    source: Any
    factors: Counter[Any]
    nodes: list[Any]  # from the tensor to the source


def exchanged_gradient(node: Any, call: Call) -> fx.Node | None:
    """What takes the place of a `_softmax_backward_data`."""
    gradient, weights, dim, dtype = node.args
    if not node.meta.get(FLEETING) or not is_last(weights, dim) or _is_summed_along_rows(node):
        return None
    if (total := _row_sums(node, gradient, weights, call)) is None:
        return None
    gradient, weights = (call(CONVERT, x, torch.float32) for x in (gradient, weights))
    return call(CONVERT, call(aten.mul.Tensor, weights, call(aten.sub.Tensor, gradient, total)), dtype)


def exchanged_sum(node: Any, call: Call) -> fx.Node | None:
    """What takes the place of such a sum that stands alone."""
    terms, dims, *keeps = node.args
    is_plain = calls(terms, aten.mul.Tensor) and len(terms.all_input_nodes) == 2
    if not is_plain or not is_last(terms, dims) or keeps != [True] or node.meta["val"].dtype != torch.float32:
        return None
    gradient, weights = terms.args
    if _shape(gradient) != _shape(weights):
        return None
    if not (calls(gradient, aten.neg.default) and _is_divided_by_rows(weights)):
        return _row_sums(node, gradient, weights, call) if terms.meta.get(FLEETING) else None
    # The gradient of a divisor, as of the sum in a softmax that is written out.
    weights, divisor = weights.args
    if terms.meta.get(FLEETING):
        total = None if _is_summed_along_rows(node) else _row_sums(node, gradient.args[0], weights, call)
    else:
        total = _sums_after_the_product(gradient.args[0], weights, divisor, call)
    if total is None:
        return None
    return call(aten.div.Tensor, call(aten.neg.default, total), divisor)


def _is_divided_by_rows(node: Any) -> bool:
    is_a_quotient = calls(node, aten.div.Tensor) and isinstance(node.args[1], fx.Node)
    return is_a_quotient and _shape(node.args[1]) == [*_shape(node)[:-1], "1"] and _shape(node.args[0]) == _shape(node)


def _row_sums(node: fx.Node, gradient: fx.Node, weights: fx.Node, call: Call) -> fx.Node | None:
    """Of `gradient * weights`, from a product that comes before the node."""
    shape = _shape(weights)
    back, own = _chain(gradient, shape), _chain(weights, None)
    if back.source.target not in _PRODUCTS:
        return None
    outer, transposed = back.source.args
    values = _transposed(transposed)
    for product in (user for user in (values.users if values else ()) if user.target in PLAIN_PRODUCTS and user < node):
        forth = _chain(product.args[0], shape, own.nodes)
        is_alike = product.args[1] is values and forth.source in own.nodes and forth.factors == back.factors
        pays = _serves_as_it_is(product) or likely(fake_of(weights).size(-1)) > SHORT_ROW
        if is_alike and pays and note_on(product, "is_fused_in_eager") is not False:  # Else eager's is in float32.
            total = _inner(outer, _unrounded(product, shape, call), call)
            view = next((view for view in back.nodes if view.target in _RESHAPES), None)
            return call(aten.view.default, total, [*view.args[1][:-1], 1]) if view else total
    return None


def _sums_after_the_product(gradient: fx.Node, quotient: Any, divisor: fx.Node, call: Call) -> fx.Node | None:
    """Of `gradient * quotient`, where the product comes before the division. Their error too is a whole row's."""
    if not _is_divided_by_rows(quotient) or quotient.args[1] is not divisor:
        return None
    dividend = quotient.args[0]
    *views, product = post_order([dividend], lambda own: own.args[:1] if ops.is_view(own.target) else ())[::-1]
    if product.target not in _PRODUCTS or not product.args[0].meta.get(FLEETING):
        return None
    result = _unrounded(product, _shape(product.args[0]), call)
    for view in reversed(views):
        result = call(view.target, result, *view.args[1:])
    outer = call(aten._to_copy.default, call(aten.div.Tensor, gradient, divisor), dtype=fake_of(dividend).dtype)
    return _inner(outer, result, call)


def _inner(gradient: fx.Node, result: fx.Node, call: Call) -> fx.Node:
    """With the gradient rounded, as the product that gives `dP` takes it."""
    terms = call(aten.mul.Tensor, call(aten._to_copy.default, gradient, dtype=torch.float32), result)
    return call(aten.sum.dim_IntList, terms, [-1], True)


def _serves_as_it_is(product: fx.Node) -> bool:
    """A rounded `O` gives a whole row one error, which keys with a mean add up. PyTorch's fused kernels have it too."""
    return fake_of(product).dtype == torch.float32 or bool(note_on(product, "is_fused_in_eager"))


def _unrounded(product: fx.Node, shape: list[str], call: Call) -> fx.Node:
    if _serves_as_it_is(product):
        return call(CONVERT, product, torch.float32)
    graph, dtype = product.graph, fake_of(product).dtype
    early = partial(add_call, graph, product)
    with graph.inserting_before(product):
        wide = early(torch.ops.tfuse.wide_product.default, _widest(product.args[0], shape), product.args[1])
        rounded = early(aten._to_copy.default, wide, dtype=dtype)
        lost = early(aten._to_copy.default, early(aten.sub.Tensor, wide, rounded), dtype=torch.bfloat16)
    lost.meta[LOST] = True
    product.replace_all_uses_with(rounded)
    graph.erase_node(product)
    return call(aten.add.Tensor, call(CONVERT, rounded, torch.float32), lost)


def _widest(weights: Any, shape: list[str]) -> Any:
    """As they were before a cast from float32, if there was one. Backward's are not rounded either."""
    steps = _chain(weights, shape).nodes
    wide = next((node for node in steps if fake_of(node).dtype == torch.float32), weights)
    for step in reversed(steps[: steps.index(wide)]):
        if step.target not in CASTS:
            wide = add_call(weights.graph, step, step.target, wide, *step.args[1:], **step.kwargs)
    return wide


def _is_summed_along_rows(gradient: fx.Node) -> bool:
    """As for a learned slope. A row of it must then still add up to 0, which the rounding of `O` would spoil."""

    def readers(node: fx.Node) -> Iterable[fx.Node]:
        return () if node.target in _PRODUCTS else node.users

    for node in post_order([gradient], readers):
        keeps_rows = node.target is aten.sum.dim_IntList and _leaves_the_last_two(*node.args[:2])
        is_plain = node is gradient or ops.is_view(node.target) or ops.is_elementwise(node.target)
        if not (keeps_rows or is_plain or node.target in _PRODUCTS or node.op == "output"):
            return True
    return False


def _leaves_the_last_two(x: Any, dims: Any) -> bool:
    return bool(dims) and all(dim % len(_shape(x)) < len(_shape(x)) - 2 for dim in dims)


def _shape(node: Any) -> list[str]:
    """Comparing these adds no guard. A symbolic number has none."""
    return list(map(str, getattr(node.meta["val"], "shape", ())))


def _transposed(node: Any) -> fx.Node | None:
    dims = sorted(dim % len(_shape(node)) - len(_shape(node)) for dim in node.args[1:] if isinstance(dim, int))
    return (
        node.args[0] if node.target is aten.t.default or (node.target, dims) == (aten.transpose.int, [-2, -1]) else None
    )


def _chain(node: Any, shape: list[str] | None, ends: Container[fx.Node] = ()) -> _Chain:
    """With a `shape`, it passes reshapes that keep the rows, and products in that shape."""
    nodes, factors = [node], Counter[Any]()
    while node not in ends and node.args and isinstance(source := node.args[0], fx.Node) and source.meta.get(FLEETING):
        is_alike = _shape(source) == _shape(node) and all(own.meta["val"].dtype in FLOATS for own in (source, node))
        if node.target in _MULTIPLYING and is_alike and _shape(node) == shape:
            factors.update(node.args[1:])
        elif not (
            is_alike
            if node.target in _SAME
            else shape and node.target in _RESHAPES and _shape(source)[-1:] == _shape(node)[-1:]
        ):
            break
        nodes.append(node := source)
    return _Chain(node, factors, nodes)
