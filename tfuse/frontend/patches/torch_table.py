"""Every function of torch that tfuse replaces, and the one place that does so."""

from __future__ import annotations

import inspect
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._C import DispatchKey

from tfuse.frontend.capture import torch_breaks, torch_checkpoints
from tfuse.frontend.custom_ops import MODES
from tfuse.frontend.ops import attention, composites, interpolation, scans
from tfuse.frontend.patches import torch_keys, torch_meta, torch_numbers, torch_reads, torch_results, torch_tangents
from tfuse.frontend.patches.torch_hooks import Hooks, configured, saved_values
from tfuse.frontend.patches.torch_strides import backend_for_any_batch
from tfuse.frontend.patches.torch_updates import Updates, as_a_slice, faked, with_its_gaps
from tfuse.frontend.patches.torch_windows import Windows
from tfuse.frontend.torch_private import OpOverload, compile_lock


class When(Enum):
    """Patches that are applied together, and the state that `patched` passes to each."""

    TRACING = auto()  # in Dynamo and in AOTAutograd
    FAKING = auto()  # in both, for `fuse` and `explain`
    CAPTURING = auto()  # in Dynamo, for `fuse`
    CHOOSING_SYMBOLS = auto()  # Dynamo's record of what has varied
    ON_META = auto()  # `StandIn`
    EXPLAINING = auto()  # a list for the graph breaks
    DIFFERENTIATING = auto()  # in AOTAutograd, as are all below
    HOOKING = auto()  # `Hooks`
    UPDATING = auto()  # `Updates`
    WINDOWING = auto()  # `Windows`
    INTERPOLATING = auto()  # whether an op on a tensor is kept whole
    CHOOSING_FORMS = auto()  # `Options`
    PARTITIONING = auto()  # what chooses the saved values
    CACHING = auto()  # tfuse's part of the key


class Patch(NamedTuple):
    target: str  # a function, or an op, whose Python kernels above autograd are meant
    replacement: Callable[..., Any]  # takes the state, torch's own function, and then that function's arguments
    reason: str
    fixed_in: str | None = None  # the first release that was found not to need it; the others all do

    @property
    def is_needed(self) -> bool:
        return self.fixed_in is None or torch.__version__ < self.fixed_in


_AOT, _SUBCLASSES = "torch._functorch._aot_autograd", "torch._subclasses"

# fmt: off
PATCHES: dict[When, list[Patch]] = {
    When.TRACING: [
        Patch("torch:ops.aten.dropout.default", composites.dropout, "it copies the argument that eager returns"),
        Patch(f"{_SUBCLASSES}.fake_tensor:FakeTensorMode._cached_dispatch_impl", faked,
              "elementwise ops and changed copies of a whole storage get other strides or offsets than eager's"),
        Patch("torch:_C._select_conv_backend", backend_for_any_batch,
              "on the CPU a trace then holds only for batches on one side of 16, where oneDNN may take over"),
        *(Patch(f"torch.fx.experimental.sym_node:SymNode.{name}", torch_numbers.as_written,
                "sympy regroups the arithmetic of floats, which then round otherwise than Python's")
          for name in ("add", "sub", "mul")),
    ],
    When.FAKING: [
        Patch(f"{_SUBCLASSES}.fake_tensor:FakeTensorMode._cache_key", torch_numbers.key_for_any_float,
              "arithmetic with each new float misses the cache, and runs the op's reference in Python"),
    ],
    When.CAPTURING: [
        Patch("torch._dynamo.symbolic_convert:InliningInstructionTranslator.get_globals_source_and_value",
              torch_reads.global_of, "after `exec` or `runpy`, globals are sought in another module"),
        Patch("torch._dynamo.variables.builder:VariableBuilder._wrap", torch_reads.value_of,
              "numpy's numbers are taken for tensors, which no branch may read"),
        Patch("torch._dynamo.variables.tensor:TensorVariable.method_attr_requires_grad", torch_reads.requires_grad,
              "it misses a gradient that the tensor has gained through an update of a view"),
        Patch("torch.nn.modules.lazy:LazyModuleMixin._infer_parameters", torch_reads.refuse_to_initialize,
              "the random state is rewound after a lazy layer draws its weights, so the next gets the same ones"),
        Patch("torch._decomp.decompositions:select_one_layer_lstm_function", lambda *_: torch_reads.lstm_layer,
              "the CPU's form has no backward in a graph, and the general one gives the states a dimension more"),
    ],
    When.CHOOSING_SYMBOLS: [
        Patch("torch._dynamo.pgo:get_code_state", lambda record, _: record,
              "what has varied is kept by code, and all fused functions are called from the same code"),
    ],
    When.ON_META: [
        Patch(f"{_SUBCLASSES}.meta_utils:MetaTensorDescriber.describe_tensor", torch_meta.StandIn.described,
              "a meta argument must be traced for a device that has kernels"),
        Patch(f"{_SUBCLASSES}.fake_tensor:FakeTensor.__new__", torch_meta.StandIn.made,
              "so must a meta tensor that the function makes"),
    ],
    When.EXPLAINING: [
        Patch("torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break", torch_breaks.noted,
              "a backend hears only of the breaks that end a graph, and not of those that skip a frame"),
    ],
    When.DIFFERENTIATING: [
        Patch("torch:ops.aten.one_hot.default", composites.one_hot, "a class that is too large raises nothing"),
        Patch("torch._higher_order_ops.auto_functionalize:try_use_slice", as_a_slice,
              "the start of a slice that a custom op updates is counted from that of the storage"),
        Patch(f"{_AOT}.graph_capture_wrappers:maybe_to_fresh_input", with_its_gaps,
              "an updated argument loses its gaps, so that `contiguous` and `reshape` give views where eager copies"),
        Patch("torch._higher_order_ops.wrap:TagActivationCheckpoint.__call__", torch_checkpoints.watched,
              "a checkpoint's updates are made once, and eager makes them again in backward"),
        Patch("torch._functorch.aot_autograd:create_functional_call", torch_results.traced_call,
              "a result that is a view skips hooks and a custom backward, and no node says whose gradient it is"),
        Patch(f"{_AOT}.collect_metadata_analysis:ViewMetaSequence", lambda _, result: torch_results.Views(result),
              "it does not record where a result's views start"),
        Patch(f"{_AOT}.collect_metadata_analysis:OutputAliasInfo", torch_results.described,
              "views are replayed on autograd's base, even if they start elsewhere"),
        Patch(f"{_AOT}.graph_capture:create_functionalized_fn", torch_results.functionalized,
              "a result that is an updated argument lands in the wrong output, and a view of a reshaped one is wrong"),
        Patch(f"{_AOT}.collect_metadata_analysis:coerce_tangent_and_suggest_memory_format", torch_tangents.stand_in,
              "the gradient of an output with gaps is taken to be contiguous, which costs a copy"),
        Patch("torch._functorch.aot_autograd:AOTConfig", configured, "each graph is printed, for logs that are off"),
        Patch(f"{_AOT}.graph_compile:tensorify_python_scalars", lambda *_: None,
              "traced floats become CPU tensors, where a kernel can take them as they are"),
    ],
    When.HOOKING: [
        Patch(f"{_AOT}.graph_capture:_create_graph", Hooks.create_graph,
              "an op that would raise goes with the dead code, before any hook sees the graph"),
        Patch(f"{_AOT}.runtime_wrappers:RuntimeWrapper.post_compile", Hooks.post_compile,
              "no hook gives the autograd node or what tracing found, least of all for a graph from the cache"),
        Patch(f"{_AOT}.schemas:MemoryFormatMeta.from_tensor", Hooks.gradient_layout,
              "a gradient cannot be held to symbolic strides"),
    ],
    When.UPDATING: [
        Patch(f"{_SUBCLASSES}.functional_tensor:FunctionalTensorMode.__torch_dispatch__", Updates.dispatch,
              "an updated tensor gets the strides of the op's pure form, which also skips the checks of `out=`"),
    ],
    When.WINDOWING: [
        Patch(f"{_SUBCLASSES}.functional_tensor:FunctionalTensor.replace_", Windows.replace,
              "an update through `expand` rounds and keeps a NaN, and one through `unfold` zeroes what it misses"),
        Patch(f"{_SUBCLASSES}.functional_tensor:FunctionalTensor.commit_update", Windows.commit,
              "it would take that step back again"),
    ],
    When.INTERPOLATING: [
        Patch(f"torch:ops.aten.{name}.vec", partial(interpolation.kept_whole, name),
              "it is taken apart into gathers, whose backward needs atomics")
        for name in MODES
    ],
    When.CHOOSING_FORMS: [
        Patch("torch:ops.aten.scaled_dot_product_attention.default", attention.in_the_cheaper_form,
              "it picks one of the library's kernels before any backend sees it"),
        Patch("torch:ops.aten.cumprod_backward.default", scans.cumprod_backward,
              "with no data to look for zeros in, it makes several ops for each element of a line"),
    ],
    When.PARTITIONING: [
        Patch("torch._functorch.partitioners:choose_saved_values_set", saved_values,
              "it prices what to save by Inductor's fusions, and imports Inductor"),
    ],
    When.CACHING: [
        Patch("torch._inductor.codecache:FxGraphHashDetails.__init__", torch_keys.describe,
              "the key leaves out the backend, and takes up to three seconds to import and to hash Inductor"),
        Patch(f"{_AOT}.autograd_cache:AOTAutogradCacheDetails.get_triton_source_codes_from_gm", lambda *_: [],
              "it imports Inductor, though no graph with a user's Triton kernel is kept"),
        Patch("torch._inductor.codecache:FxGraphCachePickler.debug_lines", lambda *_: [],
              "the key is hashed again, part by part, for a log that is off", fixed_in="2.16"),
        Patch(f"{_AOT}.autograd_cache:AOTAutogradCache.save", torch_keys.save,
              "a constant on a GPU is pickled by a copy to the host, which has no data while tensors are fake"),
        Patch(f"{_AOT}.autograd_cache:AOTAutogradCache._get_tmp_dir_for_key", torch_keys.whole_entries,
              "entries belong in tfuse's folder, and a damaged one must not be loaded"),
    ],
}
# fmt: on

_ABOVE_AUTOGRAD = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


@contextmanager
def patched(when: When, *state: Any) -> Iterator[None]:
    """Applies these patches under the lock that Dynamo compiles under. Other threads still get torch's own."""
    with compile_lock, ExitStack() as stack:
        for patch in (patch for patch in PATCHES[when] if patch.is_needed):
            owner, name = place_of(patch.target)
            replacement = partial(patch.replacement, *state)
            if isinstance(usual := getattr(owner, name), OpOverload):
                stack.enter_context(_with_kernels(usual, replacement))
                continue
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
            own = _in_this_thread(replacement, usual)
            stack.enter_context(mock.patch.object(owner, name, staticmethod(own) if is_static else own))
        yield


def meta_as_planned(tensors: list[torch.Tensor]) -> AbstractContextManager[None]:
    """If a call is given or captures a meta tensor, tracing takes that device for the GPU, or with none for the CPU."""
    return patched(When.ON_META, torch_meta.StandIn(any(x.is_meta for x in tensors)))


def place_of(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _in_this_thread(replacement: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    usual = getattr(usual, "tfuse_replaces", usual)  # An inner compilation's patch takes the place of the outer's.

    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(usual, *args, **kwargs) if threading.get_ident() == thread else usual(*args, **kwargs)

    call.tfuse_replaces = usual  # type: ignore[attr-defined]
    return call


@contextmanager
def _with_kernels(op: OpOverload, replacement: Callable[..., Any]) -> Iterator[None]:
    """Eager never runs these kernels; only tracing does."""
    usual = {key: op.py_kernels[key] for key in _ABOVE_AUTOGRAD if key in op.py_kernels}
    usual = usual or {_ABOVE_AUTOGRAD[1]: partial(op._op_dk, _ABOVE_AUTOGRAD[1])}
    try:
        with mock.patch.dict(op.py_kernels, {key: _in_this_thread(replacement, own) for key, own in usual.items()}):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()
