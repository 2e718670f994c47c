"""The PTX of tfuse's kernels holds neither of the two forms that ptxas 12 gets wrong on Hopper."""

import re

import pytest
import torch
from harness import meta

import tfuse
from tfuse.runtime.launchable import Launchable
from tfuse.runtime.support import execute
from tfuse.runtime.triton_wgmma import corrected


@pytest.mark.parametrize("constant", [-4611685949707911136, 4611686293338849282, 32, -64])
def test_a_descriptor_is_added_up_in_words(constant):
    ptx = corrected(f"add.s64 %rd2, %rd1, {constant};\nadd.s64 %rd3, %rd1, 8;\nwgmma.mma_async.x {{%r1}}, %rd2, %rd2;")
    low, high = map(int, re.findall(r"add.s32 \w+, \w+, (-?\d+)", ptx))
    assert ((1024 + low) % 2**32 + (high << 32)) % 2**64 == (1024 + constant) % 2**64
    assert re.findall(r"add.s64 (%rd\d)", ptx) == ["%rd3"]


def test_no_multiplication_reads_registers_across_iterations():
    def rewrite(schedule):
        tiles = (
            schedule.reset().split("j", 128).split("k", 128).reorder("j.outer", "k.outer", "j.inner", "k.inner", "i")
        )
        for axis in ("j.inner", "k.inner", "i"):
            tiles = tiles.parallelize(axis, "lane")
        return tiles.parallelize("j.outer", "grid").dot("k.inner").pipeline("k.outer", 3).warps(8)

    weight = torch.empty(4096, 4096, dtype=torch.int8, device="meta")
    options = {"products": "generated", "schedule": lambda segment: rewrite(segment.schedule)}
    (plan,) = tfuse.explain(lambda x, w: x @ w.to(x.dtype).T, meta(16, 4096), weight, **options).plans
    (kernel,) = (own for own in execute(plan.segments[-1].source).values() if isinstance(own, Launchable))
    ptx = kernel.compile(90).ptx
    loop = ptx[ptx.rindex("wgmma.mma_async") :].partition("bra")[0]
    assert re.match(r"\S+ \{[^}]*\}, \{", loop)
    assert "wgmma.wait_group.sync.aligned 0" in loop
