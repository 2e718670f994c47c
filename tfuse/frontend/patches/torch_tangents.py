"""Adapts AOTAutograd's guess at the layout of the gradients that backward is given. Any other layout costs a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
from torch._functorch._aot_autograd import collect_metadata_analysis
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._prims_common import is_contiguous_or_false

from tfuse.frontend.torch_private import faking, is_dense, is_traced
from tfuse.frontend.torch_shapes import hint_of

_layout, _stand_in = MemoryFormatMeta.from_tensor, collect_metadata_analysis.coerce_tangent_and_suggest_memory_format


@contextmanager
def laid_out_as_outputs(is_replayed: bool) -> Iterator[None]:
    """Each gradient is taken to be dense, with its dimensions in the order of its output's.

    Torch cannot hold one to symbolic strides, so that is left to the plan. A CUDA graph would miss the plan's copy.
    """

    def layout(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = _layout(x, *args, **kwargs)
        if usual is None or not _is_plain(x) or is_contiguous_or_false(x):
            return usual
        if not is_dense(x):
            return MemoryFormatMeta(memory_format=torch.contiguous_format)
        return usual if usual.memory_format is None or is_replayed else MemoryFormatMeta(mock.ANY, mock.ANY)

    with (
        torch._functorch.config.patch(guess_tangent_strides_as_outputs=True),
        mock.patch.object(MemoryFormatMeta, "from_tensor", layout),
        mock.patch.object(collect_metadata_analysis, "coerce_tangent_and_suggest_memory_format", _dense_stand_in),
    ):
        yield


def _is_plain(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and is_traced(x) and x.layout == torch.strided


def _dense_stand_in(x: Any, *args: Any, **kwargs: Any) -> Any:
    """An expanded dimension has no place in the order."""
    if not (_is_plain(x) and all(map(hint_of, x.stride()))) or is_dense(x):
        return _stand_in(x, *args, **kwargs)
    with faking([x]):
        return *_stand_in(torch.empty_like(x), *args, **kwargs)[:2], True
