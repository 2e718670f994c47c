"""A graph that updates its inputs holds only while they share memory as they did when it was traced."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from tfuse.frontend.torch_private import forward_of
from tfuse.frontend.torch_shapes import has_spare_storage, hint_of, is_expanded
from tfuse.runtime.overlap import overlapping

log = logging.getLogger(__name__)
SHARED = "it updates an argument that shares memory with something else"
MAX_REMEMBERED = 64  # sets of addresses


def shared_storages(inputs: Sequence[Any]) -> tuple[Hashable, ...]:
    """For each storage that several inputs lie in: its size, which inputs those are, and where each starts."""
    users: dict[torch.UntypedStorage, list[Hashable]] = {}
    for position, value in enumerate(inputs):
        if _is_plain(value):
            users.setdefault(value.untyped_storage(), []).append((position, hint_of(value.storage_offset())))
    return tuple((hint_of(storage.nbytes()), *own) for storage, own in users.items() if len(own) > 1)


def shares_memory(inputs: Sequence[Any]) -> bool:
    return bool(shared_storages(inputs)) or any(map(is_expanded, filter(_is_plain, inputs)))


def while_shared_alike(
    compiled: Callable[..., Any], module: fx.GraphModule, examples: Sequence[Any], written: Collection[int] | None
) -> Callable[..., Any]:
    """Any other call runs the graph in eager. `written` is None if tracing merged the inputs that overlapped."""
    tensors = [n for n, value in enumerate(examples) if _is_plain(value)]
    sizes = [n for n, value in enumerate(examples) if isinstance(value, torch.SymInt)]
    updated = set(range(len(tensors))) if written is None else {n for n, at in enumerate(tensors) if at in written}
    traced = shared_storages(examples) if written is None else None
    sees_storage = any("as_strided" in str(node.target) for node in module.graph.nodes)
    known: set[Hashable] = set()
    otherwise = in_eager(module)

    def fits(args: Sequence[Any], own: Sequence[Tensor]) -> bool:
        if traced is not None:
            return shared_storages(args) == traced
        # Only an input's own elements are written back.
        return not (overlapping(own, updated) or (sees_storage and any(has_spare_storage(own[n]) for n in updated)))

    def run(*args: Any) -> Any:
        own = [args[n] for n in tensors]
        places = (*map(Tensor.data_ptr, own), *[args[n] for n in sizes])
        if places not in known:
            if not fits(args, own):
                return otherwise(*args)
            if len(known) >= MAX_REMEMBERED:
                known.clear()
            if traced is None and not sees_storage:  # Otherwise the storages matter too.
                known.add(places)
        return compiled(*args)

    return run


def in_eager(module: fx.GraphModule, reason: str = SHARED) -> Callable[..., Any]:
    @cache
    def warn() -> None:
        log.warning("a graph runs in eager, because %s", reason)

    def run(*args: Any) -> Any:
        warn()
        return forward(*args)

    forward = forward_of(module)
    return run


def _is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not hasattr(value, "__tensor_flatten__")
