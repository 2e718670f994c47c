"""Lets backward find a row's maximum or minimum among values that it computes again.

Autograd compares each element with the saved extreme. But other tiles may give a product another last bit, and then
none would be equal. So those that come very close count as ties, and the best that backward itself sees always counts.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops
from tfuse.frontend.autograd.editing import CONVERT, Call, calls, size_of
from tfuse.frontend.torch_tracing import CUSTOM_BACKWARD, add_call, fake_of, nodes_of_backward

aten = torch.ops.aten
CLOSE, LARGEST = 2.0**-20, 1e30  # as a share of the extreme, which counts for no more than that and so cannot overflow
_WAYS = {
    aten.amax.default: (aten.argmax.default, aten.ge.Tensor, -1),
    aten.amin.default: (aten.argmin.default, aten.le.Tensor, 1),
}


def find_extremes_again(graph: fx.Graph, scores: set[fx.Node]) -> None:
    for node in [node for node in nodes_of_backward(graph) if node in scores and sought_extreme(node)]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(_is_extreme(node, scores, partial(add_call, graph, node)))
        graph.erase_node(node)


def sought_extreme(node: Any) -> Any:
    """The fold along one dimension, if this node of backward's compares that fold's result with its operand."""
    if not calls(node, aten.eq.Tensor) or CUSTOM_BACKWARD in node.meta:
        return None
    fold, x = node.args
    while calls(fold, aten.detach.default, aten.view.default):
        fold = fold.args[0]
    is_along_one = calls(fold, *_WAYS) and len(fold.args) > 1 and len(fold.args[1]) == 1
    return fold if is_along_one and fold.args[0] is x and fake_of(x).dtype != torch.float64 else None


def _product_behind(x: Any, scores: set[fx.Node]) -> fx.Node:
    """The earliest of the scores that it is made of, element for element."""
    alike = (own for own in x.all_input_nodes if own in scores and str(fake_of(own).shape) == str(fake_of(x).shape))
    source = next((own for own in alike if fake_of(own).is_floating_point()), None)
    return _product_behind(source, scores) if source and ops.is_elementwise(x.target) else x


def _is_extreme(node: Any, scores: set[fx.Node], call: Call) -> fx.Node:
    """What takes the place of such a comparison. As there, nothing is found in a row with a NaN."""
    fold = sought_extreme(node)
    finder, reaches, sign = _WAYS[fold.target]
    extreme, x, product = (
        call(CONVERT, own, torch.float32) for own in (*node.args, _product_behind(node.args[1], scores))
    )
    dim, rank = fold.args[1][0] % fake_of(x).dim(), fake_of(x).dim()
    size = call(aten.clamp_max.default, call(aten.abs.default, extreme), LARGEST)
    size = call(aten.fmin.default, size, call(aten.abs.default, product))  # A large addend makes no bit less sure.
    is_close = call(reaches, x, call(aten.add.Tensor, extreme, size, alpha=sign * CLOSE))
    best = call(aten.masked_fill.Scalar, call(finder, x, dim, True), call(aten.isnan.default, extreme), -1)
    positions = call(aten.arange.default, size_of(x, dim, call), dtype=torch.int32, device=fake_of(x).device)
    positions = call(aten.view.default, positions, [-1, *[1] * (rank - 1 - dim)])
    return call(aten.logical_or.default, is_close, call(aten.eq.Tensor, positions, call(CONVERT, best, torch.int32)))
