"""Undoes functionalization: a copy that is updated and then takes its source's place becomes an update of the source.

write(cache, scatter(copy(cache), new, position))   ->   scatter(cache, new, position)
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from tfuse.frontend.torch_private import OpOverload
from tfuse.graph.build import Builder
from tfuse.graph.extents import Extent, Shape, canonical, dense_strides
from tfuse.graph.node import Call, Graph, Indexing, Node, Result, Span, View

Path = tuple[View, ...]


class _Part(NamedTuple):
    """A value that is a view of an input, once some updates have been made to that."""

    input: Node
    updates: tuple[Node, ...]
    path: Path


def in_place(graph: Graph) -> Graph:
    if not any(node.overwrites for node in graph.nodes):
        return graph
    writes = {node.args[0]: node for node in graph.effects if node.op == "write"}
    updated = _Updates(graph, writes).rewritten()
    while clashing := updated.read_too_late() & writes.keys():
        writes = {target: write for target, write in writes.items() if target not in clashing}
        updated = _Updates(graph, writes).rewritten()
    return _sharing_buffers(updated)


class _Updates:
    """Finds the updates that lead from each input to the value that is written to it, and makes them to the input."""

    def __init__(self, graph: Graph, writes: dict[Node, Node]) -> None:
        self.graph = graph
        self.parts = {target: _Part(target, (), ()) for target in writes}
        self.places: dict[Node, Path] = {}  # what each update covers
        # A whole new value is stored early if a call reads it, since it would otherwise be stored twice.
        self.early = {node: target for target, write in writes.items() if (node := self._called_for(write))}
        for node in graph.nodes:
            if node.op != "input" and (part := self._part(node)):
                self.parts[node] = part
        self.history: dict[Node, tuple[Node, ...]] = {}
        for target, write in writes.items():
            end = self.parts.get(write.args[1])
            if end and end.input is target and end.updates and not end.path:
                self.history[target] = end.updates
        self.versions: dict[tuple[Node, int], Node] = {(target, 0): target for target in writes}

    def _called_for(self, write: Node) -> Node | None:
        node = write
        while node is write or _is_copy(node):
            node = node.args[-1]
            if node.op == "map" and any(user.op == "call" for user in self.graph.dag.succ[node]):
                return node if node.layout == write.layout and node not in self.graph.outputs else None
        return None

    def _part(self, node: Node) -> _Part | None:
        source = self.parts.get(node.args[0]) if node.args else None
        if source and _is_copy(node):
            return source
        if source and node.op in ("reshape", "permute", "slice"):
            return source._replace(path=_extended(source.input, source.path, View.of(node)))
        if node.op == "pad" and node.args[1].shape == node.shape and (whole := self.parts.get(node.args[1])):
            place = _extended(whole.input, whole.path, View("slice", node.attr_as(Span), node.args[0].shape))
            count = len(whole.updates)
            if (
                source
                and source._replace(updates=source.updates[:count]) == whole._replace(path=place)
                and all(self.places[update][: len(place)] == place for update in source.updates[count:])
            ):
                return source._replace(path=whole.path)
            return self._updated(whole, node, place)
        old = self.parts.get(node.previous) if node.previous and node.op != "write" else None
        if old and (node.op == "scatter" or _aliased(old.input, old.path, node)):
            return self._updated(old, node, old.path)
        return self._updated(self.parts[self.early[node]], node, ()) if node in self.early else None

    def _updated(self, old: _Part, update: Node, place: Path) -> _Part:
        self.places[update] = place
        return old._replace(updates=(*old.updates, update))

    def _chosen(self, node: Node) -> _Part | None:
        """The node's part, if its updates are among those that reach the input."""
        part = self.parts.get(node)
        if part and part.updates and part.updates == self.history.get(part.input, ())[: len(part.updates)]:
            return part
        return None

    def rewritten(self) -> Graph:
        return self.graph.rebuilt(self._made) if self.history else self.graph

    def _made(self, node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "write" and node.args[0] in self.history:
            return self.versions[node.args[0], len(self.history[node.args[0]])]
        new = node if args == node.args else replace(node, args=args)
        if node.op == "call":
            return self._call(node, new)
        part = self._chosen(node)
        if part is None:
            return new
        if node is part.updates[-1]:
            old = self.versions[part.input, len(part.updates) - 1]
            self.versions[part.input, len(part.updates)] = _update(old, self.places[node], new)
        seen = self.versions[part.input, len(part.updates)].viewed(part.path)
        return replace(node, op="map", attr="copy", args=(seen,))

    def _call(self, old: Node, call: Node) -> Node:
        for result in self.graph.dag.succ[old]:
            if result.previous and (part := self._chosen(result)) and result is part.updates[-1]:
                whole = self.versions[part.input, len(part.updates) - 1]
                args, view = list(call.args), _aliased(whole, part.path, result.previous)
                assert view is not None
                position = result.attr_as(Result).updates
                assert position is not None
                args[position] = view
                mutates = (*call.attr_as(Call).mutates, len(args))
                call = replace(call, args=(*args, whole), attr=call.attr_as(Call)._replace(mutates=mutates))
        return call


def _update(old: Node, place: Path, like: Node) -> Node:
    """Does to a part of `old` what `like` does to a copy of that part."""
    new = replace(old, origin=like.origin, serial=like.serial)
    if like.op == "result":
        (call,) = like.args
        return replace(new, op="result", args=(call,), attr=like.attr_as(Result)._replace(updates=call.args.index(old)))
    if like.op == "scatter":
        operands, how = like.args[1:], like.attr_as(Indexing)
    else:
        operands, how = like.args[:1] if like.op == "pad" else (like,), Indexing(tuple(range(len(like.shape))), False)
    # An operand that clashes with the update must be able to get a buffer of its own.
    apart = [replace(new, op="map", attr="copy", args=(old,)) if arg is old else arg for arg in operands]
    return replace(new, op="scatter", args=(old, *apart), attr=how._replace(through=place))


def _sharing_buffers(graph: Graph) -> Graph:
    """A call reads an updated buffer itself and not a copy, and an update takes over a buffer that is done with."""
    read_until: dict[Node, float] = defaultdict(float)
    writer: dict[Node, Node] = {}
    for node in graph.nodes:
        read_until.update(dict.fromkeys((arg.contents for arg in node.args), graph.position[node]))
        writer.update(dict.fromkeys(node.overwrites, node))
    read_until.update({output.contents: math.inf for output in graph.outputs if isinstance(output, Node)})

    shared: dict[Node, tuple[Node, Path]] = {}
    for copy in filter(_is_copy, graph.nodes):
        if copy not in writer and not any(user.op == "call" for user in graph.dag.succ[copy]):
            continue
        source, path = _source(copy)
        view = _aliased(source, path, copy) if source.op in ("result", "scatter") else None
        if view is None:
            continue
        if copy in writer:
            is_free = source not in writer and read_until[source] < graph.position[writer[copy]]
            if is_free and _is_scratch(source) and (view is source or writer[copy].op == "call"):
                shared[copy], writer[source] = (source, path), writer[copy]
        elif source.previous and read_until[copy] < (graph.position[writer[source]] if source in writer else math.inf):
            shared[copy], read_until[source] = (source, path), max(read_until[source], read_until[copy])

    new: dict[Node, Node] = {}

    def made(node: Node, args: tuple[Node, ...]) -> Node:
        view = _aliased(new[shared[node][0]], shared[node][1], node) if node in shared else None
        return new.setdefault(node, view or (node if args == node.args else replace(node, args=args)))

    return graph.rebuilt(made) if shared else graph


def _is_scratch(node: Node) -> bool:
    """Whether nothing outside the graph can see the buffer."""
    if node.previous:
        return node.storage.op != "input"
    call = node.args[0].attr_as(Call)
    is_of_torch = isinstance(call.target, OpOverload) and call.target.namespace in ("aten", "tfuse")
    return is_of_torch and call.kind != "no_op" and not call.mutates  # A custom op may return memory that it keeps.


def _is_copy(node: Node) -> bool:
    if node.op != "map" or node.attr not in ("copy", "cast"):
        return False
    return (node.shape, node.dtype, node.device) == (node.args[0].shape, node.args[0].dtype, node.args[0].device)


def _source(node: Node) -> tuple[Node, Path]:
    """What a node is a copy of a view of."""
    views = []
    while _is_copy(node) or node.op in ("reshape", "permute", "slice"):
        views += [View.of(node)] if node.op != "map" else []
        node = node.args[0]
    path: Path = ()
    for view in reversed(views):
        path = _extended(node, path, view)
    return node, path


def _extended(base: Node, path: Path, view: View) -> Path:
    """Views that undo each other cancel."""
    if path and view.op == path[-1].op != "slice":
        first = path[-1].attr
        path, view = path[:-1], view._replace(attr=first and view.attr and tuple(first[dim] for dim in view.attr))
    if isinstance(view.attr, Span):
        in_order = (view.attr.start, view.attr.step) == (0, 1)
    else:
        in_order = not view.attr or list(view.attr) == sorted(view.attr)
    if in_order and view.shape == (path[-1] if path else base).shape:
        return path
    return (*path, view)


def _aliased(base: Node, path: Path, like: Node) -> Node | None:
    """A tensor that shares the memory of a view of `base`, if that is laid out as `like` is."""
    shape, strides = base.shape, base.layout
    offset: Extent = 0
    for _, attr, next_shape in path:
        if isinstance(attr, Span):
            dim, start, step = attr
            offset += start * strides[dim]
            strides = (*strides[:dim], canonical(strides[dim] * step), *strides[dim + 1 :])
        elif attr is not None:
            strides = tuple(strides[dim] for dim in attr)
        elif _moving(shape, shape) == _moving(next_shape, next_shape):
            kept = iter(_moving(shape, strides))
            strides = tuple(1 if n == 1 else next(kept) for n in next_shape)
        elif _moving(shape, strides) == _moving(shape, dense_strides(shape)):
            strides = dense_strides(next_shape)
        else:
            return None
        shape = next_shape
    if _moving(shape, strides) != _moving(shape, like.layout):
        return None
    if not path and strides == like.layout:
        return base
    view = Builder(like.device, like.origin).alias(base, shape, like.layout, canonical(offset))
    call = replace(view.args[0], serial=like.serial)
    return replace(like, op="result", args=(call,), attr=view.attr, strides=like.layout)


def _moving(shape: Shape, values: Shape) -> list[Extent]:
    """The values for the dimensions that have more than one element."""
    return [value for n, value in zip(shape, values, strict=True) if n != 1]
