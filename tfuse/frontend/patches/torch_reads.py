"""Adapts how Dynamo reads a fused function's globals, numpy's numbers, lazy modules and `nn.LSTM`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from torch._decomp import decompositions
from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import DictGetItemSource, GlobalSource
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.builder import VariableBuilder

from tfuse.frontend.capture.torch_failures import ForEager
from tfuse.frontend.capture.torch_guards import require


def global_of(usual: Any, tracer: Any, name: str) -> Any:
    scope, module = tracer.f_globals, tracer.f_globals.get("__name__")
    if module in sys.modules and vars(symbolic_convert._import_module(module)) is scope:
        return usual(tracer, name)
    source = GlobalSource(tracer.output.install_global_by_id("___unnamed_scope", scope))
    return scope, VariableBuilder(tracer, source)(scope), DictGetItemSource(source, name)


def value_of(usual: Any, builder: VariableBuilder, value: Any) -> Any:
    """These of numpy's numbers compute as Python's do."""
    if type(value) not in (np.float64, np.int64, np.bool_):
        return usual(builder, value)
    builder.install_guards(GuardBuilder.TYPE_MATCH, _same_bits)
    return ConstantVariable.create(value.item(), source=builder.source)


def _same_bits(builder: Any, guard: Any) -> None:
    require(builder.get_guard_manager(guard), repr, builder.get(guard), guard.name)


def requires_grad(usual: Any, variable: Any, tracer: Any) -> Any:
    example = variable.proxy.node.meta.get("example_value")
    return ConstantVariable.create(True) if getattr(example, "requires_grad", False) else usual(variable, tracer)


def refuse_to_initialize(usual: Any, module: Any, *_: Any) -> None:
    raise ForEager(f"a {type(module).__name__} has no weights yet; call the function once first")


def lstm_layer(x: Any, states: Any, *args: Any, **kwargs: Any) -> Any:
    result, finals = decompositions.one_layer_lstm(x, states, *args, **kwargs)
    return result, tuple(final.view_as(state) for final, state in zip(finals, states, strict=True))
