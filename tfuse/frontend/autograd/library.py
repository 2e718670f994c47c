"""Rules that take work from PyTorch's own kernels, and spell it in ops that fuse with their neighbours."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.autograd.editing import Call, readers
from tfuse.frontend.autograd.ranges import bound_of
from tfuse.frontend.importing import rehearsal
from tfuse.frontend.ops.counting import SHORT_ROW
from tfuse.frontend.torch_private import suggest_memory_format
from tfuse.frontend.torch_shapes import hint_of
from tfuse.frontend.torch_tracing import fake_of

aten = torch.ops.aten

MAX_COUNTED = 256
MAX_TAKEN, MAX_TAKEN_FROM = 16, 512  # by `topk`, one at a time from a row that stays in registers


def convolution(node: fx.Node, call: Call) -> fx.Node | None:
    """PyTorch adds a convolution's bias in a kernel of its own."""
    x, weight, bias, *rest = node.args
    if bias is None or fake_of(bias).dtype != fake_of(node).dtype:
        return None
    plain = call(node.target, x, weight, None, *rest)
    return call(aten.add.Tensor, plain, call(aten.view.default, bias, [-1] + [1] * (fake_of(x).dim() - 2)))


def convolution_backward(node: fx.Node, call: Call) -> None:
    arguments: Any = node.args
    *rest, wanted = arguments
    for user in [user for user in node.users if wanted[2] and user.args[1:] == (2,)]:
        dims = [0, *range(2, fake_of(rest[0]).dim())]
        user.replace_all_uses_with(call(aten.sum.dim_IntList, rest[0], dims))
        node.graph.erase_node(user)
        node.args = (*rest, [*wanted[:2], False])
        node.meta["val"] = (*fake_of(node)[:2], None)


def average_pool(node: Any, call: Call) -> fx.Node | None:
    """As a fold, windows that tile their input share a kernel with whatever stores that input."""
    given = torch_tracing.by_name(node.target, node.args, node.kwargs)
    x, window = given["self"], list(given["kernel_size"])
    sizes = list(fake_of(x).shape[-len(window) :])
    is_plain = list(given.get("stride") or window) == window and not any(given.get("padding", ()))
    if not is_plain or given.get("divisor_override") or len(window) != 2 or not fake_of(x).is_floating_point():
        return None
    is_tiled = all(type(n) is type(k) is int and n > 0 < k and n % k == 0 for n, k in zip(sizes, window, strict=True))
    if (
        not is_tiled
        or len(x.users) < 2
        or not ops.is_elementwise(x.target)
        or not all(type(n) is int for n in fake_of(x).shape)
    ):
        return None
    shape = [*fake_of(x).shape[:-2], sizes[0] // window[0], window[0], sizes[1] // window[1], window[1]]
    mean = call(aten.mean.dim, call(aten.view.default, x, shape), [-3, -1])
    return call(aten.clone.default, mean, memory_format=suggest_memory_format(fake_of(node)))


def sort(node: fx.Node, call: Call) -> fx.Node | None:
    """PyTorch sorts all 64 bits of its keys. Those with few values, as a router's experts have, can be counted."""
    x = node.all_input_nodes[0]
    descending = node.kwargs.get("descending") or any(node.args[2:])
    if descending or fake_of(x).dim() != 1 or fake_of(x).dtype != torch.int64 or not hint_of(fake_of(x).numel()):
        return None
    bound = bound_of(x)
    return call(torch.ops.tfuse.sort_positions.default, x, bound) if bound <= MAX_COUNTED else None


def topk(node: fx.Node, call: Call) -> fx.Node | None:
    """Where any order will do, the sorted one does."""
    given: Any = {"dim": -1, "largest": True} | torch_tracing.by_name(aten.topk.default, node.args, node.kwargs)
    x, k = fake_of(given["self"]), given["k"]
    length = x.size(given["dim"]) if x.dim() else 0
    if not (type(k) is int and k and hint_of(length)) or x.dtype == torch.bool:
        return None
    if k > MAX_TAKEN or (k > 1 and length > MAX_TAKEN_FROM):
        return None
    if rehearsal.is_refused(node.target, *fx.map_arg((node.args, node.kwargs), fake_of)):
        return None
    op = torch.ops.tfuse.selected.default if length > SHORT_ROW else aten.topk.default
    return call(op, given["self"], k, given["dim"], given["largest"])


def clone(node: fx.Node, call: Call) -> Any:
    """A copy of a call's result in the same layout, as a dropout of 0 leaves, matters only if it is returned."""
    source = base = node.args[0]
    while ops.is_alias(base.target):  # type: ignore[union-attr]
        base = base.args[0]  # type: ignore[union-attr]
    old, new = (fake_of(x) for x in (source, node))
    same = [*map(str, old.stride()), str(old.storage_offset())] == [*map(str, new.stride()), "0"]
    return source if same and ops.is_library(base.target) and _only_read(node) else None  # type: ignore[union-attr]


def _only_read(node: fx.Node) -> bool:
    return all(ops.is_library(user.target) or ops.is_fusible(user.target) for user in readers(node))
