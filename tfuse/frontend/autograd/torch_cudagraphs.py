"""Adapts torch's trees of CUDA graphs, which share one pool of memory between forward, backward and other graphs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.mutation_guard import GenerationTracker

from tfuse.graph.node import Graph

log = logging.getLogger(__name__)

Run = Callable[[list[Any]], Any]
_SYNCHRONIZING = (torch.Tag.cudagraph_unsafe, torch.Tag.data_dependent_output)


class Capture(NamedTuple):
    """How a pass is replayed. If it cannot be, `static` is None."""

    gpu: int
    is_backward: bool
    is_inference: bool
    static: tuple[int, ...] | None  # the inputs whose addresses stay, so that they are not copied
    mutated: tuple[int, ...]
    placeholders: tuple[Any, ...]
    stack_traces: list[str | None]  # of the outputs, for the error when an overwritten one is read


def plan_capture(
    module: torch.fx.GraphModule, graph: Graph, static: Sequence[int], forward: Capture | None, is_inference: bool
) -> Capture | None:
    """`forward` is given for a backward pass."""
    from torch._inductor.cudagraph_utils import get_placeholder_info

    if obstacle := _obstacle(module, graph):
        log.warning("a graph runs without CUDA graphs, because %s", obstacle)
        return forward and forward._replace(is_backward=True, static=None)
    inputs = module.graph.find_nodes(op="placeholder")
    if forward is not None:
        static = [n for n, node in enumerate(inputs) if "tangents" not in node.name]
    gpu = next(node.device.index for node in graph.nodes if node.device.type == "cuda")
    copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    mutated = tuple(inputs.index(node.args[0]) for node in copies if node.args[0] in inputs)
    placeholders = tuple(get_placeholder_info(module.graph))
    (outputs,) = module.graph.output_node().args
    stack_traces = [getattr(output, "stack_trace", None) for output in outputs]  # type: ignore[union-attr]
    return Capture(gpu, forward is not None, is_inference, tuple(static), mutated, placeholders, stack_traces)


def _obstacle(module: torch.fx.GraphModule, graph: Graph) -> str | None:
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    devices = {node.device for node in graph.nodes if node.op != "call" and node.device.type != "meta"}
    if graph.defined:
        return "the host reads a number from a tensor"
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return "its tensors are not all on one GPU"
    for node in module.graph.nodes:
        branches = getattr(node.target, "__name__", "").startswith(("cond", "while_loop"))
        if branches or any(tag in _SYNCHRONIZING for tag in getattr(node.target, "tags", ())):
            return f"{node.target} waits for the GPU"
    unsafe = get_first_incompatible_cudagraph_node(module)
    return None if unsafe is None else f"{unsafe.target} cannot be captured"


def replayed(run: Run, capture: Capture, args: list[Any]) -> Run:
    """`args` are the first call's. Each value of the sizes among them gets a graph of its own."""
    from torch._inductor import cudagraph_trees

    if capture.static is not None:
        return cudagraph_trees.cudagraphify_impl(
            run,
            args,
            capture.static,
            device_index=capture.gpu,
            is_backward=capture.is_backward,
            is_inference=capture.is_inference,
            placeholders=capture.placeholders,
            stack_traces=capture.stack_traces,
            mutated_input_idxs=capture.mutated,
        )

    def backward(args: list[Any]) -> Any:
        # The trees keep a replayed forward's memory until they hear of its backward.
        if manager := cudagraph_trees.get_manager(capture.gpu, create_if_none_exists=False):
            manager.set_to_running_backward()
        return run(args)

    return backward


def begin_step() -> None:
    """What Dynamo does at each call: the outputs of earlier replays may now be overwritten."""
    GenerationTracker.generation += 1
