"""Which element of each operand a node reads. Views only map coordinates; they emit no code."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tfuse.errors import ScheduleError
from tfuse.graph.extents import Extent, Shape, canonical, dense_strides, exact_quotient, floor_divide, known_le, product
from tfuse.graph.index import ALWAYS, ZERO, Axis, Guards, Index, conjunction, guard
from tfuse.graph.node import Node, Slide, Span
from tfuse.graph.variants import Variant

# A dimension cut into at most this many equal pieces computes them all and selects one. Unrolling the
# piece then shares the work. With more pieces, guards keep the loads of the others from being issued.
MAX_SHARED_PIECES = 4
# Each reshape of a transposed tensor doubles its index. This allows six in a row, or two of rank 5.
MAX_INTRICACY = 4096


class Coordinate(NamedTuple):
    """A position along one dimension. It lies inside the dimension wherever its guards hold."""

    index: Index  # type: ignore[assignment]
    guards: Guards = ALWAYS


Point: TypeAlias = tuple[Coordinate, ...]
Divide: TypeAlias = Callable[[Index, Extent], tuple[Index, Index]]
ORIGIN = Coordinate(ZERO)


class Read(NamedTuple):
    """A node reads `operand` at `point`. For a cat or a pad, the first read whose `when` holds is the result."""

    operand: Node
    point: Point
    when: Guards = ALWAYS


@lru_cache(maxsize=1 << 12)
def point_axes(point: Point) -> frozenset[Axis]:
    return frozenset().union(*(i.axes for c in point for i in (c.index, *(g.index for g in c.guards))))


@lru_cache(maxsize=1 << 12)
def point_guards(point: Point) -> Guards:
    return conjunction(c.guards for c in point)


@lru_cache(maxsize=1 << 12)
def offset(point: Point, strides: Shape) -> Index:
    return Index.sum(zip([c.index for c in point], strides, strict=True))


def broadcast(operand: Node, point: Point) -> Read:
    """The read of an operand that may lack leading dimensions, or have extent 1 where its reader does not."""
    own = point[len(point) - len(operand.shape) :]
    if 1 in operand.shape:
        own = tuple([ORIGIN if n == 1 else c for n, c in zip(operand.shape, own, strict=True)])
    return Read(operand, own)


def reads(node: Node, point: Point, variant: Variant, divide: Divide = Index.divmod) -> list[Read]:
    """What a map, a view, a cat, a pad or a product reads to give its element at `point`."""

    def moved(dim: int, coordinate: Coordinate) -> Point:
        return (*point[:dim], coordinate, *point[dim + 1 :])

    source = node.args[0]
    match node.op:
        case "reshape":
            return [Read(source, reshape(point, variant.shape(node.shape), variant.shape(source.shape), divide))]
        case "permute":
            return [Read(source, tuple(point[node.attr_as(tuple).index(dim)] for dim in range(len(point))))]
        case "slice":
            dim, start, step = node.attr_as(Span)
            return [
                Read(source, moved(dim, point[dim]._replace(index=point[dim].index * variant(step) + variant(start))))
            ]
        case "window":
            (dim, step, before, dilation), (tap, *rest) = node.attr_as(Slide), point
            index = rest[dim].index * step + tap.index * dilation + -variant(before)
            when = conjunction([guard(index, ">=", 0), guard(index, "<", variant(source.shape[dim]))])
            inside = Coordinate(index, conjunction([rest[dim].guards, tap.guards, when]))
            return [Read(source, (*rest[:dim], inside, *rest[dim + 1 :]), when), broadcast(node.args[1], point)]
        case "pad":
            dim, start, step = node.attr_as(Span)
            extents = variant(start), variant(source.shape[dim]), variant(node.shape[dim])
            inside, when = _window(point[dim], *extents, variant(step), divide)
            return [Read(source, moved(dim, inside), when), broadcast(node.args[1], point)]
        case "cat":
            dim, start, pieces = node.attr_as(int), 0, []
            for piece in node.args:
                length = variant(piece.shape[dim])
                inside, when = _window(point[dim], start, length, variant(node.shape[dim]), 1, divide)
                pieces.append(Read(piece, moved(dim, inside), when))
                start = canonical(start + length)
            return pieces
    return [broadcast(operand, point) for operand in node.operands]


def _window(
    at: Coordinate, start: Extent, length: Extent, total: Extent, step: Extent, divide: Divide
) -> tuple[Coordinate, Guards]:
    """Where `at` falls in a piece of `length` elements laid from `start` every `step`, and when it does."""
    index, aligned = at.index, ALWAYS
    if step != 1:
        index, phase = divide(index, step)
        first = floor_divide(start, step)
        start, aligned = first, guard(phase, "==", canonical(start - first * step))
    else:
        count, number = exact_quotient(total, length), exact_quotient(start, length)
        if isinstance(count, int) and 1 < count <= MAX_SHARED_PIECES and number is not None:
            piece, rest = divide(index, length)
            if all(isinstance(atom, Axis) for atom in rest.terms):
                return Coordinate(rest, at.guards), guard(piece, "==", number)
            index = piece * length + rest
    index += -start
    inside = conjunction([guard(index, ">=", 0), guard(index, "<", length)])
    return Coordinate(index, conjunction([at.guards, inside])), conjunction([aligned, inside])


def reshape(point: Point, shape: Shape, source: Shape, divide: Divide = Index.divmod) -> Point:
    """The point of a tensor of shape `source` that has the same row-major position as `point` in `shape`."""
    result = [ORIGIN] * len(source)
    for own, strides, others in _matching_dims(shape, source):
        coordinates = tuple([point[dim] for dim in own])
        position = offset(coordinates, strides)
        if position.intricacy > MAX_INTRICACY:
            raise ScheduleError("its addresses would take too many divisions")
        guards = point_guards(coordinates)
        for dim in reversed(others[1:]):
            position, remainder = divide(position, source[dim])
            result[dim] = _guarded(remainder, source[dim], guards)
        if others:
            result[others[0]] = _guarded(position, source[others[0]], guards)
    return tuple(result)


def _guarded(index: Index, extent: Extent, guards: Guards) -> Coordinate:
    """A plain index that cannot leave its dimension needs no guards, and spreads none to small operands."""
    safe = guards and all(isinstance(atom, Axis) for atom in index.terms) and index.at_least(0) and index.below(extent)
    return Coordinate(index, ALWAYS if safe else guards)


@lru_cache(maxsize=1 << 12)
def _matching_dims(a: Shape, b: Shape) -> list[tuple[list[int], Shape, list[int]]]:
    """The shortest runs of dimensions of `a` and `b` known to hold equally many elements, and `a`'s strides."""
    left, right = ([dim for dim, n in enumerate(shape) if n != 1] for shape in (a, b))
    runs = []
    while left and right:
        i = j = 1
        while i < len(left) or j < len(right):
            ours, theirs = product(a[d] for d in left[:i]), product(b[d] for d in right[:j])
            if ours == theirs and i < len(left) and j < len(right):
                break
            smaller = known_le(ours, theirs) or exact_quotient(theirs, ours) is not None
            if j == len(right) or (smaller and i < len(left)):
                i += 1
            else:
                j += 1
        runs.append((left[:i], dense_strides(tuple(a[dim] for dim in left[:i])), right[:j]))
        left, right = left[i:], right[j:]
    return runs
