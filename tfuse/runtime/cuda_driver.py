"""Loads and launches binaries through the CUDA driver.

Triton's own launcher builds a C module for each signature, which takes longer than compiling the
kernel, and costs twice the host time. The driver's interface is also the same in every release.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

_CODES = {"i32": "i", "i64": "q", "fp64": "d"}
_MAX_DYNAMIC_SHARED_BYTES, _INVALID_CONTEXT = 8, 201  # an attribute and an error of cuda.h
# CUlaunchConfig: grid, block, shared bytes, stream, and no attributes. The parameters follow it in one buffer.
_CONFIG = "@7IPPQ"
_MOST_PARAMETER_BYTES = 32764


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared: int  # bytes
    parameters: int  # with the pointers to scratch memory that Triton appends, and these kernels never use


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int, doing: str) -> None:
    """As torch does. The error may be that of an earlier kernel, such as a failed assertion."""
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error while {doing}: {(text.value or b'unknown').decode()}")


def _enter(index: int) -> None:
    """Make the device's context current. A thread has none until it has used the runtime."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(device), index), "finding the device")
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), "finding its context")
    _check(_driver().cuCtxSetCurrent(context), "entering its context")


class _Staging(threading.local):
    """Each thread's own place for the configuration and the parameters of a launch."""

    def __init__(self) -> None:
        start = struct.calcsize(_CONFIG)
        buffer, size = ctypes.create_string_buffer(start + _MOST_PARAMETER_BYTES), ctypes.c_size_t()
        extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(buffer) + start, 2, ctypes.addressof(size), 0)
        self.parts = buffer, size, extra


_staging = _Staging()


class Function:
    """A binary on the current device, which is `index`."""

    def __init__(self, binary: Binary, types: Sequence[str], index: int) -> None:
        self._binary, self._index, self._handle = binary, index, ctypes.c_void_p()
        driver, module, doing = _driver(), ctypes.c_void_p(), f"loading {binary.name}"
        _enter(index)
        _check(driver.cuModuleLoadData(ctypes.byref(module), binary.cubin), doing)
        _check(driver.cuModuleGetFunction(ctypes.byref(self._handle), module, binary.name.encode()), doing)
        _check(driver.cuFuncSetAttribute(self._handle, _MAX_DYNAMIC_SHARED_BYTES, binary.shared), doing)
        self._scratch = (0,) * (binary.parameters - len(types))
        codes = "".join(_CODES.get(kind, "P") for kind in types) + "P" * len(self._scratch)
        layout = struct.Struct(_CONFIG + codes)
        self._pack, self._size = layout.pack_into, layout.size - struct.calcsize(_CONFIG)
        self._shape, self._launch = (1, 1, binary.threads, 1, 1, binary.shared), driver.cuLaunchKernelEx

    def launch(self, programs: int, stream: int, arguments: Sequence[float]) -> None:
        buffer, size, extra = _staging.parts
        self._pack(buffer, 0, programs, *self._shape, stream, 0, 0, *arguments, *self._scratch)
        size.value = self._size
        if status := self._launch(buffer, self._handle, None, extra):
            if status == _INVALID_CONTEXT:
                _enter(self._index)
                status = self._launch(buffer, self._handle, None, extra)
            _check(status, f"launching {self._binary.name}")
