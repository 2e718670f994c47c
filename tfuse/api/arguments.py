"""The arguments of one call of a fused function, flattened, with the tensors of the modules among them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from numbers import Number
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
        self.snapshot = Snapshot(dict.fromkeys(inner for module in self.modules for inner in module.modules()))
        self.state: list[dict[str, torch.Tensor]] = [{} for _ in self.modules]  # each tensor once, by its first path
        positions: dict[int, int] = {}
        for module, state in zip(self.modules, self.state, strict=True):
            for path, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
                if positions.setdefault(id(tensor), len(self.tensors)) == len(self.tensors):
                    self.tensors.append(tensor)
                    state[path] = tensor
        tables = (table for module in self.snapshot.modules for table in torch_private.tables_of(module))
        self._slots = [(table, name, positions.get(id(x), x)) for table in tables for name, x in table.items()]
        constants, held = tuple(map(_constant, self.leaves)), tuple(slot[1:] for slot in self._slots)
        self.structure = self.tree, constants, self.snapshot.modules, self.snapshot.training, held

    def validate(self) -> None:
        for position, tensor in enumerate(self.tensors):
            check_plain(tensor, lambda: self.labels[position])  # noqa: B023
        for label, leaf in enumerate(self.leaves):
            try:
                hash(_constant(leaf))
            except TypeError:
                raise ArgumentError(
                    f"{self.leaf_labels[label]} is a {type(leaf).__name__}, but an argument must be a tensor, "
                    "hashable, or a list, tuple or dict of such"
                ) from None

    def on(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Any:
        """Call the function with others in the place of ours."""
        given, values = iter(tensors), iter(numbers)
        leaves = [
            next(given) if isinstance(x, torch.Tensor) else next(values) if is_number(x) else x for x in self.leaves
        ]
        (args, kwargs), (before, named) = (self.tree.unflatten(leaves) for _ in range(2))
        with self.holding(tensors):
            result = self.fn(*args, **kwargs)
        check_containers([*before, *named.values()], [*args, *kwargs.values()], result)
        return result

    @contextmanager
    def holding(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """The modules have these in the place of their tensors, if so many are given, and then their own again."""
        slots = [(table, name, n) for table, name, n in self._slots if type(n) is int and n < len(tensors)]
        try:
            for table, name, n in slots:
                table[name] = tensors[n]
            yield
        finally:
            for table, name, n in slots:
                table[name] = self.tensors[n]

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


def is_odd(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj()


def check_plain(tensor: torch.Tensor, label: Callable[[], str]) -> None:
    if is_odd(tensor) or torch_private.is_subclass(tensor):
        odd = "sparse, nested, or lazily negated or conjugated" if is_odd(tensor) else f"a {type(tensor).__name__}"
        raise ArgumentError(f"{label()} is {odd}, but tfuse.fuse takes plain dense tensors only; use torch.compile")


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _constant(leaf: Any) -> Any:
    """What a trace is looked up by. The type tells True from 1, and the repr numpy's 0.0 from its -0.0."""
    if isinstance(leaf, torch.Tensor):
        return torch.Tensor
    return type(leaf) if is_number(leaf) else (type(leaf), repr(leaf) if isinstance(leaf, Number) else leaf)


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
