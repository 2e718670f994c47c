"""Softmax and the norms of a row. They are taken apart ahead of autograd, or with no backward only by the importer."""

from functools import partial

import torch
from torch import Tensor

from tfuse.frontend import torch_private
from tfuse.frontend.custom_ops import exponentials, fast_exp
from tfuse.frontend.ops.lowering import entering, wide

aten = torch.ops.aten
TABLE = torch_private.decompositions_of(aten.native_layer_norm.default, aten._fused_rms_norm.default)
_decomposes = partial(entering, TABLE)


@_decomposes(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    widened = wide(x)
    shift, total = exponentials(widened, dim)
    result: Tensor = fast_exp(widened - shift) * total.reciprocal()
    return (result if half_to_float else result.to(x.dtype)).contiguous()


@_decomposes(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    widened = wide(x.to(dtype or x.dtype))
    shift, total = exponentials(widened, dim)
    result: Tensor = fast_exp(widened - shift) * torch.where(total == 0, 0.0, total.reciprocal())
    return result.to(dtype or x.dtype).contiguous()


@_decomposes(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    widened = wide(x)
    shift, total = exponentials(widened, dim)
    result: Tensor = widened - shift - total.log()
    return (result if half_to_float else result.to(x.dtype)).contiguous()
