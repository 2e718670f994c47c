"""Lowers an op through torch's decomposition of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from tfuse.frontend import ops, torch_private
from tfuse.frontend.importing.calls import Traced
from tfuse.frontend.ops.lowering import Unsupported
from tfuse.frontend.torch_private import OpOverload, TorchDispatchMode, map_leaves, pytree
from tfuse.frontend.torch_shapes import SYMBOLIC

aten = torch.ops.aten


class Tape(NamedTuple):
    """What a decomposition did, on the fake tensors that it ran with."""

    given: list[Any]
    ops: list[tuple[Any, Any, Any, Any]]  # each with its arguments, its keywords and its result
    result: Any


def _signature(leaves: list[Any]) -> Hashable | None:
    """All that a decomposition can see of these arguments. None if it may add guards, or read a value."""
    fakes = [leaf.fake if isinstance(leaf, Traced) else leaf for leaf in leaves]
    first = {id(fake): n for n, fake in enumerate(fakes)}
    seen = [
        (first[id(x)], x.dtype, x.device, x.requires_grad, x.storage_offset(), *x.shape, *x.stride())
        if isinstance(x, torch.Tensor)
        else (x,)
        for x in fakes
    ]
    is_open = any(isinstance(part, SYMBOLIC) for own in seen for part in own)
    return None if is_open or any(getattr(x, "constant", None) is not None for x in fakes) else repr(seen)


class Decomposer(TorchDispatchMode):
    """Runs a decomposition on fake tensors, and lowers each op that it dispatches.

    Fake tensors take most of the time, so equal layers replay the ops of the first.
    """

    def __init__(self, fused: Callable[[Any, Any, Any, Any], Any], tapes: dict[Hashable, Tape]) -> None:
        """`fused` lowers an op, given its arguments, its keywords and its fake result."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.fused, self.tapes = fused, tapes
        self.traced: dict[int, Traced] = {}
        self.ops: list[tuple[Any, Any, Any, Any]] = []

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        args = [list(arg) if isinstance(arg, list) else arg for arg in args]  # A graph's lists are immutable.
        leaves, tree = pytree.tree_flatten((args, kwargs))
        operands, signature = [leaf for leaf in leaves if isinstance(leaf, Traced)], _signature(leaves)
        if tape := self.tapes.get(key := (op, str(tree), signature)):
            self.traced = dict(zip(map(id, tape.given), operands, strict=True))
            for step in tape.ops:
                self.lower(*step)
        else:
            args, kwargs = pytree.tree_map_only(Traced, self.remember, (args, kwargs))
            fakes = [operand.fake for operand in operands]
            with torch_private.faking(fakes), self:
                tape = Tape(fakes, self.ops, ops.decompositions()[op](*args, **kwargs))
            if signature:
                self.tapes[key] = tape
        if tape.result is NotImplemented:
            raise Unsupported("its decomposition does not cover these arguments")
        return map_leaves(torch.Tensor, self.lookup, tape.result)

    def remember(self, traced: Traced) -> torch.Tensor:
        self.traced[id(traced.fake)] = traced
        return traced.fake

    def lookup(self, fake: torch.Tensor) -> Traced:
        if id(fake) not in self.traced:
            raise Unsupported("its decomposition makes a constant tensor")
        return self.traced[id(fake)]

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim" or op.__name__.startswith(("sym_", "is_")):
            return op(*args, **kwargs)
        if not ops.is_fusible(op):
            with self:
                result = op.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise Unsupported(f"its decomposition needs {op}")
            return result
        self.ops.append((op, args, kwargs, op(*args, **kwargs)))
        return self.lower(*self.ops[-1])

    def lower(self, op: OpOverload, args: Any, kwargs: Any, fake: Any) -> Any:
        given, named = map_leaves(torch.Tensor, self.lookup, (args, kwargs))
        # Only the user's casts round.
        is_cast = op is aten._to_copy.default
        made = self.fused(torch.ops.prims.convert_element_type.default if is_cast else op, given, named, fake)
        return map_leaves(Traced, self.remember, made)
