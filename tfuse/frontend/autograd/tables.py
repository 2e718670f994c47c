"""Sums into the rows of a table, as an embedding's gradient does. Plain atomic additions suit only a middling one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tfuse.frontend import ops
from tfuse.frontend.autograd.editing import Call, is_zero, readers, size_of
from tfuse.frontend.autograd.fleeting import count
from tfuse.frontend.torch_shapes import likely
from tfuse.frontend.torch_tracing import fake_of

aten = torch.ops.aten

# On an H100, two million atomic additions to a table of 32 rows by 8 take 280 us.
MAX_SUMMED_ROWS, LEAST_LOOKUPS = 32, 4096
LEAST_SPARSE = 4 << 20  # elements. Filling a smaller table and reading it again take less than two more launches.


def table_gradient(node: Any, call: Call) -> fx.Node | None:
    gradient, ids, rows, padding, by_frequency = node.args
    if by_frequency or type(padding) is not int:
        return None
    if not _is_sparse(node, ids):
        return _by_sums(node, call)
    # An id that pads is sent to the row of zeros, which the inner op leaves out.
    own = call(aten.ne.Scalar, call(aten.arange.default, rows, device=fake_of(ids).device), padding)
    return _by_slots(rows, ids, call, lambda slots, size: call(node.target, gradient, slots, size, 0, False), own)


def added_rows(node: Any, call: Call) -> fx.Node | None:
    """For `zeros.index_put([ids], values, accumulate=True)`."""
    table, (ids, *others), values, *accumulates = node.args
    if others or not any(accumulates) or ids is None or not is_zero(table) or not _is_sparse(node, ids):
        return None
    rows, *shape = (size_of(table, dim, call) for dim in range(fake_of(table).dim()))

    def summed(slots: fx.Node, size: Any) -> fx.Node:
        zeros = call(aten.zeros.default, [size, *shape], dtype=fake_of(node).dtype, device=fake_of(node).device)
        return call(node.target, zeros, [slots], values, True)

    wrapped = call(aten.where.self, call(aten.lt.Scalar, ids, 0), call(aten.add.Tensor, ids, rows), ids)
    return _by_slots(rows, wrapped, call, summed)


def _is_sparse(node: fx.Node, ids: fx.Node) -> bool:
    """Whether most rows stay 0, and a kernel would read them all again, if only to round them."""
    table, given = fake_of(node), fake_of(ids)
    if table.dim() < 2 or not table.is_contiguous():
        return False
    if not table.is_floating_point() or given.dtype not in (torch.int32, torch.int64) or given.device != table.device:
        return False
    is_read = table.itemsize < 4 or all(ops.is_fusible(user.target) for user in readers(node))
    is_large = count(node) >= LEAST_SPARSE and 0 < count(ids) <= likely(table.size(0)) / 2
    return is_read and is_large and not torch.are_deterministic_algorithms_enabled()


def _by_slots(
    rows: Any, ids: fx.Node, call: Call, summed: Callable[[fx.Node, Any], fx.Node], own: fx.Node | None = None
) -> fx.Node:
    """Sums into a small table with a slot for each id, and looks every row up there. Slot 0 stays zeros.

    Equal ids share the slot of the last of them. Only the rows that are `own` get any.
    """
    like = {"dtype": torch.int64, "device": fake_of(ids).device}
    flat = call(aten.view.default, call(aten.clone.default, ids, memory_format=torch.contiguous_format), [-1])
    length = size_of(flat, 0, call)
    size = length + 1 if type(length) is int else call(operator.add, length, 1)
    slots = call(aten.zeros.default, [rows], **like)
    flat, numbers = call(aten._to_copy.default, flat, dtype=torch.int64), call(aten.arange.start, 1, size, **like)
    slots = call(aten.scatter_reduce.two, slots, 0, flat, numbers, "amax")
    slots = slots if own is None else call(aten.mul.Tensor, slots, own)
    return call(aten.index.Tensor, summed(call(aten.index.Tensor, slots, [ids]), size), [slots])


def _by_sums(node: Any, call: Call) -> fx.Node | None:
    """Each row of a small table sums the gradients that are its own. Atomic additions would queue at so few."""
    gradient, ids, rows, padding, _ = node.args
    if (
        type(rows) is not int
        or not 0 < rows <= MAX_SUMMED_ROWS
        or count(ids) < LEAST_LOOKUPS
        or not (dims := list(range(fake_of(ids).dim())))
    ):
        return None
    table = call(aten.view.default, call(aten.arange.default, rows, device=fake_of(ids).device), [-1, 1])
    ids = call(aten.unsqueeze.default, call(aten.unsqueeze.default, ids, -1), -1)
    gradient = call(aten.unsqueeze.default, gradient, -2)
    is_other = call(aten.ne.Tensor, ids, table)
    total = call(aten.sum.dim_IntList, call(aten.masked_fill.Scalar, gradient, is_other, 0), dims)
    return call(aten.masked_fill.Scalar, total, call(aten.eq.Scalar, table, padding), 0)
