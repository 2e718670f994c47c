"""Follows one axis from node to node. In each it is a run of neighbouring dimensions, as batch and time are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from tfuse.graph.build import broadcast_shape
from tfuse.graph.extents import Extent, Shape, canonical, dense_strides, exact_quotient, hint, known_le, product
from tfuse.graph.node import Call, Fold, Indexing, Node, Operand

aten = torch.ops.aten
PLAIN_PRODUCTS = aten.mm.default, aten.bmm.default
BIASED_PRODUCTS = aten.addmm.default, aten.baddbmm.default
_JOINED = "add", "maximum", "minimum"  # the monoids that are ops too
_BROADCASTING = "map", "expand", "cut", "part", "fold", "slice", "pad", "cat", "scan"


class Tangled(Exception):
    """A node mixes the elements along the axis, so it cannot be computed in chunks of it."""


class Run(NamedTuple):
    """Dimensions that, flattened, have a multiple of the axis' length. The axis is their outermost factor."""

    start: int
    stop: int

    @property
    def dims(self) -> range:
        return range(self.start, self.stop)

    def extent(self, shape: Shape) -> Extent:
        return product(shape[self.start : self.stop])

    def having(self, shape: Shape, extent: Extent) -> Shape:
        """The shape with this many elements in the run, all in its last dimension."""
        return (*shape[: self.start], *[1] * (len(self.dims) - 1), extent, *shape[self.stop :])


class Use(NamedTuple):
    """An argument that varies along the axis: once it is broadcast to `shape`, it has the run, if one can be found."""

    run: Run | None
    shape: Shape


def runs_in(shape: Shape, length: Extent) -> Iterator[Run]:
    for start in (dim for dim, n in enumerate(shape) if n != 1):
        runs = (Run(start, stop) for stop in range(start + 1, len(shape) + 1))
        if run := next((run for run in runs if exact_quotient(run.extent(shape), length) is not None), None):
            yield run


def space(node: Node) -> Shape:
    """What the node's runs refer to: its shape, with what a fold or a product sums over."""
    if node.op == "fold":
        return broadcast_shape([arg.shape for arg in node.args])
    if node.op == "result":
        return space(node.args[0])
    if node.op != "call":
        return node.shape
    if not is_a_product(node):
        raise Tangled
    *_, (left, _, _), (right, _, _) = matrices(node)
    return (*left[:-1], right[-1], left[-1])


def is_a_product(node: Node) -> bool:
    is_free = node.pattern is not None and not node.must_be_generated
    return is_free and node.attr_as(Call).target in (*PLAIN_PRODUCTS, *BIASED_PRODUCTS)


def is_summed(node: Node, run: Run) -> bool:
    """Whether each chunk gives only a term of the node."""
    if node.op == "fold":
        return run.start in node.attr_as(Fold).dims
    return node.op in ("call", "result") and run.stop == len(space(node))


def uses(node: Node, run: Run, length: Extent) -> Sequence[Use | None]:
    """For each argument. None stands for one that every chunk reads whole."""
    shape = space(node)
    if node.op == "call":
        dims = matrix_dims(node, run)
        return [_through_a_view(*own, length) for own in zip(node.args, matrices(node), dims, strict=True)]
    if node.op == "result":
        return [Use(run, node.args[0].shape)]
    if node.op == "reshape":
        source, outer = node.args[0].shape, product(shape[: run.start])
        return [_use(source, next((r for r in runs_in(source, length) if product(source[: r.start]) == outer), None))]
    if node.op == "permute":
        return [_use(node.args[0].shape, _neighbours(node.attr_as(tuple)[run.start : run.stop]))]
    if node.op == "gather":
        return [_followed(node, run), *(_broadcast(index, shape, run) for index in node.args[1:])]
    if node.op not in _BROADCASTING or _mixes(node, run):
        raise Tangled
    return [_broadcast(arg, shape, run) for arg in node.args]


def _mixes(node: Node, run: Run) -> bool:
    if node.op == "fold":
        monoid, dims = node.attr_as(Fold)
        return not set(dims).isdisjoint(run.dims) and not (monoid in _JOINED and set(dims).issuperset(run.dims))
    dim = node.attr if node.op == "cat" else getattr(node.attr, "dim", None)
    return dim in run.dims


def _use(shape: Shape, run: Run | None) -> Use:
    if run is None:
        raise Tangled
    return Use(run, shape)


def _neighbours(dims: Sequence[int]) -> Run | None:
    run = Run(dims[0], dims[-1] + 1)
    return run if list(dims) == list(run.dims) else None


def _broadcast(arg: Node, shape: Shape, run: Run) -> Use | None:
    missing = min(len(shape) - len(arg.shape), run.start)
    own = (*[1] * (len(shape) - len(arg.shape)), *arg.shape)
    if run.extent(own) == 1:
        return None
    whole = (*own[missing : run.start], *shape[run.start : run.stop], *own[run.stop :])
    return Use(Run(run.start - missing, run.stop - missing), whole)


def _followed(gather: Node, run: Run) -> Use | None:
    source, follows = gather.args[0].shape, gather.attr_as(Indexing).dims
    dims = [dim for dim, own in enumerate(follows) if own in run.dims]
    if dims and [(follows[dim], source[dim]) for dim in dims] != [(dim, gather.shape[dim]) for dim in run.dims]:
        raise Tangled
    return _use(source, _neighbours(dims)) if dims else None


Matrix = tuple[Shape, Shape, Extent]  # as an operand's view


def matrices(call: Node) -> list[Matrix]:
    """A product's bias, if it has one, and its factors."""
    operands = (own for own in call.attr_as(Call).args if isinstance(own, Operand))
    return [own.view or (base.shape, base.layout, 0) for own, base in zip(operands, call.args, strict=True)]


def matrix_dims(call: Node, run: Run) -> list[int | None]:
    """The dimension of each of the `matrices` that has the axis."""
    *bias, _, _ = matrices(call)
    depth = len(space(call)) - 1
    if len(run.dims) > 1 or (bias and run.start == depth):
        raise Tangled
    left, right = {depth: (depth - 1, depth - 2), depth - 1: (None, depth - 1), depth - 2: (depth - 2, None)}.get(
        run.start, (0, 0)
    )
    own = [(shape, run.start - depth + len(shape)) for shape, _, _ in bias]
    return [*(dim if dim >= 0 and shape[dim] != 1 else None for shape, dim in own), left, right]


def order_of(node: Node) -> list[int]:
    """Its buffer's dimensions, from the outermost."""
    return sorted(range(len(node.shape)), key=lambda dim: -hint(node.layout[dim]))


def is_flat(node: Node, run: Run) -> bool:
    """Whether one stride walks the run in its buffer."""
    steps = [(node.shape[dim], node.layout[dim]) for dim in run.dims if node.shape[dim] != 1]
    return all(outer == product(inner) for (_, outer), inner in itertools.pairwise(steps))


def _through_a_view(base: Node, matrix: Matrix, dim: int | None, length: Extent) -> Use | None:
    """A chunk of the base serves a chunk of the view if the other dimensions lie wholly inside or outside the axis."""
    if dim is None:
        return None
    shape, strides, offset = matrix
    reach = product((shape[dim], strides[dim]))
    others = [own for n, own in enumerate(zip(shape, strides, strict=True)) if n != dim and own[0] != 1]
    inside = sum((n - 1) * stride for n, stride in others if exact_quotient(stride, reach) is None)
    dense = dense_strides(base.shape, order_of(base))
    is_dense = all(n == 1 or a == b for n, a, b in zip(base.shape, base.layout, dense, strict=True))
    runs = runs_in(base.shape, length) if is_dense and known_le(canonical(offset + inside + 1), strides[dim]) else ()
    found = (r for r in runs if is_flat(base, r) and product((base.shape[r.start], base.layout[r.start])) == reach)
    return Use(next(found, None), base.shape)
