"""How an exported file checks a call. It gets a copy, so this imports nothing of tfuse."""

from typing import Any

import torch


def _expect(tensor: Any, name: str, dtype: torch.dtype, rank: int, device: str, may_learn: bool) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.dtype != dtype or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense {dtype} tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if tensor.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, but has shape {tuple(tensor.shape)}")
    if not (
        tensor.is_cpu if device == "cpu" else tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()
    ):
        where = "the CPU" if device == "cpu" else "the current GPU. With no GPU, set TRITON_INTERPRET=1"
        raise TypeError(f"{name} is on {tensor.device}, but must be on {where}")
    if tensor.requires_grad and not may_learn and torch.is_grad_enabled():
        raise _unserved(f"no gradient for {name}, and torch.no_grad() is off")


def _expect_layout(tensor: torch.Tensor, name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has {tuple(tensor.shape)}")
    if tensor.stride() != strides and any(
        n > 1 and a != b for n, a, b in zip(shape, strides, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} must have strides {strides}, but has {tensor.stride()}")


def _expect_value(value: Any, name: str, wanted: Any) -> None:
    """For a list, a tuple or a dict, `wanted` is a range of its length."""
    if isinstance(wanted, range):
        if not isinstance(value, list | tuple | dict) or len(value) != len(wanted):
            raise _unserved(f"{len(wanted)} items in {name}")
    elif type(value) is not type(wanted) or value != wanted:
        raise _unserved(f"{name} = {wanted!r}")


def outline(module: torch.nn.Module) -> dict[str, list[str]]:
    """What a trace assumes of a module. The names of one tensor are joined by `=`."""
    names: dict[int, list[str]] = {}
    for named in (module.named_parameters, module.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            names.setdefault(id(tensor), []).append(name)
    training = [name or "itself" for name, inner in module.named_modules() if inner.training]
    return {"tensors": ["=".join(own) for own in names.values()], "layers in training mode": training}


def _expect_module(module: torch.nn.Module, name: str, wanted: dict[str, list[str]]) -> None:
    for what, found in outline(module).items():
        if found != wanted[what]:
            raise _unserved(f"a {name} that has {what}: {', '.join(wanted[what]) or 'none'}")


def _unserved(condition: str) -> ValueError:
    return ValueError(f"this file was exported for calls with {condition}; export a plan for this call too")
