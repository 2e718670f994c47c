"""Loads and launches binaries through the CUDA driver.

Triton's own launcher builds a C module for each signature, which takes longer than compiling the
kernel, and costs twice the host time. The driver's interface is also the same in every release.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from tfuse.runtime.torch_cuda import current_device, raw_stream
from tfuse.runtime.triton_compiler import Binary, BoxFormat

Launch = Callable[..., None]  # of the number of programs, the tensors and the scalars
# From a kernel's pointers and scalars: for each descriptor, its pointer, start, height, width, stride and block.
Matrices = Callable[..., Sequence[tuple[Any, ...]]]

_CODES = {"i32": "i", "i64": "q", "fp64": "d"}
_MAX_DYNAMIC_SHARED_BYTES, _INVALID_CONTEXT = 8, 201  # an attribute and an error of cuda.h
# CUlaunchConfig: grid, block, shared bytes, stream, and no attributes. The parameters follow it in one buffer.
_CONFIG = "@7IPPQ"
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64  # of a CUtensorMap
_DESCRIPTOR = [f"{_MAP_BYTES}s", "i", "i", "q", "q"]  # Triton passes the shape and the strides after it.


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


@lru_cache(maxsize=1 << 12)
def _tensor_map(box: BoxFormat, index: int, address: int, start: int, height: int, width: int, stride: int) -> bytes:
    """It only moves bits, so its elements are unsigned integers. L2 fetches whole lines for it."""
    size, room = box.element_bytes, ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    made = (ctypes.c_uint64 * (_MAP_BYTES // 8)).from_buffer(room, -ctypes.addressof(room) % _MAP_ALIGNMENT)
    longs, words, version = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2, ctypes.c_int()
    matrix = ctypes.c_void_p(address + start * size), longs(width, height), longs(stride * size)
    kind, steps = {1: 0, 2: 1, 4: 2, 8: 4}[size], (words(box.columns, box.rows), words(1, 1))
    _ensure_a_context(index)
    _check(
        _driver().cuTensorMapEncodeTiled(made, kind, 2, *matrix, *steps, 0, box.swizzle, 2, 0), "describing a matrix"
    )
    _check(_driver().cuDriverGetVersion(ctypes.byref(version)), "finding the driver's version")
    # Drivers up to CUDA 13.1 may mark a small matrix as large, and reads then stray. CUTLASS clears this bit too.
    if version.value <= 13010 and ((height - 1) * stride + width) * size < 128 << 10:
        made[1] &= ~(1 << 21)
    return bytes(made)


class _Staging(threading.local):
    """Each thread's own place for the configuration and the parameters of a kernel's launch."""

    def __init__(self, codes: Sequence[str]) -> None:
        ends = (struct.calcsize(_CONFIG + "".join(codes[: n + 1])) for n in range(len(codes)))
        offsets = [end - struct.calcsize(code) for end, code in zip(ends, codes, strict=True)]
        buffer = ctypes.create_string_buffer(offsets[-1] + struct.calcsize(codes[-1]))
        self.parts = buffer, (ctypes.c_void_p * len(codes))(*(ctypes.addressof(buffer) + own for own in offsets))


_LAUNCHER = """
def launch({parameters}):
    {reads}
    if programs < 1 or ({aligned}) & 15 or not tensor_0.get_device() == {index} == current_device():
        return otherwise({parameters})
    {descriptions}
    buffer, places = staging.parts
    try:
        pack(buffer, 0, programs, 1, 1, {threads}, 1, 1, {shared}, raw_stream({index}), 0, 0, {values})
    except struct.error as error:
        raise OverflowError("an int is too big for a kernel's argument") from error
    if status := driver_launch(buffer, handle, places, None):
        recover(status)
"""


def loaded(
    binary: Binary,
    types: Sequence[str],
    matrices: Matrices | None,
    aligned: Sequence[bool],
    index: int,
    otherwise: Launch,
) -> Launch:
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
            status = driver.cuLaunchKernelEx(staging.parts[0], handle, staging.parts[1], None)
        _check(status, f"launching {binary.name}")

    pointers, described = range(len(aligned)), range(len(binary.boxes))
    scalars = [f"scalar_{n}" for n in range(len(types) - len(aligned) - len(described))]
    values = [*(f"address_{n}" for n in pointers), *scalars]
    codes = [*(_CODES.get(kind, "P") for kind in types[: len(values)]), *_DESCRIPTOR * len(described)]
    descriptions = f"described = matrices({', '.join(values)})" * bool(described)
    values += [f"tensor_map(boxes[{n}], {index}, *described[{n}][:5]), *described[{n}][2:5], 1" for n in described]
    unused = binary.parameters - len(codes)
    staging = _Staging([*codes, *"P" * unused])
    source = _LAUNCHER.format(
        parameters=", ".join(["programs", *(f"tensor_{n}" for n in pointers), *scalars]),
        reads="; ".join(f"address_{n} = tensor_{n}.data_ptr()" for n in pointers),
        aligned=" | ".join(f"address_{n}" for n in pointers if aligned[n]) or 0,
        descriptions=descriptions, values=", ".join([*values, *"0" * unused]),
        index=index, threads=binary.threads, shared=binary.shared,
    )  # fmt: skip
    names: dict[str, Any] = {
        "otherwise": otherwise, "recover": recover, "handle": handle, "staging": staging, "struct": struct,
        "pack": struct.Struct(_CONFIG + "".join(codes) + "P" * unused).pack_into,
        "driver_launch": driver.cuLaunchKernelEx, "raw_stream": raw_stream, "current_device": current_device,
        "matrices": matrices, "tensor_map": _tensor_map, "boxes": binary.boxes,
    }  # fmt: skip
    exec(source, names)
    launch: Launch = names["launch"]
    return launch
