"""Adapts Dynamo's capture of one whole call: a graph, guards on all that the call read, and code for its effects.

`torch.compile` finds these again through a hook on every frame, which takes several times as long as a small kernel.
Here the caller keeps them, and calls the guards and the code itself.
"""

from __future__ import annotations

import builtins
import random
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch._dynamo
import torch.fx.experimental._config
from torch import Tensor, fx
from torch._dynamo import convert_frame, exc, pgo, utils
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import TorchPatcher
from torch._dynamo.guards import CheckFunctionManager
from torch._dynamo.mutation_guard import install_generation_tagging_init
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context, tracing

from tfuse.frontend.capture.torch_guards import complete_guards, require
from tfuse.frontend.capture.torch_misread import leave_if_misread
from tfuse.frontend.patches.torch_table import When, patched
from tfuse.frontend.torch_private import compile_lock, own_errors, pytree, unobserved
from tfuse.frontend.torch_shapes import as_traced

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
History = defaultdict[str, pgo.FrameStateSizeEntry]  # the sizes and numbers that were met, by where they were read

_SETTINGS = {
    "allow_rnn": True,
    "allow_unspec_int_on_nn_module": True,  # A counter then costs two traces, and not one for each step.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "force_parameter_static_shapes": False,
    "record_runtime_overhead": False,
    "skip_guards_on_constant_func_defaults": False,
    "specialize_float": False,
    "specialize_int": False,
}
# The generated code reads sizes through wrappers that hide them from Dynamo's hook, which is not set here.
_PLAIN_UTILS = SimpleNamespace(**vars(utils) | {"call_size": Tensor.size, "call_storage_offset": Tensor.storage_offset})
# Dynamo follows function modes itself. Torch 2.11 lifts them as it starts to trace, and later releases ask the caller.
_LIFTS_MODES = "torch_function_mode_stack_state_mgr" in convert_frame.trace_frame.__code__.co_names

# Each capture gives the root globals of its own, with other values for these.
scene: Any = None
is_inspected = False


def _root(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)] if is_inspected else []  # noqa: F841
    comptime(lambda context: scene.begin(context))
    result = fn(*args, **kwargs)
    comptime(lambda context: scene.end(context))
    return result


def new_history() -> History:
    return defaultdict(pgo.FrameStateSizeEntry)


def place(path: Sequence[Any]) -> str:
    """What Dynamo calls the leaf of `(args, kwargs)` at a path."""
    return f"L[{('args', 'kwargs')[path[0].idx]!r}]{pytree.keystr(tuple(path[1:]))}"


class Opaque:
    """A result that is not made of tensors and constants in lists, tuples and dicts."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


class Scene:
    """What Dynamo knows of the call that it is capturing. Tensors are fake here, and numbers may be symbols."""

    def __init__(self, inspect: Callable[[list[Tensor]], None] | None = None) -> None:
        """`inspect` gets the tensors among the arguments, before the function does. What it assumes is guarded."""
        self.inspect = inspect
        self.result: Any = None
        self.has_effects = False  # in Python

    def begin(self, context: Any) -> None:
        self._output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
        self.shapes = self._output.shape_env
        if self.inspect:
            self.inspect(_examples(context.get_local("tensors").as_proxy()))

    def end(self, context: Any) -> None:
        changed = (variable.mutation_type for variable in self._output.side_effects._get_modified_vars())
        self.has_effects = any(isinstance(how, AttributeMutationExisting | ValueMutationExisting) for how in changed)
        result = context.get_local("result")
        try:
            self.result = _examples(result.as_proxy())
        except (NotImplementedError, exc.Unsupported):
            self.result = Opaque(result.python_type())

    @property
    def values(self) -> dict[str, Any]:
        """Each tensor and each symbolic number that the call has read, by its place."""
        return {tracked.source.name: tracked.fake for tracked in self._output.tracked_fakes}

    def place_of(self, tensor: Tensor) -> str | None:
        """Of a real tensor, if the call has read it."""
        context = self._output.tracing_context.tensor_to_context.get(tensor)
        return context and context.tensor_source.name  # type: ignore[no-any-return]


def _examples(proxies: Any) -> Any:
    proxies = pytree.tree_map_only(torch.Size, tuple, proxies)
    return pytree.tree_map_only(fx.Proxy, lambda proxy: proxy.node.meta["example_value"], proxies)


def place_of_input(node: fx.Node) -> str:
    return str(node._dynamo_source.name)  # type: ignore[attr-defined]


class Captured:
    """`run(fn, args, kwargs)` stands for a call if `accepts` the dict of those three."""

    def __init__(self, code: Any, names: dict[str, Any], output: Any, graph_name: str) -> None:
        guards = _Guards(output, self._expire)
        self.accepts: Callable[[dict[str, Any]], bool] = guards.guard_manager.root.check
        self.run: Callable[[Any, Any, Any], Any] = FunctionType(code, names)
        self._guards, self._code, self._names, self._graph_name = guards, code, names, graph_name

    def _expire(self, _: object) -> None:
        self.accepts = lambda _: False

    def inputs(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Those that the graph would be given. Effects come after the graph, and so do not happen."""

        def intercept(*inputs: Any) -> None:
            raise _Intercepted(*inputs)

        try:
            FunctionType(self._code, self._names | {self._graph_name: intercept})(fn, args, kwargs)
        except _Intercepted as found:
            return found.args
        raise AssertionError("the call has no graph")


class _Intercepted(Exception):
    pass


class _Guards(CheckFunctionManager):
    def __init__(self, output: Any, expire: Callable[[object], None]) -> None:
        self._watched: dict[int, object] = {}
        self._expire = expire
        # Hooks on saved tensors are never traced here, and this guard is a call of Python.
        output.guards.inner -= {g for g in output.guards if g.create_fn_name() == "AUTOGRAD_SAVED_TENSORS_HOOKS"}
        super().__init__(_root.__code__, output)
        if len(keywords := list(output.local_scope["kwargs"])) > 1:  # Dynamo misses that `**` passes them in order.
            require(self.guard_manager.root, lambda scope: list(scope["kwargs"]), {"kwargs": keywords}, "their order")

    def id_ref(self, obj: object, obj_str: str) -> int:
        """Another object may get the address of one that is gone."""
        with suppress(TypeError):
            self._watched.setdefault(id(obj), weakref.ref(obj, self._expire))
        return id(obj)


class _Choices(dict[str, pgo.FrameStateSizeEntry]):
    """Tells Dynamo what is symbolic: what is `varying`, and what else has been seen to change."""

    def __init__(self, history: History, varying: Container[str], fixed: Container[str]) -> None:
        self._history, self._varying, self._fixed = history, varying, fixed

    def __missing__(self, name: str) -> pgo.FrameStateSizeEntry:
        if name in self._fixed:
            return pgo.FrameStateSizeEntry()
        if name in self._varying:
            return pgo.FrameStateSizeEntry(scalar=pgo.auto_dynamic, size=pgo.auto_dynamic)
        return self._history[name]


def capture(
    scope: dict[str, Any],
    scene: Scene,
    backend: Backend,
    history: History,
    varying: Container[str],
    fixed: Container[str],
) -> Captured:
    """Of `fn(*args, **kwargs)`, which are in the `scope`. Raises what the backend does, or an error of Dynamo's."""
    names = {
        "__name__": "tfuse_captured",
        "__builtins__": builtins,
        "scene": scene,
        "is_inspected": bool(scene.inspect),
    }
    names |= {"comptime": comptime, "pytree": pytree, "Tensor": Tensor}
    compiled: dict[str, Any] = {}

    def compiler(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        compiled.clear()
        return compiled.setdefault(module.meta["backend_id"], backend(module, _needed(module, examples)))  # type: ignore[no-any-return]

    with _as_dynamo_does(pgo.CodeState(_Choices(history, varying, fixed))):  # type: ignore[arg-type]
        try:
            found = _compile_root(names, scope, compiler)
        finally:
            del names["scene"]
        output = found.tracer_output.output_graph
        if not compiled:
            leave_if_misread(None, output)
            with tracing(output.tracing_context):
                complete_guards(None)
        plain = {name: _PLAIN_UTILS for name, value in names.items() if value is utils}
        captured = Captured(found.bytecode, names | plain | compiled, output, next(iter(compiled), ""))
    for name in compiled:
        del names[name]
    return captured


def _needed(module: fx.GraphModule, examples: Sequence[Any]) -> Sequence[Any]:
    """Erases the sizes that are inputs only for a backward's sake. Forward reads them off its tensors faster."""
    values = {node: node.meta.get("example_value") for node in module.graph.nodes}
    if any(getattr(value, "grad_fn", None) for value in pytree.tree_leaves(list(values.values()))):
        return examples
    inputs = dict(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
    sizes = {as_traced(size) for node in inputs if isinstance(values[node], Tensor) for size in values[node].shape}
    for node in [node for node in inputs if isinstance(values[node], torch.SymInt) and not node.users]:
        if as_traced(values[node]) in sizes:
            module.graph.erase_node(node)
            del inputs[node]
    module.recompile()
    return list(inputs.values())


def _compile_root(names: dict[str, Any], scope: dict[str, Any], compiler: Any) -> Any:
    with own_errors(), nullcontext() if _LIFTS_MODES else torch_function_mode_stack_state_mgr:
        return convert_frame.compile_frame(_root.__code__, names, scope, vars(builtins), (), compiler, True, set())  # type: ignore[arg-type]


@contextmanager
def _as_dynamo_does(state: pgo.CodeState) -> Iterator[None]:
    with compile_lock, ExitStack() as stack:
        TorchPatcher.patch()
        install_generation_tagging_init()
        stack.callback(TensorifyState.clear)
        stack.callback(random.setstate, random.getstate())
        contexts: tuple[Any, ...] = (
            unobserved(),
            getattr(torch.compiler, "_compile_session_context", nullcontext)(),  # of newer releases
            patched(When.TRACING),
            patched(When.FAKING),
            patched(When.CAPTURING),
            torch._dynamo.config.patch(_SETTINGS),
            torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            patched(When.CHOOSING_SYMBOLS, defaultdict(lambda: state)),
            compile_context(CompileContext(convert_frame.get_compile_id({}))),
            utils.get_metrics_context(),
            utils.dynamo_timed("tfuse.capture"),
        )
        for context in contexts:
            stack.enter_context(context)
        yield
