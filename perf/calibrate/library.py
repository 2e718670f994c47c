"""The library's matrix products in a plan, as plain data that can be timed on a GPU and priced anywhere."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tfuse
from tfuse.graph.extents import hint
from tfuse.graph.node import Call, Node, Operand
from tfuse.graph.variants import Variant
from tfuse.sched.library_cost import Matmul, matmul_of

from ..measure.gpu import Instruments

SAMPLES = 9


class Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def tensor(self, device: str) -> Tensor:
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return torch.randn(span, device=device).to(self.dtype).as_strided(self.shape, self.strides)


class Product(NamedTuple):
    op: str  # such as "mm.default"
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        name, overload = self.op.split(".")
        return getattr(getattr(torch.ops.aten, name), overload)(*args, **dict(self.kwargs))

    def arguments(self, device: str) -> list[Any]:
        return [arg.tensor(device) if isinstance(arg, Strided) else arg for arg in self.args]

    def microseconds(self, instruments: Instruments) -> float:
        args = self.arguments(instruments.device)
        return statistics.median(instruments.gpu_us(lambda: self(*args), SAMPLES))

    def matmul(self) -> Matmul | None:
        """None if tfuse would now pad it or cut it up."""
        (plan,) = tfuse.explain(lambda *args: self(*args), *self.arguments("meta"), products="library").plans
        working = [segment for segment in plan.segments if segment.kind != "no_op"]
        calls = [step.call for step in plan._program.steps if step.call and step.call.product]
        return matmul_of(calls[0], Variant({})) if [segment.kind for segment in working] == ["library"] else None


def products(plan: tfuse.Plan) -> Iterator[Product]:
    for node in (step.call for step in plan._program.steps if step.call and step.call.product):
        call = node.attr_as(Call)
        args = tuple(_strided(node, arg) if isinstance(arg, Operand) else arg for arg in call.args)
        yield Product(call.target.__name__, args, call.kwargs)


def _strided(call: Node, operand: Operand) -> Strided:
    base = call.args[operand.position]
    shape, strides = operand.view[:2] if operand.view else (base.shape, base.layout)
    return Strided(tuple(map(hint, shape)), tuple(map(hint, strides)), base.dtype)
