"""Keeps two faults of ptxas away from Hopper's tensor cores, by editing the PTX of tfuse's kernels.

Triton 3.6 brings ptxas 12.8, which has both. Exported files get a copy, and workers import this without torch.
"""

import functools
import re
from typing import Any

from triton.backends.nvidia.compiler import CUDABackend


def _in_words(ptx: str) -> str:
    """ptxas may add a matrix descriptor's low word to its high one (Triton's #11366). No sum carries between them."""
    descriptors = set(re.findall(r"%rd\d+", "".join(re.findall(r"wgmma\.mma_async.*", ptx))))

    def split(match: re.Match[str]) -> str:
        low = (int(match[3]) + 2**31) % 2**32 - 2**31
        sums = f"add.s32 low, low, {low}; add.s32 high, high, {(int(match[3]) - low) >> 32};"
        words = (
            f"{{ .reg .b32 low, high; mov.b64 {{low, high}}, {match[2]}; {sums} mov.b64 {match[1]}, {{low, high}}; }}"
        )
        return words if match[1] in descriptors else match[0]

    return re.sub(r"add\.s64\s+(%rd\d+), (%rd\d+), (-?\d+);", split, ptx)


def _awaited(block: str) -> str:
    """In a loop, ptxas before 13.3 reuses registers that a multiplication is still reading (Triton's #9433)."""
    commit, wait = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0;"
    *from_registers, rest = re.split(r"wgmma\.mma_async\S+ \{[^}]*\}, \{", block)
    if not from_registers or wait in rest:
        return block
    return f"{commit} {wait}".join(block.rsplit(commit, 1))


def corrected(ptx: str) -> str:
    return "".join(map(_awaited, re.split(r"(\bbra\b|\$L__BB\w+:)", _in_words(ptx))))


@functools.cache
def correct_wgmma() -> None:
    """From now on. Other kernels than tfuse's stay as they are."""
    make_ptx = CUDABackend.make_ptx

    def make_corrected_ptx(*args: Any) -> str:
        ptx: str = make_ptx(*args)
        return corrected(ptx) if ".entry tfuse_" in ptx and "wgmma" in ptx else ptx

    CUDABackend.make_ptx = make_corrected_ptx
