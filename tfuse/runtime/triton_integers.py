"""Keeps the faults that Triton's LLVM and ptxas have in integer arithmetic away from tfuse's kernels.

Exported files get a copy, and workers import this without torch.
"""

import functools
import re
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend


def without_promises(llvm_ir: str) -> str:
    """Drops the flags by which an op on a vector of integers promises, for one, not to overflow.

    They hold only in the lanes that are used. LLVM packs two lanes into 64 bits as if they held in both, so an idle
    lane's overflow can run into its neighbour: into an index or a mask, since those are what it makes vectors of.
    """
    return re.sub(r"( (nuw|nsw|exact|disjoint|nneg|samesign))+(?=( \w+)? <\d+ x i)", "", llvm_ir)


def without_negations(ptx: str) -> str:
    """Writes `~x + 1` for `-x` where ptxas gets that wrong.

    Before 13.4 it can lose the sign of an operand as it joins two minima or maxima (PyTorch's #190973). In 16 bits,
    release 12 makes 32768 of -32768, which has to wrap around.
    """
    compared = set(re.findall(r"%r\d+", "".join(re.findall(r"\b(?:min\.s32|max\.s32|mov\.b32)\s.*", ptx))))
    ptx = re.sub(r"abs\.s16\s+(\S+), (\S+);", r"{ .reg .b16 minus; neg.s16 minus, \2; max.s16 \1, \2, minus; }", ptx)

    def complemented(match: re.Match[str]) -> str:
        bits, result, x = match.groups()
        is_safe = bits == "32" and result not in compared
        return match[0] if is_safe else f"not.b{bits} {result}, {x}; add.s{bits} {result}, {result}, 1;"

    return re.sub(r"neg\.s(16|32)\s+(\S+), (\S+);", complemented, ptx)


@functools.cache
def correct_integers() -> None:
    """From now on. Other kernels than tfuse's stay as they are."""
    make_ptx = CUDABackend.make_ptx

    def make_corrected_ptx(backend: Any, llvm_ir: str, *args: Any) -> Any:
        if "void @tfuse_" not in llvm_ir:
            return make_ptx(backend, llvm_ir, *args)
        return without_negations(make_ptx(backend, without_promises(llvm_ir), *args))

    CUDABackend.make_ptx = make_corrected_ptx
