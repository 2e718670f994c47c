"""Adapts how Dynamo records streams and events, and runs a graph that uses them as eager would.

AOTAutograd drops some of these ops, moves updates past the others, and leaves a `with` block as a mere note on its
nodes. So such a graph is not compiled. Autograd then records each op on its stream, and orders backward by itself.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo import graph_bytecode_inputs as registry
from torch._dynamo.exc import SkipFrame

from tfuse.frontend.capture.torch_failures import NotWhole
from tfuse.frontend.capture.torch_misread import may_break_the_graph
from tfuse.frontend.lines import line_of
from tfuse.frontend.torch_private import nodes_in, tensors_in

log = logging.getLogger(__name__)

_ORDERING = "synchronize", "record_stream", "set_stream", "_synchronizeDevice", "_setStream", "_set_stream_by_id"


def uses_streams(module: fx.GraphModule) -> bool:
    return any(map(_concerns_streams, nodes_in(module)))


def run_in_order(module: fx.GraphModule, needs_a_plan: bool) -> Callable[..., Any]:
    """The graph, rewritten to run op by op on the streams that the program named.

    Unless one graph was asked for, Python runs the function itself, and the functions that it calls are compiled.
    """
    objects = _Objects()
    objects.remember()
    first = next(filter(_concerns_streams, nodes_in(module)))
    reason = f"a function is left to PyTorch, because it uses streams or events: {line_of(first)}"
    if may_break_the_graph():
        log.warning(reason)
        raise SkipFrame(reason)
    if lost := first if needs_a_plan else next(filter(_is_lost, nodes_in(module)), None):
        raise NotWhole(f"one graph cannot hold this use of a stream or an event\n  {line_of(lost)}")
    log.warning(reason)
    for own in (own for own in module.modules() if isinstance(own, fx.GraphModule) and uses_streams(own)):
        _hold_shared_tensors(own.graph)
        _switch_streams(own.graph, objects.remember if own is module else objects.restore)
        own.recompile()

    def run(*args: Any) -> Any:
        stream = torch.accelerator.current_stream() if torch.accelerator.is_available() else None
        try:
            return module(*args)
        except BaseException:  # An error leaves every `with` block.
            if stream is not None:
                torch.accelerator.set_stream(stream)
            raise

    return run


def _is_lost(node: fx.Node) -> bool:
    """Dynamo makes a constant of the answer to a query, and gives some objects no position."""
    is_unnamed = (node.meta.get("custom") or {}).get("stream", 0) is None
    return is_unnamed or (node.op, node.target) == ("call_method", "query") or (_is_torchs(node) and None in node.args)


def _is_torchs(node: fx.Node) -> bool:
    return str(node.target).startswith("streams.")


def _is_work(node: fx.Node) -> bool:
    return node.op.startswith("call_") and node.target is not registry.get_external_object_by_index


def _stream_of(node: fx.Node) -> int | None:
    """The position, among Dynamo's objects, of the stream whose block the node is in."""
    index: int | None = (node.meta.get("custom") or {}).get("stream")
    return index


def _concerns_streams(node: fx.Node) -> bool:
    if not _is_work(node):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    operands = (operand.meta.get("example_value") for operand in node.all_input_nodes)
    return (
        "stream" in (node.meta.get("custom") or {})
        or _is_torchs(node)
        or name.endswith(_ORDERING)
        or any(isinstance(operand, torch.Stream | torch.Event) for operand in operands)
    )


class _Objects:
    """The streams and events of the trace, then of the latest call. By a backward, Dynamo's table may hold others."""

    def __init__(self) -> None:
        self.objects: list[Any] = []

    def remember(self) -> None:
        table: Any = registry.index_to_external_object_weakref
        self.objects = [_for_any_event(table[index]()) for index in range(len(table))]
        self.restore()

    def restore(self) -> None:
        registry.store_user_object_weakrefs(*(self if own is None else own for own in self.objects))
        self._outlive_the_table()

    def _outlive_the_table(self) -> None:
        """Torch 2.11 crashes as it drops a weak reference to a CUDA stream or event that has been freed."""
        registry.keep_alive[:] = self.objects


def _for_any_event(given: Any) -> Any:
    """Dynamo's own streams are generic, and in torch 2.11 such a stream does not wait for a `torch.cuda.Event`."""
    if type(given) is not torch.Stream or given.device.type != "cuda":
        return given
    return torch.cuda.Stream(stream_id=given.stream_id, device_index=given.device_index, device_type=given.device_type)


def _enter(index: int) -> Callable[[], Any]:
    """Makes a stream the current one, and gives what undoes that."""
    stream: Any = registry.get_external_object_by_index(index)
    stream.__enter__()
    return lambda: stream.__exit__(None, None, None)


def _run(action: Callable[[], Any]) -> None:
    action()


def _switch_streams(graph: fx.Graph, prologue: Callable[[], None]) -> None:
    def prepare() -> None:
        prologue()

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        graph.call_function(prepare)
    current, leave = None, None
    for node in [node for node in graph.nodes if _is_work(node) or node.op == "output"]:
        wanted = None if node.op == "output" else _stream_of(node)
        if wanted != current:
            with graph.inserting_before(node):
                if leave is not None:
                    graph.call_function(_run, (leave,))
                current, leave = wanted, None if wanted is None else graph.call_function(_enter, (wanted,))


def _hold(*values: Any) -> None:
    """Keeps its arguments alive until here."""


def _hold_shared_tensors(graph: fx.Graph) -> None:
    """A graph frees a tensor at its last use, and its own stream could take the memory while another still reads it.

    A variable of the program lives on to the wait that makes this safe, and at most to the end of the call.
    """
    shared = [
        node
        for node in graph.nodes
        if tensors_in(node.meta.get("example_value"))
        and any(_is_work(user) and _stream_of(user) != _stream_of(node) for user in node.users)
    ]
    with graph.inserting_before(graph.output_node()):
        graph.call_function(_hold, tuple(shared))
