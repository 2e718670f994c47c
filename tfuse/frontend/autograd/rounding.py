"""Gives a narrow float one value for all its readers, as it has in eager.

Kernels round late. Were one reader given the rounded value and another the exact one, `x - x.min()` could be negative,
and `exp(x - x.max())` infinite. To round an extreme is to round what it is picked from. On the way to a comparison or
another jump every op rounds, since a value that is rounded only once would decide neither as eager nor as float64 does.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.autograd.editing import CONVERT, calls, readers
from tfuse.frontend.options import Options
from tfuse.frontend.torch_tracing import fake_of
from tfuse.graph.order import post_order
from tfuse.graph.pointwise import NARROW_FLOATS, OPS

aten = torch.ops.aten
ROUNDED = "tfuse_rounded"  # in the `meta` of a value that all its readers see rounded
_STEPS = {name for name, op in OPS.items() if op.jumps}
_DECIDING = _STEPS | {"frac", "acos", "asin", "acosh", "atanh", "erfinv", "logit"}
_ROOTS = {"sqrt", "rsqrt", "log", "log2", "log10", "log1p"}
_JUMPS = _STEPS | {"_to_copy", "argmax", "argmin", "cummax", "cummin", "topk", "sort", "selected"}
_COMPARING = {"max", "min", "amax", "amin", "aminmax", "maximum", "minimum", "fmax", "fmin", "relu"}
_COMPARING |= {"clamp", "clamp_min", "clamp_max", "hardtanh"}
_PICKING = _COMPARING | {"getitem", "abs", "neg", "where", "masked_fill", "clone", "cat", "index", "gather"}
# Each fold that finds an extreme, with the one that gives it alone.
EXTREMES = {aten.max.dim: aten.amax.default, aten.min.dim: aten.amin.default}
EXTREMES |= {op: op for op in (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)}


def round_for_all_readers(graph: fx.Graph, options: Options) -> None:
    backward = torch_tracing.nodes_of_backward(graph)
    rounding: set[fx.Node] = set()  # the ops that take their operands rounded
    deciding: set[fx.Node] = set()  # those that need eager's very operands, with the narrow maps that lead to them
    returned = {graph.output_node()}  # with the ops whose elements it is given
    for node in reversed(list(graph.nodes)):
        name, is_late = ops.name(node.target), node in backward
        users = [user for user in node.users if (user in backward) == is_late]
        is_rounded = not rounding.isdisjoint(users)
        decides = _is_narrow(node) and (not deciding.isdisjoint(users) or any(map(_tests_a_level, node.users)))
        if _picks(node) and not returned.isdisjoint(node.users):
            returned.add(node)
        if _jumps(node) or (_picks(node) and is_rounded) or (name in _COMPARING and node in returned):
            rounding.add(node)
        elif _may_round_an_extreme(node, may_be_saved=bool(backward) and not is_late):
            if options.has_a_recipe_in_format_1 or not options.fuses_on(fake_of(node.args[0]).device):
                rounding.add(node)
            elif (widened := _widen(node)) and backward:  # Backward compares with it, or with what was stored.
                deciding.add(widened)
        if (_jumps(node) and not _is_a_float_cast(node)) or (
            decides and (_picks(node) or ops.is_elementwise(node.target))
        ):
            deciding.add(node)
        if _is_narrow(node) and ((is_rounded and _is_shared(node)) or (decides and _is_computed(node))):
            node.meta[ROUNDED] = True


def round_deciding_quotients(graph: fx.Graph) -> None:
    """The GPU's fast `x / x` may miss 1, which would show in a `floor`, an `acos` or a `sqrt(1 - q)`."""
    backward = torch_tracing.nodes_of_backward(graph)
    deciding, rooted = set[fx.Node](), set[fx.Node]()  # such ops, and roots and logarithms, with the maps before them
    for node in reversed(graph.nodes):
        name, users = ops.name(node.target), [own for own in node.users if (own in backward) == (node in backward)]
        decides, has_a_root = not deciding.isdisjoint(users), not rooted.isdisjoint(users)
        if (
            decides
            and calls(node, aten.div.Tensor)
            and isinstance(getattr(node.args[1], "meta", {}).get("val"), torch.Tensor)
        ):
            node.meta[ROUNDED] = True
        if ops.is_elementwise(node.target) or ops.is_view(node.target):
            is_truncated = name == "_to_copy" and not _is_a_float_cast(node)
            if decides or is_truncated or name in _DECIDING or (has_a_root and name in ("sub", "rsub", "neg")):
                deciding.add(node)
            if has_a_root or name in _ROOTS:
                rooted.add(node)


def _is_narrow(node: Any) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in NARROW_FLOATS


def _is_computed(node: fx.Node) -> bool:
    return not ops.is_view(node.target) and node.op != "placeholder"


def _is_shared(node: fx.Node) -> bool:
    return _is_computed(node) and len(set(readers(node))) > 1


def _picks(node: fx.Node) -> bool:
    return ops.name(node.target) in _PICKING or ops.is_view(node.target)


def _jumps(node: fx.Node) -> bool:
    if calls(node, aten.max.dim, aten.min.dim):  # if its positions are used
        return any(not calls(user, operator.getitem) or (user.args[1] and user.users) for user in node.users)
    return ops.name(node.target) in _JUMPS or bool(node.kwargs.get("rounding_mode"))


def _is_a_float_cast(node: fx.Node) -> bool:
    return calls(node, aten._to_copy.default) and fake_of(node).is_floating_point()


def _tests_a_level(node: fx.Node) -> bool:
    """As the gradient of `clamp` does. Rounding moves no value across 0, so `relu` needs none."""
    return ops.name(node.target) in ("lt", "le", "gt", "ge") and bool(node.args[1] != 0)


def _may_round_an_extreme(node: fx.Node, may_be_saved: bool) -> bool:
    """Of a value that has other readers."""
    if node.target not in EXTREMES or not (may_be_saved or node.target is not EXTREMES[node.target]):
        return False
    sources = post_order([node], lambda own: filter(_is_narrow, own.all_input_nodes if _picks(own) else ()))
    return any(_is_shared(own) for own in sources if own is not node)


def _widen(fold: Any) -> fx.Node:
    """Its result is then exact, also where it is saved for backward."""
    x, call = fold.args[0], partial(torch_tracing.add_call, fold.graph, fold)
    old = [fold] if fold.target is EXTREMES[fold.target] else [user for user in fold.users if user.args[1] == 0]
    with fold.graph.inserting_before(fold):
        source = call(CONVERT, x, torch.float32)
        wide = call(EXTREMES[fold.target], source, *fold.args[1:], **fold.kwargs)
        new = call(CONVERT, wide, fake_of(x).dtype)
    for own in old:
        own.replace_all_uses_with(new)
    for own in (*fold.users, fold):
        fold.graph.erase_node(own)
    return source
