"""The arguments of one call of a fused function, flattened, with the tensors of the modules among them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from tfuse.errors import ArgumentError
from tfuse.frontend import torch_private
from tfuse.frontend.capture import torch_capture
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import pytree


def options_among(keywords: Mapping[str, Any]) -> Options:
    """For `explain` and `check`, whose keywords a user may take for those of the function."""
    return Options.parse(keywords, advice=". If it is the function's own, give functools.partial(fn, {}=...)")


class Invocation:
    """Among `tensors`, the parameters and buffers of modules follow the arguments."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.scope: dict[str, Any] = {"fn": fn, "args": args, "kwargs": kwargs}
        found, self._tree = pytree.tree_flatten_with_path((args, kwargs))
        self._paths: dict[str, Any] = {torch_capture.place(path): path for path, _ in found}
        self.leaves = dict(zip(self._paths, (leaf for _, leaf in found), strict=True))  # by their places
        self.arguments = [leaf for leaf in self.leaves.values() if isinstance(leaf, Tensor)]
        self.numbers = {place: leaf for place, leaf in self.leaves.items() if is_number(leaf)}
        owners = (fn, getattr(fn, "__self__", None), *self.leaves.values())
        self.modules = list(dict.fromkeys(owner for owner in owners if isinstance(owner, nn.Module)))
        self.state = [dict(itertools.chain(own.named_parameters(), own.named_buffers())) for own in self.modules]
        self.tensors = [*self.arguments, *(tensor for own in self.state for tensor in own.values())]

    def validate(self) -> None:
        for position, tensor in enumerate(self.arguments):
            is_odd = tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj()
            if is_odd or torch_private.is_subclass(tensor):
                what = "sparse, nested, or lazily negated or conjugated" if is_odd else f"a {type(tensor).__name__}"
                raise ArgumentError(
                    f"{self.labels[position]} is {what}, but tfuse.fuse takes plain dense tensors only; "
                    "use torch.compile"
                )

    def on(self, tensors: Iterable[Tensor]) -> Invocation:
        """The same call, with these in the place of the tensors among its arguments."""
        given = iter(tensors)
        return Invocation(
            self.fn, *self._tree.unflatten([next(given) if isinstance(x, Tensor) else x for x in self.leaves.values()])
        )

    def apart(self) -> Invocation:
        """The same call, where no argument is, or shares memory with, an earlier one. Their values are lost."""
        storages = [x.untyped_storage() for x in self.arguments]
        if len(set(storages)) == len(storages):
            return self
        first = {storage: n for n, storage in reversed(list(enumerate(storages)))}
        return self.on(x if first[storages[n]] == n else _blank(x) for n, x in enumerate(self.arguments))

    @cached_property
    def named(self) -> dict[str, Any]:
        """The arguments, by what the user calls them."""
        names = positional_names(self.fn)
        return {names[n] if n < len(names) else f"args[{n}]": arg for n, arg in enumerate(self.args)} | self.kwargs

    def label(self, place: str) -> str:
        kind, key, *rest = self._paths[place]
        return str((key.key if kind.idx else list(self.named)[key.idx]) + pytree.keystr(tuple(rest)))

    @cached_property
    def labels(self) -> list[str]:
        """Of each tensor."""
        places = (place for place, leaf in self.leaves.items() if isinstance(leaf, Tensor))
        return [*map(self.label, places), *itertools.chain(*self.state)]


class Sketch:
    """A call without the memory of its arguments."""

    def __init__(self, call: Invocation) -> None:
        self._kinds = [(x.device, x.requires_grad, isinstance(x, nn.Parameter)) for x in call.arguments]
        self._call = call.on(_laid_out_like(x, torch.device("meta")) for x in call.arguments)

    def blank(self) -> Invocation:
        """The call again, with any values."""
        tensors = []
        for like, (device, learns, is_parameter) in zip(self._call.arguments, self._kinds, strict=True):
            tensor = _laid_out_like(like, device)
            tensors.append(nn.Parameter(tensor, learns) if is_parameter else tensor.requires_grad_(learns))
        return self._call.on(tensors)


def _laid_out_like(like: Tensor, device: torch.device) -> Tensor:
    memory = torch.empty(0, dtype=like.dtype, device=device)
    return memory.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _blank(like: Tensor) -> Tensor:
    blank = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    return blank.requires_grad_(like.requires_grad)


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values()
    except ValueError:  # Most built-in functions have none.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
