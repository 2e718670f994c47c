"""`scaled_dot_product_attention` in plain ops, where kernels that are derived from those beat the library's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tfuse.frontend import torch_tracing
from tfuse.frontend.capture.torch_guards import has_chosen_attention_kernels
from tfuse.frontend.custom_ops import wide_product
from tfuse.frontend.options import Options
from tfuse.frontend.torch_shapes import are_equal, hint_of
from tfuse.runtime import torch_cuda
from tfuse.sched.attention_cost import Attention, generated_seconds, library_seconds
from tfuse.sched.tma import LONGEST_SIDE
from tfuse.segment.pricing import microseconds

LEAST_GAIN = 1.1  # The library needs no compiling.


def in_the_cheaper_form(options: Options, usual: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for the op above autograd, where PyTorch would pick one of its kernels."""
    work = _work(options, *args, **kwargs)
    if work is None:
        return usual(*args, **kwargs)
    device = torch_cuda.describe(args[0].device)
    library, generated = library_seconds(work, device), generated_seconds(work, device)
    if options.form == "auto" and library < LEAST_GAIN * generated:
        subject = "with its backward it takes" if work.has_backward else "it takes"
        prices = f"{microseconds(library)} with the library, and {microseconds(generated)} generated"
        with torch_tracing.giving_the_reason(f"{subject} {prices}"):
            return usual(*args, **kwargs)
    with torch_tracing.unrecorded():
        strides = [hint_of(stride) for stride in usual(*args, **kwargs).stride()]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return _written_out(*args, **kwargs).permute(order).contiguous().permute(list(map(order.index, range(len(order)))))


def _work(
    options: Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **settings: Any,
) -> Attention | None:
    """None if only the library may compute it."""
    factors, masks = (query, key, value), [] if attn_mask is None else [attn_mask]
    if not options.may_recompute_products or has_chosen_attention_kernels():
        return None
    if (options.eager_random and dropout_p) or not 0 <= dropout_p < 1 or (is_causal and masks):
        return None
    if not all(
        torch_tracing.is_plain(x) and x.device == query.device and hint_of(x.numel()) for x in (*factors, *masks)
    ):
        return None
    if not options.fuses_on(query.device) or not torch_cuda.describe(query.device).has_dots:
        return None
    if {x.dtype for x in factors} not in ({torch.bfloat16}, {torch.float16}) or min(x.dim() for x in factors) < 3:
        return None
    if not (are_equal(query.shape[:-3], key.shape[:-3]) and are_equal(key.shape[:-1], value.shape[:-1])):
        return None
    (*batch, heads, queries, width), (*_, shared, keys, value_width) = (map(hint_of, x.shape) for x in (query, value))
    if heads % shared or max(width, value_width) > LONGEST_SIDE:
        return None
    learns = torch.is_grad_enabled()
    return Attention(
        matrices=math.prod(batch) * shared,
        group=heads // shared,
        queries=queries,
        keys=keys,
        width=width,
        value_width=value_width,
        mask=sum(
            math.prod(hint_of(n) for n, step in zip(x.shape, x.stride(), strict=True) if hint_of(step)) for x in masks
        ),
        is_causal=is_causal,
        drops=dropout_p > 0,
        has_backward=learns and any(x.requires_grad for x in (*factors, *masks)),
        learns_mask=learns and any(x.requires_grad for x in masks),
        is_irregular=query.dim() != 4 or any(hint_of(x.stride(-1)) != 1 for x in factors),
    )


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The heads that share their keys are rows of one matrix. As in the library's kernels, no score is rounded."""
    *batch, heads, queries, width = query.shape
    *_, shared, keys, value_width = value.shape
    matrices, rows = math.prod(batch) * shared, heads // shared * queries
    scores = wide_product(query.reshape(matrices, rows, width), key.reshape(matrices, keys, width).mT)
    scores = scores.view(*batch, heads, queries, keys) * (width**-0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.arange(queries, device=key.device)[:, None] >= torch.arange(keys, device=key.device)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = F.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p).to(value.dtype)
    result: Tensor = weights.reshape(matrices, rows, keys).bmm(value.reshape(matrices, keys, value_width))
    return result.view(*batch, heads, queries, value_width)
