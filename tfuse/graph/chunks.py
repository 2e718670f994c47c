"""Unrolls regions over chunks of their axes, so that only a chunk of each large value is in memory at a time.

    loss(x @ w)   ->   cat(loss(x[:c] @ w), loss(x[c:] @ w))

What has the axis is joined from its chunks, and what sums over it is accumulated. All chunks see their operands as
tensors of their own, and so share their kernels.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch

from tfuse.graph.build import Builder
from tfuse.graph.extents import Extent, Shape, canonical, dense_strides, exact_quotient, floor_divide, hint, product
from tfuse.graph.node import Call, Fold, Graph, Indexing, Node, Operand, Origin, Result
from tfuse.graph.order import post_order
from tfuse.graph.pointwise import compute_dtype
from tfuse.graph.regions import Region
from tfuse.graph.runs import Matrix, Run, Tangled, Use, is_flat, is_summed, matrices, matrix_dims, order_of

aten = torch.ops.aten
# A library adds each chunk's product to a bfloat16 sum for free, but rounds it. So many roundings have 1.6 times the
# error of one. More chunks are summed in float32.
MOST_ROUNDINGS = 4
_LIGHT = "add", "sub", "mul", "div", "copy", "cast"
_ACCUMULATING: dict[Any, Any] = {aten.mm.default: aten.addmm_.default, aten.bmm.default: aten.baddbmm_.default}


def chunked(graph: Graph, regions: Iterable[Region], count: int) -> Graph | None:
    """None if that would move work across an update, or change the order of PyTorch's other calls."""
    replaced: dict[Node, Node] = {}
    gone: set[Node] = set()
    for region in regions:
        with suppress(Tangled):
            replaced |= _Loop(region, count).results
            gone.update(node for node in region.runs if node.op == "call")
    new: dict[Node, Node] = {}
    ends = (node for node in graph.nodes if node not in gone)
    for node in post_order(ends, lambda node: [replaced[node]] if node in replaced else node.args):
        args = () if node in replaced else tuple(new[arg] for arg in node.args)
        new[node] = new[replaced[node]] if node in replaced else node if args == node.args else replace(node, args=args)
    whole = graph.renamed(new, without=gone)
    calls = [whole.position[new[node]] for node in graph.effects if node.op == "call" and not node.product]
    return whole if calls == sorted(calls) and not whole.read_too_late() else None


def spans(length: Extent, count: int, is_contiguous: bool) -> list[tuple[Extent, Extent]]:
    """Each chunk's start and size. Sizes are multiples of a library's tile, or at least keep rows aligned."""
    if isinstance(length, int):
        quantum = next(own for own in (128, 16, 1) if own == 1 or length >= 8 * count * own)
        size = -(-length // (count * quantum)) * quantum
        return [(start, min(size, length - start)) for start in range(0, length, size)]
    quantum = 8 if is_contiguous and hint(length) >= 64 * count * count else 1  # The last takes what is left over.
    part = canonical(floor_divide(length, count * quantum) * quantum)
    *starts, last = (canonical(n * part) for n in range(count))
    return [*((start, part) for start in starts), (last, canonical(length - last))]


class _Loop:
    """`results` has the node that takes the place of each of the region's."""

    def __init__(self, region: Region, count: int) -> None:
        is_contiguous = any(order_of(node)[-1] in region.runs[node].dims for node in region.core if node.op == "result")
        self._region, self._spans = region, spans(region.length, count, is_contiguous)
        first = min(node.serial for node in region.core)
        self._place = max(first, *(arg.serial for node in region.runs for arg in node.args if arg not in region.runs))
        self._awaited: list[Node] = []  # The next product takes them as arguments, so no kernel spans two chunks.
        self._flats: dict[tuple[Node, Use], Node] = {}
        self._totals: dict[Node, Node] = {}
        self._pieces: dict[Node, list[Node]] = {node: [] for node in region.results}
        for number, (start, size) in enumerate(self._spans):
            self._number, self._start, self._size = number, start, size
            self._chunks: dict[Node, Node] = {}
            for node in region.runs:
                self._chunks[node] = self._call(node) if node.op == "call" else self._chunk(node)
                if node in self._pieces:
                    self._keep(node, self._chunks[node])
        self.results = {node: self._whole(node) for node in region.results}
        self._renumber()

    def _renumber(self) -> None:
        """The nodes come right after the last that they read, in the order in which they were made."""
        known = {arg for node in self._region.runs for arg in node.args}
        new = sorted(post_order(self.results.values(), lambda node: node.args, known), key=lambda node: node.serial)
        for n, node in enumerate(new, 1):
            object.__setattr__(node, "serial", self._place + Fraction(n, len(new) + 1))

    def _builder(self, like: Node) -> Builder:
        return Builder(like.device, Origin(*like.origin)._replace(chunk=self._number))

    def _scaled(self, extent: Extent, part: Extent) -> Extent:
        """Of a multiple of the axis' length."""
        if (unit := exact_quotient(extent, self._region.length)) is None:
            raise Tangled  # Tracing has forced two sizes equal, and spells them differently.
        return canonical(unit * part)

    def _shape(self, shape: Shape, run: Run) -> Shape:
        return run.having(shape, self._scaled(run.extent(shape), self._size))

    def _chunk(self, node: Node) -> Node:
        run, chunks = self._region.runs[node], self._chunks
        args = [
            arg if use is None else chunks[arg] if self._is_inside(arg, use) else self._piece(arg, use)
            for arg, use in self._region.uses(node)
        ]
        if node.op == "result" and (place := args[0].attr_as(Call).mutates):
            return self._like(node, args, Result((), updates=place[0]), node.shape, node.layout)
        shape = node.shape if is_summed(node, run) else self._shape(node.shape, run)
        chunk = self._like(node, args, node.attr, shape, node.strides and dense_strides(shape, order_of(node)))
        if node.op == "gather" and node.args[0] in self._region.core:
            return replace(self._like(chunk, [self._gathered(chunk, args[0])], "copy", shape, chunk.strides), op="map")
        return chunk

    def _gathered(self, gather: Node, source: Node) -> Node:
        """A gather from `x - statistic` reads `x` first, so that the statistic's kernel may overwrite it."""
        build, follows = self._builder(gather), gather.attr_as(Indexing).dims
        row = tuple(1 if own is None else gather.shape[own] for own in follows)
        is_along_rows = row == gather.shape and all(own in (None, dim) for dim, own in enumerate(follows))
        large = [arg for arg in source.args if arg.shape not in ((), row)]
        if (
            source.op == "map"
            and source.attr in _LIGHT
            and is_along_rows
            and [n.shape for n in large] == [source.shape]
        ):
            args = [self._gathered(gather, arg) if arg in large else arg for arg in source.args]
            return self._like(source, args, source.attr, gather.shape, None)
        own = build.node("gather", [source, *gather.args[1:]], gather.attr, gather.shape)
        wide = build.node("cut", [build.convert(own, compute_dtype(own.dtype))], None, own.shape)
        return build.convert(wide, own.dtype)

    def _is_inside(self, arg: Node, use: Use) -> bool:
        return arg in self._chunks and use == (self._region.runs[arg], arg.shape)

    def _like(self, node: Node, args: Iterable[Node], attr: Any, shape: Shape, strides: Shape | None) -> Node:
        made = self._builder(node).node(node.op, list(args), attr, shape, node.dtype)
        return replace(made, strides=strides, widened=node.widened)

    def _piece(self, node: Node, use: Use) -> Node:
        """This chunk of a value from outside. The host takes it as a view, so that no kernel has its offset."""
        (run, shape), build = use, self._builder(node)
        assert run is not None
        start, part = self._scaled(run.extent(shape), self._start), self._shape(shape, run)
        base = node if node.op in ("input", "result") and shape == node.shape and is_flat(node, run) else None
        if base is None:
            flat = build.reshape(build.expand(node, shape), run.having(shape, run.extent(shape)))
            if node.op == "iota" or hint(product(shape)) * len(self._spans) > self._largest:
                return build.slice(flat, run.stop - 1, start, part[run.stop - 1])
            copy = build.node("map", [flat], "copy", flat.shape, compute_dtype(node.dtype))
            base = self._flats.setdefault((node, use), replace(copy, strides=dense_strides(flat.shape)))
        stride = next(base.layout[dim] for dim in reversed(run.dims) if base.shape[dim] != 1)
        strides = run.having(base.layout, stride)
        return build.convert(build.alias(base, part, strides, canonical(start * stride)), node.dtype)

    @property
    def _largest(self) -> int:
        return max(hint(product(node.shape)) for node in self._region.core)

    def _call(self, node: Node) -> Node:
        """A product whose result is only needed outside writes or adds its chunk straight into the whole."""
        region, call = self._region, node.attr_as(Call)
        run, args, views = region.runs[node], [], []
        for (base, use), matrix, dim in zip(region.uses(node), matrices(node), matrix_dims(node, run), strict=True):
            is_inside = use is not None and self._is_inside(base, use)
            args.append(self._chunks[base] if is_inside else base)
            views.append(matrix if dim is None else self._view(matrix, dim, is_inside))
        assert call.product is not None
        result = next(own for own in region.runs if own.op == "result" and own.args[0] is node)
        is_a_term = is_summed(node, run)
        stored = call.product.stored if is_a_term else self._scaled(call.product.stored, self._size)
        work = call.product._replace(flops=self._scaled(call.product.flops, self._size), stored=stored)
        operands = [Operand(n, view) for n, view in enumerate(views)]
        call = call._replace(args=tuple(operands), product=work, pattern=None, reason=self._reason)
        if is_a_term and result in self._totals and self._may_round(result):
            total = Operand(len(args))
            call = call._replace(target=_ACCUMULATING[call.target], args=(total, *operands), mutates=(len(args),))
            args.append(self._totals[result])
        elif not is_a_term and not any(result in own.args for own in region.runs):
            out = Operand(len(args), self._view((result.shape, result.layout, 0), run.start, is_inside=False))
            target = call.target.overloadpacket.out  # type: ignore[attr-defined]
            call = call._replace(target=target, kwargs=(*call.kwargs, ("out", out)), mutates=(len(args),))
            args.append(self._totals.get(result) or self._builder(result).empty(result))
        awaited, self._awaited = self._awaited, []
        return self._like(node, [*args, *awaited], call, (), None)

    @property
    def _reason(self) -> str:
        return f"it runs in {len(self._spans)} chunks, to spare memory"

    def _view(self, matrix: Matrix, dim: int, is_inside: bool) -> Matrix:
        """Of the base's chunk, or else of the whole base."""
        shape, strides, offset = matrix
        part, reach = self._shape(shape, Run(dim, dim + 1)), product((shape[dim], strides[dim]))
        if not is_inside:
            return part, strides, canonical(offset + self._scaled(shape[dim], self._start) * strides[dim])
        outer = (n != dim and exact_quotient(own, reach) is not None for n, own in enumerate(strides))
        steps = (
            self._scaled(own, self._size) if is_outer else own for own, is_outer in zip(strides, outer, strict=True)
        )
        return part, tuple(steps), offset

    def _may_round(self, total: Node) -> bool:
        """Partial sums could overflow float16."""
        is_few = total.dtype == torch.bfloat16 and len(self._spans) <= MOST_ROUNDINGS
        return total.op == "result" and (is_few or compute_dtype(total.dtype) == total.dtype)

    def _keep(self, node: Node, chunk: Node) -> None:
        is_a_term, build = is_summed(node, self._region.runs[node]), self._builder(node)
        if chunk.previous or (is_a_term and self._may_round(node)):
            self._totals[node] = chunk
        elif is_a_term:
            term = build.convert(chunk, compute_dtype(node.dtype))
            op = node.attr_as(Fold).monoid if node.op == "fold" else "add"
            self._totals[node] = build.map(op, self._totals[node], term) if node in self._totals else term
            self._awaited.append(self._totals[node])
        else:
            self._pieces[node].append(chunk)
            self._awaited.append(chunk)

    def _whole(self, node: Node) -> Node:
        build = self._builder(node)
        total = self._totals.get(node)
        if total is not None and total.op == "result":
            return total
        total = total or build.reshape(build.cat(self._pieces[node], self._region.runs[node].stop - 1), node.shape)
        whole = build.node("map", [total], "copy", node.shape, node.dtype)
        is_a_view = node.op == "expand"  # Many lanes would store each element.
        return replace(whole, strides=None if is_a_view else node.strides, widened=node.widened)
