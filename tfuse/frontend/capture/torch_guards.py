"""Adapts Dynamo's guards, which by default leave out some of what a trace has assumed.

They miss a hook that is added to a module, which attention kernels are allowed, and a changing float that turns
infinite. In torch 2.11 they also miss a class's new `forward`, take -0.0 for 0.0, and skip a module's tensors while its
dicts are unchanged, so that a kernel would misread them after `double()`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext
from torch.nn.modules import module as modules

_ATTENTION = [getattr(torch._C, f"_get_{kind}_sdp_enabled") for kind in ("flash", "mem_efficient", "cudnn", "math")]
_GLOBAL_HOOKS = [
    getattr(modules, f"_global_{way}{when}_hooks") for way in ("forward", "backward") for when in ("", "_pre")
]
_forward = operator.attrgetter("forward")


def attention_switches() -> Hashable:
    return *[is_on() for is_on in _ATTENTION], torch._C._get_math_sdp_allow_fp16_bf16_reduction()


class _First(Guard):
    """Guards are built after the backend has returned. This one is built before the others, and so can mend them."""

    def sort_key(self) -> Any:
        return (False, -2)


def complete_guards(module: fx.GraphModule | None) -> None:
    """Call while Dynamo compiles a frame. `module` is its graph, if it has one."""
    if (context := TracingContext.try_get()) is not None:
        graphs = [own.graph for own in module.modules() if isinstance(own, fx.GraphModule)] if module else []
        attends = any("attention" in str(node.target) for graph in graphs for node in graph.nodes)
        context.guards_context.dynamo_guards.add(_First(GlobalStateSource(), partial(_complete, attends=attends)))


def _complete(builder: Any, _: Guard, attends: bool) -> None:
    kinds: dict[type[torch.nn.Module], None] = {}
    builder.guard_manager.find_tag_safe_roots = lambda: None
    with torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False):
        for guard in builder.check_fn_manager.output_graph.guards:
            match guard.create_fn_name():
                case "TENSOR_MATCH":
                    builder.get_guard_manager(guard)  # It reads the setting as it is made.
                case "EMPTY_NN_MODULE_HOOKS_DICT":
                    builder.SEQUENCE_LENGTH(guard)
                case "NOT_PRESENT_IN_GENERIC_DICT" if isinstance(value := builder.get(guard), torch.nn.Module):
                    kinds[type(value)] = None
                case "CONSTANT_MATCH" | "EQUALS_MATCH" if type(value := builder.get(guard)) is float and not value:
                    require(builder.get_guard_manager(guard), _is_real, value, f"the sign of {guard.name}")
                case "TYPE_MATCH" if type(value := builder.get(guard)) is float:
                    require(builder.get_guard_manager(guard), _is_real, value, f"whether {guard.name} is a real number")
    root = builder.guard_manager.root
    if kinds:
        require(root, lambda _: [*map(len, _GLOBAL_HOOKS), *map(_forward, kinds)], None, "what calling a module does")
    if attends:
        require(root, lambda _: attention_switches(), None, "the choice of attention kernels")


def _is_real(value: Any) -> bool:
    """Whether a symbol can stand for it. Sympy reasons that none is infinite, and has no -0.0."""
    return type(value) is float and (math.isfinite(value) if value else math.copysign(1, value) > 0)


def require(manager: Any, read: Callable[[Any], object], example: Any, what: str) -> None:
    """Adds a guard that `read` gives for the manager's value what it gives for the example."""
    traced = read(example)
    manager.add_lambda_guard(lambda value: read(value) == traced, [f"{what} is unchanged"], None)
