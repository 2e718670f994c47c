"""A convolution with one tap, over channels that lie last, is a matrix product. So are both its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from tfuse.frontend.autograd.editing import Call, erase_unused, size_of
from tfuse.frontend.autograd.layouts import has_channels_last
from tfuse.frontend.torch_tracing import fake_of
from tfuse.sched.device import VECTOR_BYTES

aten = torch.ops.aten


def convolution(node: Any, call: Call) -> fx.Node | None:
    x, weight, bias = node.args[:3]
    if bias is not None or not _applies([x], weight, *node.args[3:]):
        return None
    return _image(call(aten.mm.default, _rows(x, call), call(aten.t.default, _matrix(weight, call))), x, call)


def convolution_backward(node: Any, call: Call) -> None:
    gradient, x, weight, _, *settings, wanted = node.args
    if wanted[2] or not _applies([gradient, x], weight, *settings):
        return
    rows = _rows(gradient, call)
    for user in list(node.users):
        if user.args[1] == 0 and wanted[0]:
            user.replace_all_uses_with(_image(call(aten.mm.default, rows, _matrix(weight, call)), x, call))
        elif user.args[1] == 1 and wanted[1]:
            total = call(aten.mm.default, call(aten.t.default, rows), _rows(x, call))
            user.replace_all_uses_with(call(aten.view.default, total, list(fake_of(weight).shape)))
        erase_unused(user)


def _applies(images: list[fx.Node], weight: fx.Node, *settings: Any) -> bool:
    """In float32, only the convolution would use the tensor cores by default."""
    step, padding, _, transposed, _, groups = settings
    fakes, channels, taps = [*map(fake_of, images)], fake_of(weight).shape[:2], fake_of(weight).shape[2:]
    if not all(type(n) is int for n in (*channels, *taps, *step, *padding, groups)):
        return False
    is_plain = {*taps, *step, groups} == {1} and not any(padding) and not transposed
    is_narrow = {own.dtype for own in (*fakes, fake_of(weight))} in ({torch.bfloat16}, {torch.float16})
    is_aligned = all(n and n * 2 % VECTOR_BYTES == 0 for n in channels)
    return is_plain and is_narrow and is_aligned and all(map(has_channels_last, fakes))


def _matrix(weight: fx.Node, call: Call) -> fx.Node:
    return call(aten.squeeze.dims, weight, list(range(2, fake_of(weight).dim())))


def _rows(image: fx.Node, call: Call) -> fx.Node:
    last = call(aten.permute.default, image, [0, *range(2, fake_of(image).dim()), 1])
    return call(aten.view.default, last, [-1, size_of(image, 1, call)])


def _image(rows: fx.Node, like: fx.Node, call: Call) -> fx.Node:
    rank = fake_of(like).dim()
    last = call(aten.view.default, rows, [*(size_of(like, dim, call) for dim in (0, *range(2, rank))), -1])
    return call(aten.permute.default, last, [0, rank - 1, *range(1, rank - 1)])
