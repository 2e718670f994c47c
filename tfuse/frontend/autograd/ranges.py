"""How large the integers in a tensor can be, by the ops that made it."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.torch_private import OpOverload

_MOVING = "clone", "cat", "stack", "repeat", "flip", "roll", "gather", "index", "index_select"
_PICKING = "topk", "selected", "sort", "max", "min", "kthvalue", "median"  # Their second result has positions.
_WIDE = torch.int32, torch.int64


def bound_of(node: Any, depth: int = 32) -> float:
    """Every element lies from 0 to below this. It is infinite where that is not known."""
    if not isinstance(node, fx.Node):
        return node + 1 if type(node) is int and node >= 0 else math.inf
    if not depth or getattr(node.meta.get("val"), "dtype", None) not in _WIDE:
        return math.inf
    if node.target is operator.getitem:
        source: Any = node.args[0]
        return _positions(source) if node.args[1] == 1 and _name(source) in _PICKING else math.inf
    name, args = _name(node), node.args
    if name in ("argmax", "argmin"):
        return _positions(node)
    if name == "remainder" and type(args[1]) is int and args[1] > 0:
        return args[1]
    is_a_plain_view = (
        ops.is_view(node.target)
        and not name.startswith(("as_strided", "_neg"))
        and node.target is not torch.ops.aten.view.dtype
    )
    if name in _MOVING or name == "_to_copy" or is_a_plain_view:
        sources = args[0] if isinstance(args[0], list | tuple) else args[:1]
    else:
        sources = args[1:] if name == "where" else ()
    return max((bound_of(own, depth - 1) for own in sources), default=math.inf)


def _name(node: fx.Node) -> str:
    is_known = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "tfuse")
    return ops.name(node.target) if is_known else ""


def _positions(node: Any) -> float:
    """Of the dimension that the op picks along."""
    shape = node.args[0].meta["val"].shape
    dim = torch_tracing.by_name(node.target, node.args, node.kwargs).get("dim", None if "arg" in _name(node) else -1)
    length = math.prod(shape) if dim is None or not shape else shape[dim]
    return length if isinstance(length, int) else math.inf
