"""Constructors of nodes. Each works out its result's shape and dtype."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import sympy
import torch

from tfuse.graph.extents import Extent, Shape, canonical
from tfuse.graph.node import ALLOCATES, Attr, Call, Fold, Indexing, Node, Op, Operand, Origin, Result, Scan, Slide, Span
from tfuse.graph.pointwise import OPS

Scalar: TypeAlias = bool | int | float | sympy.Expr


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """Only the constant 1 broadcasts. Tracing has already forced the other extents equal."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((n for n in extents if n != 1), 1) for extents in zip(*padded, strict=True))


def identity(value: torch.Tensor) -> torch.Tensor:
    return value


def _with(shape: Shape, dim: int, extent: Extent) -> Shape:
    return (*shape[:dim], canonical(extent), *shape[dim + 1 :])


class Builder:
    """Makes the nodes of one ATen op, on its device and with its origin."""

    def __init__(self, device: torch.device, origin: Origin) -> None:
        self.device = device
        self.origin = origin

    def node(self, op: Op, args: Sequence[Node], attr: Attr, shape: Shape, dtype: torch.dtype | None = None) -> Node:
        return Node(op, tuple(args), attr, tuple(shape), dtype or args[0].dtype, self.device, self.origin)

    def constant(self, value: Scalar, dtype: torch.dtype) -> Node:
        return self.node("constant", (), value, (), dtype)

    def iota(self, shape: Shape, dtype: torch.dtype = torch.int64) -> Node:
        return self.node("iota", (), None, shape, dtype)

    def iota_along(self, shape: Shape, dim: int, dtype: torch.dtype = torch.int64) -> Node:
        """The coordinate along `dim`, broadcastable to `shape`."""
        return self.iota(_with((1,) * len(shape), dim, shape[dim]), dtype)

    def convert(self, source: Node | Scalar, dtype: torch.dtype) -> Node:
        """`source` as `dtype`, with no rounding of its own."""
        if not isinstance(source, Node):
            return self.constant(source, dtype)
        return source if source.dtype == dtype else self.node("map", [source], "copy", source.shape, dtype)

    def cast(self, source: Node, dtype: torch.dtype) -> Node:
        """`source` as `dtype`, rounded as eager rounds it."""
        return self.node("map", [source], "cast", source.shape, dtype)

    def factor(self, source: Node, dtype: torch.dtype | None = None) -> Node:
        return self.node("map", [source], "factor", source.shape, dtype)

    def map(self, op: str, *operands: Node | Scalar) -> Node:
        """Numbers take the dtype of the tensors, which must agree."""
        values = operands[1:] if op == "where" else operands[3:] if op == "within" else operands
        dtype = next(value.dtype for value in values if isinstance(value, Node))
        args = [operand if isinstance(operand, Node) else self.constant(operand, dtype) for operand in operands]
        shape = broadcast_shape([arg.shape for arg in args])
        return self.node("map", args, op, shape, torch.bool if OPS[op].predicate else dtype)

    def reshape(self, source: Node, shape: Shape) -> Node:
        while source.op == "reshape":
            source = source.args[0]
        return source if source.shape == shape else self.node("reshape", [source], None, shape)

    def permute(self, source: Node, dims: Sequence[int]) -> Node:
        if list(dims) == sorted(dims):
            return source
        return self.node("permute", [source], tuple(dims), tuple(source.shape[dim] for dim in dims))

    def expand(self, source: Node, shape: Shape) -> Node:
        return source if source.shape == shape else self.node("expand", [source], None, shape)

    def slice(self, source: Node, dim: int, start: Extent, length: Extent, step: Extent = 1) -> Node:
        if start == 0 and step == 1 and length == source.shape[dim]:
            return source
        return self.node("slice", [source], Span(dim, canonical(start), step), _with(source.shape, dim, length))

    def window(self, source: Node, background: Node, slide: Slide, count: Extent, size: Extent) -> Node:
        return self.node("window", [source, background], slide, (size, *_with(source.shape, slide.dim, count)))

    def pad(self, source: Node, background: Node, dim: int, start: Extent, length: Extent, step: Extent = 1) -> Node:
        """`length` elements of the background along `dim`, with the source laid over them from `start`."""
        return self.node(
            "pad", [source, background], Span(dim, canonical(start), step), _with(source.shape, dim, length)
        )

    def cat(self, pieces: Sequence[Node], dim: int) -> Node:
        if len(pieces) == 1:
            return pieces[0]
        return self.node("cat", pieces, dim, _with(pieces[0].shape, dim, sum(piece.shape[dim] for piece in pieces)))

    def gather(self, source: Node, indices: Sequence[Node], indexing: Indexing, shape: Shape) -> Node:
        """The indices broadcast to `shape`."""
        return self.node("gather", [source, *indices], indexing, shape)

    def in_range(self, index: Node, extent: Extent, wrap: bool, complaint: str) -> Node:
        """True for each element of `index`. Computing it asserts that the element is a coordinate below `extent`."""
        true = self.expand(self.constant(True, torch.bool), (extent,))
        return self.gather(true, [index], Indexing((None,), wrap, complaint=complaint), index.shape)

    def checked(self, source: Node, holds: Node, complaint: str) -> Node:
        """`source`. Computing an element asserts the condition there."""
        failed = self.convert(self.map("bitwise_not", holds), torch.int32)
        return self.map("where", self.in_range(failed, 1, False, complaint), source, source)

    def scatter(self, target: Node, source: Node, indices: Sequence[Node], indexing: Indexing) -> Node:
        """A copy of `target`, updated with each element of `source`. The indices broadcast to the source."""
        own = self.node("map", [target], "copy", target.shape)
        return self.node("scatter", [own, source, *indices], indexing, target.shape)

    def fold(self, monoid: str, operands: Sequence[Node], dims: Sequence[int]) -> Node:
        shape = tuple(1 if dim in dims else n for dim, n in enumerate(operands[0].shape))
        return self.node("fold", operands, Fold(monoid, tuple(sorted(dims))), shape)

    def part(self, fold: Node, position: int, dtype: torch.dtype | None = None) -> Node:
        return self.node("part", [fold], position, fold.shape, dtype)

    def scan(self, op: str, source: Node, dim: int) -> Node:
        return self.node("scan", [source], Scan(op, dim), source.shape)

    def alias(self, base: Node, shape: Shape, strides: Shape, offset: Extent) -> Node:
        """A view of its buffer, which the host takes."""
        view = Call(identity, (Operand(0, (shape, strides, offset)),), (), "no_op", "it is a view", aliases=True)
        return replace(self.node("result", [self.node("call", [base], view, ())], Result(()), shape), strides=strides)

    def empty(self, like: Node) -> Node:
        """A buffer for calls to fill."""
        how = ("dtype", like.dtype), ("device", self.device)
        new = Call(torch.ops.aten.empty_strided.default, (list(like.shape), list(like.layout)), how, "no_op", ALLOCATES)
        call = self.node("call", [], new, (), like.dtype)
        return replace(self.node("result", [call], Result(()), like.shape), strides=like.layout)
