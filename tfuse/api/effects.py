"""Refuses what a function does that its trace would silently leave out."""

from __future__ import annotations

import inspect
import operator
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from tfuse.errors import TraceError
from tfuse.frontend import lines
from tfuse.frontend.torch_private import is_traced, pytree

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_UNTRACEABLE = {
    _DATA.__set__: "assigns to a tensor's .data; copy into the tensor under torch.no_grad()",
    _GRAD.__get__: "reads a tensor's .grad; pass the gradient as an argument",
    _GRAD.__set__: "assigns to a tensor's .grad; return the gradient",
    Tensor.retain_grad: "calls retain_grad(); call it on a result",
    **dict.fromkeys([Tensor.backward, torch.autograd.backward], "calls backward(); call it on a result"),
    Tensor.storage_offset: "reads a storage offset, which may differ in each call; take views by slicing",
    torch.lstm: "runs an LSTM, which PyTorch cannot trace; use LSTMCell",
}


def check_op(func: Any, kwargs: Mapping[str, Any], stack: str) -> None:
    drawing = "draws from a generator of its own; pass the numbers as an argument"
    if fault := _UNTRACEABLE.get(func, kwargs.get("generator") and drawing):
        raise TraceError(f"the function {fault}, or use torch.compile\n  {lines.describe(stack)}".rstrip())


def check_containers(before: Sequence[Any], after: Sequence[Any], result: Any) -> None:
    """The function had copies of its caller's lists and dicts. It may take from them, or return one that it changes."""
    for old, new in zip(before, after, strict=True):
        known, found = (dict(pytree.tree_flatten_with_path(own)[0]) for own in (old, new))
        is_new = partial(operator.is_, new)
        is_changed = any(known.get(path, known) is not leaf for path, leaf in found.items())
        if is_changed and not any(map(is_new, pytree.tree_leaves(result, is_new))):
            raise TraceError(
                "the function changes a list or a dict of its caller's, who would not see it; "
                "update its tensors in place, return it, or work on a copy of it"
            )


@contextmanager
def noting_modules(touched: dict[nn.Module, None]) -> Iterator[None]:
    """Collects each module of which this thread reads anything."""
    thread = threading.get_ident()

    def read(module: nn.Module, name: str) -> Any:
        if threading.get_ident() == thread:
            touched[module] = None
        return object.__getattribute__(module, name)

    with mock.patch.object(nn.Module, "__getattribute__", read):
        yield


@contextmanager
def guarded_modules(stands_for: Callable[[Any, Any], bool]) -> Iterator[None]:
    """No module keeps a traced tensor. `stands_for` tells whether a value is the stand-in of another."""
    with ExitStack() as stack:

        def assign(module: nn.Module, plainly: Any, name: str, value: Any, /, *args: Any, **kwargs: Any) -> None:
            frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            if _traced_in(value) and frame.f_code.co_name != "__init__":
                if stands_for(value, getattr(module, name, None)):  # as after `self.total += x`
                    return
                if lines.is_the_users(frame):
                    raise TraceError(
                        f"the function assigns a tensor to {type(module).__name__}.{name}, which no call would repeat; "
                        "update a buffer with copy_(), return the tensor, or use torch.compile\n  "
                        + lines.describe("".join(traceback.format_stack(frame, limit=1)))
                    )
                if name in vars(module):  # Torch's own hooks, as for weight norm, compute it again in each call.
                    stack.callback(vars(module).__setitem__, name, vars(module)[name])
            plainly(module, name, value, *args, **kwargs)

        for method in ("__setattr__", "register_buffer"):
            stack.enter_context(mock.patch.object(nn.Module, method, partialmethod(assign, getattr(nn.Module, method))))
        yield


def _traced_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor) and is_traced(leaf)]
