"""Adapts how Dynamo reads a fused function's globals, numpy's numbers, lazy modules and `nn.LSTM`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
from torch._decomp import decompositions
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import DictGetItemSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.modules.lazy import LazyModuleMixin

from tfuse.frontend.capture.torch_failures import ForEager
from tfuse.frontend.capture.torch_guards import require

_usual_global, _usual_value = InliningInstructionTranslator.get_globals_source_and_value, VariableBuilder._wrap


@contextmanager
def reading_as_python_does() -> Iterator[None]:
    with (
        mock.patch.object(InliningInstructionTranslator, "get_globals_source_and_value", _global),
        mock.patch.object(VariableBuilder, "_wrap", _value),
        mock.patch.object(LazyModuleMixin, "_infer_parameters", _refuse_to_initialize),
        mock.patch.object(decompositions, "select_one_layer_lstm_function", return_value=_lstm_layer),
    ):
        yield


def _global(tracer: Any, name: str) -> Any:
    """Dynamo finds a function's globals by their `__name__`, which after `exec` or `runpy` is another module's."""
    scope, module = tracer.f_globals, tracer.f_globals.get("__name__")
    if module in sys.modules and vars(symbolic_convert._import_module(module)) is scope:
        return _usual_global(tracer, name)
    source = GlobalSource(tracer.output.install_global_by_id("___unnamed_scope", scope))
    return scope, VariableBuilder(tracer, source)(scope), DictGetItemSource(source, name)


def _value(builder: VariableBuilder, value: Any) -> Any:
    """These of numpy's numbers compute as Python's do. Dynamo takes them for tensors, which no branch may read."""
    if type(value) not in (np.float64, np.int64, np.bool_):
        return _usual_value(builder, value)
    builder.install_guards(GuardBuilder.TYPE_MATCH, _same_bits)
    return ConstantVariable.create(value.item(), source=builder.source)


def _same_bits(builder: Any, guard: Any) -> None:
    require(builder.get_guard_manager(guard), repr, builder.get(guard), guard.name)


def _refuse_to_initialize(module: Any, *_: Any) -> None:
    """Dynamo would draw its weights and then rewind the random state, so that the next layer got the same ones."""
    raise ForEager(f"a {type(module).__name__} has no weights yet; call the function once first")


def _lstm_layer(x: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's form for the CPU has no backward in a graph, and its general one gives the states a dimension more."""
    result, finals = decompositions.one_layer_lstm(x, states, *args, **kwargs)
    return result, tuple(final.view_as(state) for final, state in zip(finals, states, strict=True))
