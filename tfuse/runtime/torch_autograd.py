"""Adapts the autograd engine's private state. Exported files get a copy, so this imports nothing of tfuse."""

import torch


def unless_retained(saved: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """A buffer in the memory of a saved tensor, or under `retain_graph` a new one."""
    if torch._C._autograd._get_current_graph_task_keep_graph():
        return saved.new_empty_strided(shape, strides)
    return saved.as_strided_(shape, strides)
