"""Axis inference: which dimensions of a fragment's outputs and folds are one axis.

Every output and every fold starts with fresh axes. Walking from the outputs to the loads, an axis
is refined into factors where that spares a div or a mod, and two axes are unified where one tensor
is read along both. Either step only renames bound variables, so it can make a kernel slow but not
wrong, as long as the axes of one output, or of one fold and its point, stay apart.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable

from tfuse.errors import ScheduleError
from tfuse.graph.coordinates import ORIGIN, Coordinate, Point, Read, broadcast, point_axes, reads
from tfuse.graph.extents import Extent, exact_quotient, hint, known_le
from tfuse.graph.index import ZERO, Axis, Index, Loaded, substitute_guards
from tfuse.graph.invariance import IN_ORDER, PAIRWISE
from tfuse.graph.node import Fold, Indexing, Node, Scan
from tfuse.graph.variants import Variant
from tfuse.sched.fragment import Fragment, Output

# Fusing a chain of stencils multiplies the points at which its first node is computed.
MAX_POINTS = 128
# A slice shares axes with the whole dimension only if it is one of this few equal parts.
MAX_PARTS = 4


class Inference:
    def __init__(self, fragment: Fragment, outputs: list[Output], variant: Variant) -> None:
        self.variant = variant
        self._serial = itertools.count()
        self._replaced: dict[Axis, Index] = {}
        self._apart: dict[Axis, set[Axis]] = defaultdict(set)
        self._whole: set[Axis] = set()  # scanned, or folded in a fixed order, so never refined
        self._loaded: dict[Axis, Point] = {}  # stand-ins for gathered coordinates, and where they are read
        self._points: dict[Node, list[Point]] = defaultdict(list)

        self.stored = [self._fresh_point(output.node, range(len(output.node.shape))) for output in outputs]
        self.folded: dict[Node, Point] = {}
        for output, point in zip(outputs, self.stored, strict=True):
            self._keep_apart(point_axes(point), point_axes(point))
            self._points[output.node].append(point)
            if output.root.op == "scatter":
                self._request(broadcast(index, point) for index in output.root.args[2:])
            else:
                output.place(point, self._divide)
        for node in reversed(fragment.body):
            for point in self._distinct_points(node):
                self._request(self._reads(node, self.resolve_point(point)))
        for node in fragment.loads:
            self._distinct_points(node)

    def resolve(self, index: Index) -> Index:
        return index.substitute(self._replacement)

    def resolve_point(self, point: Point) -> Point:
        if self._replaced.keys().isdisjoint(point_axes(point)):
            return point
        return tuple(Coordinate(self.resolve(c.index), substitute_guards(c.guards, self._replacement)) for c in point)

    def _replacement(self, leaf: Axis | Loaded) -> Index | None:
        if not isinstance(leaf, Axis) or leaf not in self._replaced:
            return None
        index = self._replaced[leaf] = self.resolve(self._replaced[leaf])
        return index

    def _fresh(self, extent: Extent) -> Axis:
        return Axis(f"_{next(self._serial)}", extent)

    def _fresh_point(self, node: Node, dims: Iterable[int]) -> Point:
        shape = self.variant.shape(node.shape)
        fresh = {dim: Coordinate(Index.of(self._fresh(shape[dim]))) for dim in dims if shape[dim] != 1}
        return tuple(fresh.get(dim, ORIGIN) for dim in range(len(shape)))

    def _request(self, wanted: Iterable[Read]) -> None:
        for read in wanted:
            if read.operand.op != "constant" and 0 not in self.variant.shape(read.operand.shape):
                self._points[read.operand].append(read.point)

    def _reads(self, node: Node, point: Point) -> list[Read]:
        match node.op:
            case "constant" | "iota":
                return []
            case "fold":
                if node not in self.folded:
                    self.folded[node] = self._fresh_point(node.args[0], node.attr_as(Fold).dims)
                bound = self.resolve_point(self.folded[node])
                if node.attr_as(Fold).monoid in (IN_ORDER, *PAIRWISE.values()):
                    self._whole |= point_axes(bound)
                self._keep_apart(point_axes(bound), point_axes(bound) | self._free_axes(point))
                return [broadcast(arg, within_fold(node, point, bound)) for arg in node.args]
            case "scan":
                if isinstance(axis := point[node.attr_as(Scan).dim].index.atom, Axis):
                    self._whole.add(axis)
                return [Read(node.args[0], point)]
            case "gather":
                source, *indices = node.args
                lookups = [broadcast(index, point) for index in indices]
                stand_ins = [self._fresh(2) for _ in lookups]
                self._loaded.update(zip(stand_ins, (read.point for read in lookups), strict=True))
                found = iter(Coordinate(Index.of(axis)) for axis in stand_ins)
                return [
                    *lookups,
                    Read(source, tuple(next(found) if d is None else point[d] for d in node.attr_as(Indexing).dims)),
                ]
        return reads(node, point, self.variant, self._divide)

    def _free_axes(self, point: Point) -> frozenset[Axis]:
        axes = point_axes(self.resolve_point(point))
        return axes.union(*(self._free_axes(self._loaded[axis]) for axis in axes if axis in self._loaded))

    def _distinct_points(self, node: Node) -> list[Point]:
        if len(self._points[node]) == 1:
            return self._points[node]
        kept: list[Point] = []
        for point in dict.fromkeys(map(self.resolve_point, self._points[node])):
            if not kept:
                kept = [point]
                continue
            for other in kept[:MAX_PARTS]:
                for ours, theirs in zip(point, other, strict=True):
                    while self._unify_one(self.resolve(ours.index), self.resolve(theirs.index)):
                        pass
            kept = list(dict.fromkeys(map(self.resolve_point, [*kept, point])))
            if len(kept) > MAX_POINTS and node.op == "map":
                raise ScheduleError(f"it would compute one tensor at more than {MAX_POINTS} positions")
        return kept

    def _divide(self, index: Index, divisor: Extent) -> tuple[Index, Index]:
        for axis, coefficient in self._own_terms(self.resolve(index)):
            inner = exact_quotient(divisor, coefficient)
            if inner is not None:
                self._refine(axis, inner)
        return self.resolve(index).divmod(divisor)

    def _own_terms(self, index: Index) -> list[tuple[Axis, Extent]]:
        return [(a, c) for a, c in index.terms.items() if isinstance(a, Axis) and a not in self._loaded]

    def _refine(self, axis: Axis, inner: Extent) -> bool:
        """Replace `axis` with `outer * inner + rest`, if `inner` is a proper factor of its extent."""
        outer = exact_quotient(axis.extent, inner)
        if outer is None or outer == 1 or inner == 1 or axis in self._whole or not known_le(0, inner):
            return False
        factors = self._fresh(outer), self._fresh(inner)
        self._replaced[axis] = Index({factors[0]: inner, factors[1]: 1})
        self._keep_apart(factors, {*factors, *self._apart[axis]})
        return True

    def _unify_one(self, ours: Index, theirs: Index) -> bool:
        """Take one step towards making two coordinates of one dimension vary alike."""
        if ours.terms == theirs.terms:
            return False
        for (a, step), (b, other_step) in itertools.product(self._own_terms(ours), self._own_terms(theirs)):
            if step != other_step or a in theirs.terms or b in ours.terms or b in self._apart[a]:
                continue
            if a.extent == b.extent:
                self._replaced[a] = Index.of(b)
                self._keep_apart([b], self._apart[a])
                self._whole |= {b} if a in self._whole else set()
                return True
            small, large = sorted((a, b), key=lambda axis: hint(axis.extent))
            tiles = ours.range == theirs.range or hint(large.extent) <= MAX_PARTS * hint(small.extent)
            if tiles and self._refine(large, small.extent):
                return True
        return False

    def _keep_apart(self, these: Iterable[Axis], those: Iterable[Axis]) -> None:
        for a, b in itertools.product(these, list(those)):
            if a != b:
                self._apart[a].add(b)
                self._apart[b].add(a)


def within_fold(fold: Node, point: Point, bound: Point) -> Point:
    """The point at which a fold reads its operands."""
    return tuple(bound[dim] if dim in fold.attr_as(Fold).dims else c for dim, c in enumerate(point))


def ordered_axes(index: Index) -> list[Axis]:
    """The axes that a refined dimension consists of, from the outermost."""
    if index == ZERO:
        return []
    return sorted((a for a in index.terms if isinstance(a, Axis)), key=lambda axis: -hint(index.terms[axis]))
