"""Loads and launches binaries through the CUDA driver.

Triton's own launcher builds a C module for each signature, which takes longer than compiling the
kernel, and costs twice the host time. The driver's interface is also the same in every release.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from tfuse.runtime.torch_cuda import current_device, empty_on_current_device, raw_stream
from tfuse.runtime.triton_compiler import Binary

Launch = Callable[..., None]  # of the number of programs, the tensors and the scalars

_CODES = {"i32": "i", "i64": "q", "fp64": "d"}
_MAX_DYNAMIC_SHARED_BYTES, _INVALID_CONTEXT = 8, 201  # an attribute and an error of cuda.h
# CUlaunchConfig: grid, block, shared bytes, stream, and no attributes. The parameters follow it in one buffer.
_CONFIG = "@7IPPQ"
_MOST_PARAMETER_BYTES = 32764


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    """As torch does. The error may be that of an earlier kernel, such as a failed assertion."""
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error while {doing}: {(text.value or b'unknown').decode()}")


def _device(index: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _check(_driver().cuDeviceGet(ctypes.byref(device), index), "finding the device")
    return device


def _ensure_a_context(index: int) -> None:
    """As CUDA's runtime does: a thread that has none gets the device's primary one, and any other keeps its own."""
    context = ctypes.c_void_p()
    _check(_driver().cuCtxGetCurrent(ctypes.byref(context)), "finding the context")
    if not context:
        _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), _device(index)), "finding the context")
        _check(_driver().cuCtxSetCurrent(context), "entering the context")


class _Staging(threading.local):
    """Each thread's own place for the configuration and the parameters of a launch."""

    def __init__(self) -> None:
        start = struct.calcsize(_CONFIG)
        buffer, size = ctypes.create_string_buffer(start + _MOST_PARAMETER_BYTES), ctypes.c_size_t()
        extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(buffer) + start, 2, ctypes.addressof(size), 0)
        self.parts = buffer, size, extra


_staging = _Staging()


_LAUNCHER = """
def launch({parameters}):
    {reads}
    if programs < 1 or ({aligned}) & 15 or not tensor_0.get_device() == {index} == current_device():
        return otherwise({parameters})
    buffer, size, extra = staging.parts
    {allocation}
    try:
        pack(buffer, 0, programs, 1, 1, {threads}, 1, 1, {shared}, raw_stream({index}), 0, 0, {values})
    except struct.error as error:
        raise OverflowError("an int is too big for a kernel's argument") from error
    size.value = {size}
    if status := driver_launch(buffer, handle, None, extra):
        recover(status)
"""


def loaded(binary: Binary, types: Sequence[str], aligned: Sequence[bool], index: int, otherwise: Launch) -> Launch:
    """The function that launches a binary on device `index`, and passes to `otherwise` a call that it does not fit.

    It is written out for these arguments, which takes a tenth off the host's time for a small kernel.
    A library belongs to no context, so each launch runs in that of its stream, as eager's kernels do.
    """
    driver, library, handle, doing = _driver(), ctypes.c_void_p(), ctypes.c_void_p(), f"loading {binary.name}"
    _ensure_a_context(index)
    _check(driver.cuLibraryLoadData(ctypes.byref(library), binary.cubin, None, None, 0, None, None, 0), doing)
    _check(driver.cuLibraryGetKernel(ctypes.byref(handle), library, binary.name.encode()), doing)
    _check(driver.cuKernelSetAttribute(_MAX_DYNAMIC_SHARED_BYTES, binary.shared, handle, _device(index)), doing)

    def recover(status: int) -> None:
        if status == _INVALID_CONTEXT:
            _ensure_a_context(index)
            status = driver.cuLaunchKernelEx(_staging.parts[0], handle, None, _staging.parts[2])
        _check(status, f"launching {binary.name}")

    pointers, scratch = range(len(aligned)), binary.parameters - len(types)
    scalars = [f"scalar_{n}" for n in range(len(types) - len(aligned))]
    layout = struct.Struct(_CONFIG + "".join(_CODES.get(kind, "P") for kind in types) + "P" * scratch)
    # Global scratch memory comes first. The allocator gives it to no other stream, and aligns it to 512 bytes.
    appended = ["memory.data_ptr()", *"0" * (scratch - 1)] if binary.scratch else "0" * scratch
    source = _LAUNCHER.format(
        allocation=f"memory = empty((programs * {binary.scratch},), (1,), uint8)" * bool(binary.scratch),
        parameters=", ".join(["programs", *(f"tensor_{n}" for n in pointers), *scalars]),
        reads="; ".join(f"address_{n} = tensor_{n}.data_ptr()" for n in pointers),
        aligned=" | ".join(f"address_{n}" for n in pointers if aligned[n]) or 0,
        values=", ".join([*(f"address_{n}" for n in pointers), *scalars, *appended]),
        size=layout.size - struct.calcsize(_CONFIG), index=index, threads=binary.threads, shared=binary.shared,
    )  # fmt: skip
    names: dict[str, Any] = {
        "otherwise": otherwise, "recover": recover, "handle": handle, "pack": layout.pack_into, "staging": _staging,
        "driver_launch": driver.cuLaunchKernelEx, "raw_stream": raw_stream, "current_device": current_device,
        "struct": struct, "empty": empty_on_current_device, "uint8": torch.uint8,
    }  # fmt: skip
    exec(source, names)
    launch: Launch = names["launch"]
    return launch
