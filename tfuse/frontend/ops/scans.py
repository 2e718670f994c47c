"""Cumulative sums and products that are made of other scans."""

from collections.abc import Callable

import torch
from torch import Tensor

from tfuse.frontend.ops.lowering import decomposes, wide
from tfuse.frontend.ops.windows import padded
from tfuse.frontend.options import Options
from tfuse.graph.pointwise import compute_dtype


@decomposes(torch.ops.tfuse.sum_in_blocks)
def _in_blocks(x: Tensor, dim: int, block: int, dtype: torch.dtype) -> Tensor:
    length = x.shape[dim]
    count = (length + block - 1) // block
    terms = padded(x.to(dtype).to(compute_dtype(dtype)), dim, 0, count * block - length).unflatten(dim, (count, block))
    totals = torch.ops.tfuse.cut(terms.sum(dim, keepdim=True, dtype=terms.dtype))
    before = torch.ops.tfuse.cut(padded(totals, dim - 1, 1, -1).cumsum(dim - 1, dtype=terms.dtype))
    result: Tensor = before + terms.cumsum(dim, dtype=terms.dtype)
    return result.flatten(dim - 1, dim).narrow(dim, 0, length)


def cumprod_backward(
    options: Options, usual: Callable[..., Tensor], gradient: Tensor, x: Tensor, dim: int, result: Tensor
) -> Tensor:
    """Before a line's first 0 each factor can be divided out. That 0 gets the products without it, and the rest 0."""
    if options.has_a_recipe_in_format_1 or not x.is_floating_point() or not x.dim():
        return usual(gradient, x, dim, result)
    is_zero = x == 0
    zeros = is_zero.cumsum(dim)
    is_first = is_zero & (zeros == 1)
    factors = wide(x).masked_fill(is_first, 1)
    terms = wide(gradient) * factors.cumprod(dim)
    before = terms.where(zeros == 0, 0).flip(dim).cumsum(dim).flip(dim) / factors
    at_the_zero = terms.where(zeros == 1, 0).sum(dim, keepdim=True)
    return before.where(zeros == 0, at_the_zero.where(is_first, 0)).to(x.dtype)
