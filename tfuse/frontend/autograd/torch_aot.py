"""Adapts AOTAutograd, which traces forward and backward."""

from __future__ import annotations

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
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler  # type: ignore[attr-defined]
from torch._inductor.output_code import OutputCode

from tfuse.frontend.autograd.torch_aot_cache import Key, caching
from tfuse.frontend.autograd.torch_backward import as_eagers_nodes
from tfuse.frontend.autograd.torch_wiring import (
    inputs_updated_afterwards,
    needs_no_wrapper,
    update_views_of_leaves_unrecorded,
)
from tfuse.frontend.patches.torch_imports import merged_without_patterns, without_debugging
from tfuse.frontend.patches.torch_results import at_offset, returning_as_eager_does
from tfuse.frontend.patches.torch_tangents import laid_out_as_outputs
from tfuse.frontend.patches.torch_updates import updating_as_eager_does
from tfuse.frontend.torch_private import pickled, unpickled
from tfuse.frontend.torch_shapes import floats_as_written


class Pass(Protocol):
    """A compiled forward or backward. It empties the list of arguments, and is pickled into the cache."""

    def __call__(self, args: list[Any]) -> Any: ...


ChooseSaved = Callable[[torch.fx.Graph, set[torch.fx.Node], set[torch.fx.Node]], list[torch.fx.Node]]

_wrap = RuntimeWrapper.post_compile
_codes: ContextVar[list[_Code]] = ContextVar("codes")
_left_out: ContextVar[Sequence[object]] = ContextVar("left_out", default=())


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
        self.run = pickled(self.run, _left_out.get())  # type: ignore[assignment]

    def post_compile(self, *_: Any, **__: Any) -> None:
        """Called on an entry that was found in the cache."""
        self.run = unpickled(self.run, _left_out.get())  # type: ignore[arg-type]
        _codes.get([]).append(self)

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """Kernels have a cache of their own."""


def compile_with_autograd(
    module: torch.nn.Module,
    inputs: Sequence[Any],
    compiler: Callable[[torch.fx.GraphModule, list[Any], bool], Pass],
    decompositions: Mapping[Any, Callable[..., Any]],
    rewrite: Callable[[torch.fx.GraphModule], None],
    choose_saved: ChooseSaved,
    cache_key: Key | None,
    is_replayed: bool,
) -> tuple[Callable[..., Any], list[Any], Any]:
    """The differentiable callable, its passes (forward, and then any backward), and what `torch_wiring` reads.

    `compiler` gets a graph, the passes before it, and whether it is the only one. `rewrite` changes
    the joint graph in place. `choose_saved` gets it then, with the nodes that forward needs
    and those that need a gradient.
    """
    codes: list[_Code] = []
    findings: list[Any] = []

    def wrap(wrapper: Any, run: Any, config: Any, *, runtime_metadata: Any) -> Any:
        """The last step, also for a graph from the cache."""
        findings.append(runtime_metadata)
        update_views_of_leaves_unrecorded(runtime_metadata, inputs)
        run = as_eagers_nodes(run.__self__, codes[1].run) if wrapper.trace_joint else run  # type: ignore[arg-type]
        return _wrap(wrapper, run, config, runtime_metadata=runtime_metadata)

    def choose(graph: torch.fx.Graph, info: Any, **_: Any) -> list[torch.fx.Node]:
        return choose_saved(graph, set(info.required_fw_nodes), set(info.required_bw_nodes))

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        rewrite(joint)
        with mock.patch.multiple(partitioners, choose_saved_values_set=choose, fx_graph_cse=merged_without_patterns):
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
        # Backward is written to run outside autocast, as PyTorch advises. Its casts are then forward's own.
        stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        stack.enter_context(mock.patch.object(RuntimeWrapper, "post_compile", wrap))
        stack.enter_context(without_debugging())
        stack.enter_context(floats_as_written())
        stack.enter_context(updating_as_eager_does())
        stack.enter_context(returning_as_eager_does())
        stack.enter_context(laid_out_as_outputs(is_replayed))
        # Traced floats become kernel arguments as they are, so torch need not turn their arithmetic into CPU tensors.
        stack.enter_context(mock.patch.object(graph_compile, "tensorify_python_scalars", return_value=None))
        # Torch would refuse `retain_graph` for these. A plan asks, as it runs, whether it may overwrite what is saved.
        stack.enter_context(mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", return_value=[]))
        if cache_key is not None:
            stack.callback(_left_out.reset, _left_out.set(cache_key.left_out))
            stack.enter_context(caching(cache_key.name, inputs))
        compiled: Callable[..., Any] = backend(module, inputs)  # type: ignore[arg-type]
    passes = [code.run for code in codes]
    if codes and codes[0].bare_inputs == len(inputs):
        return lambda *args: passes[0](list(args)), passes, findings[-1]
    return compiled, passes, findings[-1]
