"""Domains: a fragment as stores of scalar expressions over named axes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Container, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch

from tfuse.errors import ScheduleError
from tfuse.graph.coordinates import Coordinate, Point, Read, broadcast, offset, point_axes, point_guards, reads
from tfuse.graph.extents import bounds, dense_strides, hint
from tfuse.graph.index import NEVER, Axis, Index, Loaded, conjunction, guard
from tfuse.graph.node import Fold, Indexing, Node, Scan
from tfuse.graph.pointwise import OPS
from tfuse.graph.variants import Variant
from tfuse.sched import values
from tfuse.sched.axes import Inference, ordered_axes, within_fold
from tfuse.sched.codes import is_made_of_codes
from tfuse.sched.fragment import Fragment, Output, target, window
from tfuse.sched.masks import with_guards
from tfuse.sched.monoids import MONOIDS
from tfuse.sched.products import Matrices, has_a_products_digits, matrices
from tfuse.sched.sums import simpler_sum
from tfuse.sched.values import Buffer, Check, Value

MAX_FOLD_KINDS, LONGEST_GROUP = 5, 256

# A step of the pull: it yields each read that it needs and is sent the value, so that a long chain needs no recursion.
Pull = Generator[Read, Value, Value]


@dataclass(frozen=True)
class Domain:
    """Stores that share their axes, and so a schedule."""

    axes: tuple[Axis, ...]
    stores: tuple[Value, ...]
    edge: Axis | None = None  # of a peeled domain: the few elements of each row that its aligned body leaves
    shares: frozenset[Axis] = values.NO_AXES  # of a finishing domain: its axes that run over partial results
    unpeeled: Domain | None = field(default=None, compare=False)

    @cached_property
    def values(self) -> list[Value]:
        return values.in_order(self.stores)

    @cached_property
    def accesses(self) -> list[Value]:
        return [value for value in self.values if value.op in ("load", "store")]

    @property
    def partial_bytes(self) -> int:
        """Of the partial results that it joins."""
        return sum(hint(own.span) * own.dtype.itemsize for own in self.loaded if own.is_partial)

    @cached_property
    def heavy(self) -> dict[Value, int]:
        """The accesses that move the bulk of the data, with their bytes, from the largest."""
        sizes = {
            a: math.prod(hint(axis.extent) for axis in a.index.axes) * a.buffer.dtype.itemsize for a in self.accesses
        }
        ordered = sorted(sizes, key=lambda access: -sizes[access])
        return {access: sizes[access] for access in ordered if sizes[access] * 6 >= sizes[ordered[0]]}

    @cached_property
    def folds(self) -> list[Value]:
        """Its folds and scans."""
        return [value for value in self.values if value.op in ("fold", "scan")]

    @cached_property
    def products(self) -> dict[Value, Matrices]:
        """The folds that tensor cores can take."""
        return {fold: found for fold in self.folds if (found := matrices(fold))}

    @cached_property
    def grouped(self) -> frozenset[Axis]:
        """The short inner axes of a sum of codes, over those that share a byte or a scale. No tile cuts them."""
        found: set[Axis] = set()
        for fold in (own for own in self.products if is_made_of_codes(own)):
            inner = [axis for axis in self.axes if axis in fold.over][1:]
            found.update(inner if math.prod(bounds(axis.extent)[1] for axis in inner) <= LONGEST_GROUP else ())
        return frozenset(found)

    @cached_property
    def loaded(self) -> set[Buffer]:
        return {value.buffer for value in self.accesses if value.op == "load"}

    @cached_property
    def fold_kinds(self) -> list[frozenset[Axis]]:
        """The different sets of axes that it folds along."""
        return list(dict.fromkeys(fold.over for fold in self.folds))

    def waiting_for(self, folds: Container[Value]) -> tuple[list[Value], set[Value]]:
        """If these folds are spread over the grid: those that can start at once, and all that is unknown meanwhile."""
        first: list[Value] = []
        waiting: set[Value] = set()
        for value in self.values if folds else ():
            if not waiting.isdisjoint(value.needs):
                waiting.add(value)
            elif value in folds:
                first.append(value)
                waiting.add(value)
        return first, waiting

    def binders(self, axis: Axis) -> frozenset[Value]:
        """The stores, folds and scans that run over the axis."""
        return frozenset(value for value in (*self.stores, *self.folds) if axis in value.over)


def domains(fragment: Fragment, variant: Variant, named: bool = True) -> list[Domain]:
    """Raises `ScheduleError` if no kernel can compute the fragment. A schedule needs `named` axes; an estimate none."""
    outputs = list(fragment.outputs(variant))
    inference = Inference(fragment, outputs, variant)
    stored = [inference.resolve_point(point) for point in inference.stored]
    folded = {node: inference.resolve_point(point) for node, point in inference.folded.items()}
    puller = _Puller(fragment, variant, folded)
    stores = [puller.store(output, point) for output, point in zip(outputs, stored, strict=True)]
    if any(node.attr == "factor" for node in fragment.body):
        stores = with_guards(stores)
    points = [*stored, *puller.fold_points]
    result = [_named(group, points) if named else Domain((), tuple(group)) for group in _sharing_axes(stores)]
    if any(len(domain.fold_kinds) > MAX_FOLD_KINDS for domain in result):
        raise ScheduleError(f"one kernel folds along at most {MAX_FOLD_KINDS} different sets of axes")
    _check_overwrites(fragment, result)
    return result


class _Puller:
    """Builds the value of a node at a point from the values of its operands."""

    def __init__(self, fragment: Fragment, variant: Variant, folded: dict[Node, Point]) -> None:
        self.fragment, self.variant, self.folded = fragment, variant, folded
        self.loads = set(fragment.loads)
        self.memo: dict[tuple[Node, Point], Value] = {}
        self.fold_points: list[Point] = []
        self.parts: dict[Node, set[int]] = defaultdict(set)  # that are read of each fold
        for node in (node for node in fragment.body if node.op == "part"):
            self.parts[node.args[0]].add(node.attr_as(int))

    def store(self, output: Output, point: Point) -> Value:
        root = output.root
        value = self.run(self.read(Read(output.node, point)))
        where, atomic = point, None
        if root.op == "scatter":
            found = [self.run(self.read(broadcast(index, point))) for index in root.args[2:]]
            how = root.attr_as(Indexing)
            where, atomic = self.indexed(window(root), how, root.args[2:], found, point), how.combine
        picked = [c.index.atom for c in where if isinstance(c.index.atom, Loaded)]
        where = output.place(where, Index.divmod)
        address = offset(where, self.variant.shape(target(root).layout))
        # A view may drop an index into one element. It is 0, but must still be checked.
        address = Index.sum([(address, 1), *((Index.of(atom), 1) for atom in picked if atom not in address.leaves)])
        buffer = self.fragment.buffer(target(root), self.variant)
        return values.store(buffer, address, value, point_axes(point), point_guards(where), atomic)

    def read(self, read: Read) -> Pull:
        return (yield read)

    def run(self, first: Pull) -> Value:
        stack: list[tuple[Pull, Read | None]] = [(first, None)]
        value: Value | None = None
        while stack:
            try:
                read = next(stack[-1][0]) if value is None else stack[-1][0].send(value)
            except StopIteration as stop:
                value, done = stop.value, stack.pop()[1]
                if done is not None:
                    # Readers in this kernel must see what later kernels will load.
                    node = done.operand
                    kept = (node in self.fragment.roots or node.origin.rounded) and node.op != "fold"
                    value = values.rounded(stop.value, node.buffer_dtype) if kept else stop.value
                    self.memo[done[:2]] = value
            else:
                value = self.memo.get(read[:2])
                if value is None:
                    stack.append((self.pull(read.operand, read.point), read))
        assert value is not None
        return value

    def pull(self, node: Node, point: Point) -> Pull:
        variant = self.variant
        if 0 in variant.shape(node.shape):
            return values.const(0, node.dtype)
        if node in self.loads:
            address = offset(point, variant.shape(node.layout))
            return values.load(self.fragment.buffer(node, variant), address, point_guards(point))
        match node.op:
            case "constant":
                number = node.attr if isinstance(node.attr, float) else variant(node.attr)
                return values.const(number, node.dtype)
            case "iota":
                return Value("index", node.dtype, index=offset(point, dense_strides(variant.shape(node.shape))))
            case "fold":
                return (yield from self.fold(node, point))
            case "part":
                whole = yield Read(node.args[0], point)
                position = node.attr_as(int)
                if whole.op == "tuple":
                    return whole.sources[position]
                return values.part(whole, position) if whole.op == "fold" else whole
            case "scan":
                return (yield from self.scan(node, point))
            case "gather":
                found = []
                for index in node.args[1:]:
                    found.append((yield broadcast(index, point)))
                how = node.attr_as(Indexing)
                where = self.indexed(node.args[0], how, node.args[1:], found, point)
                picked = (c.index.atom for c, dim in zip(where, how.dims, strict=True) if dim is None)
                return _checking((yield Read(node.args[0], where)), [a.value for a in picked if isinstance(a, Loaded)])
        wanted = [read for read in reads(node, point, variant) if read.when != NEVER]
        operands = []
        for read in wanted:
            operands.append(self.memo.get(read[:2]) or (yield read))
        if node.op == "map":
            return _map(node, operands)
        value = operands[-1] if operands else values.const(0, node.dtype)
        for read, operand in reversed(list(zip(wanted[:-1], operands, strict=False))):
            value = values.select(read.when, operand, value)
        return value

    def fold(self, node: Node, point: Point) -> Pull:
        name = node.attr_as(Fold).monoid
        bound = self.folded[node]
        over = point_axes(bound)
        if over & point_axes(point):
            raise ScheduleError("a fold would capture an axis of its own result")
        inner = within_fold(node, point, bound)
        self.fold_points.append(inner)
        operands = []
        for arg in node.args:
            operands.append((yield broadcast(arg, inner)))
        if MONOIDS[name].compares:
            operands[0] = values.rounded(operands[0], node.args[0].dtype)
        if (plain := MONOIDS[name].of_the_first) and self.parts[node] == {0}:
            name, operands = plain, operands[:1]
        state = MONOIDS[name].lift(*operands)
        if any(axis.extent == 0 for axis in over):
            state = MONOIDS[name].identity(state)
            return state[0] if len(state) == 1 else Value("tuple", node.dtype, None, state)
        if name == "add" and (simpler := simpler_sum(state[0], over)) is not None:
            return simpler
        whole = Value("fold", state[0].dtype, name, state, over=over)
        if finish := MONOIDS[name].finish:
            return Value("tuple", node.dtype, None, finish(tuple(values.part(whole, k) for k in range(len(state)))))
        return values.part(whole, 0) if len(state) == 1 else whole

    def scan(self, node: Node, point: Point) -> Pull:
        op, dim = node.attr_as(Scan)
        source = yield Read(node.args[0], point)
        extent, axis = self.variant(node.shape[dim]), point[dim].index.atom
        if extent == 1:
            return source
        others = point_axes((*point[:dim], *point[dim + 1 :]))
        if not isinstance(axis, Axis) or axis.extent != extent or point[dim].guards or axis in others:
            raise ScheduleError("a scan is read in another order than it is computed")
        return Value("scan", source.dtype, op, (source,), over=frozenset([axis]))

    def indexed(self, tensor: Node, how: Indexing, indices: Iterable[Node], found: list[Value], point: Point) -> Point:
        """The point of `tensor` that a gather or a scatter addresses, given the values `found` in its indices."""
        lookups = zip(indices, found, strict=True)
        result = []
        for extent, dim in zip(self.variant.shape(tensor.shape), how.dims, strict=True):
            if dim is not None:
                result.append(point[dim])
                continue
            index, value = next(lookups)
            valid = point_guards(broadcast(index, point).point)
            checked = Value("checked", torch.int64, Check(extent, how.wrap, how.complaint), (value,), guards=valid)
            not_empty = guard(Index(), "<", extent)
            result.append(Coordinate(Index.of(Loaded(checked, extent)), conjunction([valid, not_empty])))
        return tuple(result)


def _checking(value: Value, indices: list[Value]) -> Value:
    """The value, made to need each index. One into a constant or an empty tensor addresses nothing, but must raise."""
    needed = set(values.in_order([value]))
    for index in (index for index in indices if index not in needed):
        in_range = values.apply("ge", index, values.const(0, index.dtype))
        value = values.apply("where", in_range, value, values.const(0, value.dtype))
    return value


def _map(node: Node, operands: list[Value]) -> Value:
    if node.attr == "factor":
        return values.factor(operands[0], node.args[0].dtype, node.dtype)
    if node.attr == "cast" or (node.attr != "copy" and OPS[node.attr_as(str)].jumps):
        operands = [values.rounded(value, arg.dtype) for value, arg in zip(operands, node.args, strict=True)]
    if node.attr in ("copy", "cast"):
        value = values.convert(operands[0], node.dtype)
        return values.rounded(value, node.dtype) if node.attr == "cast" else value
    if node.attr == "div" and node.origin.rounded and node.dtype == torch.float32:
        return values.apply("exact_div", *operands)
    if node.attr == "tanh" and node.dtype == torch.bfloat16 and has_a_products_digits(operands[0]):
        return values.apply("rough_tanh", *operands)
    return values.apply(node.attr_as(str), *operands)


def _sharing_axes(stores: list[Value]) -> list[list[Value]]:
    """Group each store with one that spans its axes, and with which it has work in common."""
    if len(stores) == 1:
        return [stores]
    below = {store: values.in_order([store]) for store in stores}
    spans = {store: store.over.union(*(value.over for value in below[store])) for store in stores}
    bound = values.NO_AXES.union(*(value.over for found in below.values() for value in found if value.op == "fold"))
    groups: list[tuple[set[Axis], list[Value]]] = []
    for store in sorted(stores, key=lambda s: -len(spans[s])):
        for axes, group in groups:
            if spans[store] - bound <= axes and spans[store] & axes:
                axes |= spans[store]
                group.append(store)
                break
        else:
            groups.append((set(spans[store]), [store]))
    return [[store for store in stores if store in group] for _, group in groups]


def _named(stores: list[Value], points: list[Point]) -> Domain:
    """Name the axes `i`, `j`, `k`, ... after the dimensions of the largest tensor; factors of `j` are `j0`, `j1`."""
    order = values.in_order(stores)
    used = values.NO_AXES.union(*(value.over for value in order))
    points = [point for point in points if point_axes(point) <= used]
    points.sort(key=lambda point: -math.prod(max(hint(axis.extent), 1) for axis in point_axes(point)))
    names = _letters()
    renamed: dict[Axis, Axis] = {}
    axes: list[Axis] = []
    for number, point in enumerate(points):
        for coordinate in point:
            factors = [axis for axis in ordered_axes(coordinate.index) if axis not in renamed]
            if not factors and number:
                continue
            letter = next(names)
            for position, axis in enumerate(factors):
                renamed[axis] = Axis(letter + str(position) * (len(factors) > 1), axis.extent)
            # A dimension of extent 1 keeps its name, so that one schedule serves every size.
            axes += [renamed[axis] for axis in factors] or [Axis(letter, 1)]
    for axis in sorted(used - renamed.keys(), key=lambda axis: int(axis.name[1:])):
        axes.append(renamed.setdefault(axis, Axis(next(names), axis.extent)))
    new: dict[Value, Value] = {}
    indices = {old: Index.of(axis) for old, axis in renamed.items()}
    for value in order:
        new[value] = values.rebuild(value, new.__getitem__, indices, over=frozenset(renamed[a] for a in value.over))
    return Domain(tuple(axes), tuple(new[store] for store in stores))


def _letters() -> Iterator[str]:
    for length in itertools.count(1):
        yield from (letter * length for letter in "ijklmnpqrstuvw")


def _check_overwrites(fragment: Fragment, found: list[Domain]) -> None:
    """A store may overwrite what the kernel reads only if each element is read by the store's own point."""
    owner = [node.storage for node in fragment.buffers]
    if not any(root.overwrites for root in fragment.roots):
        return
    loads = [(domain, access) for domain in found for access in domain.accesses if access.op == "load"]
    for domain in found:
        for store in domain.stores:
            for reader, load in loads:
                if owner[load.buffer.slot] is owner[store.buffer.slot] and (
                    reader is not domain or load.buffer != store.buffer or load.index != store.index
                ):
                    raise ScheduleError("it would overwrite an input that it also reads at another position")
