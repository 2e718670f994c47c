"""Cuts a long cumulative sum into blocks where it has too few lines to fill the GPU, as each line is one program's."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from tfuse.frontend.autograd.editing import Call
from tfuse.frontend.torch_shapes import hint_of
from tfuse.frontend.torch_tracing import fake_of
from tfuse.graph.pointwise import DTYPES

# Blocks read the input twice, in two more launches. That pays with so few programs, each with so many elements.
FEW_PROGRAMS, MANY_ELEMENTS = 32, 1 << 17
ABREAST = 16  # neighbouring lines that share a program
BLOCK, SHORTEST_BLOCK = 4096, 64  # elements of all neighbouring lines, and of one


def cumulative_sum(node: Any, call: Call) -> fx.Node | None:
    x, dim = node.args
    sizes, dtype = list(map(hint_of, fake_of(x).shape)), fake_of(node).dtype
    if not sizes or not all(sizes) or not {dtype, fake_of(x).dtype} <= DTYPES:
        return None
    dim = dim % len(sizes) - len(sizes)
    outer, inner = math.prod(sizes[:dim]), math.prod(sizes[dim:][1:])
    programs = outer * -(-inner // ABREAST)
    if programs > FEW_PROGRAMS or math.prod(sizes) < MANY_ELEMENTS * programs:
        return None
    return call(
        torch.ops.tfuse.sum_in_blocks.default, x, dim, max(BLOCK >> (inner - 1).bit_length(), SHORTEST_BLOCK), dtype
    )
