"""Adapts AOTAutograd, which traces forward and backward."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, Protocol
from unittest import mock

import torch
import torch._functorch.config
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler  # type: ignore[attr-defined]
from torch._inductor.output_code import OutputCode
from torch.fx.experimental.symbolic_shapes import find_symbol_binding_fx_nodes

from tfuse.frontend.torch_aot_cache import caching
from tfuse.frontend.torch_imports import merged_without_patterns, without_debugging
from tfuse.frontend.torch_results import at_offset, returning_as_eager_does
from tfuse.frontend.torch_tangents import laid_out_as_outputs
from tfuse.frontend.torch_updates import updating_as_eager_does
from tfuse.frontend.torch_wiring import inputs_updated_afterwards, needs_no_wrapper


class Pass(Protocol):
    """A compiled forward or backward. It empties the list of arguments, and is pickled into the cache."""

    def __call__(self, args: list[Any]) -> Any: ...


ChooseSaved = Callable[[torch.fx.Graph, set[torch.fx.Node], set[torch.fx.Node]], list[torch.fx.Node]]

_codes: ContextVar[list[_Code]] = ContextVar("codes")


class _Code(OutputCode):
    def __init__(self, run: Pass, bare_inputs: int | None, reshaped: Mapping[int, int]) -> None:
        self.run, self.bare_inputs, self.reshaped = run, bare_inputs, reshaped
        self._boxed_call = True  # Dynamo's wrappers copy only an instance's own attributes.

    def __call__(self, inputs: Any) -> Any:
        if not self.reshaped:
            return self.run(inputs)
        offsets = {output: inputs[position].storage_offset() for output, position in self.reshaped.items()}
        return [at_offset(value, offsets[n]) if n in offsets else value for n, value in enumerate(self.run(inputs))]

    def prepare_for_serialization(self) -> None:
        stream = io.BytesIO()
        _Pickler(stream).dump(self.run)
        self.run = stream.getvalue()  # type: ignore[assignment]

    def post_compile(self, *_: Any, **__: Any) -> None:
        """Called on an entry that was found in the cache."""
        self.run = pickle.loads(self.run)  # type: ignore[arg-type]
        _codes.get([]).append(self)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """Kernels have a cache of their own."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch._ops.OpOverload):
            return _operator, tuple(str(value).split("."))
        return NotImplemented


def _operator(namespace: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def compile_with_autograd(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    compiler: Callable[[torch.fx.GraphModule, list[Any], bool], Pass],
    decompositions: Mapping[Any, Callable[..., Any]],
    rewrite: Callable[[torch.fx.GraphModule], None],
    choose_saved: ChooseSaved,
    cache_key: str | None,
    is_replayed: bool,
) -> tuple[Callable[..., Any], list[Any]]:
    """The differentiable callable, and its passes: forward, and then backward if it has one.

    `compiler` gets a graph, the passes before it, and whether it is the only one. `rewrite` changes
    the joint graph in place. `choose_saved` gets it then, with the nodes that forward needs
    and those that need a gradient.
    """
    codes: list[_Code] = []

    def choose(graph: torch.fx.Graph, info: Any, **_: Any) -> list[torch.fx.Node]:
        return choose_saved(graph, set(info.required_fw_nodes), set(info.required_bw_nodes))

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        rewrite(joint)
        with mock.patch.multiple(
            partitioners,
            choose_saved_values_set=choose,
            find_symbol_binding_fx_nodes=_bindings,
            fx_graph_cse=merged_without_patterns,
        ):
            return partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)

    def compile_pass(graph: torch.fx.GraphModule, examples: Sequence[Any], inference: bool = False) -> _Code:
        if inference:
            rewrite(graph)
        run = compiler(graph, [code.run for code in codes], inference)
        bare_inputs = len(examples) if inference and needs_no_wrapper(inputs) else None
        codes.append(_Code(run, bare_inputs, {} if codes else inputs_updated_afterwards(reshaped=True)))
        return codes[-1]

    def wrapped(function: Callable[..., _Code]) -> Any:
        return function if cache_key is None else SerializableAOTDispatchCompiler(_Code, function)

    backend = aot_autograd(
        fw_compiler=wrapped(compile_pass),
        bw_compiler=wrapped(compile_pass),
        inference_compiler=wrapped(lambda graph, examples: compile_pass(graph, examples, inference=True)),
        partition_fn=partition,
        decompositions=dict(decompositions),
        keep_inference_input_mutations=True,
    )
    with ExitStack() as stack:
        stack.callback(_codes.reset, _codes.set(codes))
        # Importing a graph can add shape guards, and they only count while forward is still being compiled.
        stack.enter_context(torch._functorch.config.patch(force_non_lazy_backward_lowering=True))
        stack.enter_context(without_debugging())
        stack.enter_context(updating_as_eager_does())
        stack.enter_context(returning_as_eager_does())
        stack.enter_context(laid_out_as_outputs(is_replayed))
        # Traced floats become kernel arguments as they are, so torch need not turn their arithmetic into CPU tensors.
        stack.enter_context(mock.patch.object(graph_compile, "tensorify_python_scalars", return_value=None))
        # Torch would refuse `retain_graph` for these. A plan asks, as it runs, whether it may overwrite what is saved.
        stack.enter_context(mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", return_value=[]))
        if cache_key is not None:
            stack.enter_context(caching(cache_key, inputs))
        compiled: Callable[..., Any] = backend(module, inputs)  # type: ignore[arg-type]
    passes = [code.run for code in codes]
    if codes and codes[0].bare_inputs == len(inputs):
        return lambda *args: passes[0](list(args)), passes
    return compiled, passes


def _bindings(graph: torch.fx.Graph) -> dict[Any, torch.fx.Node]:
    """The node that gives backward each symbol. Without Dynamo no size is an input, so tensors give them."""
    found, inputs = find_symbol_binding_fx_nodes(graph), graph.find_nodes(op="placeholder")
    for node in inputs:
        if isinstance(value := node.meta.get("val"), torch.Tensor) and "tangents" not in node.name:
            strides = value.stride() if value.layout == torch.strided else ()
            for op, sizes in ((torch.ops.aten.sym_size.int, value.shape), (torch.ops.aten.sym_stride.int, strides)):
                for dim, size in enumerate(sizes):
                    if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.expr not in found:
                        with graph.inserting_after(inputs[-1]):
                            found[size.node.expr] = graph.call_function(op, (node, dim))
                        found[size.node.expr].meta["val"] = size
    return found
