"""What the automatic schedule must avoid, since it ran far slower than its price on an H100."""

import re

import torch
from harness import kernels, meta

import tfuse


def source_of(fn, *args):
    (plan,) = tfuse.explain(fn, *args).plans
    return max(kernels(plan), key=lambda segment: segment.predicted_seconds).source


def test_a_loop_that_transposes_has_no_stages():
    def dot(x, y, weight):
        return (x * weight * y.mT).sum(-1)

    x, y, weight = meta(32, 1521, 1024), meta(32, 1024, 1521), meta(1024, dtype=torch.float32)
    assert "num_stages" not in source_of(dot, x, y, weight)


def test_many_single_loads_get_registers_to_be_issued_together():
    def gated(x, y):
        return (x + y)[:, ::2].sigmoid() * (x + y)[:, 1::2]

    assert "maxnreg" in source_of(gated, *[meta(16384, 5760, dtype=torch.float32) for _ in "xy"])


def test_a_transposed_store_that_splits_sectors_has_long_runs():
    source = source_of(lambda x: x.mT.contiguous(), meta(64, 126 * 126, 128, dtype=torch.float32))
    assert min(map(int, re.findall(r"k_inner_0 = tl.arange\(0, (\d+)\)", source))) >= 128


def test_a_short_softmax_is_not_cut_in_two_to_peel_its_folds():
    for width in (65, 77, 98, 114, 127):
        assert tfuse.explain(lambda x: x.softmax(-1), meta(2**25 // width, width)).plans[0].launches == 1


def test_a_row_that_would_leave_a_quarter_of_its_lanes_idle_is_unrolled():
    assert "tl.arange(0, 1024)" not in source_of(lambda x: x.softmax(-1), meta(65536, 768))


def test_the_copies_of_an_unrolled_row_count_towards_its_tile():
    x, affine = meta(32768, 2049).requires_grad_(), meta(2049).requires_grad_()
    _, backward = tfuse.explain(torch.nn.functional.layer_norm, x, [2049], affine, affine + 1).plans
    assert len(kernels(backward)) == 1
