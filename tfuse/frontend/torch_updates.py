"""Adapts functionalization, which gives an updated tensor the strides of the op's pure form.

The views that eager allows of the tensor may then fail, and so may the step back from an updated view to its base.
`as_strided` would read other elements.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from tfuse.frontend.ops.eager_strides import laid_out_like
from tfuse.frontend.torch_private import OpOverload, is_mutable, pytree
from tfuse.frontend.torch_shapes import has_spare_storage, likely

_usual = FunctionalTensorMode.__torch_dispatch__


def keeping_layouts() -> AbstractContextManager[Any]:
    return mock.patch.object(FunctionalTensorMode, "__torch_dispatch__", _dispatch)


def _dispatch(mode: FunctionalTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """The op updates stand-ins. Each tensor then takes its stand-in's value, in its own layout."""
    targets = _updated(op, args, kwargs or {}) if is_mutable(op) else []
    if not targets:
        return _usual(mode, op, types, args, kwargs)
    before = {x: x.from_functional() for x in targets}
    with mode:
        stand_ins = {x: FunctionalTensor.to_functional(value) for x, value in before.items()}
    result = _usual(mode, op, types, *_exchanged((args, kwargs), stand_ins))
    for x, stand_in in stand_ins.items():
        if (value := stand_in.from_functional()) is not before[x]:
            x.replace_(_in_layout_of(before[x], value, _is_part_of_its_storage(x)))
            x.commit_update()
            x.sync()
    return _exchanged(result, {stand_in: x for x, stand_in in stand_ins.items()})


def _updated(op: OpOverload, args: Any, kwargs: Any) -> list[FunctionalTensor]:
    """Those that have a layout to lose. A custom op keeps layouts anyway."""
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return []
    schema = op._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs
    written = pytree.tree_leaves([given.get(argument.name) for argument in schema if argument.is_write])
    strided = (x for x in written if isinstance(x, FunctionalTensor) and x.layout == torch.strided)
    return [x for x in strided if len(_order(x)) > 1 or _is_part_of_its_storage(x)]


def _is_part_of_its_storage(x: FunctionalTensor) -> bool:
    """A view is asked about its base, from which it is taken anew after an update."""
    base = get_base(x)
    return has_spare_storage(x if base is None else base)


def _in_layout_of(old: Tensor, new: Tensor, with_storage: bool) -> Tensor:
    if list(map(likely, new.shape)) != list(map(likely, old.shape)):  # resized by `out=`
        return new
    if with_storage:
        kept: Tensor = torch.ops.aten.copy(old, new)
        return kept
    return new if _order(new) == _order(old) else laid_out_like(old, new)


def _order(x: Tensor) -> list[int]:
    moving = (dim for dim in range(x.dim()) if likely(x.shape[dim]) > 1 and likely(x.stride(dim)))
    return sorted(moving, key=lambda dim: likely(x.stride(dim)))


def _exchanged(tree: Any, others: dict[FunctionalTensor, FunctionalTensor]) -> Any:
    return pytree.tree_map_only(FunctionalTensor, lambda x: others.get(x, x), tree)
