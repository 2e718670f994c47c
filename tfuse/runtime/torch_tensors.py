"""Adapts torch's private fast paths that view and check tensors without the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_guards: Any = torch._C._dynamo.guards

# As `support.strided`, but autograd does not know the result for a view. So it only serves as the operand of one call.
tfuse_view: Callable[..., torch.Tensor] = _guards._reinterpret_tensor


def likeness_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether as many others have their types, dispatch keys, dtypes, devices, sizes and strides. It holds none."""
    check: Callable[..., bool] = _guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return check
