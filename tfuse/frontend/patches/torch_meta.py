"""Adapts fake tensors, so that meta tensors are traced for a device that has kernels."""

from dataclasses import dataclass, replace
from typing import Any

import torch


def planned_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


@dataclass
class StandIn:
    """Until a call has read a meta tensor, those that it makes stay what they are."""

    is_needed: bool

    def described(self, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        description = usual(*args, **kwargs)
        if description.device.type != "meta":
            return description
        self.is_needed = True
        return replace(description, device=planned_device())

    def made(self, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_needed:
            return usual(*args, **kwargs)
        return usual(*map(_moved, args), **{name: _moved(value) for name, value in kwargs.items()})


def _moved(value: Any) -> Any:
    return planned_device() if isinstance(value, torch.device) and value.type == "meta" else value
