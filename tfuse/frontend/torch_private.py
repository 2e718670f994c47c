"""Adapts torch's private tracing machinery: fake tensors, guards, decompositions."""

from __future__ import annotations

import copy
import io
import logging
import operator
import pickle
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
import torch._decomp
import torch._dynamo
from torch._C._dynamo.eval_frame import get_eval_frame_callback, reset_code
from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import BackendCompilerFailed, RestartAnalysis
from torch._guards import TracingContext
from torch._inductor.inductor_prims import fma
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor
from torch._subclasses.fake_tensor import unset_fake_temporarily as real_tensors
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "RestartAnalysis",
    "TorchDispatchMode",
    "compile_lock",
    "fma",
    "is_dense",
    "python_dispatcher",
    "pytree",
    "real_tensors",
    "suggest_memory_format",
]

Leaf = TypeVar("Leaf")
OpOverload = torch._ops.OpOverload
DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
_mode_of, _FAKE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE
_mode_count = torch._C._len_torch_dispatch_stack
# `PROFILER[IS_ON]` takes a quarter of the time that a call would.
PROFILER, IS_ON = vars(torch.autograd.profiler), "_is_profiler_enabled"
is_autocasting = torch._C._is_any_autocast_enabled
has_function_modes = torch._C._is_torch_function_mode_enabled
_is_deterministic = torch._C._get_deterministic_algorithms
_is_jit_tracing = torch._C._is_tracing
_transforming = torch._C._are_functorch_transforms_active


def decompositions_of(*ops: Any) -> dict[Any, Callable[..., Any]]:
    return dict(torch._decomp.get_decompositions(ops))


@cache
def core_decompositions() -> dict[Any, Callable[..., Any]]:
    """Those down to Core ATen, and that of every pointwise op."""
    pointwise = {
        op: function
        for op, function in torch._decomp.decomposition_table.items()
        if isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags
    }
    return {**pointwise, **torch._decomp._core_aten_decompositions_post_autograd()}


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_leaves(kind: type[Leaf], function: Callable[[Leaf], Any], value: Any) -> Any:
    """For an op's arguments or results, which nest only in lists, tuples and dicts. A pytree is far slower."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([map_leaves(kind, function, item) for item in value])
    if isinstance(value, dict):
        return {name: map_leaves(kind, function, item) for name, item in value.items()}
    return function(value) if isinstance(value, kind) else value


def leaves_of(kind: type[Leaf], value: Any) -> list[Leaf]:
    found: list[Leaf] = []
    map_leaves(kind, found.append, value)
    return found


def nodes_in(module: torch.nn.Module) -> list[torch.fx.Node]:
    """Of its graph, and of the bodies that it holds."""
    return [node for own in module.modules() if isinstance(own, torch.fx.GraphModule) for node in own.graph.nodes]


def source_of(placeholder: torch.fx.Node) -> str:
    """Where Dynamo has read one of its graph's inputs."""
    return str(getattr(placeholder, "_dynamo_source", placeholder).name)


def pickled(value: object, left_out: Sequence[object] = ()) -> bytes:
    """It may hold ops, which torch does not pickle. Of each object that is `left_out`, only its position is kept."""
    stream = io.BytesIO()
    _Pickler(stream, left_out).dump(value)
    return stream.getvalue()


def unpickled(data: bytes, left_out: Sequence[object]) -> Any:
    return _Unpickler(io.BytesIO(data), left_out).load()


class _LeftOut(int):
    """An object's position among those that a pickle leaves out."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, left_out: Sequence[object]) -> None:
        super().__init__(stream)
        self._left_out = left_out

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._left_out.__getitem__ if found is _LeftOut else found


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, left_out: Sequence[object]) -> None:
        super().__init__(stream)
        self._positions = {id(value): n for n, value in enumerate(left_out)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._positions:  # `persistent_id` would be called for each number and tuple too.
            return _LeftOut, (self._positions[id(value)],)
        return (_operator, tuple(str(value).split("."))) if isinstance(value, OpOverload) else NotImplemented


def _operator(namespace: str, name: str, overload: str) -> Any:
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


def is_traced(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, FakeTensor | FunctionalTensor) or torch._is_functional_tensor(tensor):
        return True
    return is_tracing() and torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether its class changes what ops do."""
    kind: Any = type(tensor)
    overrides = kind is not torch.Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl
    return (overrides or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__) and not is_traced(tensor)


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents."""
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether something wants to see each op or frame: a dispatch mode, forward-mode AD, or a tracer of torch's."""
    return bool(_mode_count() or forward_ad._current_level >= 0 or get_eval_frame_callback() or _is_jit_tracing())


def is_tracing() -> bool:
    """Whether this thread runs on fake tensors, or under a transform of `torch.func`."""
    return _mode_of(_FAKE) is not None or _transforming()


def global_state() -> Hashable:
    """What a trace assumes besides its arguments."""
    state = torch.is_grad_enabled(), torch.get_default_dtype(), _is_deterministic()
    if not is_autocasting():
        return state
    return *state, *[torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]


@contextmanager
def faking(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Run ops on these fake tensors."""
    mode = tensors[0].fake_mode if tensors and isinstance(tensors[0], FakeTensor) else TracingContext.get().fake_mode
    assert mode is not None
    with mode, python_dispatcher(), torch.no_grad():
        yield


@contextmanager
def plain_ops() -> Iterator[None]:
    """Neither autocast nor a `TorchFunctionMode` acts inside."""
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Lifts the caller's dispatch modes and hooks on saved tensors, which must not see a trace's fake tensors."""
    autograd = torch._C._autograd
    with ExitStack() as stack:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        stack.enter_context(_disable_current_modes())
        yield


@contextmanager
def diverted(log: logging.Logger, to: Callable[[str], None], level: int = logging.WARNING) -> Iterator[None]:
    """What this thread logs there, from that level up."""
    thread, usual = threading.get_ident(), log.level

    def passes(record: logging.LogRecord) -> bool:
        if is_diverted := threading.get_ident() == thread and record.levelno >= level:
            to(record.getMessage())
        return not is_diverted

    log.addFilter(passes)
    if is_lowered := not log.isEnabledFor(level):
        log.setLevel(level)
    try:
        yield
    finally:
        if is_lowered:
            log.setLevel(usual)
        log.removeFilter(passes)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def own_errors() -> Iterator[None]:
    """What a backend raises inside comes out as it is."""
    try:
        yield
    except BackendCompilerFailed as error:
        raise error.inner_exception from error.inner_exception.__cause__


def forward_of(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """Runs the graph as it is now, whatever is done to it later."""
    module = _with_plain_regions(module)
    _LazyGraphModule.force_recompile(module)
    return module.forward


def _with_plain_regions(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """In torch 2.11 the op of a `nested_compile_region` has a backward only while it is traced."""
    region = torch.ops.higher_order.invoke_subgraph
    if not any(node.target is region for node in nodes_in(module)):
        return module
    graph = copy.deepcopy(module.graph)
    for node in graph.find_nodes(op="call_function", target=region):
        node.target, node.args = operator.call, (node.args[0], *node.args[2:])
    plain = torch.fx.GraphModule(module, graph)
    for name, body in list(plain.named_children()):
        if isinstance(body, torch.fx.GraphModule):
            setattr(plain, name, _with_plain_regions(body))
    return plain


def compiled_in_pieces(backend: Callable[..., Any]) -> Callable[..., Any]:
    """Takes a function with its arguments and keywords. Dynamo counts recompilations by code, so each has its own."""

    def call(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    return torch.compile(FunctionType(call.__code__.replace(), globals()), backend=backend)


@contextmanager
def dynamo_sandbox(root: Callable[..., Any]) -> Iterator[Callable[[], None]]:
    """Leaves nothing in Dynamo's caches for `root`, and for the frames in which the yielded function was called."""
    codes: list[Any] = [root.__code__]
    limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
    try:
        with compile_lock, torch._dynamo.config.patch(limits):
            yield lambda: codes.append(TracingContext.get().traced_code[0])
    finally:
        for code in codes:
            reset_code(code)


def memory_budget() -> float:
    """PyTorch's setting for how much forward may save, from 0 to 1."""
    return torch._functorch.config.activation_memory_budget


def origin_of_a_view(x: torch.Tensor) -> str | None:
    """Autograd's name for how it was taken."""
    autograd: Any = torch._C._autograd
    return str(autograd._get_creation_meta(x).name) if x._is_view() else None
