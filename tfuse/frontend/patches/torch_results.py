"""Adapts what AOTAutograd does after each call: it takes anew the results that are views, and updates arguments."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._C._functionalization import get_view_meta_sequence
from torch._functorch._aot_autograd.functional_utils import ViewMetaSequence
from torch._functorch._aot_autograd.schemas import OutputType, ViewAndMutationMeta
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from tfuse.errors import TraceError
from tfuse.frontend.autograd.torch_wiring import GRADIENT_OF
from tfuse.frontend.torch_private import nodes_in, pytree


def traced_call(usual: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    call = usual(module, *args, **kwargs)
    has_hooks = any("register_hook" in str(node.target) for node in nodes_in(module))
    keep = partial(_keeping_custom_backward, has_hooks)

    @wraps(call)
    def traced(*args: Any, **kwargs: Any) -> Any:
        before = [getattr(x, "grad_fn", None) for x in args]
        results = pytree.tree_map_only(FunctionalTensor, keep, call(*args, **kwargs))
        updated = [(~n, x) for n, x in enumerate(args) if getattr(x, "grad_fn", None) is not before[n]]
        for position, result in (*enumerate(results), *updated):
            if isinstance(result, FunctionalTensor) and result.grad_fn is not None:
                result.register_hook(partial(_mark_gradient, position))
        return results

    return traced


def _mark_gradient(position: int, gradient: Any) -> None:
    if isinstance(gradient, FunctionalTensor) and (mode := get_proxy_mode()):
        node = get_proxy_slot(gradient.from_functional(), mode.tracer).proxy.node
        node.meta.setdefault(GRADIENT_OF, []).append(position)


def _keeping_custom_backward(has_hooks: bool, result: Tensor) -> Any:
    """A view that is taken anew from its base would skip a hook or an `autograd.Function`, so it is hidden."""
    base = result._base
    if base is None or not result.requires_grad:
        return result
    node: Any = result.grad_fn
    while node is not base.grad_fn and getattr(node, "next_functions", None) and not _is_custom(node):
        node = node.next_functions[0][0]
    is_skipped = has_hooks or (_is_custom(node) and (node is not base.grad_fn or _is_an_alias(base)))
    return torch.ops.aten._unsafe_view(result, result.shape) if is_skipped else result


def _is_custom(node: Any) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction) or type(node).__name__ == "CppFunction"


def _is_an_alias(base: Tensor) -> bool:
    """Autograd's base may not own its memory, as after `detach`."""
    return isinstance(base, FunctionalTensor) and bool(get_view_meta_sequence(base.elem))


class Views(ViewMetaSequence):
    """They start at the tensor that owns the memory. AOTAutograd replays them on autograd's base, or on a twin."""

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        base = result._base
        self.start_at_the_base = base is not None and not _is_an_alias(base)
        self.detach = not self.start_at_the_base and any("detach" in type(step).__name__ for step in self.sequence)


def described(usual: Any, *, view_meta_sequence: Views | None, **fields: Any) -> Any:
    """With no views to replay, the result is taken by its strides."""
    views, is_of_an_input = view_meta_sequence, fields["output_type"] is OutputType.alias_of_input
    if views and is_of_an_input and views.detach and fields["requires_grad"]:
        # It would have the argument's gradient, or none.
        raise TraceError("a result is a detached argument that has gained a gradient; return a clone of it")
    is_sound = views and (is_of_an_input or views.start_at_the_base)
    return usual(view_meta_sequence=views if is_sound else None, **fields)


def functionalized(usual: Any, *args: Any, meta: ViewAndMutationMeta, **kwargs: Any) -> Any:
    viewed = (info.base_idx for info in meta.output_info if info.output_type is OutputType.alias_of_input)
    if any(meta.input_info[n].mutates_data and meta.input_info[n].mutates_metadata for n in viewed if n is not None):
        raise TraceError("a result is a view of an argument that is both updated and reshaped in place; clone it")
    if meta.mutated_inp_runtime_indices:
        meta = copy.copy(meta)
        meta.output_info = [
            replace(info, output_type=OutputType.alias_of_input) if info.output_type is OutputType.is_input else info
            for info in meta.output_info
        ]
    return usual(*args, meta=meta, **kwargs)


def at_offset(value: Tensor, offset: int) -> Tensor:
    """An argument's new value. AOTAutograd moves the argument to this one's place in a storage, and then copies it."""
    if not offset or value.storage_offset():
        return value
    storage = value.new_empty(offset + value.untyped_storage().nbytes() // value.element_size())
    return storage.as_strided(value.shape, value.stride(), offset).copy_(value)
