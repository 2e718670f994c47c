"""Adapts AOTAutograd's guess at the layout of the gradients that backward is given. Any other layout costs a copy."""

from typing import Any
from unittest.mock import ANY

import torch
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._prims_common import is_contiguous_or_false

from tfuse.frontend.torch_private import faking, is_dense, is_traced
from tfuse.frontend.torch_shapes import hint_of


def layout(x: torch.Tensor, usual: Any, is_replayed: bool) -> Any:
    """Each gradient is taken to be dense, with its dimensions in the order of its output's.

    Torch cannot hold one to symbolic strides, so that is left to the plan. A CUDA graph would miss the plan's copy.
    """
    if usual is None or not _is_plain(x) or is_contiguous_or_false(x):
        return usual
    if not is_dense(x):
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return usual if usual.memory_format is None or is_replayed else MemoryFormatMeta(ANY, ANY)


def _is_plain(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and is_traced(x) and x.layout == torch.strided


def stand_in(usual: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """An expanded dimension has no place in the order."""
    if not (_is_plain(x) and all(map(hint_of, x.stride()))) or is_dense(x):
        return usual(x, *args, **kwargs)
    with faking([x]):
        return *usual(torch.empty_like(x), *args, **kwargs)[:2], True
