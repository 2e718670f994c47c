"""Collects the lines, names and parameters of one kernel."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import sympy
import torch

from tfuse.graph.extents import Extent, canonical

POINTER_TYPES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


class Part(NamedTuple):
    """A buffer that lies inside a tensor, so many elements from its start."""

    tensor: Hashable
    start: int


class Writer:
    """The text of a kernel so far, and the parameters that it has asked for."""

    def __init__(self, wide: bool) -> None:
        self.wide = wide  # whether offsets need 64 bits
        self.lines: list[str] = []
        self.pointers: dict[Hashable, tuple[str, str]] = {}
        self.scalars: dict[tuple[Extent, str], str] = {}
        self.matrices: dict[tuple[str, str], str] = {}  # by what the host makes a descriptor of, and by its type
        self._depth = 1
        self._counts: Counter[str] = Counter()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth += 1
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self._depth -= 1

    def name(self, stem: str) -> str:
        """A new identifier. Only letters and digits of the stem survive, so no name can become code."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_") or "v"
        stem = f"v{stem}" if stem[0].isdigit() else stem
        self._counts[stem] += 1
        return f"{stem}_{self._counts[stem] - 1}"

    def pointer(self, key: Hashable, dtype: torch.dtype, stem: str) -> str:
        if isinstance(key, Part):
            whole = self.pointer(key.tensor, dtype, stem)
            return f"({whole} + {key.start})" if key.start else whole
        if key not in self.pointers:
            self.pointers[key] = self.name(stem), f"*{POINTER_TYPES[dtype]}"
        return self.pointers[key][0]

    def scalar(self, value: Extent, kind: str) -> str:
        if (value, kind) not in self.scalars:
            self.scalars[value, kind] = self.name("n")
        return self.scalars[value, kind]

    def matrix(self, description: str, dtype: torch.dtype, block: Sequence[Extent]) -> str:
        key = description, f"tensordesc<{POINTER_TYPES[dtype]}[{','.join(map(str, block))}]>"
        if key not in self.matrices:
            self.matrices[key] = self.name("matrix")
        return self.matrices[key]

    def size(self, extent: Extent) -> str:
        """The host computes a symbolic extent. Its constant factor is printed, so that Triton sees alignment."""
        if isinstance(extent, int):
            return str(extent)
        factor, rest = extent.as_content_primitive()
        factor, rest = (factor, rest) if factor.is_Integer else (sympy.S.One, extent)
        name = self.scalar(canonical(rest), "i64" if self.wide else "i32")
        return name if factor == 1 else f"({factor} * {name})"
