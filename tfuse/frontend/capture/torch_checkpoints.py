"""Adapts a `checkpoint` that updates a tensor from outside, as batch norm does its statistics.

Eager's backward runs the body again, on the updated values and up to the last tensor that it saves. No graph does that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import get_plain_tensors
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils.checkpoint import checkpoint

from tfuse.frontend.torch_private import tensors_in


class RepeatedUpdate(Exception):
    what = "a checkpoint that updates a tensor, which eager does again in backward"


def watched(usual: Any, op: Any, body: Any, *args: Any, **kwargs: Any) -> Any:
    """A version would miss batch norm's update."""
    inner = [own for x in tensors_in(args) for own in get_plain_tensors(x, out=[]) if isinstance(own, FunctionalTensor)]
    before = [x.from_functional() for x in inner]
    results = usual(op, body, *args, **kwargs)
    is_updated = any(x.from_functional() is not old for x, old in zip(inner, before, strict=True))
    if is_updated and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(results)):
        raise RepeatedUpdate
    return results


def restore_checkpoints(module: fx.GraphModule) -> None:
    """For a graph that will run in eager, where Dynamo's op need not run its body again."""
    for own in (own for own in module.modules() if isinstance(own, fx.GraphModule)):
        for node in own.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint):
            node.target = _checkpoint
        own.recompile()


def _checkpoint(body: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Dynamo has made arguments of the buffers too, and `checkpoint` refuses an argument that is updated."""
    learning = [n for n, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad]

    def run(*own: Tensor) -> Any:
        return body(*(dict(enumerate(args)) | dict(zip(learning, own, strict=True))).values())

    if context := body.meta.get("_checkpoint_context_fn"):
        kwargs["context_fn"] = context
    return checkpoint(run, *(args[n] for n in learning), **kwargs)
