"""A lane of a vector that overflows, and that nothing uses, stays out of its neighbour."""

import pytest
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from tfuse.runtime.triton_vectors import correct_vectors, without_promises

# Without the correction, Triton 3.6 gives `(idle * 256 | used << 33) >> 32` for the last store.
SHIFTED_PAIR = """
target triple = "nvptx64-nvidia-cuda"
define ptx_kernel void @tfuse_pair(i32 %idle, i32 %used, ptr addrspace(1) %out) {
  %half = insertelement <2 x i32> poison, i32 %idle, i64 0
  %pair = insertelement <2 x i32> %half, i32 %used, i64 1
  %shifted = shl nuw nsw <2 x i32> %pair, <i32 8, i32 1>
  %spread = shufflevector <2 x i32> %shifted, <2 x i32> poison, <8 x i32> splat (i32 1)
  %indices = sub <8 x i32> <i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7, i32 8>, %spread
  %index = extractelement <2 x i32> %shifted, i64 1
  store volatile <8 x i32> %indices, ptr addrspace(1) %out
  store volatile i32 %index, ptr addrspace(1) %out
  ret void
}
"""


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_no_result_depends_on_an_idle_lane(arch):
    correct_vectors()
    backend = make_backend(GPUTarget("cuda", arch, 32))
    llvm.init_targets()
    ptx = backend.make_ptx(SHIFTED_PAIR, {}, backend.parse_options({}), arch)
    assert "[tfuse_pair_param_1]" in ptx
    assert "[tfuse_pair_param_0]" not in ptx


@pytest.mark.parametrize(
    ("line", "corrected"),
    [
        ("%c = or disjoint <2 x i16> %a, %b", "%c = or <2 x i16> %a, %b"),
        ("%c = icmp samesign ult <16 x i32> %a, %b", "%c = icmp ult <16 x i32> %a, %b"),
        ("%b = zext nneg <4 x i8> %a to <4 x i32>", "%b = zext <4 x i8> %a to <4 x i32>"),
        ("%c = mul nuw nsw i32 %a, %b", "%c = mul nuw nsw i32 %a, %b"),
    ],
)
def test_only_vectors_lose_their_promises(line, corrected):
    assert without_promises(line) == corrected
