"""One model in one mode: what a step leaves behind, and whether that matches eager."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..measure.accuracy import NARROW_ULPS, WIDE_ULPS
from ..suites.zoo import Model

Observed = dict[str, Tensor]


class Trial:
    """It runs the model in eager at once, in `dtype` and in a wider one."""

    def __init__(self, model: Model, training: bool, real: bool, device: str, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            module, inputs = model.build(real)
        self.module, self.training, self._dtype = module.to(device, dtype).train(training), training, dtype
        self._inputs = _as(dtype, {name: value for name, value in inputs.items() if training or name != "labels"})
        wide = torch.float32 if dtype.itemsize < 4 else torch.float64
        reference: Any = copy.deepcopy(self.module).to(wide)
        if hasattr(reference, "set_experts_implementation"):  # Grouped products have no float64 kernel.
            reference.set_experts_implementation("eager")
        self._exact = self._observe(reference, reference, wide)
        del reference
        twin = copy.deepcopy(self.module)
        self._eager_errors = self._errors(self._observe(twin, twin, dtype))

    def step(self, run: Callable[..., Any], dtype: torch.dtype | None = None) -> Observed:
        with torch.set_grad_enabled(self.training):
            result = run(**_as(dtype or self._dtype, self._inputs))
        output = result if isinstance(result, Tensor) else result.get("logits", result.get("sample"))
        if not self.training:
            return {"the output": output}
        loss = result.loss if "labels" in self._inputs else (output - 1).square().mean()
        loss.backward()
        return {"the output": output.detach(), "the loss": loss.detach()}

    def _observe(self, module: Module, run: Callable[..., Any], dtype: torch.dtype) -> Observed:
        found = self.step(run, dtype)
        found |= {f"the gradient of {name}": p.grad for name, p in module.named_parameters() if p.grad is not None}
        return found | {f"the buffer {name}": buffer for name, buffer in module.named_buffers()}

    def _errors(self, observed: Observed) -> dict[str, tuple[torch.dtype, float]]:
        return {name: (value.dtype, _norm(value - self._exact[name])) for name, value in _numbers(observed).items()}

    def complaints(self, run: Callable[..., Any]) -> list[str]:
        """Takes a step of `run`, the compiled module. Each tensor may err twice as much as in eager."""
        errors = self._errors(self._observe(self.module, run, self._dtype))
        if [(name, kind) for name, (kind, _) in errors.items()] != [(n, k) for n, (k, _) in self._eager_errors.items()]:
            return ["its results have other names or dtypes than eager's"]
        gradients = {name: value for name, value in self._exact.items() if name.startswith("the gradient")}
        typical = (sum(_norm(g) ** 2 for g in gradients.values()) / sum(map(torch.numel, gradients.values()), 1)) ** 0.5
        ulps = torch.finfo(self._dtype).eps * (NARROW_ULPS if self._dtype.itemsize < 4 else WIDE_ULPS)
        found = []
        for name, (_, error) in errors.items():
            exact, allowed = self._exact[name], self._eager_errors[name][1]
            # A gradient that is zero in theory, as of a key's bias, is all rounding error of the others' size.
            scale = max(_norm(exact), typical * exact.numel() ** 0.5 * (name in gradients), 1e-30)
            if not error <= 2 * allowed + ulps * scale:
                found.append(f"{name} errs by {error / scale:.3g}, and eager's by {allowed / scale:.3g}")
        return found


def _as(dtype: torch.dtype, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}


def _numbers(observed: Observed) -> Observed:
    return {name: value for name, value in observed.items() if value.dtype != torch.bool}


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor if tensor.is_floating_point() else tensor.float()))
