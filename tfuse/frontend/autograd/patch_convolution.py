"""A convolution over patches that do not overlap is a matrix product, which is faster where channels are misaligned.

On an H100, cuDNN takes 870 us to embed 128 images of three channels in patches of 16.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.ops.eager_strides import laid_out_like
from tfuse.frontend.torch_shapes import hint_of
from tfuse.sched.device import VECTOR_BYTES

aten = torch.ops.aten


def _applies(x: Tensor, weight: Tensor, *settings: Any) -> bool:
    """In float32, only the convolution would use the tensor cores by default."""
    step, padding, dilation, transposed, _, groups = settings
    if not all(isinstance(n, int) for n in (*x.shape[1:], *weight.shape)) or x.dim() != 4 or hint_of(x.numel()) == 0:
        return False
    plain = not (any(padding) or transposed) and set(dilation) == {1} and groups == 1
    tiles = list(step) == list(weight.shape[2:]) and not any(n % p for n, p in zip(x.shape[2:], step, strict=True))
    narrow = x.dtype == weight.dtype and x.dtype in (torch.bfloat16, torch.float16)
    return plain and tiles and narrow and bool(x.shape[1] * 2 % VECTOR_BYTES)


def _order(weight: Tensor) -> list[int]:
    """Channels, rows and columns of a patch, as the weight has them in memory."""
    return [0, 1, 2] if weight.is_contiguous() else [1, 2, 0]


def _in_patches(x: Tensor, weight: Tensor) -> Tensor:
    """A view by image, the patch's row and column, and the position in it."""
    tiles = x.unflatten(3, (-1, weight.shape[3])).unflatten(2, (-1, weight.shape[2]))
    return torch.permute(tiles, [0, 2, 4, *(1 + 2 * dim for dim in _order(weight))])


def _filters(weight: Tensor) -> Tensor:
    return weight.permute(0, *(1 + dim for dim in _order(weight)))


def convolution(op: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    if not _applies(x, weight, *settings):
        return NotImplemented
    patches, filters = _in_patches(x, weight), _filters(weight).flatten(1)
    rows = torch.nn.functional.linear(patches.reshape(-1, filters.shape[1]), filters, bias)
    return _as(op(x, weight, bias, *settings), rows.view(*patches.shape[:3], -1).permute(0, 3, 1, 2))


def convolution_backward(op: Any, gradient: Tensor, x: Tensor, weight: Tensor, sizes: Any, *settings: Any) -> Any:
    if not _applies(x, weight, *settings[:-1]):
        return NotImplemented
    patches, filters, rows = _in_patches(x, weight), _filters(weight), gradient.permute(0, 2, 3, 1).flatten(0, 2)
    back = [_order(weight).index(dim) for dim in range(3)]
    by_patch = (rows @ filters.flatten(1)).view(patches.shape)
    of_x = by_patch.permute(0, 3 + back[0], 1, 3 + back[1], 2, 3 + back[2]).reshape(x.shape)
    by_filter = (rows.T @ patches.reshape(rows.shape[0], -1)).view(filters.shape)
    found: Sequence[Tensor] = of_x, by_filter.permute(0, *(1 + dim for dim in back)), rows.sum(0)
    traced = op(gradient, x, weight, sizes, *settings)
    return tuple(
        _as(like, own) if wanted else None for like, own, wanted in zip(traced, found, settings[-1], strict=True)
    )


def _as(like: Tensor, value: Tensor) -> Tensor:
    """With the convolution's own strides. Nothing reads its result, so it never runs."""
    if list(map(str, value.stride())) == list(map(str, like.stride())):
        return value
    return laid_out_like(value.new_empty_strided(like.shape, like.stride()), value)
