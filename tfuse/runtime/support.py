"""What generated host programs run on: launchable kernels, allocation, views, and two kinds of product."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tfuse.runtime import listing
from tfuse.runtime.launchable import launchable
from tfuse.runtime.ledger import poisoned
from tfuse.runtime.torch_autograd import unless_retained
from tfuse.runtime.torch_cuda import current_device, empty_on_current_device
from tfuse.runtime.torch_tensors import likeness_check, tfuse_view

__all__ = [
    "Conformer", "conform", "empty", "execute", "launchable", "peeled_product", "strided", "tfuse_view",
    "unless_retained", "wide_product",
]  # fmt: skip

_JITTED = re.compile(r"^(?:@(launchable.*)\n)?@triton\.jit\n(def (\w+).*\n(?:\n* .*\n)+)", re.MULTILINE)


def execute(source: str, **names: Any) -> dict[str, Any]:
    """Run a generated module. Its kernels stay text, since one that is in the cache need never be parsed."""

    def as_text(function: re.Match[str]) -> str:
        decorator, text, name = function.groups()
        return (f"{name} = {decorator}({text!r})" if decorator else "") + "\n" * function[0].count("\n")

    return listing.run(_JITTED.sub(as_text, source), **names)


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, gpu: int | None) -> torch.Tensor:
    if gpu is None:
        return poisoned(shape, strides, dtype)
    if gpu == current_device():
        return empty_on_current_device(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", gpu))


def strided(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset if offset else None)


def conform(tensor: Any, strides: tuple[int, ...], expected: tuple[Any, ...] = ()) -> Any:
    """The tensor, copied if it is not laid out with these strides.

    Where a kernel will address it, `expected` has its shape, dtype and device, and then where it comes from.
    """
    if expected:
        shape, dtype, device, source = expected
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided
        is_alike = is_dense and tensor.dtype is dtype and tensor.shape == shape
        if not is_alike or (device != tensor.device and device != tensor.device.type):
            found = f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}" if is_dense else type(tensor).__name__
            found = str(tensor.layout) if isinstance(tensor, torch.Tensor) and not is_dense else found
            raise RuntimeError(f"{source} is {found}, but was traced as a dense {dtype} {shape} on {device}")
        if tensor.is_neg() or (not tensor.data_ptr() and tensor.numel()):  # Its memory does not hold its values.
            tensor = tensor.clone()
    if tensor is None or tensor.layout != torch.strided or tensor.stride() == strides or not tensor.numel():
        return tensor
    if tensor.dim() != len(strides):  # Tracing has the rank wrong for `unique_consecutive` along a negative dimension.
        return tensor
    if all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
    copy = torch.empty_strided(distinct.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(distinct)
    return copy.expand(tensor.shape)


class Conformer:
    """Conforms a list's tensors in place. Those that were right the first time are then checked in one call."""

    def __init__(self, wanted: Mapping[int, tuple[Any, ...]]) -> None:
        self._wanted = wanted  # the arguments of `conform`, by position
        self._usual: tuple[list[int], Callable[..., bool], list[int]] | None = None  # positions, their test, the others

    def __call__(self, args: list[Any]) -> None:
        if self._usual is None:
            return self._learn(args)
        usual, are_alike, others = self._usual
        for n in others if are_alike(*map(args.__getitem__, usual)) else self._wanted:
            args[n] = conform(args[n], *self._wanted[n])

    def _learn(self, args: list[Any]) -> None:
        right: dict[int, int] = {}  # The test refuses a tensor that comes twice.
        for n, wanted in self._wanted.items():
            given, args[n] = args[n], conform(args[n], *wanted)
            if given is args[n] and isinstance(given, torch.Tensor) and given.layout is torch.strided:
                right[id(given)] = n
        usual = list(right.values())
        self._usual = usual, likeness_check([args[n] for n in usual]), list(self._wanted.keys() - usual)


def peeled_product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`a @ b + bias` for rows of a misaligned length. Every eighth row reaches 16 bytes at the same column."""
    out = a.new_empty(a.shape[0], b.shape[1])
    width, length = 16 // a.element_size(), b.shape[1]
    for edge in (slice(width), slice(-2 * width, None)):
        out[:, edge] = a @ b[:, edge] if bias is None else torch.addmm(bias[edge], a, b[:, edge])
    for row in range(width):
        head = -row * length % width
        body = slice(head, head + (length - width + 1) // width * width)
        if bias is None:
            torch.mm(a[row::width], b[:, body], out=out[row::width, body])
        else:
            torch.addmm(bias[body].clone(), a[row::width], b[:, body], out=out[row::width, body])
    return out


def wide_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`mm` or `bmm` of narrow floats, with its sums left in float32.

    `a` may be in float32. A kernel then rounds it, but keeps the sum of each of its rows.
    """
    product = torch.mm if a.dim() == 2 else torch.bmm
    return product(a, b, torch.float32) if a.is_cuda and a.dtype == b.dtype else product(a.float(), b.float())
