"""Adapts functionalization, which gives an updated tensor the strides of the op's pure form.

The views that eager allows of the tensor may then fail, and so may the step back from an updated view to its base.
`as_strided` would read other elements.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import auto_functionalize
from torch._subclasses.functional_tensor import FunctionalTensor

from tfuse.errors import TraceError
from tfuse.frontend.importing.rehearsal import rehearse_update
from tfuse.frontend.ops.eager_strides import laid_out_like
from tfuse.frontend.patches.torch_strides import with_eagers_strides
from tfuse.frontend.patches.torch_windows import WINDOWING, Windows
from tfuse.frontend.torch_private import OpOverload, is_dense, is_mutable, pytree
from tfuse.frontend.torch_shapes import KEEP_STORAGE, has_spare_storage, is_expanded, likely, may_overlap
from tfuse.frontend.torch_tracing import by_name

aten = torch.ops.aten


class Updates:
    """AOTAutograd runs a function once before it records it, so the recording knows of an `as_strided` ahead."""

    def __init__(self) -> None:
        self.windows = Windows()
        self.sees_storage = False

    def dispatch(self, usual: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The op updates stand-ins. Each tensor then takes its stand-in's value, in its own layout."""
        updated = _updated(op, args, kwargs or {}) if is_mutable(op) else []
        if updated:
            rehearse_update(op, args, kwargs or {}, updated)
        targets = list(filter(self._needs_a_stand_in, updated))
        if not targets:
            result = usual(mode, op, types, args, kwargs)
            if op in WINDOWING:
                self.windows.add(args[0], result)
            self.sees_storage |= op is aten.as_strided.default
            return result
        before = {x: self._value_for_a_stand_in(x, op) for x in targets}
        with mode:
            stand_ins = {x: FunctionalTensor.to_functional(value) for x, value in before.items()}
        result = usual(mode, op, types, *_exchanged((args, kwargs), stand_ins))
        for x, stand_in in stand_ins.items():
            if (value := stand_in.from_functional()) is not before[x]:
                x.replace_(_in_layout_of(before[x], value, self.sees_storage or _is_part_of_its_storage(x)))
                x.commit_update()
                x.sync()
        return _exchanged(result, {stand_in: x for x, stand_in in stand_ins.items()})

    def _needs_a_stand_in(self, x: FunctionalTensor) -> bool:
        return len(_order(x)) > 1 or self.sees_storage or _is_part_of_its_storage(x) or x in self.windows

    def _value_for_a_stand_in(self, x: FunctionalTensor, op: OpOverload) -> Tensor:
        value = x.from_functional()
        if x not in self.windows:
            return value
        if may_overlap(value) and op.overloadpacket not in (aten.fill_, aten.zero_):
            raise TraceError(f"{op.overloadpacket} updates a tensor whose elements share memory; clone it first")
        return value.clone()


def as_a_slice(usual: Any, base: Tensor, view: Tensor) -> Any:
    """How the view that a custom op updates is recorded."""
    return None if likely(base.storage_offset()) else usual(base, view)


def with_its_gaps(usual: Any, position: int, x: Any, about: Any) -> Any:
    """The copy that tracing updates in an argument's place, where autograd records that."""
    fresh = usual(position, x, about)
    has_gaps = isinstance(x, FunctionalTensor) and fresh is not x and not (is_dense(x) or may_overlap(x))
    return aten.copy(x.detach(), x.detach()).copy_(x) if has_gaps and not fresh._is_view() else fresh


def faked(usual: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Torch 2.11 would keep an expanded operand's overlap. A result from its cache always starts its storage."""
    if op in KEEP_STORAGE and is_expanded(args[0]):
        with mode:
            args = args[0].clone(), *args[1:]
    if op in KEEP_STORAGE and has_spare_storage(args[0]):
        return mode._dispatch_impl(op, types, args, kwargs)
    return with_eagers_strides(mode, op, args, kwargs, usual(mode, op, types, args, kwargs))


def _updated(op: OpOverload, args: Any, kwargs: Any) -> list[FunctionalTensor]:
    """A custom op keeps layouts anyway."""
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return []
    given = by_name(op, args, kwargs)
    written = pytree.tree_leaves([given.get(argument.name) for argument in op._schema.arguments if argument.is_write])
    return [x for x in written if isinstance(x, FunctionalTensor) and x.layout == torch.strided]


def _is_part_of_its_storage(x: FunctionalTensor) -> bool:
    """A view is asked about its base, from which it is taken anew after an update."""
    base = auto_functionalize.get_base(x)
    return has_spare_storage(x if base is None else base)


def _in_layout_of(old: Tensor, new: Tensor, with_storage: bool) -> Tensor:
    if list(map(likely, new.shape)) != list(map(likely, old.shape)):  # resized by `out=`
        return new
    if with_storage:
        kept: Tensor = aten.copy(old, new)
        return kept
    return new if _order(new) == _order(old) else laid_out_like(old, new)


def _order(x: Tensor) -> list[int]:
    moving = (dim for dim in range(x.dim()) if likely(x.shape[dim]) > 1 and likely(x.stride(dim)))
    return sorted(moving, key=lambda dim: likely(x.stride(dim)))


def _exchanged(tree: Any, others: dict[FunctionalTensor, FunctionalTensor]) -> Any:
    return pytree.tree_map_only(FunctionalTensor, lambda x: others.get(x, x), tree)
