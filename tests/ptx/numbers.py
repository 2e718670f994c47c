"""A register holds 64 bits for each thread. These turn them into the numbers of a PTX type, and back."""

import re
from functools import cache

import numpy as np
import torch

_BYTE_FLOATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@cache
def width(kind):
    if kind.endswith("x2"):
        return 2 * width(kind[:-2])
    return 1 if kind == "pred" else 8 if kind in _BYTE_FLOATS else int(re.search(r"\d+", kind)[0])


def is_float(kind):
    return kind[0] in "fet" or kind.startswith("bf")


def low(bits, count):
    return bits & np.uint64(2**count - 1)


def read(bits, kind):
    """As float64, int64 or uint64."""
    if kind in _BYTE_FLOATS:
        return torch.from_numpy(bits.astype(np.uint8)).view(_BYTE_FLOATS[kind]).double().numpy()
    if kind == "bf16":
        return read(bits << np.uint64(16), "f32")
    if kind == "tf32":
        return read(bits & np.uint64(0xFFFFE000), "f32")
    size = width(kind) // 8
    if is_float(kind):
        return bits.astype(f"u{size}").view(f"f{size}").astype(np.float64)
    return bits.astype(f"i{size}").astype(np.int64) if kind[0] == "s" else low(bits, width(kind))


def written(numbers, kind, rounding=None):
    if not is_float(kind):
        return low(np.asarray(numbers).astype(np.uint64), width(kind))
    if kind in _BYTE_FLOATS:
        most = torch.finfo(_BYTE_FLOATS[kind]).max
        return (
            torch.from_numpy(numbers).clamp(-most, most).to(_BYTE_FLOATS[kind]).view(torch.uint8).numpy().astype("u8")
        )
    if kind in ("bf16", "tf32"):
        bits, dropped = written(numbers, "f32"), 16 if kind == "bf16" else 13
        half = 0 if rounding == "rz" else 2 ** (dropped - 1) - (rounding != "rna") * (~bits >> dropped & 1)
        return np.where(np.isnan(numbers), 0x7FFFFFFF, bits + half) >> dropped << (0 if kind == "bf16" else dropped)
    size = width(kind) // 8
    near = numbers.astype(f"f{size}")
    if rounding in ("rz", "rm", "rp"):
        goal = {"rz": 0, "rm": -np.inf, "rp": np.inf}[rounding]
        is_past = (
            abs(near) > abs(numbers) if rounding == "rz" else near > numbers if rounding == "rm" else near < numbers
        )
        near = np.where(is_past, np.nextafter(near, near.dtype.type(goal)), near)
    return near.view(f"u{size}").astype(np.uint64)


def halves(bits, kind):
    return [low(bits, width(kind) // 2), bits >> np.uint64(width(kind) // 2)]


def joined(parts, count):
    """The first is the lowest."""
    return sum(low(part, count) << np.uint64(n * count) for n, part in enumerate(parts))
