"""The traces of one fused function, and the way from a call to the one that serves it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tfuse.api.arguments import Invocation
from tfuse.api.declared import Declaration, Input
from tfuse.api.export import Exporter
from tfuse.api.tracer import Trace, Tracer
from tfuse.errors import ArgumentError
from tfuse.frontend import torch_private
from tfuse.frontend.autograd import torch_cudagraphs
from tfuse.frontend.backend import compile_graph
from tfuse.frontend.capture.torch_capture import Captured
from tfuse.frontend.capture.torch_failures import ForEager, NotWhole
from tfuse.frontend.capture.torch_regions import key_for
from tfuse.frontend.options import Options
from tfuse.frontend.patches.torch_table import meta_as_planned
from tfuse.frontend.torch_private import compile_lock, is_intercepted

log = logging.getLogger(__name__)
MAX_TRACES = 64
MAX_TRACES_WITH_EFFECTS = 16  # A list that only grows would need one for every call.


class Traces:
    def __init__(self, inputs: Sequence[Input] | None, options: Options, static: bool = False, name: str = "") -> None:
        self.inputs, self.options, self._static = inputs, options, static
        self.region = key_for(name, options)  # for where `torch.compile` traces the function
        self._declared = None if inputs is None else Declaration(inputs)
        # A CUDA graph holds its sizes and numbers, so each needs a trace of its own.
        self._tracer = Tracer(self._declared, options, static or options.cudagraphs)
        self.kept: tuple[Trace, ...] = ()  # from the most recently used
        self._latest: Captured | None = None  # that ran, and needs nothing but its guards
        self._in_pieces: Callable[..., Any] | None = None
        self._warned: set[str] = set()

    def having(self, options: Mapping[str, Any]) -> Traces:
        changed = replace(self.options, **options)
        return self if changed == self.options else Traces(self.inputs, changed, self._static)

    def run(self, fn: Callable[..., Any], plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`plain` does what `fn` does, and never comes back here."""
        if is_intercepted():
            return plain(*args, **kwargs)
        scope = {"fn": fn, "args": args, "kwargs": kwargs}
        if (latest := self._latest) and latest.accepts(scope):
            return latest.run(fn, args, kwargs)
        if (found := self._find(scope)) is None:
            found = self._trace_or_stand_in(Invocation(fn, args, kwargs), plain)
            if not isinstance(found, Trace):
                return found(*args, **kwargs)
        if not found.has_data:
            raise ArgumentError("meta tensors have no data to compute with; .plan() and tfuse.explain take them")
        if self.options.cudagraphs:
            torch_cudagraphs.begin_step()
        else:
            self._latest = found.captured
        return found.captured.run(fn, args, kwargs)

    def _trace_or_stand_in(self, call: Invocation, plain: Callable[..., Any]) -> Any:
        """For a call that no trace serves: a new one, or else the function to call."""
        if torch_private.is_tracing() or any(map(torch_private.is_traced, call.tensors)):
            return plain
        self._check(call)
        if self._in_pieces:
            return partial(self._in_pieces, call.fn)
        if sum(trace.has_effects for trace in self.kept) >= MAX_TRACES_WITH_EFFECTS:
            self._warn(call, "runs in eager, because each call changes something that the next one reads")
            return plain
        try:
            return self.trace_for(call, is_checked=True)
        except ForEager:
            return plain
        except NotWhole as error:
            return partial(self._start_pieces, call, str(error))

    def _find(self, scope: dict[str, Any]) -> Trace | None:
        kept = self.kept
        for trace in kept:
            if trace.captured.accepts(scope):
                if trace is not kept[0]:  # A race with another thread can only cost a trace.
                    self.kept = (trace, *(other for other in self.kept if other is not trace))
                return trace
        return None

    def trace_for(self, call: Invocation, is_checked: bool = False) -> Trace:
        with compile_lock:
            if found := self._find(call.scope):
                return found
            if not is_checked:
                self._check(call)
            with meta_as_planned(call.tensors):
                found = self._tracer.trace(call)
            found.around.export = Exporter(found, call)
            _let_it_catch_failed_factorings(found, call)
            if len(self.kept) == MAX_TRACES:
                hint = "Look for an argument, or a size, that it needs as a constant"
                self._warn(call, f"has been traced over {MAX_TRACES} times, and keeps only the latest traces. {hint}")
            self.kept = (found, *self.kept)[:MAX_TRACES]
            return found

    def planned(
        self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Trace, Invocation]:
        """For arguments like these, or with none for the declared inputs. Its export will have their sizes."""
        if self._declared is not None and not args and not kwargs:
            call = self._declared.example(fn)
            found = self.trace_for(call)
        else:
            call = Invocation(fn, args, kwargs)
            call.validate()
            found = self.trace_for(call := call.apart())
        found.around.export.include(call, [trace.around.export for trace in reversed(self.kept)])
        return found, call

    def _check(self, call: Invocation) -> None:
        call.validate()
        if self._declared is not None:
            self._declared.check(call)

    def _start_pieces(self, call: Invocation, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        """Code between the graphs may save and restore the random state, so they draw eager's numbers."""
        options = replace(self.options, eager_random=True)
        in_pieces = torch_private.compiled_in_pieces(lambda graph, inputs: compile_graph(graph, inputs, options).run)
        result = in_pieces(call.fn, *args, **kwargs)  # An error of the function's own says nothing of other calls.
        self._warn(call, f"runs through torch.compile, because {reason}")
        self._in_pieces = in_pieces
        return result

    def _warn(self, call: Invocation, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s %s", getattr(call.fn, "__name__", type(call.fn).__name__), text)


def _let_it_catch_failed_factorings(found: Trace, call: Invocation) -> None:
    """The function may catch the error, and retry with jitter. A graph that updates nothing has left no mark."""
    run, may_fail = found.captured.run, "aten._linalg_check_errors.default" in found.compiled.plans[0].fallbacks

    def retrying(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            return run(fn, args, kwargs)
        return fn(*args, **kwargs)

    if may_fail and found.compiled.written == [] and not hasattr(call.fn, "_tfuse_parts"):
        found.captured.run = retrying
