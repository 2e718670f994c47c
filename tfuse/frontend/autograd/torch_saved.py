"""Notices an input that is given other `.data` between forward and backward, which leaves its version as it is.

Backward saves other tensors than eager's does, so the two would mix old and new values differently.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tfuse.errors import TraceError


def has_packing_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class SavedInputs:
    """The inputs of one graph whose memory its backward reads."""

    def __init__(self) -> None:
        self._positions: list[int] | None = None

    def note(self, args: Sequence[Any], saved: Sequence[Any]) -> Sequence[tuple[Tensor, Tensor]]:
        """Each, with its data now. A hook that packs them must be free to let their memory go."""
        if has_packing_hooks():
            return ()
        if self._positions is None:
            storages = {x.untyped_storage() for x in saved if _is_plain(x)}
            self._positions = [n for n, x in enumerate(args) if _is_plain(x) and x.untyped_storage() in storages]
        return [(args[n], args[n].data) for n in self._positions]


def check_unchanged(noted: Sequence[tuple[Tensor, Tensor]]) -> None:
    """The same values may come back in other memory, as they do from offloading."""
    for x, old in noted:
        if x.data_ptr() != old.data_ptr() and old.untyped_storage().nbytes() and not _are_equal(x, old):
            raise TraceError(
                f"an input of shape {tuple(old.shape)} was given other .data after the call, and backward reads it; "
                "assign it after backward"
            )


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and bool(((a == b) | (b != b)).all())


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not hasattr(x, "__tensor_flatten__")
