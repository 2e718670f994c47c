"""What an exported file has in the place of tfuse's runtime. It gets a copy of what it uses.

Kernels go to Triton's compiler with tfuse's own types, alignment and options. `kernel[grid]` would instead make a
constant of an int that is 1, and a float32 of a float.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from tfuse.runtime.triton_corrections import run_corrected
from tfuse.runtime.triton_integers import correct_integers
from tfuse.runtime.triton_target import OPTIONS
from tfuse.runtime.triton_wgmma import correct_wgmma

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"


class launchable:
    """Decorates a Triton function, so that `kernel(programs, *tensors, *scalars)` compiles and launches it."""

    def __init__(self, types: str, matrices: Any = None, **options: Any) -> None:
        self.types, self.pointers, self.matrices = types.split(), types.count("*"), matrices
        self.options = OPTIONS | options
        self.binaries: dict[tuple[int, ...], Any] = {}
        correct_integers()

    def __call__(self, function: Any) -> Callable[..., None]:
        self.function = function
        return self.launch

    def launch(self, programs: int, *args: Any) -> None:
        if programs <= 0:
            return
        if DEVICE == "cpu":
            return run_corrected(self.function, self.types, self.matrices, programs, args)
        addresses = [tensor.data_ptr() for tensor in args[: self.pointers]]
        key = args[0].get_device(), *[not address & 15 for address in addresses]
        if key not in self.binaries:
            self.binaries[key] = self.load(key[1:])
        self.start(self.binaries[key], programs, addresses, args)

    def start(self, binary: Any, programs: int, addresses: Sequence[int], args: Sequence[Any]) -> None:
        binary[programs, 1, 1](*addresses, *args[self.pointers :])

    def compile(self, aligned: Sequence[int], target: Any = None, **changes: Any) -> Any:
        signature = dict(zip(self.function.arg_names, self.types, strict=True))
        attributes = {(n,): [["tt.divisibility", 16]] for n, is_aligned in enumerate(aligned) if is_aligned}
        source = triton.compiler.ASTSource(self.function, signature, {}, attributes)
        return triton.compile(source, target=target, options=self.options | changes)

    def load(self, aligned: Sequence[int]) -> Any:
        binary = self.compile(aligned)
        binary[1, 1, 1]  # Indexing loads it, and counts its spills in words.
        # The allowance of registers comes from an estimate, and spilling costs more than occupancy gains.
        return self.compile(aligned, maxnreg=None) if "maxnreg" in self.options and binary.n_spills > 4 else binary


class demanding(launchable):
    """For a kernel that uses tensor cores, the copy engine, or much shared memory."""

    def __init__(self, types: str, **options: Any) -> None:
        super().__init__(types, **options)
        correct_wgmma()
        self.fitting: dict[int, bool] = {}

    def start(self, binary: Any, programs: int, addresses: Sequence[int], args: Sequence[Any]) -> None:
        if binary is None:
            on_aligned_copies(self.launch, self.function.arg_names, programs, *args)
        else:
            described = [_descriptor(*own) for own in self.matrices(*args)] if self.matrices else []
            super().start(binary, programs, addresses, [*args, *described])

    def fits(self, gpu: int) -> bool:
        if gpu not in self.fitting:
            self.fitting[gpu] = self.compile([True] * self.pointers).metadata.shared <= _shared_bytes()
        return self.fitting[gpu]

    def load(self, aligned: Sequence[int]) -> Any:
        """None if it is the misaligned pointers that keep it from running."""
        if all(aligned):
            return super().load(aligned)
        if self.matrices or self.compile(aligned).metadata.shared > _shared_bytes():
            return None
        return super().load(aligned)


def _descriptor(tensor: torch.Tensor, start: int, height: int, width: int, stride: int, block: list[int]) -> Any:
    first = tensor.data.as_strided([1], [1], tensor.storage_offset() + start)
    return TensorDescriptor(first, [height, width], [stride, 1], block)


def _shared_bytes() -> int:
    gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    return int(gpu.shared_memory_per_block_optin)


def _fits(*kernels: Any) -> bool:
    """Whether the current GPU has the shared memory for these kernels, which may have been planned for another."""
    return DEVICE == "cpu" or all(kernel.__self__.fits(torch.cuda.current_device()) for kernel in kernels)


def on_aligned_copies(launch: Callable[..., None], names: Sequence[str], programs: int, *args: Any) -> None:
    """For a kernel that needs aligned pointers, or would need more shared memory than there is without them.

    It cannot be planned again: earlier launches of its step may have overwritten their inputs by now.
    """
    written: list[torch.Tensor] = []
    copies: dict[int, torch.Tensor] = {}  # by address, since a result may take the place of an operand
    for name, tensor in zip(names, args, strict=False):
        if isinstance(tensor, torch.Tensor) and (address := tensor.data_ptr()) & 15 and tensor.numel():
            span = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
            if address not in copies or len(copies[address]) < span * tensor.element_size():
                copies[address] = tensor.data.as_strided([span], [1]).view(torch.uint8).clone()
            written += [] if name.startswith("in") else [tensor]
    launch(programs, *(copies.get(x.data_ptr(), x) if isinstance(x, torch.Tensor) else x for x in args))
    for tensor in written:
        # Only its own elements, each once. What lies in its gaps may be in use on another stream.
        shape = [n if stride else 1 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        size = tensor.element_size()
        layout = [*shape, size], [*(stride * size for stride in tensor.stride()), 1]
        start = tensor.data.as_strided([1], [1]).view(torch.uint8)
        start.as_strided(*layout).copy_(copies[tensor.data_ptr()].as_strided(*layout))


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, gpu: int | None) -> torch.Tensor:
    """On the current device, whichever `gpu` the plan was made for."""
    return torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)


def tfuse_view(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    return base.as_strided(shape, strides, int(base.storage_offset()) + offset)


def _without_autocast(program: Callable[[list[Any]], list[Any]], args: list[Any]) -> list[Any]:
    """The program has the casts that were traced, and its kernels rely on each dtype."""
    if not torch.is_autocast_enabled(DEVICE):
        return program(args)
    with torch.autocast(DEVICE, enabled=False):
        return program(args)
