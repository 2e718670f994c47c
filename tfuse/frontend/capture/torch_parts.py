"""Splits Dynamo's graph around the fused functions that have a recipe or a schedule.

A recipe names the values of one function's graph, forward and backward. So that function is compiled as a graph of
its own, between those of the code around it. Switches of grad mode and of autocast run between the parts.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._dynamo.utils import to_fake_tensor
from torch._guards import TracingContext
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tfuse.frontend.capture.torch_frames import true_inputs
from tfuse.frontend.capture.torch_regions import Region, region_of
from tfuse.frontend.capture.torch_returned import example_of
from tfuse.frontend.labels import LABEL
from tfuse.frontend.options import Options
from tfuse.frontend.patches.torch_table import When, patched
from tfuse.frontend.torch_private import (
    forward_of,
    is_dense,
    is_subclass,
    nodes_in,
    python_dispatcher,
    source_of,
    tensors_in,
    version,
)
from tfuse.frontend.torch_shapes import SYMBOLIC, likely
from tfuse.frontend.torch_tracing import storage_of

Compile = Callable[[fx.GraphModule, Sequence[Any], Options], Callable[..., Any]]

_SWITCHES = frozenset(
    [
        "_set_grad_enabled",
        "_enter_autocast",
        "_exit_autocast",
        "set_autocast_enabled",
        "set_autocast_dtype",
        "set_autocast_cache_enabled",
        "autocast_increment_nesting",
        "autocast_decrement_nesting",
        "clear_autocast_cache",
    ]
)
_HARMLESS = frozenset(["_log_api_usage_once", "_check", "_assert", "_assert_scalar"])


class _Part(NamedTuple):
    module: fx.GraphModule
    inputs: list[fx.Node]  # of the whole graph, as are the outputs
    outputs: list[fx.Node]
    region: Region | None


class _Whole(Exception):
    """Says why a graph cannot be split."""


def in_parts(module: fx.GraphModule, inputs: Sequence[Any], options: Options, compile: Compile) -> Callable[..., Any]:
    """What runs the graph, given what compiles one part. Most graphs have only one."""
    regions = dict.fromkeys(filter(None, map(region_of, module.graph.nodes)))
    for region in dict.fromkeys(filter(None, map(region_of, nodes_in(module)))):
        if region not in regions and not any(map(_holds_a_body, regions, itertools.repeat(module))):
            region.warn("it is called inside a checkpoint, a branch, a loop or an autograd.Function")
    if not regions:
        return compile(module, inputs, options)
    try:
        if options.recipes:
            raise _Whole("the recipe of torch.compile names the values of the whole graph")
        _require_splittable(module, inputs)
        _require_no_late_update(module)
    except _Whole as refusal:
        for region in regions:
            region.warn(str(refusal))
        return compile(module, inputs, options)
    inputs = true_inputs(module, inputs)
    return _joined(module, inputs, _split(module), lambda part, given: compile(part.module, given, _own(options, part)))


def _holds_a_body(region: Region, module: fx.GraphModule) -> bool:
    return any(node.op == "get_attr" and region_of(node) == region for node in module.graph.nodes)


def _own(outer: Options, part: _Part) -> Options:
    """The function's options decide its kernels, and what either asks of rounding or random numbers holds."""
    if part.region is None:
        return outer
    own = part.region.options
    either = ("autotune", "eager_rounding", "eager_random", "batch_invariant")
    flags: dict[str, Any] = {name: getattr(own, name) or getattr(outer, name) for name in either}
    products = outer.products if outer.batch_invariant else own.products
    return replace(outer, recipe=own.recipe, schedule=own.schedule, products=products, **flags)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_switch(node: fx.Node) -> bool:
    return node.op == "call_function" and _name(node) in _SWITCHES


def _is_copied(node: fx.Node) -> bool:
    """Each part that needs a number, a constant or a body has its own node for it."""
    return node.op == "get_attr" or (node.op != "placeholder" and isinstance(example_of(node), (*SYMBOLIC, torch.Size)))


def _groups(module: fx.GraphModule) -> list[list[fx.Node]]:
    """Runs of nodes with one region, and each switch alone."""
    nodes = (node for node in module.graph.nodes if node.op not in ("placeholder", "output"))
    return [
        list(own) for _, own in itertools.groupby(nodes, lambda node: node if _is_switch(node) else region_of(node))
    ]


def _require_splittable(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    if any(isinstance(x, list | tuple | dict) or (isinstance(x, Tensor) and is_subclass(x)) for x in inputs):
        raise _Whole("the graph takes a tensor subclass, or comes from compiled autograd")
    if tensors_in([operator.attrgetter(str(own.target))(module) for own in module.graph.find_nodes(op="get_attr")]):
        raise _Whole("the graph holds a constant tensor")
    for group in map(set, _groups(module)):
        for node in (node for node in group if not _is_switch(node) and node.op != "get_attr"):
            value, operands = example_of(node), list(map(example_of, node.all_input_nodes))
            if not (tensors_in([value, operands]) or _is_copied(node) or _name(node) in _HARMLESS):
                raise _Whole(f"the graph changes a setting of torch's, with {_name(node)}")
            if any(user not in group and user.op != "output" for user in node.users):
                is_plain = isinstance(value, Tensor) and value.layout == torch.strided and not is_subclass(value)
                if not (is_plain or _is_copied(node)) or has_free_unbacked_symbols(value):
                    raise _Whole(f"{node.name} would pass between two graphs, and is no tensor of a known size")


def _require_no_late_update(module: fx.GraphModule) -> None:
    """A part may save, for its backward, a tensor that eager would not have saved."""
    updated: dict[Any, fx.Node] = {}  # by storage
    for group in reversed(_groups(module)):
        touched = tensors_in([example_of(own) for node in group for own in (node, *node.all_input_nodes)])
        if any(x.requires_grad for x in tensors_in(list(map(example_of, group)))):
            for node in (updated[storage_of(x)] for x in touched if storage_of(x) in updated):
                raise _Whole(f"{_name(node)} later updates a tensor that backward may need")
        for node in group:
            result, operands = example_of(node), tensors_in(list(map(example_of, node.all_input_nodes)))
            updated |= {storage_of(x): node for x in operands if version(x) and (result is None or result is x)}


def _split(module: fx.GraphModule) -> list[_Part | fx.Node]:
    sizes = [own for own in module.graph.find_nodes(op="placeholder") if isinstance(example_of(own), torch.SymInt)]
    return [group[0] if _is_switch(group[0]) else _part(module, group, sizes) for group in _groups(module)]


def _part(module: fx.GraphModule, nodes: Sequence[fx.Node], sizes: Sequence[fx.Node]) -> _Part:
    graph, own = fx.Graph(), set(nodes)
    inputs: list[fx.Node] = []
    made: dict[fx.Node, fx.Node] = {}

    def inside(node: fx.Node) -> fx.Node:
        if node not in made and (node in own or _is_copied(node)):
            made[node] = graph.node_copy(node, inside)
        elif node not in made:
            with graph.inserting_after(made[inputs[-1]]) if inputs else graph.inserting_before(None):
                made[node] = graph.placeholder(node.name)
            made[node].meta |= {"example_value": example_of(node), LABEL: source_of(node)}
            inputs.append(node)
        return made[node]

    for node in (*sizes, *nodes):
        inside(node)

    # A later part may compute a number again, from a tensor that has no other use there.
    def is_needed(node: fx.Node) -> bool:
        return any(user not in own or (_is_copied(user) and is_needed(user)) for user in node.users)

    returned = module.graph.output_node()
    outputs = [node for node in nodes if (returned in node.users if _is_copied(node) else is_needed(node))]
    graph.output(tuple(made[node] for node in outputs))
    return _Part(fx.GraphModule(module, graph), inputs, outputs, region_of(nodes[0]))


def _joined(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    parts: Sequence[_Part | fx.Node],
    compile: Callable[[_Part, list[Any]], Callable[..., Any]],
) -> Callable[..., Any]:
    """Each part is compiled for the fake tensors that those before it give, and under the switches so far."""
    mode: Any = TracingContext.get().fake_mode
    given, graph = module.graph.find_nodes(op="placeholder"), fx.Graph()
    fakes = {n: to_fake_tensor(x, mode) if isinstance(x, Tensor) else x for n, x in zip(given, inputs, strict=True)}
    values = {node: graph.placeholder(f"arg_{n}") for n, node in enumerate(given)}
    with torch.set_grad_enabled(torch.is_grad_enabled()), _same_autocast():
        for part in parts:
            if isinstance(part, fx.Node):
                fakes[part] = part.target(*fx.map_arg(part.args, fakes.__getitem__), **part.kwargs)  # type: ignore[operator]
                values[part] = graph.node_copy(part, values.__getitem__)
                continue
            eager, examples = forward_of(part.module), [fakes[node] for node in part.inputs]
            run = compile(part, examples)
            with patched(When.TRACING), mode, python_dispatcher():
                results = eager(*examples)
            fakes.update(zip(part.outputs, results, strict=True))
            call = graph.call_function(_as_traced(run, results), tuple(values[node] for node in part.inputs))
            values.update(
                (node, graph.call_function(operator.getitem, (call, n))) for n, node in enumerate(part.outputs)
            )
    graph.output(fx.map_arg(module.graph.output_node().args[0], values.__getitem__))
    return fx.GraphModule(torch.nn.Module(), graph).forward


def _same_autocast() -> Any:
    """Puts the caller's state back, also after an error between two switches."""
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))


def _as_traced(run: Callable[..., Any], fakes: Sequence[Any]) -> Callable[..., Any]:
    """No guard holds the next part's inputs to their traced strides, which PyTorch's kernels do not always give."""
    dense = [(n, x) for n, x in enumerate(fakes) if isinstance(x, Tensor) and x.layout == torch.strided and is_dense(x)]
    orders = [(n, sorted(range(x.dim()), key=partial(_depth, x))) for n, x in dense if x.dim() > 1]

    def run_part(*args: Any) -> list[Any]:
        results = list(run(*args))
        for n, order in orders:
            if not (permuted := results[n].permute(order)).is_contiguous():
                results[n] = permuted.contiguous().movedim(list(range(len(order))), order)
        return results

    return run_part


def _depth(tensor: Tensor, dim: int) -> int:
    return -int(likely(tensor.stride(dim)))
