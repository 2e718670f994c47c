"""Finds the values that a piece's inputs may take: indices in range, and positive numbers under roots and divisions."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops

from .pieces import Piece, value

_MOVING = {"clone", "_to_copy", "convert_element_type", "cat", "constant_pad_nd", "repeat", "where"}
_SELECTING = {"gather", "index", "index_select", "embedding", "amax", "amin", "topk"}  # from their first operand
_POSITIVE_IF_OPERANDS_ARE = {"add", "mul", "div", "sum", "mean", "sqrt", "rsqrt", "reciprocal", "pow", "avg_pool2d"}
_NEVER_NEGATIVE = {"abs", "exp", "sigmoid", "relu", "softplus", "var", "linalg_vector_norm"}
_NEED_POSITIVE = {"sqrt": 0, "rsqrt": 0, "log": 0, "log1p": 0, "log2": 0, "reciprocal": 0, "div": 1, "remainder": 1}


class NoValidInputs(Exception):
    """Random inputs might take an op outside its domain."""


@dataclass
class Ranges:
    """It walks back from each operand that must be in a range, to the inputs that decide it."""

    piece: Piece
    below: dict[fx.Node, int] = field(default_factory=dict)
    positive: set[fx.Node] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._varying = set(self.piece.inputs)
        for node in self.piece.nodes:
            if self._varying.intersection(node.all_input_nodes):
                self._varying.add(node)
                for index, extent in _indices(node):
                    self._bound(index, extent)
                self._make_positive(_must_be_positive(node))

    def _bound(self, node: fx.Node, extent: int) -> None:
        if node not in self._varying:
            return
        if node in self.piece.inputs and not value(node).is_floating_point():
            self.below[node] = min(extent, self.below.get(node, extent))
        elif node not in self.piece.inputs and _moves(node):
            for operand in _operands(node):
                self._bound(operand, extent)
        else:
            raise NoValidInputs(f"an index comes from {node.name}")

    def _make_positive(self, node: Any) -> None:
        if node not in self._varying or node in self.positive:
            return
        self.positive.add(node)
        if node in self.piece.inputs or _is_never_negative(node):
            return
        if not (_moves(node) or ops.name(node.target) in _POSITIVE_IF_OPERANDS_ARE):
            raise NoValidInputs(f"{node.name} may be negative")
        for operand in _operands(node):
            self._make_positive(operand)


def _moves(node: fx.Node) -> bool:
    """Whether its values are among those of `_operands`. The positions that `topk` gives are not."""
    if node.target is operator.getitem:
        return bool(node.args[1] == 0) or ops.is_view(node.all_input_nodes[0].target)
    return ops.is_view(node.target) or ops.name(node.target) in _MOVING | _SELECTING


def _operands(node: fx.Node) -> list[fx.Node]:
    name, operands = ops.name(node.target), node.all_input_nodes
    return operands[:1] if name in _SELECTING else operands[1:] if name == "where" else operands


def _is_never_negative(node: Any) -> bool:
    name, args = ops.name(node.target), node.args
    if node.target is operator.getitem:
        return ops.name(args[0].target) == "var_mean" and args[1] == 0
    is_square = (name == "pow" and args[1] == 2) or (name == "mul" and args[0] is args[1])
    is_clamped = name in ("clamp", "clamp_min") and isinstance(args[1], int | float) and args[1] >= 0
    return name in _NEVER_NEGATIVE or is_square or is_clamped or getattr(value(node), "dtype", None) == torch.bool


def _must_be_positive(node: Any) -> Any:
    name = ops.name(node.target)
    if name == "pow":
        return None if node.args[1] in (1, 2, 3, 4) else node.args[0]
    return node.args[_NEED_POSITIVE[name]] if name in _NEED_POSITIVE else None


def _indices(node: Any) -> list[tuple[fx.Node, int]]:
    """Each operand that is an index, with its extent. Writes are allowed only if repeated indices cannot race."""
    name, args = ops.name(node.target).removeprefix("_unsafe_"), node.args
    if not any(getattr(value(own), "dtype", None) in (torch.int32, torch.int64) for own in node.all_input_nodes):
        return []
    if name == "embedding":
        return [(args[1], len(value(args[0])))]
    if name in ("gather", "index_select", "index_add", "scatter_add") or node.target is torch.ops.aten.scatter.value:
        return [(args[2], value(args[0]).size(args[1]))]
    if name == "index" or (name == "index_put" and any(args[3:])):
        return [(index, extent) for index, extent in zip(args[1], value(args[0]).shape, strict=False) if index]
    if re.search("index|indices|^scatter|take|unpool|embedding|loss", name):
        raise NoValidInputs(f"{name} needs more of its indices than a range")
    return []
