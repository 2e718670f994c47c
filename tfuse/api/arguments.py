"""The arguments of one call of a fused function, flattened, with the tensors of the modules among them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from tfuse.api.effects import check_containers
from tfuse.errors import ArgumentError
from tfuse.frontend import torch_private
from tfuse.frontend.torch_private import pytree
from tfuse.runtime.overlap import overlapping


class Snapshot:
    """What some modules hold and which mode they are in, to tell quickly that neither has changed."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.modules = tuple(modules)
        self.training = tuple([module.training for module in self.modules])
        self._tables = [table.values() for module in self.modules for table in torch_private.tables_of(module)]
        self._held = list(itertools.chain(*self._tables))  # so that their ids stay theirs
        self._ids = list(map(id, self._held))

    def is_current(self) -> bool:
        same_modes = tuple([module.training for module in self.modules]) == self.training
        return same_modes and list(map(id, itertools.chain(*self._tables))) == self._ids


class Call:
    """The parameters and buffers of modules follow the tensors."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.leaves, self.tree = pytree.tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.numbers = [leaf for leaf in self.leaves if is_number(leaf)]
        self.argument_count = len(self.tensors)
        owners = (fn, getattr(fn, "__self__", None), *self.leaves)
        self.modules = list(dict.fromkeys(owner for owner in owners if isinstance(owner, nn.Module)))
        self.state = [dict([*module.named_parameters(), *module.named_buffers()]) for module in self.modules]
        self.tensors += [tensor for state in self.state for tensor in state.values()]
        self.snapshot = Snapshot(inner for module in self.modules for inner in module.modules())
        constants = tuple(map(_constant, self.leaves))
        self.structure = self.tree, constants, self.snapshot.modules, self.snapshot.training, *map(tuple, self.state)

    def validate(self) -> None:
        for label, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                if leaf.layout != torch.strided or leaf.is_nested or leaf.is_neg():
                    raise ArgumentError(
                        f"{self.leaf_labels[label]} is sparse, nested or lazily negated, but tfuse.fuse takes plain "
                        "dense tensors only; torch.compile leaves the others to PyTorch"
                    )
                continue
            try:
                hash(_constant(leaf))
            except TypeError:
                raise ArgumentError(
                    f"{self.leaf_labels[label]} is a {type(leaf).__name__}, but an argument must be a tensor, "
                    "hashable, or a list, tuple or dict of such"
                ) from None

    def on(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Any:
        """Call the function with others in the place of ours. Modules keep their own tensors if none are given."""
        given, rest, values = iter(tensors), iter(tensors[self.argument_count :]), iter(numbers)
        leaves = [
            next(given) if isinstance(x, torch.Tensor) else next(values) if is_number(x) else x for x in self.leaves
        ]
        args, kwargs = self.tree.unflatten(leaves)
        with torch_private.reparametrized(
            [(m, dict(zip(names, rest, strict=False))) for m, names in zip(self.modules, self.state, strict=True)]
        ):
            result = self.fn(*args, **kwargs)
        check_containers(leaves, (args, kwargs), result)
        return result

    @cached_property
    def named(self) -> dict[str, Any]:
        """The arguments, by what the user calls them."""
        names = positional_names(self.fn)
        return {names[n] if n < len(names) else f"args[{n}]": arg for n, arg in enumerate(self.args)} | self.kwargs

    @cached_property
    def leaf_labels(self) -> list[str]:
        flattened = ((name, pytree.tree_flatten_with_path(value)[0]) for name, value in self.named.items())
        return [name + pytree.keystr(path) for name, leaves in flattened for path, _ in leaves]

    @cached_property
    def labels(self) -> list[str]:
        """Of each tensor."""
        pairs = zip(self.leaf_labels, self.leaves, strict=True)
        return [*(label for label, leaf in pairs if isinstance(leaf, torch.Tensor)), *itertools.chain(*self.state)]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _constant(leaf: Any) -> Any:
    """What a trace is looked up by. The repr tells True from 1, and numpy's 0.0 from its -0.0."""
    if isinstance(leaf, torch.Tensor):
        return torch.Tensor
    return type(leaf) if is_number(leaf) else repr(leaf) if isinstance(leaf, int | float) else (leaf,)


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values()
    except ValueError:  # Most built-in functions have none.
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def check_no_overlap(tensors: Sequence[torch.Tensor], mutated: Sequence[int], labels: Sequence[str]) -> None:
    """A trace takes its arguments for separate memory, which only matters once one of them is written."""
    if pair := overlapping(tensors, mutated):
        a, b = (labels[n] if n < len(labels) else "a tensor that the function captures" for n in pair)
        raise ArgumentError(f"{a} and {b} overlap in memory, and one is updated in place; clone the other")
