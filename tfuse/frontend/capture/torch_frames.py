"""Adapts what Dynamo leaves unsaid about the frame that it hands to a backend."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import eval_frame
from torch._dynamo.source import RandomValueSource
from torch.autograd.function import FunctionCtx

from tfuse.frontend.torch_private import real_tensors


def true_inputs(module: fx.GraphModule, examples: Sequence[Any]) -> list[Any]:
    """A float from Python's `random` comes as a float64 tensor, which torch 2.11 traces as a float32 one.

    Like the float that it stands for, it must widen no other tensor.
    """
    inputs, numbers = list(examples), set[fx.Node]()
    for n, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if isinstance(getattr(node, "_dynamo_source", None), RandomValueSource):
            numbers.add(node)
            with real_tensors():
                inputs[n] = inputs[n].double() if inputs[n].is_floating_point() else inputs[n]
    for node in list(module.graph.nodes) if numbers else ():
        own = [x for x in node.all_input_nodes if x in numbers]
        others = [_dtype(x) for x in node.all_input_nodes if x not in numbers]
        if own and not others:
            numbers.add(node)
        elif node.op != "output" and torch.float64 not in others:
            for number in (x for x in own if _dtype(x) in (torch.float32, torch.float64)):
                with module.graph.inserting_before(node):
                    node.replace_input_with(number, module.graph.call_method("float", (number,)))
            module.recompile()
    return inputs


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("example_value"), "dtype", None)


def has_an_eager_backward() -> bool:
    """Whether the frame is part of the forward of an `autograd.Function` that Dynamo could not trace."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(eval_frame) and frame.f_code.co_name == "compile_wrapper":
            break
        if frame.f_code.co_name == "forward" and any(isinstance(x, FunctionCtx) for x in frame.f_locals.values()):
            return True
    return False
