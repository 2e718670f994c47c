"""Chooses which depthwise convolutions, and which of their gradients, kernels compute in the library's place."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from tfuse.frontend.autograd.editing import Call, calls
from tfuse.frontend.ops.depthwise import FEW_TAPS
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import suggest_memory_format
from tfuse.frontend.torch_shapes import hint_of, likely
from tfuse.frontend.torch_tracing import fake_of
from tfuse.sched.windows import GOOD_RUN, MOST_TAPS, runs

aten, tfuse = torch.ops.aten, torch.ops.tfuse
# On an H100, cuDNN's channels-last kernels take 1.4 to 10 times a copy. Generated ones beat them with so many taps
# in any layout. With more they need channels last and a good run of positions, and the weight's gradient loses.
ALWAYS_FASTER = 9


def depthwise(options: Options, node: Any, call: Call) -> fx.Node | None:
    is_forward = node.target is aten.convolution.default
    *tensors, _, step, padding, dilation, transposed, _, groups = node.args[: 9 if is_forward else 10]
    x, weight = map(fake_of, tensors[-2:])
    numbers = [*step, *padding, *dilation, groups]
    if transposed or not all(type(n) is int for n in numbers) or not x.is_floating_point() or not hint_of(x.numel()):
        return None
    if x.dtype != weight.dtype or x.itemsize == 1 or min(*step, *dilation) < 1 or min(padding) < 0:
        return None  # Eager raises.
    if list(map(hint_of, weight.shape[:2])) != [groups, 1] or groups == 1:
        return None
    window, images = list(map(likely, weight.shape[2:])), fake_of(node if is_forward else tensors[0])
    most = {"library": FEW_TAPS, "auto": ALWAYS_FASTER, "generated": math.inf}[options.form]
    is_short = math.prod(window) <= most and max(window) <= MOST_TAPS
    slides = options.form == "auto" and set(dilation) == {1} and _slides(images, window)

    def rounded(op: Any, *more: bool) -> fx.Node:
        result = call(op, *tensors, step, padding, dilation, *more)
        return result if fake_of(result).dtype == x.dtype else call(aten._to_copy.default, result, dtype=x.dtype)

    if is_forward:
        return rounded(tfuse.depthwise.default) if node.args[2] is None and (is_short or slides) else None
    is_whole = all(type(n) is int and n % max(step) == 0 for n in x.shape[2:]) or max(step) == 1
    taken = is_short or (slides and is_whole), is_short, False
    for user in [user for user in node.users if taken[user.args[1]] and node.args[-1][user.args[1]]]:
        user.replace_all_uses_with(rounded(tfuse.depthwise_backward.default, user.args[1] == 1))
        node.graph.erase_node(user)
    left = [wanted and not gone for wanted, gone in zip(node.args[-1], taken, strict=True)]
    node.update_arg(len(node.args) - 1, left)
    node.meta["val"] = tuple(own if is_left else None for own, is_left in zip(fake_of(node), left, strict=True))
    return None


def _slides(images: Tensor, window: list[int]) -> bool:
    found = (run for n, taps in zip(images.shape[2:], window, strict=True) for run in runs(n, taps))
    is_laid_out = suggest_memory_format(images) != torch.contiguous_format
    return is_laid_out and max(window) <= MOST_TAPS and max(found, default=0) >= GOOD_RUN


def has_few_taps(node: Any) -> bool:
    """Whether it is a convolution that costs less to compute again than to load."""
    return calls(node, tfuse.depthwise.default) and math.prod(map(likely, fake_of(node.args[1]).shape[2:])) <= FEW_TAPS
