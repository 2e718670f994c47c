"""Pieces of real models that move each byte once, in whole sectors."""

import torch
import torch.nn.functional as F
from harness import check, kernels, meta, rand

import tfuse


def only_kernel(fn, *args):
    (plan,) = tfuse.explain(fn, *args).plans
    (kernel,) = kernels(plan)
    return kernel


def test_a_transposition_merges_the_sides_of_an_image():
    kernel = only_kernel(lambda x: x.permute(0, 3, 1, 2).contiguous(), meta(64, 126, 126, 128))
    assert ".merge(" in repr(kernel.schedule)


def test_a_store_that_is_contiguous_over_short_axes_has_them_merged():
    def unpatched(x):
        y = x.softmax(-1).view(128, 4, 16, 240).permute(0, 3, 2, 1)
        return y.reshape(-1, 4, 2, 2).transpose(1, 2).reshape(128, 240, 8, 8)

    assert repr(only_kernel(unpatched, meta(512, 16, 240)).schedule).count(".merge(") == 3


def test_a_cat_that_is_stored_and_normalized_is_loaded_once():
    def prepended(x, token):
        x = torch.cat((token.expand(len(x), 1, -1), x), 1)
        return x, x.softmax(-1)

    assert len(only_kernel(prepended, meta(128, 196, 768), meta(1, 1, 768)).schedules) == 1
    check(prepended, rand(2, 5, 24), rand(1, 1, 24))


def test_an_average_pool_shares_the_kernel_that_stores_its_input():
    def pooled(x):
        y = F.silu(x.permute(0, 3, 1, 2))
        return y, F.avg_pool2d(y, (2, 3))

    assert only_kernel(pooled, meta(128, 14, 15, 1536)).launches == 1
    check(pooled, rand(2, 4, 6, 5, grad=True))
    check(lambda x: pooled(x.contiguous().permute(0, 2, 3, 1)), rand(2, 5, 4, 6, dtype=torch.bfloat16))
