"""How an exported file checks a call. It gets a copy of what it uses, and Dynamo can trace all of this."""

from typing import Any

import torch


def _expect_tensor(tensor: Any, name: str, may_learn: bool) -> None:
    """What only the caller's side of an op can see."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a dense tensor, not {type(tensor).__name__}")
    if tensor.requires_grad and not may_learn and torch.is_grad_enabled():
        raise _unserved(f"no gradient for {name}, and torch.no_grad() is off")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(f"{name} has a tangent of forward-mode AD, which kernels would drop")


def _expect_number(number: Any, name: str, kind: type) -> None:
    if type(number) not in (kind, torch.SymInt if kind is int else torch.SymFloat):
        raise _unserved(f"type({name}) is {kind.__name__}")


def _expect(tensor: torch.Tensor, name: str, dtype: torch.dtype, rank: int, device: str) -> None:
    if tensor.dtype != dtype or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense {dtype} tensor, not {tensor.dtype}")
    if tensor.dim() != rank:
        raise ValueError(f"{name} must have {rank} dimensions, but has shape {tuple(tensor.shape)}")
    if not (
        tensor.is_cpu if device == "cpu" else tensor.is_cuda and tensor.device.index == torch.cuda.current_device()
    ):
        where = "the CPU" if device == "cpu" else "the current GPU. With no GPU, set TRITON_INTERPRET=1"
        raise TypeError(f"{name} is on {tensor.device}, but must be on {where}")


def _is_laid_out(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return tensor.shape == shape and (
        tensor.stride() == strides
        or all(n < 2 or a == b for n, a, b in zip(shape, strides, tensor.stride(), strict=True))
    )


def _expect_value(value: Any, name: str, wanted: Any) -> None:
    """For a list, a tuple or a dict, `wanted` is a range of its length."""
    if isinstance(wanted, range):
        if not isinstance(value, (list, tuple, dict)) or len(value) != len(wanted):
            raise _unserved(f"{len(wanted)} items in {name}")
    elif type(value) is not type(wanted) or value != wanted:
        raise _unserved(f"{name} = {wanted!r}")


def outline(module: torch.nn.Module) -> dict[str, list[str]]:
    """What a trace assumes of a module. The names of one tensor are joined by `=`."""
    names: dict[torch.Tensor, list[str]] = {}
    for named in (module.named_parameters, module.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            names.setdefault(tensor, []).append(name)
    training = [name or "itself" for name, inner in module.named_modules() if inner.training]
    return {"tensors": ["=".join(own) for own in names.values()], "layers in training mode": training}


def _expect_module(module: torch.nn.Module, name: str, wanted: dict[str, list[str]]) -> None:
    for what, found in outline(module).items():
        if found != wanted[what]:
            raise _unserved(f"a {name} that has {what}: {', '.join(wanted[what]) or 'none'}")


def _unserved(condition: str) -> ValueError:
    return ValueError(f"this file was exported for calls with {condition}; plan this call too, and export again")
