"""Adapts torch's Python dispatcher, whose kernels take some ops apart before autograd sees them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey

_ABOVE_AUTOGRAD = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def is_autocast(op: Any, x: torch.Tensor) -> bool:
    """Whether autocast is on for the tensor's device, and has a rule for the op."""
    key = DispatchKey.AutocastCUDA if x.is_cuda else DispatchKey.AutocastCPU
    return torch.is_autocast_enabled(x.device.type) and bool(op.has_kernel_for_dispatch_key(key))


@contextmanager
def wrapping(table: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """`wrapper(usual, *args)` stands for each op's kernel above autograd. Eager never runs these; only tracing does."""
    with ExitStack() as stack:
        for op, wrapper in table.items():
            usual = {key: op.py_kernels[key] for key in _ABOVE_AUTOGRAD if key in op.py_kernels}
            usual = usual or {_ABOVE_AUTOGRAD[1]: partial(op._op_dk, _ABOVE_AUTOGRAD[1])}
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: partial(wrapper, f) for key, f in usual.items()}))
            op._dispatch_cache.clear()
        yield
