"""Adapts fake tensors, so that meta tensors are traced for a device that has kernels."""

from dataclasses import replace
from typing import Any

import torch


def planned_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def described(planned: torch.device, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    description = usual(*args, **kwargs)
    return replace(description, device=planned) if description.device.type == "meta" else description


def made(planned: torch.device, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    def moved(value: Any) -> Any:
        return planned if isinstance(value, torch.device) and value.type == "meta" else value

    return usual(*map(moved, args), **{name: moved(value) for name, value in kwargs.items()})
