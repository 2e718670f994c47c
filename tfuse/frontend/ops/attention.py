"""`scaled_dot_product_attention` in plain ops, where kernels that are derived from those beat the library's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tfuse.frontend import torch_tracing
from tfuse.frontend.capture.torch_guards import has_chosen_attention_kernels
from tfuse.frontend.custom_ops import wide_product
from tfuse.frontend.ops.attention_cost import Attention, generated_seconds, library_seconds
from tfuse.frontend.options import Options
from tfuse.frontend.torch_shapes import are_equal, hint_of
from tfuse.runtime import torch_cuda
from tfuse.sched.tma import LONGEST_SIDE
from tfuse.segment.pricing import microseconds

LEAST_GAIN = 1.1  # The library needs no compiling, and its price errs less.
# A mask of all pairs that heads share is mostly causal or a window. Only a generated kernel skips what it hides.
LIKELY_OPEN, LEAST_LENGTH = 0.6, 512


class Arguments(NamedTuple):
    """The op's, with its defaults."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


def in_the_cheaper_form(options: Options, usual: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for the op above autograd, where PyTorch would pick one of its kernels."""
    given = Arguments(*args, **kwargs)
    if not _may_be_generated(options, given):
        return usual(*args, **kwargs)
    work, device = work_of(given), torch_cuda.describe(given.query.device)
    library, generated = library_seconds(work, device), generated_seconds(work, device)
    if options.form == "auto" and not is_worth_generating(work, library, generated):
        subject = "with its backward it takes" if work.has_backward else "it takes"
        prices = f"{microseconds(library)} with the library, and {microseconds(generated)} generated"
        with torch_tracing.noting(reason=f"{subject} {prices}"):
            return usual(*args, **kwargs)
    with torch_tracing.unrecorded((args, kwargs)):
        eagers = usual(*args, **kwargs)
    if hint_of(eagers.stride(-2)) % hint_of(eagers.size(-1)):  # It is a slice of padded heads.
        return usual(*args, **kwargs)
    # A fused kernel takes backward's row sums from its rounded result. PyTorch's plain form is all in float32.
    is_fused = "ScaledDotProduct" in type(eagers.grad_fn).__name__
    with torch_tracing.noting(is_fused_in_eager=is_fused):
        result = _written_out(given)
    order = sorted(range(eagers.dim()), key=lambda dim: -hint_of(eagers.stride(dim)))
    return result.permute(order).contiguous().permute(list(map(order.index, range(len(order)))))


def is_worth_generating(work: Attention, library: float, generated: float) -> bool:
    pairs = work.queries * work.keys
    may_skip = min(work.queries, work.keys) >= LEAST_LENGTH and pairs <= work.mask < pairs * work.matrices * work.group
    return library > LEAST_GAIN * generated * (LIKELY_OPEN if may_skip else 1)


def _may_be_generated(options: Options, given: Arguments) -> bool:
    query, key, value, attn_mask, dropout_p, is_causal, *_ = given
    factors, masks = (query, key, value), [] if attn_mask is None else [attn_mask]
    if not options.may_recompute_products or has_chosen_attention_kernels() or (options.eager_random and dropout_p):
        return False
    if not all(
        torch_tracing.is_plain(x) and x.device == query.device and hint_of(x.numel()) for x in (*factors, *masks)
    ):
        return False
    if not options.fuses_on(query.device) or not torch_cuda.describe(query.device).has_dots:
        return False
    if {x.dtype for x in factors} not in ({torch.bfloat16}, {torch.float16}) or min(x.dim() for x in factors) < 3:
        return False
    is_alike = are_equal(query.shape[:-3], key.shape[:-3]) and are_equal(key.shape[:-1], value.shape[:-1])
    is_narrow = all(hint_of(x.size(-1)) <= LONGEST_SIDE for x in factors)
    is_usual = 0 <= dropout_p < 1 and not (is_causal and masks)
    return is_alike and is_narrow and is_usual and hint_of(query.size(-3)) % hint_of(key.size(-3)) == 0


def work_of(given: Arguments) -> Attention:
    query, key, value, attn_mask = given[:4]
    (*batch, heads, queries, width), (*_, shared, keys, value_width) = (map(hint_of, x.shape) for x in (query, value))
    dims = () if attn_mask is None else zip(attn_mask.shape, attn_mask.stride(), strict=True)
    learned = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (query, key, value, attn_mask)]
    is_broadcast = heads != shared and not given.enable_gqa
    return Attention(
        matrices=math.prod(batch) * shared,
        group=heads // shared,
        queries=queries,
        keys=keys,
        width=width,
        value_width=value_width,
        mask=0 if attn_mask is None else math.prod(hint_of(n) for n, step in dims if hint_of(step)),
        is_causal=given.is_causal,
        has_backward=any(learned),
        learns_mask=learned[-1],
        is_irregular=query.dim() != 4 or is_broadcast or any(hint_of(x.stride(-1)) != 1 for x in (query, key, value)),
    )


def _written_out(given: Arguments) -> Tensor:
    """The heads that share their keys are rows of one matrix. As in the library's kernels, no score is rounded."""
    query, key, value, attn_mask, dropout_p, is_causal, scale = given[:7]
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
