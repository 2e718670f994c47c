"""Decides whether a backend's result is right: against float64, it may err twice as much as eager does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..workload import Function, Step, Workload, tensors

# What a result may err by besides, in units in the last place. A long float32 sum depends on its order.
NARROW_ULPS, WIDE_ULPS = 0.5, 64
# Two right runs of a model with dropout draw different masks, so its loss and gradient norms only roughly agree.
MODEL_SLACK = 0.05

Observed = dict[str, Tensor]


@dataclass(frozen=True)
class Verdict:
    error: float  # the largest over the tensors, and infinite where shapes, dtypes or NaNs differ
    eager_error: float
    complaint: str  # empty if the result is right


def observe(workload: Workload, args: Sequence[Any], outputs: list[Tensor], gradients: list[Tensor]) -> Observed:
    """All that a call leaves behind, by name. That includes its arguments, which it may have updated."""
    named = {f"output {n}": output for n, output in enumerate(outputs)}
    if workload.model and gradients:
        # One by one, gradients that are zero in theory, as of a key's bias, would be all rounding error.
        named["the gradients"] = torch.cat([gradient.flatten() for gradient in gradients])
        named["the gradients' norms"] = torch.stack([gradient.double().norm() for gradient in gradients])
    elif not workload.model:
        named |= {f"gradient {n}": gradient for n, gradient in enumerate(gradients)}
        named |= {f"argument {n}": argument for n, argument in enumerate(tensors(args))}
    return {name: tensor.detach() for name, tensor in named.items()}


def distance(actual: Tensor, exact: Tensor) -> float:
    """The relative L2 distance of floats, and the share of other elements that differ."""
    if not actual.is_floating_point():
        return (actual != exact).sum().item() / max(actual.numel(), 1)
    exact = exact.double()
    gap = actual.double() - exact
    scale = exact.norm()
    if not scale.isfinite():
        agree = (actual.double() == exact) | (actual.double().isnan() & exact.isnan())
        gap, scale = gap.masked_fill_(agree, 0), exact.nan_to_num(0, 0, 0).norm()
    ratio: float = (gap.norm() / scale.clamp(min=1e-300)).item()
    return ratio if math.isfinite(ratio) else math.inf


class Reference:
    """The exact result of a workload, and how far from it eager is."""

    def __init__(self, workload: Workload, device: str, fn: Function) -> None:
        self._model = workload.model
        # A model's activations do not fit a GPU in float64.
        wide = torch.float32 if workload.model else torch.float64
        args = _widen(workload.arguments(device), wide)
        with _FloatMeans(wide):
            self._exact = observe(workload, args, *Step(fn, args, workload.train)())
        args = workload.arguments(device)
        torch.manual_seed(1)  # so that eager's error includes that of drawing other random numbers
        eager = observe(workload, args, *Step(fn, args, workload.train)())
        self._types = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in eager.items()}
        self._eager_errors = {name: distance(tensor, self._exact[name]) for name, tensor in eager.items()}

    def judge(self, observed: Observed) -> Verdict:
        eager_error = max(self._eager_errors.values(), default=0.0)
        types = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in observed.items()}
        for name in {**self._types, **types}:
            if types.get(name) != self._types.get(name):
                complaint = f"{name} is {types.get(name)}, and eager's is {self._types.get(name)}"
                return Verdict(math.inf, eager_error, complaint)
        errors = {name: distance(tensor, self._exact[name]) for name, tensor in observed.items()}
        complaints = [
            f"{name} errs by {error:.3g}, and eager's by {self._eager_errors[name]:.3g}"
            for name, error in errors.items()
            if error > 2 * self._eager_errors[name] + self._slack(observed[name].dtype)
        ]
        return Verdict(max(errors.values(), default=0.0), eager_error, "; ".join(complaints[:3]))

    def _slack(self, dtype: torch.dtype) -> float:
        if self._model:
            return MODEL_SLACK
        if not dtype.is_floating_point:
            return 0.0
        return torch.finfo(dtype).eps * (NARROW_ULPS if dtype.itemsize < 4 else WIDE_ULPS)


def _widen(tree: Any, dtype: torch.dtype) -> Any:
    if isinstance(tree, torch.nn.Module):
        return tree.to(dtype)
    if isinstance(tree, Tensor) and tree.is_floating_point():
        return tree.detach().to(dtype).requires_grad_(tree.requires_grad)
    if isinstance(tree, dict):
        return {key: _widen(value, dtype) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return type(tree)(_widen(value, dtype) for value in tree)
    return tree


class _FloatMeans(TorchFunctionMode):
    """`x.float()` asks for more precision, so in the reference it must not give less.

    Nor may the dtypes in a traced piece's ATen calls round it: most are a decomposition's own, which a compiler skips.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            return args[0].to(self._dtype)
        if getattr(func, "namespace", None) in ("aten", "prims"):
            args, kwargs = map(self._wide, args), {key: self._wide(value) for key, value in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))

    def _wide(self, argument: Any) -> Any:
        return self._dtype if isinstance(argument, torch.dtype) and argument.is_floating_point else argument
