"""Adapts fake tensors, so that meta tensors are traced for a device that has kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.meta_utils import MetaTensorDescriber

from tfuse.frontend.torch_private import pytree

_fake, _describe = FakeTensor.__new__, MetaTensorDescriber.describe_tensor


@contextmanager
def meta_as_planned(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """If one of these is a meta tensor, tracing takes that device for the GPU, or with none for the CPU."""
    if not any(tensor.is_meta for tensor in tensors):
        yield
        return
    planned = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")

    def moved(device: torch.device) -> torch.device:
        return planned if device.type == "meta" else device

    def describe(*args: Any, **kwargs: Any) -> Any:
        described = _describe(*args, **kwargs)
        return replace(described, device=moved(described.device))

    def fake(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(torch.device, moved, (args, kwargs))
        return _fake(*args, **kwargs)

    with (
        mock.patch.object(MetaTensorDescriber, "describe_tensor", describe),
        mock.patch.object(FakeTensor, "__new__", fake),
    ):
        yield
