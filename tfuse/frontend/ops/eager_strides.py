"""The ops to which tracing gives other strides than eager does, each with a wrapper that gives eager's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend.torch_private import suggest_memory_format
from tfuse.frontend.torch_shapes import KEEP_STORAGE, is_expanded

aten = torch.ops.aten


def laid_out_like(like: Tensor, value: Tensor, **kwargs: Any) -> Tensor:
    result: Tensor = aten.copy(torch.empty_like(like, **{"dtype": value.dtype, **kwargs}), value)
    return result


def _without_overlap(op: Any, base: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager gives these ops fresh memory when their base is expanded."""
    return op(base.clone(), *args, **kwargs) if is_expanded(base) else NotImplemented


def _like_the_first(op: Any, x: Tensor, *args: Any) -> Any:
    return laid_out_like(x, op(x, *args))


def _in_its_memory_format(op: Any, x: Tensor, *args: Any) -> Any:
    return op(x, *args).contiguous(memory_format=suggest_memory_format(x))


def _gradient_in_the_inputs_format(op: Any, gradient: Tensor, x: Tensor, *args: Any) -> Any:
    first, *rest = op(gradient, x, *args)
    return first if first is None else first.contiguous(memory_format=suggest_memory_format(x)), *rest


def _contiguous(op: Any, *args: Any, **kwargs: Any) -> Any:
    first, *rest = op(*args, **kwargs)
    return first.contiguous(), *rest


def _as_a_cat(op: Any, x: Tensor, shifts: Any, dims: Any = ()) -> Any:
    """Eager rolls by joining two pieces, which may make the result channels-last."""
    if x.dim() not in (4, 5) or not dims or not x.numel() or x.is_contiguous():
        return NotImplemented
    like = x
    for shift, dim in zip(shifts, dims, strict=True):
        start = -shift % x.shape[dim]
        like = torch.cat([like.narrow(dim, start, x.shape[dim] - start), like.narrow(dim, 0, start)], dim)
    return laid_out_like(like, op(x, shifts, dims))


def _on_the_cpu(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, x, *args: wrapper(op, x, *args) if x.is_cpu else NotImplemented


def _each(wrapper: Callable[..., Any], *packets: Any) -> dict[Any, Callable[..., Any]]:
    return {getattr(packet, "default", packet): wrapper for packet in packets}


_PADS = (aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d)
WRAPPERS = {
    **_each(_without_overlap, *KEEP_STORAGE),
    **_each(_like_the_first, aten.zero),
    **_each(_in_its_memory_format, aten.max_unpool2d, aten.channel_shuffle),
    **_each(_on_the_cpu(_in_its_memory_format), *_PADS),
    **_each(_on_the_cpu(_as_a_cat), aten.roll),
    **_each(_gradient_in_the_inputs_format, aten.native_batch_norm_backward),
    **_each(_contiguous, aten.nll_loss2d_forward),
    **_each(lambda op, *args: op(*args).contiguous(), aten.glu_backward, aten.grid_sampler_2d),
    **_each(_on_the_cpu(_contiguous), aten.log_sigmoid_forward),
}
