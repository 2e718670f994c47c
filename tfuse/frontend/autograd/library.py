"""Rewrites around library calls, on the ATen graph before it is split into forward and backward.

What they add (a pad, a slice, a bias) is fused into the kernels on either side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops, torch_tracing
from tfuse.frontend.autograd.exchange import exchange_sums
from tfuse.frontend.autograd.fleeting import FLEETING, copy_scattered_operands, count, fleeting_scores, mark_fleeting
from tfuse.frontend.autograd.layouts import plan_layouts
from tfuse.frontend.autograd.ranges import bound_of
from tfuse.frontend.autograd.spans import bound_spans
from tfuse.frontend.importing import rehearsal
from tfuse.frontend.ops.counting import SHORT_ROW
from tfuse.frontend.options import Options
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
MAX_COUNTED = 256
MAX_TAKEN, MAX_TAKEN_FROM = 16, 512  # by `topk`, one at a time from a row that stays in registers
# On an H100, two million atomic additions to a table of 32 rows by 8 take 280 us.
MAX_SUMMED_ROWS, LEAST_LOOKUPS = 32, 4096
# On an H100, a sum of four shifted slices takes 1.6 times a copy, and PyTorch's convolution over ten.
MAX_TAPS, MAX_GENERATED_TAPS = 4, 9


def rewrite_around_calls(module: fx.GraphModule, options: Options) -> None:
    mark_fleeting(module.graph, options)
    copy_scattered_operands(module.graph, scores := fleeting_scores(module.graph))
    bound_spans(module.graph, scores)
    rewriter = _Rewriter(module.graph, MAX_GENERATED_TAPS if options.form == "generated" else MAX_TAPS)
    rules: dict[Any, Callable[[fx.Node], Any]] = {
        aten.convolution.default: rewriter.convolution,
        aten.convolution_backward.default: rewriter.convolution_backward,
        aten._softmax_backward_data.default: partial(exchange_sums, call=rewriter.call),
        aten.clone.default: rewriter.clone,
        aten.sort.default: rewriter.sort,
        aten.sort.stable: rewriter.sort,
    }
    if options.form != "generated":
        rules |= dict.fromkeys([aten.mm.default, aten.bmm.default, aten.addmm.default], rewriter.product)
    rewriter.apply(rules, options)
    if not options.has_a_recipe_in_format_1:
        convolutions = aten.convolution.default, aten.convolution_backward.default
        rules = {aten.topk.default: rewriter.topk, aten.embedding_dense_backward.default: rewriter.table_gradient}
        rewriter.apply(rules | dict.fromkeys(convolutions, rewriter.depthwise), options)
        plan_layouts(module.graph, options)
    module.recompile()


class _Rewriter:
    """Each rule returns the node that takes the place of the old one, or None."""

    def __init__(self, graph: fx.Graph, most_taps: int) -> None:
        self.graph, self.most_taps = graph, most_taps
        self.origin: Any = None
        self.pads: dict[tuple[fx.Node, tuple[int, ...]], fx.Node] = {}

    def apply(self, rules: Mapping[Any, Callable[[fx.Node], Any]], options: Options) -> None:
        for node in [node for node in self.graph.nodes if node.target in rules]:
            operands = [own for own in map(fake_of, node.all_input_nodes) if isinstance(own, torch.Tensor)]
            if all(own.layout == torch.strided for own in operands) and options.fuses_on(operands[0].device):
                self.origin = node
                with self.graph.inserting_before(node):
                    new = rules[node.target](node)
                if new is not None:
                    node.replace_all_uses_with(new)
                    self.graph.erase_node(node)

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return torch_tracing.add_call(self.graph, self.origin, op, *args, **kwargs)

    def product(self, node: fx.Node) -> fx.Node | None:
        """Pad the contiguous dimensions of a product to 16 bytes, which the tensor cores' fast kernels need.

        A result that is returned would then be in memory twice, so it is computed in place, in aligned pieces.
        """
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
            return self.call(torch.ops.tfuse.peeled_product.default, a, b, *bias or [None])
        operands = [*(self.padded(x, (0, n)) for x in bias), self.padded(a, (0, k, 0, m)), self.padded(b, (0, n, 0, k))]
        whole = self.call(node.target, *operands, **node.kwargs)
        for dim, name, extra in ((-2, "m", m), (-1, "n", n)):
            whole = self.call(aten.slice.Tensor, whole, dim, 0, sizes[name]) if extra else whole
        return self.call(aten.clone.default, whole, memory_format=torch.contiguous_format) if m or n else whole

    def padded(self, x: Any, widths: tuple[int, ...]) -> Any:
        """Padded in its own layout, and once for all the products that take it or its transpose."""
        if not any(widths):
            return x
        fake = fake_of(x)
        if fake.dim() > 1 and hint_of(fake.stride(-1)) != 1 and hint_of(fake.stride(-2)) == 1:
            source = x.args[0] if x.target is aten.t.default else self.call(aten.transpose.int, x, -1, -2)
            return self.call(aten.transpose.int, self.padded(source, (*widths[2:], *widths[:2])), -1, -2)
        while x.target is aten.t.default and x.args[0].target is aten.t.default:
            x = x.args[0].args[0]
        if (x, widths) not in self.pads:
            self.pads[x, widths] = self.call(aten.constant_pad_nd.default, x, list(widths))
        return self.pads[x, widths]

    def convolution(self, node: fx.Node) -> fx.Node | None:
        """PyTorch adds a convolution's bias in a kernel of its own."""
        x, weight, bias, *rest = node.args
        if bias is None or fake_of(bias).dtype != fake_of(node).dtype:
            return None
        plain = self.call(node.target, x, weight, None, *rest)
        return self.call(
            aten.add.Tensor, plain, self.call(aten.view.default, bias, [-1] + [1] * (fake_of(x).dim() - 2))
        )

    def convolution_backward(self, node: fx.Node) -> None:
        arguments: Any = node.args
        *rest, wanted = arguments
        for user in [user for user in node.users if wanted[2] and user.args[1:] == (2,)]:
            dims = [0, *range(2, fake_of(rest[0]).dim())]
            user.replace_all_uses_with(self.call(aten.sum.dim_IntList, rest[0], dims))
            self.graph.erase_node(user)
            node.args = (*rest, [*wanted[:2], False])
            node.meta["val"] = (*fake_of(node)[:2], None)

    def sort(self, node: fx.Node) -> fx.Node | None:
        """PyTorch sorts all 64 bits of its keys. Those with few values, as a router's experts have, can be counted."""
        x = node.all_input_nodes[0]
        descending = node.kwargs.get("descending") or any(node.args[2:])
        if descending or fake_of(x).dim() != 1 or fake_of(x).dtype != torch.int64 or not hint_of(fake_of(x).numel()):
            return None
        bound = bound_of(x)
        return self.call(torch.ops.tfuse.sort_positions.default, x, bound) if bound <= MAX_COUNTED else None

    def topk(self, node: fx.Node) -> fx.Node | None:
        given: Any = {"dim": -1, "largest": True, "sorted": True} | torch_tracing.by_name(
            aten.topk.default, node.args, node.kwargs
        )
        x, k = fake_of(given["self"]), given["k"]
        length = x.size(given["dim"]) if x.dim() else 0
        if not (given["sorted"] and type(k) is int and k and hint_of(length)) or x.dtype == torch.bool:
            return None
        if k > MAX_TAKEN or not SHORT_ROW < length <= MAX_TAKEN_FROM:
            return None
        if rehearsal.is_refused(node.target, *fx.map_arg((node.args, node.kwargs), fake_of)):
            return None
        return self.call(torch.ops.tfuse.selected.default, given["self"], k, given["dim"], given["largest"])

    def table_gradient(self, node: Any) -> fx.Node | None:
        """Each row of a small table sums the gradients that are its own. Atomic additions would queue at so few."""
        gradient, ids, rows, padding, by_frequency = node.args
        if type(rows) is not int or not 0 < rows <= MAX_SUMMED_ROWS or by_frequency or type(padding) is not int:
            return None
        if count(ids) < LEAST_LOOKUPS or not (dims := list(range(fake_of(ids).dim()))):
            return None
        table = self.call(aten.view.default, self.call(aten.arange.default, rows, device=fake_of(ids).device), [-1, 1])
        ids = self.call(aten.unsqueeze.default, self.call(aten.unsqueeze.default, ids, -1), -1)
        gradient = self.call(aten.unsqueeze.default, gradient, -2)
        is_other = self.call(aten.ne.Tensor, ids, table)
        total = self.call(aten.sum.dim_IntList, self.call(aten.masked_fill.Scalar, gradient, is_other, 0), dims)
        return self.call(aten.masked_fill.Scalar, total, self.call(aten.eq.Scalar, table, padding), 0)

    def depthwise(self, node: Any) -> fx.Node | None:
        is_forward = node.target is aten.convolution.default
        *tensors, _, step, padding, dilation, transposed, _, groups = node.args[: 9 if is_forward else 10]
        x, weight = map(fake_of, tensors[-2:])
        numbers = [*step, *padding, *dilation, groups]
        if (
            transposed
            or not all(type(n) is int for n in numbers)
            or not x.is_floating_point()
            or not hint_of(x.numel())
        ):
            return None
        if x.dtype != weight.dtype or x.itemsize == 1 or min(*step, *dilation) < 1 or min(padding) < 0:
            return None  # Eager raises.
        window = list(map(likely, weight.shape[2:]))
        if list(map(hint_of, weight.shape[:2])) != [groups, 1] or groups == 1 or math.prod(window) > self.most_taps:
            return None
        if is_forward:
            has_bias = node.args[2] is not None
            return None if has_bias else self.call(torch.ops.tfuse.depthwise.default, *tensors, step, padding, dilation)
        for user in [user for user in node.users if user.args[1] < 2 and node.args[-1][user.args[1]]]:
            op = torch.ops.tfuse.depthwise_backward.default
            user.replace_all_uses_with(self.call(op, *tensors, step, padding, dilation, user.args[1] == 1))
            self.graph.erase_node(user)
        return None

    def clone(self, node: fx.Node) -> Any:
        """A copy of a call's result in the same layout, as a dropout of 0 leaves, matters only if it is returned."""
        source = base = node.args[0]
        while ops.is_alias(base.target):  # type: ignore[union-attr]
            base = base.args[0]  # type: ignore[union-attr]
        old, new = (fake_of(x) for x in (source, node))
        same = [*map(str, old.stride()), str(old.storage_offset())] == [*map(str, new.stride()), "0"]
        return source if same and ops.is_library(base.target) and _only_read(node) else None  # type: ignore[union-attr]


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """Its users, and in the place of each view the users of that."""
    pending = list(node.users)
    while pending:
        if ops.is_view((user := pending.pop()).target):
            pending += user.users
        else:
            yield user


def _padding(size: Any, element_bytes: int) -> int:
    """A long row that must be copied anyway goes on to a whole cache line, which spares a product a tenth more."""
    if not isinstance(size, int) or size * element_bytes % VECTOR_BYTES == 0:
        return 0
    return -size % ((LINE_BYTES if size >= LEAST_PEELED else VECTOR_BYTES) // element_bytes)


def _is_returned(node: fx.Node) -> bool:
    return any(user.op == "output" for user in _readers(node))


def _only_read(node: fx.Node) -> bool:
    return all(ops.is_library(user.target) or ops.is_fusible(user.target) for user in _readers(node))
