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
def preferring(table: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Try each function before its op's own such kernels. Eager never runs those; only tracing does."""

    def first(function: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = NotImplemented if kwargs else function(*args)
        return original(*args, **kwargs) if result is NotImplemented else result

    with ExitStack() as stack:
        for op, function in table.items():
            own = {key: partial(first, function, op.py_kernels[key]) for key in _ABOVE_AUTOGRAD if key in op.py_kernels}
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, own))
            op._dispatch_cache.clear()
        yield
