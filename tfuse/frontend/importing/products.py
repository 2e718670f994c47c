"""What planning needs to know of a library's matrix product, to weigh it against a generated one."""

from __future__ import annotations

from typing import Any

import torch

from tfuse.frontend.importing.calls import Calls, Traced
from tfuse.frontend.ops.lowering import Unsupported
from tfuse.frontend.ops.products import PRODUCTS, Multiplier
from tfuse.frontend.torch_private import leaves_of, map_leaves
from tfuse.graph.extents import product
from tfuse.graph.invariance import IN_ORDER
from tfuse.graph.node import Product
from tfuse.graph.pointwise import NARROW_FLOATS
from tfuse.graph.products import pattern
from tfuse.runtime import torch_cuda


def product_of(calls: Calls, op: Any, args: Any, kwargs: Any, fake: Any, rounds: bool, is_late: bool) -> dict[str, Any]:
    """The fields of its `Call`. With `rounds`, its result is rounded even unstored, and no algebra rearranges its sum.

    Backward `is_late`: no guard holds PyTorch's TF32 setting until then, so its kernels keep all digits.
    """
    operands = leaves_of(Traced, (args, kwargs))
    is_tf32 = fake.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    monoid = (IN_ORDER if torch_cuda.describe(fake.device).has_dots else None) if rounds else "add"
    build = Multiplier(fake.device, calls.origin, calls.shape(fake.shape), fake.dtype, is_tf32 and not is_late, monoid)
    given, named = map_leaves(Traced, lambda own: own.node, (args, kwargs))
    try:
        total = PRODUCTS[op](build, *given, **named)
    except Unsupported:
        return {}
    result = (build.cast if rounds else build.convert)(total, fake.dtype)
    dtype = build.multiplied
    work = Product(
        build.flops,
        product((*result.shape, fake.element_size())),
        dtype.itemsize if dtype in (*NARROW_FLOATS, torch.int8) or (dtype == torch.float32 and is_tf32) else 0,
        int("add" in op.__name__),
    )
    return {"product": work, "pattern": pattern(result, [(own.base or own).node for own in operands])}
