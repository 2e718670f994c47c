"""Corrects Triton's private interpreter: narrow floats round as the hardware does, and libdevice works.

Exported files get a copy, so this imports nothing of tfuse. A table's entry is copied only if a kernel has its key.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

_BUILDER = interpreter.interpreter_builder
_Handle = interpreter.TensorHandle
_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_FIXES: dict[str, list[tuple[Any, str, Any]]] = {}  # each an owner, the name of its attribute, and a new value


def run_corrected(
    function: Any, types: Sequence[str], matrices: Any, programs: int, args: Sequence[Any], watch: Any = None
) -> None:
    """Leaves no patch behind. `watch` gets a scope for patches of its own, and the kernel's arguments."""
    scope = interpreter._LangPatchScope()
    try:
        for change in _changes():
            scope.set_attr(*change)
        arguments = list(map(_typed, args, types))
        if watch:
            watch(scope, arguments)
        for pointer, start, height, width, stride, block in matrices(*arguments) if matrices else ():
            arguments.append(tl.make_tensor_descriptor(pointer + start, [height, width], [stride, 1], block))
        _BUILDER.set_grid_dim(programs, 1, 1)
        with np.errstate(all="ignore"):
            for program in range(programs):
                _BUILDER.set_grid_idx(program, 0, 0)
                function.fn(*arguments)
    finally:
        scope.restore()


def _typed(value: Any, kind: str) -> Any:
    dtype, raw = tl.str_to_ty(kind, None), value.data_ptr() if kind[0] == "*" else value
    return tl.tensor(_Handle(np.array([raw], interpreter._get_np_dtype(dtype)), dtype), dtype)


@cache
def _changes() -> list[tuple[Any, str, Any]]:
    """Triton's own, which take longer to find than a small kernel runs, and then the corrections."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        own = [(owner, name, getattr(owner, name)) for owner, name in dict.fromkeys(c[:2] for c in scope._changes)]
    finally:
        scope.restore()
    jitted = triton.JITFunction, interpreter.InterpretedFunction
    return [
        *own,
        *((kind, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs)) for kind in jitted),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
        (_BUILDER, "options", replace(_BUILDER.options, debug=True, sanitize_overflow=False)),
        (_BUILDER, "binary_op", _binary),
        (_BUILDER, "get_all_ones_value", lambda t: _Handle(~_BUILDER.get_null_value(t).data, t.scalar)),
        (_BUILDER, "cast_impl", _cast),
        (_BUILDER, "create_fp_to_fp", lambda source, dtype, rounding: _cast(source, dtype)),
        (interpreter.ReduceOps, "generic_reduce", _reduce),
        *(fix for fixes in _FIXES.values() for fix in fixes),
    ]


def _range(*ends: Any, **options: Any) -> Iterator[Any]:
    """Loop variables are tensors, as in compiled code: they truncate on `//`, and have `.to`."""
    return (_typed(n, "i32") for n in range(*ends))


def _binary(a: Any, b: Any, function: Callable[..., np.ndarray]) -> Any:
    """Triton gives a comparison its operands' dtype, which goes wrong once a scalar one is broadcast."""
    if a.dtype.scalar == tl.bfloat16:  # It would compute with the bits.
        return _cast(_binary(_cast(a, tl.float32), _cast(b, tl.float32), function), tl.bfloat16)
    data = function(a.data, b.data)
    if data.dtype == np.bool_:
        return _Handle(data, tl.int1)
    return _Handle(data.astype(a.data.dtype, copy=False), a.dtype.scalar)


def _cast(source: Any, dtype: Any) -> Any:
    old, new, data = source.dtype.scalar.name, dtype.scalar.name, source.data
    if old in _NARROW:
        data = torch.from_numpy(data.copy()).view(_NARROW[old]).float().numpy()
    if new not in _NARROW:
        return _Handle(data.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)
    tensor, narrow = torch.from_numpy(data.astype(np.float32)), _NARROW[new]
    if narrow.itemsize == 1:  # The hardware saturates.
        tensor = tensor.clamp(torch.finfo(narrow).min, torch.finfo(narrow).max)
    bits = tensor.to(narrow).view(torch.uint8 if narrow.itemsize == 1 else torch.uint16)
    return _Handle(bits.numpy(), dtype.scalar)


def _dot(a: Any, b: Any, total: Any, *_: Any) -> Any:
    """One rounding for every 16 terms, as on tensor cores. Triton would multiply a bfloat16's bits as an integer."""
    (left, right), data = (_cast(own, tl.float64).data for own in (a, b)), total.data
    for k in range(0, len(right), 16):
        step = left[:, k : k + 16] @ right[k : k + 16]
        data = (data + (step.astype(np.int64) if data.dtype == np.int32 else step)).astype(data.dtype)
    return _Handle(data, total.dtype.scalar)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        args = tl.broadcast(*args) if len(args) > 1 else args
        result = function(*(torch.from_numpy(arg.handle.data.copy()) for arg in args))
        return tl.tensor(_Handle(result.numpy(), args[0].dtype), args[0].type)

    return call


def _combine(self: Any, a: np.ndarray, b: np.ndarray, dtype: Any) -> np.ndarray:
    result: np.ndarray = self.combine_fn.fn(self.to_tensor(a, dtype), self.to_tensor(b, dtype)).handle.data
    return result


def _reduce(self: Any, inputs: Sequence[Any]) -> list[Any]:
    """As a tree of whole arrays. Triton calls the combining function once for each element."""
    data, dtype = inputs[0].handle.data, inputs[0].dtype
    while data.shape[self.axis] > 1:
        low, high = np.split(data, 2, self.axis)
        data = _combine(self, low, high, dtype)
    return [self.to_tensor(data if self.keep_dims else data.squeeze(self.axis), dtype)]


def _scan(self: Any, inputs: Sequence[Any]) -> list[Any]:
    data, dtype = np.moveaxis(inputs[0].handle.data, self.axis, 0), inputs[0].dtype
    distance = 1
    while distance < len(data):
        joined = _combine(self, np.roll(data, distance, 0), data, dtype)
        data = np.concatenate([data[:distance], joined[distance:]])
        distance *= 2
    return [self.to_tensor(np.moveaxis(data, 0, self.axis), dtype)]


_ASSEMBLY: dict[str, Callable[..., Any]] = {}
_ASSEMBLY["cvt.rn.bf16x2.f32"] = lambda x: x.to(tl.bfloat16).to(tl.float32)
_ASSEMBLY["cvt.rna.tf32.f32"] = lambda x: tl.where(
    x != x, x, ((x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13).to(tl.float32, bitcast=True)
)
_ASSEMBLY["shf.r.wrap.b32"] = lambda x, shift, mask, flip, high: (
    ((x >> shift & mask) ^ flip).to(tl.float32) + {0x4B: 2.0**23, 0x43: 2.0**7, 0x64: 2.0**10}[high.handle.data.item()]
)
_ASSEMBLY["shl.b32"] = lambda x: x
_ASSEMBLY["rcp.approx.ftz.f32"] = lambda x: 1.0 / x
_ASSEMBLY["tanh.approx.f32"] = lambda x: _elementwise(torch.tanh)(x)
_ASSEMBLY["ex2.approx.ftz.f32"] = lambda x: tl.exp2(x)

_LIBDEVICE: dict[str, Any] = {name: vars(torch).get(name) for name in vars(libdevice) if name[0] != "_"}
_LIBDEVICE["nearbyint"] = torch.round
_LIBDEVICE["div_rn"] = torch.div
# Torch's gives NaN where a / b overflows.
_LIBDEVICE["fmod"] = lambda a, b: torch.from_numpy(np.fmod(a.numpy(), b.numpy()))
_LIBDEVICE["logb"] = lambda x: torch.where(x.isfinite() & (x != 0), x.frexp().exponent - 1, x.abs().log2())
_LIBDEVICE["cyl_bessel_i0"] = torch.special.i0
_LIBDEVICE["cyl_bessel_i1"] = torch.special.i1
_LIBDEVICE["erfcx"] = torch.special.erfcx
_LIBDEVICE["normcdfinv"] = torch.special.ndtri
_LIBDEVICE["j0"] = torch.special.bessel_j0
_LIBDEVICE["j1"] = torch.special.bessel_j1
_LIBDEVICE["y0"] = torch.special.bessel_y0
_LIBDEVICE["y1"] = torch.special.bessel_y1

_FIXES["libdevice."] = [(libdevice, name, _elementwise(own)) for name, own in _LIBDEVICE.items() if callable(own)]
_FIXES["tl.inline_asm"] = [
    (tl, "inline_asm_elementwise", lambda text, _, args, dtype, *__: _ASSEMBLY[text.split()[0]](*args).to(dtype)),
    (_BUILDER, "get_bf16", lambda number: _cast(_BUILDER.get_fp32(number), tl.bfloat16)),
]
_FIXES["tl.range"] = [(tl, "range", _range)]
_FIXES["tl.dot"] = [(_BUILDER, "create_dot", _dot)]
_FIXES["tl.associative_scan"] = [(interpreter.ScanOps, "generic_scan", _scan)]
# On a GPU, a misaligned tensor is copied.
_FIXES["tensordesc"] = [(interpreter.TensorDescHandle, "validate", lambda self: None)]
