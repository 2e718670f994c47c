"""Keeps a fault of the LLVM in Triton 3.6 away from tfuse's kernels.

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


@functools.cache
def correct_vectors() -> None:
    """From now on. Other kernels than tfuse's stay as they are."""
    make_ptx = CUDABackend.make_ptx

    def make_corrected_ptx(backend: Any, llvm_ir: str, *args: Any) -> Any:
        return make_ptx(backend, without_promises(llvm_ir) if "void @tfuse_" in llvm_ir else llvm_ir, *args)

    CUDABackend.make_ptx = make_corrected_ptx
