"""`tfuse.fuse`: a function or a module, compiled whole and for any shapes."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, overload

from torch import nn
from torch.compiler import is_dynamo_compiling

from tfuse.api.declared import Input
from tfuse.api.traces import Traces
from tfuse.errors import ArgumentError, TraceError
from tfuse.frontend.capture.torch_regions import marked
from tfuse.frontend.options import Options
from tfuse.planning.plan import Plan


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
    if not callable(fn):
        raise ArgumentError(f"tfuse.fuse takes a function or a module, not {type(fn).__name__}")
    if inspect.isgeneratorfunction(fn) or inspect.iscoroutinefunction(fn):
        raise TraceError("a graph cannot pause, as a generator or a coroutine does; fuse the functions that it calls")
    fn = parts(fn)[0]
    return _fused_module(fn, inputs, options) if isinstance(fn, nn.Module) else Fused(fn, inputs, options)


def parts(fn: Callable[..., Any]) -> tuple[Callable[..., Any], Traces | None]:
    """What is traced for `fn`, and its traces if `fuse` made it."""
    if isinstance(fn, Fused):
        return fn._fn, fn._traces
    return fn._tfuse_parts() if hasattr(type(fn), "_tfuse_parts") else (fn, None)  # type: ignore[attr-defined]


class Fused:
    """Each call gives what the plain function would give now."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Input] | None, options: Options) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._traces = fn, Traces(inputs, options, name=getattr(fn, "__name__", "a function"))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is found by its name, as a plain one is. Traces are left behind."""
        name = getattr(self._fn, "__qualname__", "")
        scope = getattr(self._fn, "__globals__", {})
        return name if scope.get(name) is self else (Fused, (self._fn, self._traces.inputs, self._traces.options))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            region = self._traces.region
            return marked(region, self._fn, *args, **kwargs) if region else self._fn(*args, **kwargs)
        return self._traces.run(self._fn, self._fn, args, kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The forward plan for these arguments, or with none for the declared inputs. Nothing runs."""
        return self._traces.planned(self._fn, args, kwargs)[0].compiled.plans[0]


def _fused_module(module: nn.Module, inputs: Sequence[Input] | None, options: Options) -> nn.Module:
    """A twin, of a subclass that passes for the module's class. Libraries look models up by their class's name."""
    base = type(module)
    traces = Traces(inputs, options, name=base.__name__)

    def traced(self: nn.Module) -> nn.Module:
        """The module itself, unless this is a replica of the twin, or a parametrization has changed its class."""
        return module if type(self) is fused and vars(self) is vars(module) else self

    def own_parts(self: nn.Module) -> tuple[nn.Module, Traces]:
        return traced(self), traces

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if traces.region:
                return marked(traces.region, base.__call__, self, *args, **kwargs)
            return base.__call__(self, *args, **kwargs)
        own = traced(self)
        return traces.run(own, own if own is module else types.MethodType(base.__call__, own), args, kwargs)

    def plan(self: nn.Module, /, *args: Any, **kwargs: Any) -> Plan:
        return traces.planned(traced(self), args, kwargs)[0].compiled.plans[0]

    def construct(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        """A module that makes another of its class, as a slice of a `Sequential` does, makes a plain one."""
        self.__class__ = base
        base.__init__(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _fuse, (traces.inputs, traces.options, _sharing_attributes(type(module), self))

    members = {"__call__": call, "__init__": construct, "__reduce_ex__": reduce, "_tfuse_parts": own_parts}
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    fused = type(base.__name__, (base,), members | names | ({} if hasattr(module, "plan") else {"plan": plan}))
    return _sharing_attributes(fused, module)


def _sharing_attributes(kind: type[nn.Module], module: nn.Module) -> nn.Module:
    """So state dicts keep their keys, and `train` and `to` act on both."""
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
