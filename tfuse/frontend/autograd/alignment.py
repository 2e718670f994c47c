"""Pads the contiguous dimensions of a product to 16 bytes, which the library's fast kernels need.

The pads and slices are fused into the kernels on either side, and forward saves the padded result.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend.autograd.editing import Call, readers
from tfuse.frontend.autograd.fleeting import FLEETING
from tfuse.frontend.torch_shapes import hint_of, likely
from tfuse.frontend.torch_tracing import fake_of
from tfuse.runtime import torch_cuda
from tfuse.sched.device import VECTOR_BYTES
from tfuse.sched.dot_cost import LINE_BYTES

aten = torch.ops.aten

# The operations that a misaligned product wastes in the time that one byte takes to move. On an H100 aligned
# products reach 200 for each byte of bandwidth, and misaligned ones take 2.7 to 6 times as long.
WASTE_PER_BYTE = 200 / 1.7
LEAST_PEELED = 2048  # rows and columns, for each of the pieces to fill the GPU

Pads = dict[tuple[fx.Node, tuple[int, ...]], fx.Node]


def aligned(pads: Pads, node: fx.Node, call: Call) -> fx.Node | None:
    """A result that is returned would be in memory twice, so it is computed in place, in aligned pieces."""
    if any(own.meta.get(FLEETING) for own in (node, *node.all_input_nodes)):
        return None
    *bias, a, b = node.args
    left, right, result = fake_of(a), fake_of(b), fake_of(node)
    rounded = result.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if not (rounded or result.dtype in (torch.bfloat16, torch.float16)) or any(fake_of(x).dim() != 1 for x in bias):
        return None
    sizes = {"m": left.size(-2), "k": left.size(-1), "n": right.size(-1)}
    contiguous = {"n", "km"[hint_of(left.stride(-1)) != 1], "nk"[hint_of(right.stride(-1)) != 1]}
    m, k, n = (_padding(size, result.element_size()) if name in contiguous else 0 for name, size in sizes.items())
    copied = [tensor for tensor, grows in ((left, m or k), (right, k or n), (result, m or n)) if grows]
    device = torch_cuda.describe(result.device)
    cost = sum(2 * likely(t.numel()) * t.element_size() + device.launch_seconds * device.bandwidth for t in copied)
    if not copied or 2 * likely(result.numel()) * likely(sizes["k"]) < cost * WASTE_PER_BYTE:
        return None
    if bias and hint_of(fake_of(bias[0]).size(0)) != hint_of(sizes["n"]):
        return None
    is_linear = result.dim() == 2 and contiguous == {"k", "n"} and hint_of(right.stride(0)) == 1 and not node.kwargs
    if is_linear and not k and _is_returned(node) and min(map(likely, result.shape)) >= LEAST_PEELED:
        return call(torch.ops.tfuse.peeled_product.default, a, b, *bias or [None])
    padded = partial(_padded, pads, call)
    operands = [*(padded(x, (0, n)) for x in bias), padded(a, (0, k, 0, m)), padded(b, (0, n, 0, k))]
    whole = call(node.target, *operands, **node.kwargs)
    for dim, name, extra in ((-2, "m", m), (-1, "n", n)):
        whole = call(aten.slice.Tensor, whole, dim, 0, sizes[name]) if extra else whole
    return call(aten.clone.default, whole, memory_format=torch.contiguous_format) if m or n else whole


def _padded(pads: Pads, call: Call, x: Any, widths: tuple[int, ...]) -> Any:
    """Padded in its own layout, and once for all the products that take it or its transpose."""
    if not any(widths):
        return x
    fake = fake_of(x)
    if fake.dim() > 1 and hint_of(fake.stride(-1)) != 1 and hint_of(fake.stride(-2)) == 1:
        source = x.args[0] if x.target is aten.t.default else call(aten.transpose.int, x, -1, -2)
        return call(aten.transpose.int, _padded(pads, call, source, (*widths[2:], *widths[:2])), -1, -2)
    while x.target is aten.t.default and x.args[0].target is aten.t.default:
        x = x.args[0].args[0]
    if (x, widths) not in pads:
        pads[x, widths] = call(aten.constant_pad_nd.default, x, list(widths))
    return pads[x, widths]


def _padding(size: Any, element_bytes: int) -> int:
    """A long row that must be copied anyway goes on to a whole cache line, which spares a product a tenth more."""
    if not isinstance(size, int) or size * element_bytes % VECTOR_BYTES == 0:
        return 0
    return -size % ((LINE_BYTES if size >= LEAST_PEELED else VECTOR_BYTES) // element_bytes)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" for user in readers(node))
