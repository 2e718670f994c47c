"""Adapts the results that AOTAutograd joins to autograd after the graph's node: views, and updated arguments.

    rows = x.view(4, -1)
    return rows, rows.square().sum()

`rows` is taken from `x` anew, so nothing would lead to it from the sum, and its hooks would miss that gradient. So
the graph also returns a twin of it, which nobody sees and which is no view for autograd. That gives backward the place
at which `rows` takes its share. And `rows` is made before the relay of the sum, which can then have an edge to it.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.runtime_wrappers import make_output_handler
from torch._functorch._aot_autograd.schemas import OutputType

from tfuse.frontend.autograd.torch_wiring import differentiated
from tfuse.frontend.capture.sharing import in_eager
from tfuse.frontend.capture.torch_returned import example_of, results_of, set_results
from tfuse.frontend.torch_private import origin_of_a_view, pytree, tensors_in
from tfuse.frontend.torch_shapes import may_overlap

Edge = tuple[Any, int]  # a node of autograd's, and one of its outputs


class Views(NamedTuple):
    """By positions among a graph's results."""

    twins: Mapping[int, int] = {}  # of each view that other results are computed from
    parents: Mapping[int, int] = {}  # of each view that is taken from one of those
    is_sound: bool = True  # whether strides alone say how each is taken from its parent


def add_twins(module: fx.GraphModule) -> Views:
    """They come after the other results of Dynamo's graph."""
    results = results_of(module)
    values, inputs = list(map(example_of, results)), list(map(example_of, module.graph.find_nodes(op="placeholder")))
    tensors = [x for x in pytree.tree_leaves((values, inputs)) if isinstance(x, Tensor)]
    if any(hasattr(x, "__tensor_flatten__") or x.layout != torch.strided for x in tensors):
        return Views()
    views = {_edge(values[n]): n for n in _taken_anew(values, inputs)}
    read = set(_edges_behind([x.grad_fn for x in tensors if x.grad_fn])) if views else set()
    twins = {}
    for n in (n for edge, n in views.items() if edge in read):
        with module.graph.inserting_before(module.graph.output_node()):
            shape = module.graph.call_method("size", (results[n],))
            results.append(module.graph.call_function(torch.ops.aten._unsafe_view.default, (results[n], shape)))
        twins[n] = len(results) - 1
    if twins:
        set_results(module, results)
    parents = {n: next((views[edge] for edge in _viewed(values[n]) if edge in views), n) for n in views.values()}
    parents = {n: m for n, m in parents.items() if n != m}
    is_sound = not any(values[n].dtype != values[m].dtype or may_overlap(values[m]) for n, m in parents.items())
    return Views(twins, parents, is_sound)


def _taken_anew(values: Sequence[Any], inputs: Sequence[Any]) -> Iterator[int]:
    """The views with a gradient whose memory two inputs or results share. The pieces of a `split` count for none."""
    own, given = (
        {n: x for n, x in enumerate(values) if isinstance(x, Tensor)},
        [x for x in inputs if isinstance(x, Tensor)],
    )
    users = Counter(x.untyped_storage() for x in own.values() if origin_of_a_view(x) != "MULTI_OUTPUT_NODE")
    users.update({x.untyped_storage() for x in given})
    for n, x in own.items():
        if x._is_view() and x.grad_fn and not any(x is other for other in given) and users[x.untyped_storage()] > 1:
            yield n


def _edge(x: Tensor) -> Edge:
    return x.grad_fn, x.output_nr


def _edges_behind(nodes: Sequence[Any]) -> Iterator[Edge]:
    pending, seen = list(nodes), {None, *nodes}
    while pending:
        yield from (edges := pending.pop().next_functions)
        pending += (earlier := {node for node, _ in edges} - seen)
        seen |= earlier


def _viewed(view: Tensor) -> Iterator[Edge]:
    """Those between a view and its base, from the nearest."""
    node: Any = view.grad_fn
    while node is not view._base.grad_fn and getattr(node, "next_functions", None):  # type: ignore[union-attr]
        yield node.next_functions[0]
        node = node.next_functions[0][0]


def unless_bypassed(run: Callable[..., Any], module: fx.GraphModule, written: Sequence[int]) -> Callable[..., Any]:
    """Once a view is updated, gradients go straight to its base: past its old node, and from its earlier views.

    Tracing takes each argument for a base, and no guard says otherwise. So a call that could tell runs in eager.
    """
    inputs = list(map(example_of, module.graph.find_nodes(op="placeholder")))
    recorded = {n: _has_earlier_views(module.graph, inputs[n]) for n in written if getattr(inputs[n], "grad_fn", None)}
    if not recorded:
        return run
    otherwise = in_eager(module, "it updates an argument that is a view, and has a hook or earlier views")

    def checked(*args: Any) -> Any:
        views = (n for n in recorded if args[n]._is_view())
        return (otherwise if any(recorded[n] or args[n]._backward_hooks for n in views) else run)(*args)

    return checked


def _has_earlier_views(graph: fx.Graph, x: Tensor) -> bool:
    """Whether one may be read after the last update. Any op that takes `x` or a view and makes nothing may be that."""
    base = x if x._base is None else x._base
    seen, views, earlier, is_read = set[int](), set[fx.Node](), set[fx.Node](), False
    for node in graph.nodes:
        operands, made = tensors_in(list(map(example_of, node.all_input_nodes))), tensors_in(example_of(node))
        views |= {node} if any(own is not x and own._base is base for own in made) else set()
        is_read |= not earlier.isdisjoint(node.all_input_nodes)
        takes_it = any(own is base or own._base is base for own in operands)
        if takes_it and seen.issuperset(map(id, made)):
            earlier = set(views)
        seen.update(map(id, made))
    return is_read


class Joins:
    """Does for some of a node's outputs what AOTAutograd's wrapper would do later. All positions are among those."""

    def __init__(self, about: Any, views: Views | None) -> None:
        """With no `views`, it does nothing."""
        self._about, self._first = about, about.num_mutated_inp_runtime_indices
        first, updated, views = self._first, about.mutated_inp_runtime_indices if views else [], views or Views()
        self._updates = {at: n for at, n in enumerate(updated) if _is_a_recorded_copy(about.input_info[n])}
        self._handlers: dict[int, Any] = {}
        self._parents = {first + n: first + m for n, m in views.parents.items()}
        self.after: dict[int, list[int]] = {at: [] for at in self._updates}  # for each, those that it is made from
        for n in {*views.twins, *views.parents}:
            info = about.output_info[n]
            if info.output_type is OutputType.alias_of_input:
                bases = [updated.index(info.base_idx)] if info.base_idx in updated else []
                if not self._updates.keys() >= set(bases):
                    continue
            elif info.output_type.name.startswith("alias_of_intermediate"):
                is_a_result = info.output_type is OutputType.alias_of_intermediate_base_is_user_output
                bases = [first + info.base_idx + (0 if is_a_result else len(about.output_info))]
            else:
                continue
            self.after[first + n], self._handlers[first + n] = bases, make_output_handler(info, about, True)
        self._parents = {at: own for at, own in self._parents.items() if {at, own} <= self._handlers.keys()}
        self.after |= {at: [parent] for at, parent in self._parents.items()}
        shown = {first + twin: first + n for n, twin in views.twins.items() if first + n in self._handlers}
        # For each gradient that backward takes, the output that the caller sees it on.
        self.shown = [shown.get(at, at) for at in differentiated(about)]

    def made(self, at: int, outputs: Sequence[Any], args: Sequence[Any]) -> Any:
        if at in self._updates:
            return args[self._updates[at]].copy_(outputs[at])
        view = self._handlers[at](args, outputs[self._first :], outputs[at])
        if at not in self._parents:
            return view
        return outputs[self._parents[at]].as_strided(view.shape, view.stride(), view.storage_offset())

    def sparing_inputs(self, wrapper: Any) -> Any:
        """The wrapper detaches the inputs that get no gradient. These are needed as the caller gave them."""
        infos = (self._about.output_info[at - self._first] for at in self._handlers)
        needed = {*self._updates.values(), *(i.base_idx for i in infos if i.output_type is OutputType.alias_of_input)}
        detached = [n for n in wrapper.indices_of_inps_to_detach if n not in needed]
        return replace(wrapper, indices_of_inps_to_detach=detached)

    def left_to_the_wrapper(self) -> Any:
        about = copy.copy(self._about)
        about.input_info, about.output_info = list(about.input_info), list(about.output_info)
        for n in self._updates.values():
            about.input_info[n] = replace(about.input_info[n], mutates_data=False)
        for n in (at - self._first for at in self._handlers):
            about.output_info[n] = replace(about.output_info[n], output_type=OutputType.non_alias, base_idx=None)
        about.aliased_out_indices = [n for n in about.aliased_out_indices if self._first + n not in self._handlers]
        return about


def _is_a_recorded_copy(info: Any) -> bool:
    return bool(info.mutates_data and info.requires_grad and not (info.mutates_metadata or info.is_leaf))
