"""Ops that are made of other ops, and that tracing takes apart otherwise than eager does."""

from collections.abc import Callable

import torch
from torch import Tensor


def dropout(usual: Callable[..., Tensor], x: Tensor, p: float, train: bool) -> Tensor:
    """Torch 2.11 would copy the argument that eager returns."""
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    return x if not train or p == 0 else x * x.new_zeros(()) if p == 1 else usual(x, p, train)


def one_hot(usual: Callable[..., Tensor], classes: Tensor, num_classes: int = -1) -> Tensor:
    """Tracing would compare each class with a range of numbers, which no class is too large for."""
    if hasattr(classes, "__tensor_flatten__"):  # A subclass may have no rule for a scatter.
        return usual(classes, num_classes)
    if classes.dtype != torch.int64 or (isinstance(num_classes, int) and num_classes < 1):  # refused, or counted
        num_classes = usual(classes, num_classes).shape[-1]
    return classes.new_zeros(*classes.shape, num_classes).scatter(-1, classes.unsqueeze(-1), 1)
