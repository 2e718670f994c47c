"""The tables of ATen ops that become primitives, directly or through other ops, and what each is given to do so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tfuse.frontend.torch_private import OpOverload, is_mutable
from tfuse.graph.build import Builder
from tfuse.graph.extents import Shape
from tfuse.graph.node import Node, Origin
from tfuse.graph.pointwise import compute_dtype

Function = TypeVar("Function", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}  # tfuse's own, where torch has none or a slower one
ELEMENTWISE: set[Any] = set()  # ops with no fold or scatter in them, so cheap to compute again


class Unsupported(Exception):
    """This use of an op has no lowering, and is left to PyTorch. The message says why."""


class Expected(NamedTuple):
    shape: Shape
    dtype: torch.dtype


class Context(Builder):
    """A builder that knows what tracing says of the op's results."""

    def __init__(self, device: torch.device, origin: Origin, results: Sequence[Expected], coarse: bool) -> None:
        super().__init__(device, origin)
        self.results = results
        self.shape, self.dtype = results[0]
        self.coarse = coarse  # whether the user's op gives a narrow float, so that fast forms are exact enough


def lowers(*ops: Any, elementwise: bool = True) -> Callable[[Function], Function]:
    """Registers `function(context, *args, **kwargs)`, for overloads or for all the functional ones of a packet.

    Tensors arrive as nodes, and traced numbers as sympy expressions. The function's results are
    broadcast and converted to the traced shapes and dtypes.
    """
    ELEMENTWISE.update(overload for op in ops if elementwise for overload in functional_overloads(op))
    return entering(LOWERINGS, *ops)


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Registers a function of plain PyTorch with the op's signature. It runs on fake tensors, and mutates none."""
    return entering(DECOMPOSITIONS, *ops)


def entering(table: dict[Any, Callable[..., Any]], *ops: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update((overload, function) for op in ops for overload in functional_overloads(op))
        return function

    return register


def wide(x: torch.Tensor) -> torch.Tensor:
    """In a decomposition: the tensor in the dtype that it is computed in."""
    return x.to(compute_dtype(x.dtype))


def functional_overloads(packet: Any) -> list[Any]:
    if isinstance(packet, OpOverload):
        return [packet]
    return [op for op in (getattr(packet, name) for name in packet.overloads()) if not is_mutable(op)]


def wrap_dim(dim: int, node: Node) -> int:
    return dim % max(len(node.shape), 1)
