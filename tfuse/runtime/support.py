"""What generated host programs import: launchable kernels, allocation, and views."""

from __future__ import annotations

import hashlib
import linecache
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import torch

from tfuse.runtime import triton_compiler
from tfuse.runtime.torch_cuda import raw_stream
from tfuse.runtime.triton_compiler import KernelReport
from tfuse.runtime.triton_interpreter import LOCK, interpret


class Launchable:
    """`kernel(programs, *tensors, *scalars)` runs a Triton function on the tensors' device."""

    def __init__(self, function: Any, types: Sequence[str], warps: int, asserts: bool) -> None:
        self.function, self.types, self.warps, self.asserts = function, types, warps, asserts
        self.pointers = sum(kind.startswith("*") for kind in types)
        self._loaded: dict[tuple[int, tuple[bool, ...] | None], tuple[Any, tuple[Any, ...]]] = {}

    def __call__(self, programs: int, *args: Any) -> None:
        if programs <= 0:
            return
        index = args[0].get_device()
        if index < 0:
            interpret(self.function, self.types, programs, args)
            return
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self(programs, *args)
        addresses = [tensor.data_ptr() for tensor in args[: self.pointers]]
        low_bits = 0
        for address in addresses:
            low_bits |= address
        key = index, tuple(not address & 15 for address in addresses) if low_bits & 15 else None
        if key not in self._loaded:
            with LOCK:
                self.load(*key)
        run, handles = self._loaded[key]
        run(programs, 1, 1, raw_stream(index), *handles, *addresses, *args[self.pointers :])

    def compile(self, arch: int, aligned: Sequence[bool] | None = None) -> Any:
        aligned = aligned or [True] * self.pointers
        return triton_compiler.compile_kernel(self.function, self.types, aligned, self.warps, self.asserts, arch)

    def load(self, index: int, aligned: tuple[bool, ...] | None = None) -> None:
        """The caller holds `LOCK`."""
        if (index, aligned) not in self._loaded:
            major, minor = torch.cuda.get_device_capability(index)
            with torch.cuda.device(index):
                self._loaded[index, aligned] = triton_compiler.load(self.compile(major * 10 + minor, aligned))

    def report(self, target: str) -> KernelReport:
        with LOCK:
            return triton_compiler.report(self.compile(triton_compiler.capability(target)))


# A kernel's name holds a hash of its source, so plans with equal kernels share what is compiled.
_kernels: WeakValueDictionary[str, Launchable] = WeakValueDictionary()


def launchable(types: str, warps: int, asserts: bool = False) -> Callable[[Any], Launchable]:
    return lambda function: _kernels.setdefault(function.__name__, Launchable(function, types.split(), warps, asserts))


def load_all(kernels: Iterable[Launchable], index: int) -> None:
    """Compile kernels side by side. Triton releases the GIL."""
    with LOCK, ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        list(pool.map(lambda kernel: kernel.load(index), kernels))


def execute(source: str, **names: Any) -> dict[str, Any]:
    """Run a generated module. Its text goes to `linecache`, where Triton and tracebacks look for it."""
    filename = f"<tfuse {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {"__name__": "tfuse_generated", **names}
    exec(compile(source, filename, "exec"), namespace)
    return namespace


def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if device == "cpu":
        # The interpreter is for checking, so an element that no kernel writes should show: as a NaN, or as -1.
        tensor.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
    return tensor


def strided(base: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset)


def conform(tensor: torch.Tensor | None, strides: tuple[int, ...]) -> torch.Tensor | None:
    """The tensor, copied if it is not laid out with these strides."""
    if tensor is None or tensor.layout != torch.strided or tensor.stride() == strides or not tensor.numel():
        return tensor
    if all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
    copy = torch.empty_strided(distinct.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(distinct)
    return copy.expand(tensor.shape)
