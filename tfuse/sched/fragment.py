"""A fragment: the nodes that one kernel computes, between the buffers it loads and those it stores."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import sympy

from tfuse.errors import ScheduleError
from tfuse.graph import coordinates
from tfuse.graph.coordinates import Divide, Point
from tfuse.graph.extents import Extent, canonical, hint, symbols_in
from tfuse.graph.index import Index
from tfuse.graph.node import Indexing, Node
from tfuse.graph.order import post_order
from tfuse.graph.variants import Variant
from tfuse.sched.values import Buffer

# Pieces of a cat are stored apart only if each then fills whole 32-byte sectors.
SECTOR_BYTES = 32
MAX_VIEWS = 32  # that a cat is looked for behind


class Output(NamedTuple):
    """Every element of `node` is stored in the buffer of `root`, at the point that `place` gives.

    For a scatter, `place` is given the point that its indices address.
    """

    root: Node
    node: Node
    place: Callable[[Point, Divide], Point]


class Fragment:
    def __init__(self, roots: Iterable[Node], is_stored: Callable[[Node], bool]) -> None:
        """The roots and all that they need, back to other nodes for which `is_stored` holds."""
        self.roots = tuple(roots)
        own = set(self.roots)
        loads: dict[Node, None] = {}

        def needs(node: Node) -> tuple[Node, ...]:
            if node in own or not is_stored(node):
                return node.operands
            loads[node] = None
            return ()

        order = post_order(self.roots, needs)
        self.body = tuple([node for node in order if node not in loads])  # each node after its operands
        self.loads = tuple(loads)
        # The nodes that name its buffers. A write or a scatter goes to the buffer of its target.
        self.buffers = tuple(dict.fromkeys([*loads, *map(target, self.roots)]))

    @cached_property
    def key(self) -> Hashable:
        """Equal for fragments that the same kernel computes."""
        return self._described(attrgetter("signature"))

    @cached_property
    def outline(self) -> Hashable:
        """Equal too where only their numbers differ."""
        return self._described(attrgetter("outline"))

    def _described(self, describe: Callable[[Node], Hashable]) -> Hashable:
        number = {node: n for n, node in enumerate((*self.loads, *self.body))}
        owners = [node.storage for node in self.buffers]
        return (
            tuple((n.shape, n.buffer_dtype, n.layout, owners.index(n.storage)) for n in self.buffers),
            tuple((number[root], self.buffers.index(target(root))) for root in self.roots),
            tuple([(describe(n), n.widened, n.origin.rounded, *map(number.get, n.operands)) for n in self.body]),
        )

    @cached_property
    def symbols(self) -> frozenset[sympy.Symbol]:
        return self.size_symbols.union(*(node.symbols for node in self.body if node.op == "constant"))

    @cached_property
    def size_symbols(self) -> frozenset[sympy.Symbol]:
        """The symbols that shape the kernel. Others are only operands of its arithmetic."""
        inside = [(node.shape, node.attr) for node in self.body if node.symbols and node.op != "constant"]
        return frozenset(symbols_in(inside, [(node.shape, node.layout) for node in self.buffers]))

    def buffer(self, node: Node, variant: Variant) -> Buffer:
        reach = sum((variant(n) - 1) * variant(stride) for n, stride in zip(node.shape, node.layout, strict=True))
        return Buffer(self.buffers.index(node), node.buffer_dtype, canonical(reach + 1))

    def outputs(self, variant: Variant) -> Iterator[Output]:
        # Were it stored in pieces, a cat that other results are computed from would be loaded twice.
        computing = (node for node in self.body if node.op in ("map", "fold")) if len(self.roots) > 1 else ()
        read = {operand for node in computing for operand in node.operands}
        for root in self.roots:
            if root.op == "scatter" and root.args[2:] and any(node.storage is root.storage for node in self.loads):
                raise ScheduleError("indices may repeat, so a scatter cannot read what it overwrites")
            whole = Output(root, root.args[1] if root.op in ("write", "scatter") else root, _placing(root, variant))
            is_apart = root.op not in ("write", "scatter") and root not in read
            pieces = self._pieces(whole, variant) if is_apart else None
            yield from (out for out in pieces or [whole] if 0 not in variant.shape(out.node.shape))

    def _pieces(self, output: Output, variant: Variant, depth: int = 0) -> list[Output] | None:
        """If the output is a cat behind copies and invertible views, one output for each piece."""
        root, node, place = output
        if node not in self.body or (node is not root and node in self.roots) or depth > MAX_VIEWS:
            return None
        shape = variant.shape(node.shape)

        def through(source: Node, move: Callable[[Point, Divide], Point]) -> Output:
            return Output(root, source, lambda point, divide: place(move(point, divide), divide))

        if node.op == "map" and node.attr == "copy" and node.args[0].dtype == node.dtype:
            return self._pieces(Output(root, node.args[0], place), variant, depth + 1)
        if node.op == "permute":
            return self._pieces(
                through(node.args[0], lambda p, _: tuple(p[dim] for dim in node.attr_as(tuple))), variant, depth + 1
            )
        if node.op == "reshape":
            inner = variant.shape(node.args[0].shape)
            return self._pieces(
                through(node.args[0], lambda p, d: coordinates.reshape(p, inner, shape, d)), variant, depth + 1
            )
        if node.op != "cat":
            return None
        dim, pieces = node.attr_as(int), []
        start: Extent = 0
        for piece in node.args:
            out = through(piece, _shift(dim, start))
            pieces.append(out)
            start = canonical(start + variant(piece.shape[dim]))
        second = tuple(coordinates.Coordinate(Index(constant=int(d == dim))) for d in range(len(shape)))
        stride = hint(coordinates.offset(place(second, Index.divmod), variant.shape(root.layout)).constant)
        longest = max(hint(variant(piece.shape[dim])) for piece in node.args)
        if stride * longest * node.dtype.itemsize < SECTOR_BYTES:
            return None
        return [small for piece in pieces for small in self._pieces(piece, variant, depth + 1) or [piece]]


def window(scatter: Node) -> Node:
    """The view of a scatter's target that its indices address."""
    return scatter.args[0].viewed(scatter.attr_as(Indexing).through)


def _placing(root: Node, variant: Variant) -> Callable[[Point, Divide], Point]:
    def place(point: Point, divide: Divide) -> Point:
        node = window(root)
        while node is not target(root):
            ((node, point, _),) = coordinates.reads(node, point, variant, divide)
        return point

    return place if root.op == "scatter" else lambda point, _: point


def _shift(dim: int, start: Extent) -> Callable[[Point, Divide], Point]:
    return lambda point, _: (*point[:dim], point[dim]._replace(index=point[dim].index + start), *point[dim + 1 :])


def target(node: Node) -> Node:
    """The node that names the buffer which holds `node`."""
    return node.args[0] if node.op in ("write", "scatter") else node
