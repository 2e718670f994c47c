"""A softmax subtracts each row's maximum itself, so one that the program subtracts first can go."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from tfuse.frontend.autograd.editing import CASTS, calls, erase_unused, is_last
from tfuse.frontend.options import Options
from tfuse.frontend.torch_tracing import fake_of

aten, tfuse = torch.ops.aten, torch.ops.tfuse
_MAXIMA = aten.amax.default, aten.max.dim


def drop_shifts(graph: fx.Graph, options: Options) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.sub.Tensor):
        x, shift = node.args
        fold = _source(shift)
        fold = fold.args[0] if calls(fold, operator.getitem) and fold.args[1] == 0 else fold
        is_maximum = calls(fold, *_MAXIMA) and _source(fold.args[0]) is _source(x) and _keeps_rows(fold)
        if is_maximum and not node.kwargs and options.fuses_on(fake_of(x).device) and _only_enters_a_softmax(node):
            node.replace_all_uses_with(x)
            erase_unused(node)


def _source(node: Any) -> Any:
    while calls(node, aten.detach.default):
        node = node.args[0]
    return node


def _keeps_rows(fold: Any) -> bool:
    return fold.args[2:] == (True,) and is_last(fold.args[0], fold.args[1])


def _only_enters_a_softmax(x: Any) -> bool:
    """Not the safe one, which tells a row of -inf from the NaN that the shift makes of it."""
    if len(x.users) == 1 and calls(user := next(iter(x.users)), *CASTS):
        return fake_of(x).is_floating_point() and fake_of(user).dtype == torch.float32 and _only_enters_a_softmax(user)
    folds = [own for own in x.users if calls(own, aten._softmax.default, tfuse.exponentials.default)]
    parts = [part for fold in folds if calls(fold, tfuse.exponentials.default) for part in fold.users]
    is_safe = any(calls(user, aten.eq.Scalar) for part in parts for user in part.users)
    others = (own for own in x.users if own not in folds)
    is_shifted = all(calls(own, aten.sub.Tensor) and own.args[1] in parts for own in others)
    return bool(folds) and is_shifted and not is_safe and all(is_last(x, fold.args[1]) for fold in folds)
