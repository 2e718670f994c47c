"""The ops that are taken apart before the graph is split into forward and backward.

They are those whose insides decide what is worth saving: a norm's statistics, a softmax's sum, a
dropout's seed, a pooled maximum's position. Every other op stays whole until it is imported,
and so keeps eager's strides.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tfuse.frontend import ops, torch_private
from tfuse.frontend.autograd import patch_convolution
from tfuse.frontend.importing import rehearsal
from tfuse.frontend.ops import eager_strides, foreach, norms, pooling, random
from tfuse.frontend.ops.lowering import DECOMPOSITIONS, entering, wide
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import pytree
from tfuse.graph.pointwise import DTYPES, NARROW_FLOATS

aten = torch.ops.aten
# `empty_like` is among them because it needs only a shape, and must not keep its operand alive.
_TABLE = torch_private.decompositions_of(aten.empty_like.default)
_TABLE |= foreach.TABLE | norms.TABLE | random.TABLE
_BATCH_NORMS = torch_private.decompositions_of(
    aten.native_batch_norm,
    aten.cudnn_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._batch_norm_with_update_functional,
    aten._batch_norm_no_update,
)
_state = threading.local()


def early_decompositions(options: Options, has_backward: bool) -> dict[Any, Callable[..., Any]]:
    """Tracing takes several times as long for each piece as the importer does, which replays them for equal layers."""

    def guarded(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(decomposition)
        def run(*args: Any, **kwargs: Any) -> Any:
            like = next((leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)), None)
            device = kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
            dtype = kwargs.get("dtype") or (torch.float32 if like is None else like.dtype)
            if not options.fuses_on(device) or dtype not in DTYPES or kwargs.get("generator") is not None:
                return NotImplemented
            if not ops.is_library(op) and rehearsal.is_refused(op, args, kwargs):
                return NotImplemented
            outer, _state.inside = getattr(_state, "inside", False), True
            try:
                return decomposition(*args, **kwargs)
            except torch_private.DATA_DEPENDENT:  # It branches on a size that only data gives.
                return NotImplemented
            finally:
                _state.inside = outer

        return run

    left = {op for op in _TABLE if options.eager_random and torch.Tag.nondeterministic_seeded in op.tags}
    left |= set() if has_backward or options.eager_rounding else set(norms.TABLE)
    table = {op: guarded(op, function) for op, function in _TABLE.items() if op not in left}
    # Under `eager_rounding` a decomposition's own casts round, as the user's do.
    return table if options.eager_rounding else {**table, aten._to_copy.default: _own_cast}


def is_kept_whole(options: Options, x: Tensor) -> bool:
    """Whether an interpolation of it stays one op until its backward is derived."""
    return x.dtype in DTYPES and x.is_floating_point() and (x.is_cpu or options.fuses_on(x.device))


def _own_cast(x: Tensor, dtype: torch.dtype | None = None, **others: Any) -> Any:
    """Keep `_to_copy` for the casts that the user wrote, which round. A decomposition's own need not."""
    if getattr(_state, "inside", False) and dtype is not None and not others:
        return torch.ops.prims.convert_element_type(x, dtype)
    return NotImplemented


_decomposes = functools.partial(entering, _TABLE)


def _around(wrapper: Callable[..., Any], op: Any) -> None:
    """`wrapper(op, *args)` stands for the op, which is left whole where the wrapper calls it."""

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        if getattr(_state, "wrapped", None) is op:
            return NotImplemented
        outer, _state.wrapped = getattr(_state, "wrapped", None), op
        try:
            return wrapper(op, *args, **kwargs)
        finally:
            _state.wrapped = outer

    _TABLE[op] = decomposition


for _op, _wrapper in eager_strides.WRAPPERS.items():
    _around(_wrapper, _op)
_around(patch_convolution.convolution, aten.convolution.default)
_around(patch_convolution.convolution_backward, aten.convolution_backward.default)


def _copy_of(view: Any) -> Callable[..., Any]:
    """A view that the importer sees on its own can be taken on the host, where it has no lowering."""

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        copy = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)
        return pytree.tree_map(copy, view(*args, **kwargs))

    return decomposition


for _name in ("as_strided", "unfold", "narrow", "permute", "view"):
    _TABLE[getattr(aten, f"{_name}_copy").default] = _copy_of(getattr(aten, _name).default)
_TABLE[aten.unbind_copy.int] = _copy_of(aten.unbind.int)


def _in_eagers_layout(batch_norm: Callable[..., Any]) -> Callable[..., Any]:
    def decomposition(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result, *rest = batch_norm(x, *args, **kwargs)
        return result.contiguous(memory_format=torch_private.suggest_memory_format(x)) if x.is_cpu else result, *rest

    return decomposition


_TABLE |= {op: _in_eagers_layout(function) for op, function in _BATCH_NORMS.items()}


def _with_a_wide_result(op: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """Backward can then be given the float32 result. A rounded one may put it on the other side of a hinge."""
    if dtype is not None or x.dtype not in NARROW_FLOATS:
        return NotImplemented
    return op(x, *args, dtype=torch.float32, **kwargs).to(x.dtype)


WIDE_SUMS = (aten.linalg_vector_norm.default, aten.sum.dim_IntList, aten.mean.dim)
for _op in WIDE_SUMS:
    _around(_with_a_wide_result, _op)


@_decomposes(aten.norm.ScalarOpt_dim)
def _norm(x: Tensor, p: float | None, dim: Sequence[int], keepdim: bool = False) -> Any:
    narrow = x.dtype in NARROW_FLOATS
    return aten.linalg_vector_norm(x, 2 if p is None else p, dim or None, keepdim) if narrow else NotImplemented


# Pooling and padding


def _from_the_shape(op: Any, gradient: Tensor, x: Tensor, *args: Any) -> Any:
    """These backward ops take forward's input only for its shape and strides, so it need not be saved."""
    result = op(gradient, torch.empty_like(x), *args)
    follows_its_input = x.is_cpu and re.search("pad[23]d", op.name())  # Tracing says what CUDA does.
    return result.contiguous(memory_format=torch_private.suggest_memory_format(x)) if follows_its_input else result


for _rank in (2, 3):
    _TABLE[getattr(aten, f"max_pool{_rank}d_with_indices").default] = functools.partial(
        pooling.max_pool_with_indices, _rank
    )
for _op in DECOMPOSITIONS:
    if re.fullmatch(r"aten::\w*(pool|pad)\w*_backward", _op.name()):
        _around(_from_the_shape, _op)


# Losses and norms


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def _nll_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """Only the shape of `x` is used, so the log-probabilities are not saved, and the one-hot is never stored."""
    dim = min(x.dim() - 1, 1)
    counted = target != ignored
    scale = -wide(gradient) / total if reduction == 1 else -wide(gradient)
    if weight is not None:
        scale = scale * weight[torch.where(counted, target, 0).reshape(-1)].reshape(target.shape)
    scale = torch.where(counted, scale, 0.0)
    classes = torch.arange(x.shape[dim], device=x.device).view(-1, *[1] * (x.dim() - dim - 1))
    if x.dim() > 1:
        target, scale = target.unsqueeze(dim), scale.unsqueeze(dim)
    return torch.where(classes == target.long(), scale, 0.0).to(x.dtype).contiguous()


@_decomposes(aten.native_group_norm.default)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, n: int, c: int, spatial: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Moments for each channel first: that fold is regular in either memory layout, whatever a group's size."""
    widened = wide(x)
    by_channel = (
        torch.var_mean(widened, list(range(2, x.dim())), correction=0) if x.dim() > 2 else (widened * 0, widened)
    )
    variances, means = (moment.reshape(n, groups, c // groups) for moment in by_channel)
    spread, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
    rstd = torch.rsqrt(variances.mean(2, keepdim=True) + spread + eps)

    def per_channel(value: Tensor) -> Tensor:
        return value.expand(n, groups, c // groups).reshape(n, c, *[1] * (x.dim() - 2))

    scale = rstd if weight is None else rstd * weight.reshape(groups, c // groups)
    result = (widened - per_channel(mean)) * per_channel(scale)
    if bias is not None:
        result = result + bias.reshape(c, *[1] * (x.dim() - 2))
    kept = x.dtype if weight is None else weight.dtype
    # Newer releases of torch pass any layout on, and leave it to the op to choose the result's.
    result = result.contiguous(memory_format=torch_private.suggest_memory_format(x))
    return result.to(x.dtype), mean.squeeze(2).to(kept), rstd.squeeze(2).to(kept)
