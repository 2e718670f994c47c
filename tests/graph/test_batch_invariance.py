"""With `batch_invariant`, a row's bits do not depend on how many rows came with it."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, kernels, meta, param, rand

import tfuse

PROGRAMS = {
    "sum": lambda x: x.float().sum(1),
    "softmax": lambda x: x.float().softmax(1),
    "norms": lambda x: F.rms_norm(F.layer_norm(x * 1.1 + x.flip(1), x.shape[1:]).tanh(), x.shape[1:]),
    "two dimensions": lambda x: x.float().unflatten(1, (5, -1)).var((1, 2)),
    "entropy": lambda x: (x.float().softmax(1) * x.float().log_softmax(1)).sum(1),
}
ROWS, WIDTHS = ((1, 7, 3000), (130, 40000)) if DEVICE == "cuda" else ((1, 3), (45,))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_keep_their_bits_whatever_the_batch_and_the_tiles(name, width, request):
    x = rand(ROWS[-1], width, dtype=torch.bfloat16)
    results = [tfuse.fuse(PROGRAMS[name], batch_invariant=True)(x[:rows])[0] for rows in ROWS]
    if width < 1000:
        request.getfixturevalue("tiny_device")
        results.append(tfuse.fuse(PROGRAMS[name], batch_invariant=True)(x[:2])[0])
    assert all(torch.equal(result, results[0]) for result in results)


def test_invariant_results_match_eager():
    def fn(x, w):
        return F.layer_norm(x, (37,), w).softmax(1), x.detach().prod(0), x[:0].sum(0)

    check(fn, param(6, 37), param(37), batch_invariant=True)


def test_a_schedule_that_would_change_the_order_is_refused():
    def looped(segment):
        return segment.schedule.reset().split("j", 8).parallelize("j.inner", "lane")

    with pytest.raises(tfuse.ScheduleError, match="batch-invariant sum along 'j'"):
        tfuse.fuse(lambda x: x.sum(1), batch_invariant=True, schedule=looped)(rand(4, 64))


def test_an_invariant_norm_is_still_one_pass():
    (plan,) = tfuse.explain(lambda x: F.layer_norm(x, (4096,)), meta(8192, 4096), batch_invariant=True).plans
    assert [segment.bytes for segment in kernels(plan)] == [2 * 2 * 8192 * 4096]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.long)], ids=str)
def test_generated_products(dtype):
    def fn(x, w, bias, v):
        return F.linear(F.linear(F.rms_norm(x, (200,)), w, bias).relu(), v).float().softmax(-1)

    x, *weights = (rand(*shape, dtype=dtype) / 8 for shape in ((70, 200), (40, 200), (40,), (24, 40)))
    options = {"batch_invariant": True, "products": "auto"}
    (plan,) = check(fn, x, *weights, **options)
    assert "library" not in [own.kind for own in plan.segments]
    fused = tfuse.fuse(fn, **options)
    whole = fused(x, *weights)
    for rows in (1, 5):
        assert torch.equal(fused(x[:rows], *weights), whole[:rows])


def test_a_quantized_weight_is_rounded_but_not_stored():
    def fn(x, codes, scales):
        return F.linear(x, codes.to(x.dtype) * scales)

    (plan,) = tfuse.explain(
        fn, meta(8, 4096), meta(4096, 4096, dtype=torch.int8), meta(4096, 1), batch_invariant=True
    ).plans
    assert plan.peak_bytes < 1e6
    x, *weight = rand(70, 200).bfloat16(), rand(40, 200, dtype=torch.int8), rand(40, 1).bfloat16()
    fused = tfuse.fuse(fn, batch_invariant=True)
    assert torch.equal(fused(x[:3], *weight), fused(x, *weight)[:3])


def test_a_product_whose_depth_is_two_dimensions():
    args, options = (meta(2, 16, 31), meta(2, 40, 31)), {"products": "auto", "batch_invariant": True}
    (plan,) = tfuse.explain(lambda a, b: torch.einsum("bmk,bnk->mn", a, b), *args, **options).plans
    assert "tl.dot" in plan.source
