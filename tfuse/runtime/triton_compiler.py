"""Adapts Triton's compiler, whose entry points below `kernel[grid]` are private."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tfuse.errors import OptionError
from tfuse.runtime.cuda_driver import Binary
from tfuse.sched.device import WARP


@dataclass(frozen=True)
class KernelReport:
    """What the assembler made of one kernel."""

    name: str
    registers: int  # a thread
    spills: int  # bytes of a thread's stack
    load_widths: tuple[int, ...]  # the distinct sizes of its global loads, in bytes
    store_widths: tuple[int, ...]


def capability(target: str) -> int:
    if not isinstance(target, str) or not (match := re.fullmatch(r"sm_(\d{2,3})", target)):
        raise OptionError(f"{target!r} is not a target; name one such as 'sm_90'")
    return int(match[1])


def compile_kernel(
    function: Any, types: Sequence[str], aligned: Sequence[bool], options: Mapping[str, Any], arch: int
) -> Any:
    attrs = {(n,): [["tt.divisibility", 16]] for n, is_aligned in enumerate(aligned) if is_aligned}
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), {}, attrs)
    defaults = {"debug": False, "sanitize_overflow": False, "enable_fp_fusion": True}
    return triton.compile(source, target=GPUTarget("cuda", arch, WARP), options={**defaults, **options})


def binary(compiled: Any) -> Binary:
    parameters = compiled.asm["ptx"].partition(".entry ")[2].partition(")")[0].count(".param")
    metadata = compiled.metadata
    return Binary(compiled.name, compiled.asm["cubin"], metadata.num_warps * WARP, metadata.shared, parameters)


def report(compiled: Any) -> KernelReport:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.findall(rf"{field}:(\d+)", usage)[0]) for field in ("REG", "STACK"))
    ptx = compiled.asm["ptx"]

    def widths(instruction: str) -> set[int]:
        found = re.findall(rf"\b{instruction}\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
        return {int(count or 1) * int(bits) // 8 for count, bits in found}

    copies = {int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, (\w+)", ptx)}
    return KernelReport(
        compiled.name, registers, stack, tuple(sorted(widths("ld") | copies)), tuple(sorted(widths("st")))
    )
