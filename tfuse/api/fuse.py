"""`tfuse.fuse`: a function of tensors, compiled for any shapes, without Dynamo."""

from __future__ import annotations

import functools
import logging
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from tfuse.api.arguments import Call, check_no_overlap
from tfuse.api.declared import Declaration, Input
from tfuse.api.export import exporter
from tfuse.api.numbers import Tape
from tfuse.api.shortcuts import MISS, Shortcut, exact_key, shortcut
from tfuse.api.signature import TensorKey, symbolic_fakes, tensor_key
from tfuse.api.tracer import Trace, rehearsal, trace
from tfuse.errors import ArgumentError, InternalError, ScheduleError
from tfuse.frontend import torch_cudagraphs, torch_private
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import global_state, in_forward_mode, mode_count, unobserved
from tfuse.frontend.torch_shapes import Shapes
from tfuse.runtime.plan import Plan

log = logging.getLogger(__name__)

# Tracing switches process-wide settings of torch.
_tracing = threading.RLock()
MAX_TRACES = 64
MAX_SHORTCUTS = 256  # sets of exact shapes
MAX_ALTERNATIVES = 4  # for one such set, since its numbers may pick among traces
# A size or an exponent is a constant of this many traces, as the head counts of queries and keys should be.
MAX_PINNED_TRACES = 2


@overload
def fuse(fn: nn.Module, /, inputs: Sequence[Input] | None = None, **options: Any) -> Any: ...
@overload
def fuse(fn: Callable[..., Any], /, inputs: Sequence[Input] | None = None, **options: Any) -> Fused: ...
@overload
def fuse(*, inputs: Sequence[Input] | None = None, **options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(fn: Callable[..., Any] | None = None, /, inputs: Sequence[Input] | None = None, **options: Any) -> Any:
    """Compile a function or a module of plain PyTorch. It also serves as a decorator, with or without options."""
    parsed = Options.parse(options)
    return functools.partial(_fuse, inputs, parsed) if fn is None else _fuse(inputs, parsed, fn)


def _fuse(inputs: Sequence[Input] | None, options: Options, fn: Callable[..., Any]) -> Any:
    fused = Fused(plain(fn), inputs, options)
    return _as_module(fused) if isinstance(fn, nn.Module) else fused


def _as_module(fused: Fused) -> nn.Module:
    """An instance of the module's own class that shares all its attributes, so that state dicts keep their keys."""
    module: Any = fused._fn

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return fused(*args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _fuse, (fused._inputs, fused._options, module)

    members = {"__call__": call, "__reduce_ex__": reduce, "_fused": fused, "plan": fused.plan}
    twin: nn.Module = object.__new__(type(f"Fused{type(module).__name__}", (type(module),), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def as_fused(fn: Any) -> Fused | None:
    """What `fuse` made, if it made `fn`."""
    found = getattr(type(fn), "_fused", fn)
    return found if isinstance(found, Fused) else None


def plain(fn: Callable[..., Any]) -> Callable[..., Any]:
    return fused._fn if (fused := as_fused(fn)) else fn


class Fused:
    """Traces once for each structure of arguments, and again where a size or a number breaks what a trace assumed."""

    def __init__(
        self, fn: Callable[..., Any], inputs: Sequence[Input] | None, options: Options, static: bool = False
    ) -> None:
        if not callable(fn):
            raise ArgumentError(f"tfuse.fuse takes a function or a module, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        # A CUDA graph holds its sizes and numbers, so each needs a trace of its own.
        self._fn, self._inputs, self._options, self._static = fn, inputs, options, static or options.cudagraphs
        self._declared = None if inputs is None else Declaration(inputs)
        self._traces: dict[Trace, Hashable] = {}  # with what each is looked up by, from the least recently used
        self._by_key: dict[Hashable, list[Trace]] = {}
        self._shortcuts: dict[Hashable, tuple[Shortcut, ...]] = {}
        self._last = Shortcut(fn)
        self._has_evicted = False

    def _with(self, options: Mapping[str, Any]) -> Fused:
        changed = replace(self._options, **options)
        return self if changed == self._options else Fused(self._fn, self._inputs, changed, self._static)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is found by its name, as a plain one is. Traces are left behind."""
        name = getattr(self._fn, "__qualname__", "")
        scope = getattr(self._fn, "__globals__", {})
        return name if scope.get(name) is self else (Fused, (self._fn, self._inputs, self._options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._fn(*args, **kwargs)
        run, same_arguments, same_state, count, keywords = self._last
        flat, given = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        is_alike = len(args) == count and given == keywords and same_arguments(*flat) and same_state()
        if is_alike and not mode_count() and not in_forward_mode() and (result := run(*flat)) is not MISS:
            return result
        if torch_private.is_tracing() or in_forward_mode():
            return self._fn(*args, **kwargs)
        exact = exact_key(flat, given)
        for known in self._shortcuts.get(exact, ()):
            if (result := known.run(*flat)) is not MISS:
                self._last = known
                return result
        with _tracing:  # While another thread traces, modules hold its stand-ins.
            call = Call(self._fn, args, kwargs)
        return self._run(call, exact)

    def _run(self, call: Call, exact: Hashable) -> Any:
        if any(map(torch_private.is_traced, call.tensors)):
            return self._fn(*call.args, **call.kwargs)
        found, tensors, operands = self._prepare(call)
        if self._options.cudagraphs:
            torch_cudagraphs.begin_step()
        elif exact is not None:
            if len(self._shortcuts) >= MAX_SHORTCUTS:
                self._shortcuts.clear()
            self._shortcuts[exact] = (shortcut(found, call), *self._shortcuts.get(exact, ()))[:MAX_ALTERNATIVES]
        return found.rebuild(found.run(*tensors, *operands))

    def _prepare(self, call: Call) -> tuple[Trace, list[torch.Tensor], tuple[Any, ...]]:
        """The trace, and what to run it on."""
        if any(tensor.is_meta for tensor in call.tensors):
            raise ArgumentError("meta tensors have no data to compute with; .plan() and tfuse.explain take them")
        found, operands = self._trace_for(call)
        tensors = [*call.tensors, *found.captured]
        if found.mutated:
            check_no_overlap(tensors, found.mutated, call.labels)
        return found, tensors, operands

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The forward plan for these arguments, or with none for the declared inputs. Nothing runs."""
        return self._planned(args, kwargs).plans[0]

    def _planned(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        if self._declared is not None and not args and not kwargs:
            call = Call(self._fn, tuple(self._declared.examples()), {})
            with _tracing, unobserved():
                found = self._declared.trace(call, self._options)[0]
            exporter(found, call)
            return found
        call = Call(self._fn, args, kwargs)
        found, operands = self._trace_for(call)
        exporter(found, call).include(found.sizes(call.tensors, operands))
        return found

    def _trace_for(self, call: Call) -> tuple[Trace, tuple[Any, ...]]:
        """The trace, and its operands."""
        call.validate()
        sizes = self._declared.check(call) if self._declared else {}
        keys = tuple(tensor_key(t, self._static or n >= call.argument_count) for n, t in enumerate(call.tensors))
        key = call.structure, tuple(own._replace(is_leaf=True) for own in keys), global_state()
        for found in self._by_key.get(key, ()):
            if (operands := found.admit(call.tensors, call.numbers)) is not None and found.suits(call):
                for relation in found.relations:
                    relation.check(sizes)
                self._traces[found] = self._traces.pop(found, key)
                return found, operands
        with _tracing, unobserved():
            relations = self._declared.trace(call, self._options)[1] if self._declared else []
            for relation in relations:
                relation.check(sizes)
            found = self._trace(call, keys, len(self._by_key.get(key, ())) >= MAX_PINNED_TRACES and not self._declared)
            found.relations = relations
            exporter(found, call)
            self._keep(found, key)
        operands = found.admit(call.tensors, call.numbers)
        assert operands is not None
        return found, operands

    def _keep(self, found: Trace, key: Hashable) -> None:
        self._traces[found] = key
        if len(self._traces) > MAX_TRACES:
            del self._traces[next(iter(self._traces.copy()))]
            self._shortcuts, self._last = {}, Shortcut(self._fn)
            if not self._has_evicted:
                log.warning(
                    "%s has been traced over %d times, and keeps only the latest traces. Look for an argument, "
                    "or a size, that it needs as a constant", getattr(self, "__name__", "a module"), MAX_TRACES,
                )  # fmt: skip
            self._has_evicted = True
        by_key: dict[Hashable, list[Trace]] = {}
        for kept, its_key in self._traces.copy().items():
            by_key.setdefault(its_key, []).append(kept)
        self._by_key = by_key

    def _trace(self, call: Call, keys: Sequence[TensorKey], loose: bool) -> Trace:
        """Attempts go on while they find out more about the numbers. Plain ones are tried before an error counts."""
        tape, expected = Tape(call.numbers, loose), None
        if call.numbers and not self._static:
            expected = rehearsal(lambda *tensors: call.on(tensors, call.numbers), call.tensors)
        else:
            tape.pin_all()
        declared = [given.shape for given in self._inputs or ()]
        while True:
            tape.begin(Shapes())
            fakes = symbolic_fakes(call.tensors, keys, declared, tape.shapes)
            try:
                found = trace(call, fakes, tape, self._options, expected)
            except Exception as error:
                if not tape.stale and (isinstance(error, InternalError | ScheduleError) or not tape.pin_all()):
                    raise
            else:
                if not tape.stale:
                    return found
