"""The faults that LLVM and ptxas have in integer arithmetic stay out of tfuse's kernels."""

import os
import re
from unittest import mock

import pytest
import torch
from harness import DEVICE, check, meta
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.tools.disasm import get_sass

import tfuse
from tfuse.runtime.launchable import Launchable
from tfuse.runtime.support import execute
from tfuse.runtime.triton_integers import correct_integers, without_negations, without_promises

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
    correct_integers()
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


def assembled(fn, dtype, arch):
    """Anew, since Triton's cache knows nothing of the corrections."""
    (segment,) = tfuse.explain(fn, meta(4096, 4096, dtype=dtype)).plans[0].segments
    (kernel,) = (own for own in execute(segment.source).values() if isinstance(own, Launchable))
    with mock.patch.dict(os.environ, TRITON_ALWAYS_COMPILE="1"):
        return kernel.compile(arch)


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("fn", [lambda x: (-x).amax(-1), lambda x: x.abs().amax(-1), lambda x: (-x).amin(-1)])
def test_each_element_of_an_extreme_changes_its_sign(fn, arch):
    """Without the correction, the machine code negates 24 of a thread's 32."""
    sass = get_sass(assembled(fn, torch.int32, arch).cubin)
    assert len(re.findall(r" -R\d|IABS|RZ, 0x33, !PT", sass)) >= 4 * sass.count("LDG.E.128") > 0


@pytest.mark.parametrize("fn", [lambda x: x.abs() < 5, lambda x: (-x).int()])
def test_no_negation_of_16_bits_reaches_the_assembler(fn):
    ptx = assembled(fn, torch.int16, 90).ptx
    assert "not.b16" in ptx
    assert not re.search(r"(neg|abs)\.s16", ptx)


def test_a_negation_that_is_not_compared_stays():
    ptx = "neg.s32 %r1, %r2;\nneg.s32 %r12, %r2;\nmax.s32 %r3, %r4, %r12;"
    assert without_negations(ptx) == ptx.replace("neg.s32 %r12, %r2;", "not.b32 %r12, %r2; add.s32 %r12, %r12, 1;")


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_negations_give_eagers_values_wherever_the_extreme_lies(dtype):
    def negated(x):
        return (-x).amax(-1), (-x).amin(-1), x.abs().amax(-1), x.abs() < 5, (-x).long(), (-x).clamp(min=3).amax(-1)

    x = torch.zeros(3, 64, 64, dtype=dtype, device=DEVICE)
    x.diagonal(dim1=1, dim2=2).copy_(torch.tensor([[-7], [7], [torch.iinfo(dtype).min]]))
    check(negated, x)
