"""Adapts functionalization's step back from an updated view to its base, which is wrong for `expand` and `unfold`.

Past an `expand` it adds the change to the old value, which rounds, and keeps a NaN. Past an `unfold` it zeroes the
elements that no window covers. Here the view's elements are scattered to their positions instead.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch._C._functionalization import apply_view_meta_sequence, get_view_meta_sequence
from torch._subclasses.functional_tensor import FunctionalTensor

from tfuse.errors import TraceError

aten = torch.ops.aten
WINDOWING = frozenset({aten.expand.default, aten.unfold.default})
# Views that would not move a tensor of positions as they move the data.
_REINTERPRETING = re.compile("as_strided|dtype|real|complex|conj|neg")


class Windows:
    """The results of `expand` and `unfold` in one graph's traces, and the views that are taken of those."""

    def __init__(self) -> None:
        self.sources: dict[Any, tuple[FunctionalTensor, Any]] = {}  # by functionalization's record of the op

    def add(self, source: Any, window: Any) -> None:
        if isinstance(window, FunctionalTensor):
            self.sources[_steps(window)[-1]] = source, source.elem.untyped_storage()

    def __contains__(self, x: FunctionalTensor) -> bool:
        return bool(self.sources) and any(step in self.sources for step in _steps(x))

    def commit(self, usual: Any, x: FunctionalTensor) -> None:
        if x not in self:
            usual(x)

    def replace(self, usual: Any, x: FunctionalTensor, value: Tensor) -> None:
        """Custom ops and users' kernels give a tensor its new value by this method as well."""
        if x not in self:
            usual(x, value)
            return
        steps = _steps(x)
        first = next(n for n, step in enumerate(steps) if step in self.sources)
        source, storage = self.sources[steps[first]]
        has_moved = _steps(source) != steps[:first] or source.elem.untyped_storage() is not storage
        if has_moved or any(_REINTERPRETING.search(type(step).__name__) for step in steps[first:]):
            raise TraceError("cannot follow this update in place back through expand or unfold; clone the tensor first")
        old = source.from_functional()
        blank = torch.empty_strided(old.shape, old.stride(), dtype=torch.int64, device=old.device)
        positions = aten.copy(blank, torch.arange(old.numel(), device=old.device).view(old.shape))
        written = apply_view_meta_sequence(positions, steps[first:])
        new = aten.index_put(old.reshape(-1), [written.reshape(-1)], value.reshape(-1))
        usual(source, aten.copy(old, new.reshape(old.shape)))
        source.commit_update()


def _steps(x: FunctionalTensor) -> list[Any]:
    """The views that lead to it from the tensor that owns the memory."""
    steps: list[Any] = get_view_meta_sequence(x.elem)
    return steps
