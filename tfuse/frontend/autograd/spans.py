"""Finds, at run time, the part of each row that a mask leaves to a softmax, so that a sweep can skip the rest.

It serves the masks that a kernel cannot try cheaply itself: one that is loaded whole, and one that uses the lowest
finite number. That leaves a weight of 0 only beside an open element, so a row with none keeps its whole span. So do all
rows if a score could be large enough to make up for the mask.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend import torch_tracing
from tfuse.frontend.autograd.editing import CASTS, CONVERT, Call, calls
from tfuse.frontend.autograd.fleeting import FLEETING, PLAIN_PRODUCTS, count
from tfuse.frontend.torch_shapes import likely
from tfuse.frontend.torch_tracing import fake_of
from tfuse.graph.order import post_order

aten, tfuse = torch.ops.aten, torch.ops.tfuse
GAP = 1e30  # below the highest that masks add to a row
LARGEST_FACTOR, LARGEST_SCALE = 1e10, 1e3  # Scores then lie far closer together than that.
LEAST_LENGTH, LEAST_SHARING = 512, 4  # of a row, and the scores for each element of a mask, for the search to pay
_NEVER = 2**31 - 1  # a position
_SCALINGS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_TAME = *CASTS, aten.tanh.default, aten.view.default, aten._unsafe_view.default
_MASKING = aten.add.Tensor, aten.where.self, aten.masked_fill.Scalar


def bound_spans(graph: fx.Graph, scores: set[fx.Node]) -> None:
    spans: dict[str, list[fx.Node]] = {}  # Layers share a mask.
    for x, readers in list(_softmaxes(graph, scores)):
        steps, factors = _masking(x, scores)
        operands = [own for step in steps for own in step]
        if steps and _is_worth_it(x, operands):
            with graph.inserting_before(min(readers)):
                call = partial(_unmarked, graph, readers[0])
                if (key := repr(steps)) not in spans:
                    spans[key] = _span(steps, call)
                span = spans[key]
                if factors and _may_be_finite(operands):
                    span = _unless_large(factors, span, call)
                bounded = torch_tracing.add_call(graph, x, tfuse.within.default, *span, x)
            for reader in readers:
                reader.replace_input_with(x, bounded)


def _softmaxes(graph: fx.Graph, scores: set[fx.Node]) -> Iterator[tuple[Any, list[fx.Node]]]:
    """The operand of each along its last dimension, with those that read it. One may have been taken apart."""
    for node in graph.nodes:
        is_whole = node.target in (aten._softmax.default, aten._safe_softmax.default)
        if (is_whole or node.target is tfuse.exponentials.default) and (x := node.args[0]) in scores:
            shifted = [own for own in x.users if own.target is aten.sub.Tensor and node in own.all_input_nodes[-1].args]
            is_weighing = {user.target for own in shifted for user in own.users} == {tfuse.fast_exp.default}
            if node.args[1] in (-1, fake_of(x).dim() - 1) and (is_whole or is_weighing):
                yield x, [node, *shifted]


def _masking(x: Any, scores: set[fx.Node]) -> tuple[list[tuple[Any, ...]], list[Any]]:
    """The ops and other operands that make `x` of a product, in their order, and its factors unless a `tanh` bounds it.

    None stands for what came before.
    """
    steps: list[tuple[Any, ...]] = []
    while x.target in (*CASTS, *_MASKING) and len(own := [arg for arg in x.args if arg in scores]) == 1:
        if fake_of(x).dtype not in (torch.bfloat16, torch.float16, torch.float32) or "alpha" in x.kwargs:
            return [], []
        if x.target in _MASKING:
            steps.insert(0, (x.target, *(None if arg in scores else arg for arg in x.args)))
        (x,) = own
    scale, is_bounded = 1.0, False
    while x.target in _TAME or (x.target in _SCALINGS and type(x.args[1]) in (int, float) and x.args[1]):
        scale *= abs(x.args[1]) ** _SCALINGS[x.target] if x.target in _SCALINGS and not is_bounded else 1
        is_bounded |= x.target is aten.tanh.default
        x = x.args[0]
    if x.target not in PLAIN_PRODUCTS or not scale <= LARGEST_SCALE:
        return [], []
    return steps, [] if is_bounded else list(x.args)


def _is_worth_it(x: fx.Node, operands: list[Any]) -> bool:
    masks = [own for own in operands if isinstance(own, fx.Node) and count(own) > 1]
    length = likely(fake_of(x).size(-1))
    if length < LEAST_LENGTH or not any(likely(fake_of(own).size(-1)) == length for own in masks):
        return False
    if _names_a_low_number(operands):
        return True
    # What differs between heads, or is learned, is a bias.
    matrix = length * likely(fake_of(x).size(-2))
    inputs = [fake_of(node) for node in _sources(operands) if node.op == "placeholder" and count(node) >= matrix]
    is_a_mask = any(not own.requires_grad and (own.dim() < 3 or likely(own.size(-3)) == 1) for own in inputs)
    return is_a_mask and max(map(count, masks)) * LEAST_SHARING <= count(x)


def _sources(operands: list[Any]) -> list[fx.Node]:
    return list(post_order([own for own in operands if isinstance(own, fx.Node)], lambda node: node.all_input_nodes))


def _names_a_low_number(operands: list[Any]) -> bool:
    sources = _sources(operands)
    numbers = [*operands, *(arg for node in sources for arg in node.args)]
    numbers += [fake_of(node).constant.item() for node in sources if _is_a_constant(node)]
    return any(isinstance(own, float) and -torch.inf < own < -GAP for own in numbers)


def _may_be_finite(operands: list[Any]) -> bool:
    """Whether a mask may close an element with anything but -inf."""
    numbers = (own.args[0] if calls(own, aten.scalar_tensor.default) else own for own in operands)
    floats = (own for own in numbers if not isinstance(own, fx.Node) or fake_of(own).dtype != torch.bool)
    return any(isinstance(own, fx.Node | float) and own != -torch.inf for own in floats)


def _is_a_constant(node: fx.Node) -> bool:
    return count(node) == 1 and getattr(fake_of(node), "constant", None) is not None


def _span(steps: list[tuple[Any, ...]], call: Call) -> list[fx.Node]:
    """The positions along a row, and of each row the first and the last that are open."""
    like = next(own for step in steps for own in step if isinstance(own, fx.Node))
    mask = call(aten.new_zeros.default, like, [], dtype=torch.float32)
    for op, *operands in steps:
        mask = call(op, *(mask if own is None else own for own in operands))
        mask = call(CONVERT, mask, torch.float32)
    is_closed = call(aten.lt.Tensor, mask, call(aten.sub.Scalar, call(aten.amax.default, mask, [-1], True), GAP))
    length = fake_of(mask).size(-1)
    length = length if isinstance(length, int) else call(aten.sym_size.int, mask, fake_of(mask).dim() - 1)
    positions = call(aten.arange.default, length, dtype=torch.int32, device=fake_of(mask).device)
    first, last = (
        call(tfuse.cut.default, call(fold, call(aten.masked_fill.Scalar, positions, is_closed, never), [-1], True))
        for fold, never in ((aten.amin.default, _NEVER), (aten.amax.default, -1))
    )
    return [positions, first, last]


def _unless_large(factors: list[fx.Node], span: list[fx.Node], call: Call) -> list[fx.Node]:
    """The same span, or the whole row if any element of a factor is large."""
    positions, first, last = span
    large = (call(aten.ge.Scalar, call(aten.abs.default, own), LARGEST_FACTOR) for own in factors)
    is_unsafe = call(aten.logical_or.default, *(call(aten.any.default, own) for own in large))
    ends = (call(aten.masked_fill.Scalar, end, is_unsafe, whole) for end, whole in ((first, 0), (last, _NEVER)))
    return [positions, *(call(tfuse.cut.default, end) for end in ends)]


def _unmarked(graph: fx.Graph, like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Backward is given the ends of the spans."""
    node = torch_tracing.add_call(graph, like, op, *args, **kwargs)
    node.meta[FLEETING] = op is aten.arange.default
    return node
