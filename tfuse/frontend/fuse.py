"""`tfuse.fuse`: a function of tensors, compiled for any shapes, without Dynamo."""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

import torch

from tfuse.errors import ArgumentError
from tfuse.frontend import torch_cudagraphs, torch_private
from tfuse.frontend.declared import Declaration, Input
from tfuse.frontend.options import Options
from tfuse.frontend.signature import TensorKey, exact_key, fake_tensor, tensor_key
from tfuse.frontend.torch_private import Shapes, pytree
from tfuse.frontend.tracer import Trace, trace
from tfuse.graph.extents import symbols_in
from tfuse.runtime.plan import Plan
from tfuse.triton_gen.torch_sympy import python

Holds = Callable[[Sequence[torch.Tensor]], bool]

# Tracing switches process-wide settings of torch.
_tracing = threading.RLock()
MAX_SHORTCUTS = 1024


@overload
def fuse(fn: Callable[..., Any], /, inputs: Sequence[Input] | None = None, **options: Any) -> Fused: ...
@overload
def fuse(*, inputs: Sequence[Input] | None = None, **options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(fn: Callable[..., Any] | None = None, /, inputs: Sequence[Input] | None = None, **options: Any) -> Any:
    """Compile a function or a module of plain PyTorch. It also serves as a decorator, with or without options."""
    parsed = Options.parse(options)
    return (lambda fn: Fused(fn, inputs, parsed)) if fn is None else Fused(fn, inputs, parsed)


class Fused:
    """Traces once for each structure of arguments, and again where a size breaks what a trace assumed."""

    def __init__(
        self, fn: Callable[..., Any], inputs: Sequence[Input] | None, options: Options, static: bool = False
    ) -> None:
        if not callable(fn):
            raise ArgumentError(f"tfuse.fuse takes a function or a module, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        # A CUDA graph holds its sizes, so each needs a trace of its own.
        self._fn, self._options, self._static = fn, options, static or options.cudagraphs
        self._shortcuts: dict[Hashable, Callable[..., Any]] = {}  # for calls just like an earlier one
        self._declared = None if inputs is None else Declaration(inputs)
        self._traces: dict[Hashable, list[tuple[Holds, Trace]]] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self._fn(*args, **kwargs)
        exact = None if kwargs else exact_key(args)
        if (known := self._shortcuts.get(exact)) is not None:
            return known(*args)
        call = _Call(self._fn, args, kwargs)
        if any(map(torch_private.is_traced, call.tensors)):
            return self._fn(*args, **kwargs)
        if any(tensor.is_meta for tensor in call.tensors):
            raise ArgumentError("meta tensors have no data to compute with; .plan() and tfuse.explain take them")
        found = self._trace_for(call)
        tensors = [*call.tensors, *found.captured]
        if found.mutated:
            _check_no_overlap(tensors, found.mutated, call)
        if self._options.cudagraphs:
            torch_cudagraphs.begin_step()
        elif exact is not None and not (call.modules or found.captured or found.mutated):
            if len(self._shortcuts) >= MAX_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[exact] = _shortcut(found, args)
        return found.rebuild(found.run(*tensors))

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The forward plan for these arguments, or with none for the declared inputs. Nothing runs."""
        return self._plans(args, kwargs)[0]

    def _plans(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Plan]:
        if self._declared is not None and not args and not kwargs:
            with _tracing:
                return self._declared.trace(self._fn, self._options).plans
        return self._trace_for(_Call(self._fn, args, kwargs)).plans

    def _trace_for(self, call: _Call) -> Trace:
        if self._declared is not None:
            found = self._declared.check(call.tensors[: call.argument_count], call.labels)
            if self._declared.generic is None:
                with _tracing:
                    self._declared.trace(call.on_arguments, self._options)
            self._declared.check_relations(found)
        keys = tuple(tensor_key(t, self._static or n >= call.argument_count) for n, t in enumerate(call.tensors))
        autocast = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
        state = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
        known = self._traces.setdefault((call.structure, keys, state, torch.is_autocast_enabled("cuda"), *autocast), [])
        for holds, candidate in known:
            if holds(call.tensors) and candidate.captured_keys == [tensor_key(t, True) for t in candidate.captured]:
                return candidate
        with _tracing:
            known.append(self._trace(call, keys))
            return known[-1][1]

    def _trace(self, call: _Call, keys: Sequence[TensorKey]) -> tuple[Holds, Trace]:
        shapes = Shapes()
        sizes: dict[str, Any] = {}
        sources: dict[str, str] = {}
        declared = [given.shape for given in self._declared.inputs] if self._declared else []

        def size(name: str | int, value: int, source: str) -> Any:
            if isinstance(name, str) and name not in sizes:
                sizes[name], sources[name] = shapes.size(name, value), source
            return sizes.get(name, name)  # type: ignore[arg-type]

        def fake(n: int, key: TensorKey, tensor: torch.Tensor) -> torch.Tensor:
            names = declared[n] if n < len(declared) else [f"size_{n}_{dim}" for dim in range(tensor.dim())]
            extents = [
                size(names[dim], tensor.size(dim), f"tensors[{n}].size({dim})") if known is None else known
                for dim, known in enumerate(key.sizes)
            ]
            return fake_tensor(
                key, extents, lambda dim: size(f"stride_{n}_{dim}", tensor.stride(dim), f"tensors[{n}].stride({dim})")
            )

        with shapes.mode:
            fakes = list(map(fake, itertools.count(), keys, call.tensors))
        found = trace(call.on, fakes, shapes, self._options, call.argument_count)
        guards = [guard for guard in dict.fromkeys(shapes.guards) if guard.free_symbols]
        reads = "".join(f"    {s.name} = {sources[s.name]}\n" for s in symbols_in(guards))
        namespace: dict[str, Any] = {}
        condition = " and ".join(f"({python(guard)})" for guard in guards) or "True"
        exec(f"import math, torch\ndef holds(tensors):\n{reads}    return {condition}", namespace)
        return namespace["holds"], found


def _shortcut(found: Trace, args: Sequence[Any]) -> Callable[..., Any]:
    run, rebuild = found.run, found.rebuild
    positions = [n for n, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    if len(positions) == len(args):
        return lambda *args: rebuild(run(*args))
    return lambda *args: rebuild(run(*[args[n] for n in positions]))


class _Call:
    """The arguments of one call, flattened. The parameters and buffers of modules follow the tensors."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.leaves, self.tree = pytree.tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.argument_count = len(self.tensors)
        if any(tensor.layout != torch.strided for tensor in self.tensors):
            raise ArgumentError("tfuse.fuse takes dense tensors only; torch.compile leaves sparse ones to PyTorch")
        owners = (fn, getattr(fn, "__self__", None), *self.leaves)
        self.modules = list(dict.fromkeys(owner for owner in owners if isinstance(owner, torch.nn.Module)))
        self.state = [dict([*module.named_parameters(), *module.named_buffers()]) for module in self.modules]
        self.tensors += [tensor for state in self.state for tensor in state.values()]
        # The repr tells 1 from 1.0 and True, and 0.0 from -0.0.
        constants = tuple(
            torch.Tensor if isinstance(leaf, torch.Tensor) else repr(leaf) if isinstance(leaf, int | float) else (leaf,)
            for leaf in self.leaves
        )
        training = tuple(inner.training for module in self.modules for inner in module.modules())
        self.structure = self.tree, constants, training
        try:
            hash(constants)
        except TypeError as error:
            raise ArgumentError(
                f"an argument must be a tensor, hashable, or a list, tuple or dict of such: {error}"
            ) from None

    def on(self, *tensors: torch.Tensor) -> Any:
        """Call the function with other tensors in the place of ours."""
        rest = iter(tensors[self.argument_count :])
        with torch_private.reparametrized(
            [(m, {name: next(rest) for name in s}) for m, s in zip(self.modules, self.state, strict=True)]
        ):
            return self.on_arguments(*tensors[: self.argument_count])

    def on_arguments(self, *tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = self.tree.unflatten([next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves])
        return self.fn(*args, **kwargs)

    def labels(self) -> list[str]:
        """What the user calls each tensor argument."""
        function = self.fn.forward if isinstance(self.fn, torch.nn.Module) else self.fn
        names = _positional_names(function)
        named = [(names[n] if n < len(names) else f"args[{n}]", arg) for n, arg in enumerate(self.args)]
        return [
            name + pytree.keystr(path)
            for name, value in (*named, *self.kwargs.items())
            for path, leaf in pytree.tree_flatten_with_path(value)[0]
            if isinstance(leaf, torch.Tensor)
        ]


@functools.lru_cache(maxsize=256)
def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values() if not inspect.isbuiltin(function) else []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _check_no_overlap(tensors: Sequence[torch.Tensor], mutated: Sequence[int], call: _Call) -> None:
    """A trace takes its arguments for separate memory, which only matters once one of them is written."""
    spans = []
    for n, tensor in enumerate(tensors):
        if tensor.numel():
            reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.element_size(), n))
    spans.sort()
    for position, (_, end, a) in enumerate(spans):
        for _, _, b in itertools.takewhile(lambda span, end=end: span[0] < end, spans[position + 1 :]):  # type: ignore[misc]
            if a in mutated or b in mutated:
                labels = [*call.labels(), *["a tensor that the function captures"] * len(tensors)]
                raise ArgumentError(
                    f"{labels[a]} and {labels[b]} overlap in memory, and one is updated in place; clone the other"
                )
