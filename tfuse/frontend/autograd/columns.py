"""Takes a softmax of joined columns apart: each piece gets its own, over a sum that has the other's terms too.

A product's scores and a few more columns, such as a sink, then need not be one tensor.
"""

from __future__ import annotations

import operator
import sys
from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.autograd.editing import CASTS, CONVERT, calls, erase_unused, is_last, readers, views_of
from tfuse.frontend.autograd.fleeting import count, is_shallow, made_of
from tfuse.frontend.options import Options
from tfuse.frontend.torch_tracing import fake_of

aten, tfuse = torch.ops.aten, torch.ops.tfuse
_SAME = *CASTS, aten.detach.default, aten.alias.default
MOST_COLUMNS = 16  # that are joined to the scores


def split_columns(graph: fx.Graph, options: Options) -> None:
    if not (cats := graph.find_nodes(op="call_function", target=aten.cat.default)):
        return
    scores = set[fx.Node]().union(*(made_of(node) for node in graph.nodes if is_shallow(node, options)))
    for cat in cats:
        pieces, *dim = cat.args
        if cat in scores and len(pieces) == 2 and dim and is_last(cat, dim[0]):
            thin = fake_of(min(pieces, key=count))
            is_alike = all(
                (own.dim(), own.dtype) == (fake_of(cat).dim(), fake_of(cat).dtype) for own in map(fake_of, pieces)
            )
            if is_alike and type(thin.size(-1)) is int and 0 < thin.size(-1) <= MOST_COLUMNS:
                _Splitter(cat, pieces).run()


def _ignores_positions(node: fx.Node) -> bool:
    return calls(node, *_SAME, tfuse.fast_exp.default) or torch.Tag.pointwise in getattr(node.target, "tags", ())


class _Whole(Exception):
    """Something needs the joined tensor."""


class _Splitter:
    def __init__(self, cat: fx.Node, pieces: list[fx.Node]) -> None:
        self.cat, self.graph = cat, cat.graph
        self.pieces: dict[fx.Node, list[Any]] = {cat: list(pieces)}
        self.sliced: dict[fx.Node, fx.Node] = {}
        self.made: list[fx.Node] = []

    def run(self) -> None:
        """It changes nothing unless all readers can take the pieces."""
        try:
            for node in list(self.graph.nodes):
                if any(own in self.pieces for own in node.all_input_nodes):
                    with self.graph.inserting_before(node):
                        self._split(node)
        except _Whole:
            self.sliced, self.pieces = {}, {}
        for node, piece in self.sliced.items():
            node.replace_all_uses_with(piece)
            for view in views_of(piece):
                torch_tracing.trace_again(view)
        for node in sorted({*self.sliced, *self.pieces, *self.made}, reverse=True):
            operands = node.all_input_nodes
            if not node.users:
                self.graph.erase_node(node)
                for own in (own for own in operands if calls(own, aten.slice_backward.default)):
                    erase_unused(own)

    def _call(self, like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        self.made.append(torch_tracing.add_call(self.graph, like, op, *args, **kwargs))
        return self.made[-1]

    def _split(self, node: Any) -> None:
        call, first = partial(self._call, node), node.args[0]
        if calls(node, aten.slice.Tensor):
            if not all(ops.is_fusible(own.target) or ops.is_library(own.target) for own in readers(node)) or any(
                "as_strided" in ops.name(own.target) for own in views_of(node)
            ):
                raise _Whole  # They may see its strides.
            piece = self.pieces[first][self._which(*node.args[1:])]
            self.sliced[node] = call(aten.clone.default, piece, memory_format=torch.contiguous_format)
        elif calls(node, aten._softmax.default) and is_last(first, node.args[1]) and fake_of(node).itemsize <= 4:
            wide, self.pieces[node] = [call(CONVERT, own, torch.float32) for own in self.pieces[first]], []
            for x, (shift, total) in zip(wide, self._statistics(node, wide), strict=True):
                powers = call(tfuse.fast_exp.default, call(aten.sub.Tensor, x, shift))
                weights = call(aten.mul.Tensor, powers, call(aten.reciprocal.default, total))
                self.pieces[node].append(call(CONVERT, weights, fake_of(node).dtype))
        elif calls(node, tfuse.exponentials.default) and is_last(first, node.args[1]):
            totals = (own for own in node.users if own.args[1] == 1)
            if not all(calls(user, aten.reciprocal.default) for own in totals for user in own.users):
                raise _Whole  # A piece's total may be infinite, where its weights are 0.
            self.pieces[node] = self._statistics(node, self.pieces[first])
        elif calls(node, operator.getitem):
            self.pieces[node] = [own[node.args[1]] for own in self.pieces[first]]
        elif calls(node, aten._softmax_backward_data.default) and is_last(first, node.args[2]):
            self.pieces[node] = self._gradients(node)
        elif _ignores_positions(node) and all(own in self.pieces for own in node.all_input_nodes):
            self.pieces[node] = [
                call(node.target, *fx.map_arg(node.args, lambda own, n=n: self.pieces[own][n]), **node.kwargs)  # type: ignore[misc]
                for n in range(2)
            ]
        else:
            raise _Whole

    def _which(self, dim: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> int:
        """The piece that a slice takes."""
        first, second = (fake_of(own).size(-1) for own in self.pieces[self.cat])
        border = {str(first), *([str(-second)] if type(second) is int else [])}  # Comparing texts adds no guard.
        start, stop = (str(fake_of(own) if isinstance(own, fx.Node) else own) for own in (start, stop))
        ends = ({"None", "0"}, border), (border, {"None", str(sys.maxsize), str(fake_of(self.cat).size(-1))})
        for n, (starts, stops) in enumerate(ends):
            if is_last(self.cat, dim) and step == 1 and start in starts and stop in stops:
                return n
        raise _Whole

    def _statistics(self, like: fx.Node, pieces: list[fx.Node]) -> list[Any]:
        """Of each piece its own shift, and the sum of the whole row's exponentials with that shift."""
        call = partial(self._call, like)
        folds = [call(tfuse.exponentials.default, own, -1) for own in pieces]
        both = [[call(operator.getitem, fold, n) for n in range(2)] for fold in folds]
        statistics = []
        for (shift, total), (other_shift, other_total) in (both, both[::-1]):
            rescaled = call(
                aten.mul.Tensor, other_total, call(aten.exp.default, call(aten.sub.Tensor, other_shift, shift))
            )
            statistics.append((shift, call(aten.add.Tensor, total, rescaled)))
        return statistics

    def _gradients(self, node: Any) -> list[Any]:
        """Where only one piece of the weights was used."""
        (padded, weights, _, dtype), call = node.args, partial(self._call, node)
        if not calls(padded, aten.slice_backward.default) or weights not in self.pieces or padded in self.pieces:
            raise _Whole
        used, gradient = self._which(*padded.args[2:]), padded.args[0]
        own, other = (self.pieces[weights][n] for n in (used, 1 - used))
        wide, used_weights, other = (call(CONVERT, x, torch.float32) for x in (gradient, own, other))
        total = call(aten.sum.dim_IntList, call(aten.mul.Tensor, wide, used_weights), [-1], True)
        rest = call(CONVERT, call(aten.mul.Tensor, other, call(aten.neg.default, total)), dtype)
        return [call(node.target, gradient, own, -1, dtype), rest][:: -1 if used else 1]
