"""Adapts AOTAutograd, which traces forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
import torch._functorch.config
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch import partitioners
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified  # type: ignore[attr-defined]
from torch._inductor.output_code import OutputCode

from tfuse.frontend.autograd.torch_aot_cache import Key, caching, packed, unpacked
from tfuse.frontend.autograd.torch_backward import as_eagers_nodes
from tfuse.frontend.autograd.torch_wiring import (
    inputs_updated_afterwards,
    needs_no_wrapper,
    update_views_of_leaves_unrecorded,
)
from tfuse.frontend.importing.checks import keep_raising_ops
from tfuse.frontend.patches.torch_hooks import ChooseSaved, Hooks
from tfuse.frontend.patches.torch_results import at_offset
from tfuse.frontend.patches.torch_table import When, patched
from tfuse.frontend.patches.torch_updates import Updates
from tfuse.frontend.torch_tracing import mark_custom_backwards

_SETTINGS = {
    # Importing a graph can add shape guards, and they only count while forward is still being compiled.
    "force_non_lazy_backward_lowering": True,
    # Backward is written to run outside autocast, as PyTorch advises. Its casts are then forward's own.
    "backward_pass_autocast": "off",
    # Torch would refuse `retain_graph` for these. A plan asks, as it runs, whether it may overwrite what is saved.
    "donated_buffer": False,
    "guess_tangent_strides_as_outputs": True,
}


class Pass(Protocol):
    """A compiled forward or backward. It empties the list of arguments, and is pickled into the cache."""

    def __call__(self, args: list[Any]) -> Any: ...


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
        self.run = packed(self.run)  # type: ignore[assignment]

    def post_compile(self, *_: Any, **__: Any) -> None:
        """Called on an entry that was found in the cache."""
        self.run = unpacked(self.run)  # type: ignore[arg-type]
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
    count, inputs = len(inputs), list(inputs)

    def finished(wrapper: Any, run: Any, about: Any) -> tuple[Any, Any, Any]:
        """The last step, also for a graph from the cache."""
        findings.append(about)
        about.bw_donated_idxs = []  # Backward would take None for some.
        update_views_of_leaves_unrecorded(about, inputs)
        if not wrapper.trace_joint:
            return wrapper, run, about
        run, joins = as_eagers_nodes(run.__self__, codes[1].run)  # type: ignore[arg-type]
        return joins.sparing_inputs(wrapper), run, joins.left_to_the_wrapper()

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        rewrite(joint)
        with patched(When.PARTITIONING, choose_saved), torch._functorch.config.patch(cse=False):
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

    def backend(module: Any, inputs: Any) -> Any:
        """Dynamo's own way in imports Inductor, for its logs."""
        if any(isinstance(x, list | tuple | dict) for x in inputs):  # from compiled autograd
            return flatten_graph_inputs(module, inputs, backend)
        run = aot_module_simplified(
            module,
            inputs,
            fw_compiler=wrapped(compile_pass),
            bw_compiler=wrapped(lambda graph, examples: torch.compiler.disable(compile_pass(graph, examples))),
            inference_compiler=wrapped(partial(compile_pass, inference=True)),
            partition_fn=partition,
            decompositions=dict(decompositions),
            keep_inference_input_mutations=True,
        )
        return torch.compiler.disable(run)

    updates = Updates()
    with (
        patched(When.TRACING),
        patched(When.DIFFERENTIATING),
        patched(When.HOOKING, Hooks(_recorded, finished, is_replayed)),
        patched(When.UPDATING, updates),
        patched(When.WINDOWING, updates.windows),
        torch._functorch.config.patch(_SETTINGS),
        nullcontext() if cache_key is None else caching(cache_key, inputs),
        ExitStack() as stack,
    ):
        stack.callback(_codes.reset, _codes.set(codes))
        stack.callback(inputs.clear)  # Autograd keeps the functions above, which must not keep the first arguments.
        compiled = backend(module, list(inputs))
    passes = [code.run for code in codes]
    if codes and codes[0].bare_inputs == count:
        return lambda *args: passes[0](list(args)), passes, findings[-1]
    return compiled, passes, findings[-1]


def _recorded(module: torch.fx.GraphModule) -> None:
    mark_custom_backwards(module.graph)
    keep_raising_ops(module)
