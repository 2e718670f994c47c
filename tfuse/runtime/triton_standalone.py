"""What an exported file has in the place of tfuse's runtime. It gets a copy of this and of `triton_target`.

Kernels go to Triton's compiler with tfuse's own types, alignment and options. `kernel[grid]` would instead make a
constant of an int that is 1, and a float32 of a float.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tfuse.runtime.triton_target import OPTIONS

DEVICE = "cpu" if triton.knobs.runtime.interpret else "cuda"


class launchable:
    """Decorates a Triton function, so that `kernel(programs, *tensors, *scalars)` compiles and launches it."""

    def __init__(self, types: str, **options: Any) -> None:
        self.types, self.pointers = types.split(), types.count("*")
        self.options = OPTIONS | options
        self.binaries: dict[tuple[int, ...], Any] = {}
        self.fitting: dict[int, bool] = {}

    def __call__(self, function: Any) -> Callable[..., None]:
        self.function = function
        return self.launch

    def launch(self, programs: int, *args: Any) -> None:
        if programs <= 0:
            return
        if DEVICE == "cpu":
            return _interpret(self.function, self.types, programs, args)
        addresses = [tensor.data_ptr() for tensor in args[: self.pointers]]
        key = args[0].get_device(), *[not address & 15 for address in addresses]
        if key not in self.binaries:
            self.binaries[key] = self.load(key[1:])
        if self.binaries[key] is None:
            return on_aligned_copies(self.launch, self.function.arg_names, programs, *args)
        self.binaries[key][programs, 1, 1](*addresses, *args[self.pointers :])

    def compile(self, aligned: Sequence[int], target: Any = None, **changes: Any) -> Any:
        signature = dict(zip(self.function.arg_names, self.types, strict=True))
        attributes = {(n,): [["tt.divisibility", 16]] for n, is_aligned in enumerate(aligned) if is_aligned}
        source = triton.compiler.ASTSource(self.function, signature, {}, attributes)
        return triton.compile(source, target=target, options=self.options | changes)

    def fits(self, gpu: int) -> bool:
        if gpu not in self.fitting:
            self.fitting[gpu] = self.compile([True] * self.pointers).metadata.shared <= _shared_bytes()
        return self.fitting[gpu]

    def load(self, aligned: Sequence[int]) -> Any:
        """None if it is the misaligned pointers that keep it from fitting."""
        binary = self.compile(aligned)
        if not all(aligned) and binary.metadata.shared > _shared_bytes():
            return None
        binary[1, 1, 1]  # Indexing loads it, and counts its spills in words.
        # The allowance of registers comes from an estimate, and spilling costs more than occupancy gains.
        return self.compile(aligned, maxnreg=None) if "maxnreg" in self.options and binary.n_spills > 4 else binary


def _shared_bytes() -> int:
    gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
    return int(gpu.shared_memory_per_block_optin)


def _fits(*kernels: Any) -> bool:
    """Whether the current GPU has the shared memory for these kernels, which may have been planned for another."""
    return DEVICE == "cpu" or all(kernel.__self__.fits(torch.cuda.current_device()) for kernel in kernels)


def on_aligned_copies(launch: Callable[..., None], names: Sequence[str], programs: int, *args: Any) -> None:
    """For a kernel whose misaligned accesses would change a tile's layout through more shared memory than there is.

    It cannot be planned again: earlier launches of its step may have overwritten their inputs by now.
    """
    written: list[torch.Tensor] = []
    copies: dict[int, torch.Tensor] = {}  # by address, since a result may take the place of an operand
    for name, tensor in zip(names, args, strict=True):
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


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)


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


def _without_autocast(program: Callable[[list[Any]], list[Any]], args: list[Any]) -> list[Any]:
    """The program has the casts that were traced, and its kernels rely on each dtype."""
    if not torch.is_autocast_enabled(DEVICE):
        return program(args)
    with torch.autocast(DEVICE, enabled=False):
        return program(args)


def _interpret(function: Any, types: Sequence[str], programs: int, args: Sequence[Any]) -> None:
    """Under TRITON_INTERPRET=1, for checking. Triton's interpreter lacks libdevice, and types for scalars."""
    import numpy as np
    from triton.runtime import interpreter

    if any("bf16" in kind or "fp8" in kind for kind in types):
        raise TypeError("Triton's interpreter cannot compute in bfloat16 or float8; run this file on a GPU")
    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle

    def typed(value: Any, kind: str) -> Any:
        dtype, raw = tl.str_to_ty(kind, None), value.data_ptr() if kind[0] == "*" else value
        return tl.tensor(handle(np.array([raw], interpreter._get_np_dtype(dtype)), dtype), dtype)

    def binary(a: Any, b: Any, op: Any) -> Any:
        data = op(a.data, b.data)
        return handle(data, tl.int1) if data.dtype == bool else handle(data.astype(a.data.dtype), a.dtype.scalar)

    def elementwise(op: Any) -> Any:
        def call(*args: Any) -> Any:
            args = tl.broadcast(*args) if len(args) > 1 else args
            data = op(*(torch.from_numpy(arg.handle.data.copy()) for arg in args)).numpy()
            return tl.tensor(handle(data, args[0].dtype), args[0].type)

        return call

    def reduce(self: Any, inputs: Any) -> Any:
        data, dtype = inputs[0].handle.data, inputs[0].dtype
        while data.shape[self.axis] > 1:  # By halves. Triton goes one element at a time.
            data = self.combine_fn.fn(
                *(self.to_tensor(half, dtype) for half in np.split(data, 2, self.axis))
            ).handle.data
        return [self.to_tensor(data if self.keep_dims else data.squeeze(self.axis), dtype)]

    assembly = {"ex2": elementwise(torch.exp2), "cvt": elementwise(lambda x: x.bfloat16().float())}
    scope = interpreter._patch_lang(type("Visible", (), {"__globals__": {"tl": tl, "core": tl.core}}))
    try:
        scope.set_attr(interpreter.InterpretedFunction, "__call__", lambda self, *args, **more: self.fn(*args, **more))
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tl, "range", lambda count, **_: (typed(n, "i32") for n in range(count)))
        scope.set_attr(tl, "inline_asm_elementwise", lambda text, _, args, *__: assembly[text.split(".")[0]](*args))
        scope.set_attr(interpreter.ReduceOps, "generic_reduce", reduce)
        scope.set_attr(builder, "binary_op", binary)
        scope.set_attr(builder, "get_all_ones_value", lambda t: handle(~builder.get_null_value(t).data, t.scalar))
        for name in [name for name in dir(libdevice) if name[0] != "_"]:
            if op := getattr(torch, {"nearbyint": "round", "div_rn": "div"}.get(name, name), None):
                scope.set_attr(libdevice, name, elementwise(op))
        builder.set_grid_dim(programs, 1, 1)
        with np.errstate(all="ignore"):
            for program in range(programs):
                builder.set_grid_idx(program, 0, 0)
                function.fn(*map(typed, args, types))
    finally:
        scope.restore()
