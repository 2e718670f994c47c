"""The structure of full-size plans: launches, bytes moved, vector widths. Nothing here runs or is timed."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from harness import kernels, meta

import tfuse
from tfuse.segment import pricing
from tfuse.segment.merging import Search
from tfuse.segment.pricing import Pricer

M, N = 8192, 2048
BYTES = M * N * 2


def plans(fn, *args):
    return tfuse.explain(fn, *args).plans


def passes(plan):
    return sum(segment.bytes for segment in kernels(plan)) / BYTES


def swiglu(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def rope(x):
    low, high = x.view(M, -1, 128).chunk(2, -1)
    return torch.cat([low * 0.6 - high * 0.8, high * 0.6 + low * 0.8], -1)


def block_scale(x):
    blocks = x.view(M, -1, 64)
    return blocks / blocks.abs().amax(-1, keepdim=True)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: F.gelu(x * 2 + 1), 2),
        (lambda x: x.softmax(-1), 2),
        (lambda x: F.layer_norm(x, (N,)), 2),
        (lambda x: x.t().contiguous(), 2),
        (lambda x: x.sum(1), 1),
        (lambda x: x.cumsum(1), 2),
        (swiglu, 1.5),
        (rope, 2),
        (block_scale, 2),
    ],
)
def test_one_launch_moves_each_byte_once_in_wide_accesses(fn, expected):
    (plan,) = plans(fn, meta(M, N))
    assert plan.launches == 1
    assert passes(plan) == pytest.approx(expected, rel=0.02)
    report = kernels(plan)[0].compile("sm_90")
    assert (report.spills, report.load_widths) == (0, (16,))


def test_a_norms_backward_reads_its_inputs_once_for_all_three_gradients():
    args = meta(M, N, grad=True), meta(N, grad=True), meta(N, grad=True)
    forward, backward = plans(lambda x, w, b: F.layer_norm(x, (N,), w, b), *args)
    assert (forward.launches, backward.launches) == (1, 2)
    assert passes(backward) < 3.6


def test_backward_recomputes_a_mask_rather_than_load_it():
    x = meta(32, 256, 32, 64).contiguous(memory_format=torch.channels_last).requires_grad_()
    _, backward = plans(lambda x: F.batch_norm(x, None, None, training=True).relu(), x)
    assert passes(backward) < 5.3


def test_cross_entropy_stores_nothing_large_but_the_gradient():
    args = meta(512, 32768, grad=True), meta(512, dtype=torch.int64)
    forward, backward = plans(lambda x, labels: F.cross_entropy(x.float(), labels), *args)
    assert passes(forward) < 1.1
    assert (backward.launches, round(passes(backward), 1)) == (1, 2)


def test_a_cheap_value_is_recomputed_and_a_dear_small_one_is_stored():
    (cheap,) = plans(lambda x: ((y := x.float() * 2).sum(0), y.t().contiguous().bfloat16() @ x), meta(M, N))
    assert sum(segment.bytes for segment in kernels(cheap)) < 4 * BYTES
    (dear,) = plans(lambda x, table: x + table.sum(0), meta(M, N), meta(4096, N))
    assert passes(dear) < 2.7


def test_lanes_that_never_meet_share_a_dimension_and_do_not_spill():
    (plan,) = plans(lambda x: x.softmax(-1), meta(6, 140000, dtype=torch.float32))
    assert plan.launches == 2
    assert kernels(plan)[0].compile("sm_90").spills == 0


def test_a_divergence_of_long_rows_takes_one_sweep():
    def divergence(x, y):
        p, q = x.float().log_softmax(-1), y.float().log_softmax(-1)
        return (p.exp() * (p - q)).sum(-1)

    (plan,) = plans(divergence, meta(1024, 1 << 18), meta(1024, 1 << 18))
    assert passes(plan) == pytest.approx(2 * 16, rel=0.02)


def test_a_long_fold_is_spread_over_the_grid():
    (plan,) = plans(lambda x: x.sum(), meta(M, N))
    assert plan.launches == 2
    assert "grid" in kernels(plan)[0].schedule.roles.values()


def test_an_odd_length_is_unswitched_to_keep_its_accesses_wide():
    (plan,) = plans(lambda x: x + 1, meta(M * N * 4 + 3))
    assert 16 in kernels(plan)[0].compile("sm_90").load_widths


@pytest.mark.long
def test_symbolic_shapes_keep_accesses_wide():
    plan = tfuse.fuse(lambda x, b: swiglu(x + b)).plan(meta(M - 1, 6000 * 2 - 32), meta(6000 * 2 - 32))
    assert kernels(plan)[0].compile("sm_90").load_widths == (16,)


def test_a_symbolic_plan_reports_the_sizes_it_was_traced_at():
    assert passes(tfuse.fuse(lambda x: x + 1).plan(meta(M - 3, N - 16))) == pytest.approx(2, rel=0.02)


@pytest.mark.long
def test_equal_layers_share_their_kernels():
    def layers(count):
        def fn(x, w):
            for _ in range(count):
                x = x + F.gelu(F.layer_norm(x, (N,)) @ w) @ w
            return x

        return tfuse.explain(fn, meta(M, N), meta(N, N), products="library").plans[0]

    assert passes(layers(4)) == pytest.approx(2 + 4 * 2 + 3 * 4 + 3, rel=0.01)
    assert layers(4).source.count("@launchable") == layers(12).source.count("@launchable")


def test_independent_tensors_share_a_launch():
    (plan,) = plans(lambda xs: [x * 2 for x in xs], [meta(64 * n, 96) for n in range(1, 20)])
    assert plan.launches == 1


@pytest.mark.parametrize("activation", [F.silu, F.hardswish, F.leaky_relu])
def test_a_gated_layer_does_not_save_its_activation(activation):
    def layer(x, gate, up, down):
        return (activation(x @ gate) * (x @ up)) @ down

    shapes = (8192, 1024), (1024, 3072), (1024, 3072), (3072, 1024)
    forward, _ = tfuse.explain(layer, *(meta(*shape, grad=True) for shape in shapes)).plans
    assert [segment.bytes for segment in kernels(forward)] == [3 * 8192 * 3072 * 2]


def _normed_block(x, skip, weight, bias):
    return (F.batch_norm(x, None, None, weight, bias, training=True) + skip).relu()


def _planned_block():
    images = (meta(128 * 28 * 28, 512, grad=True) for _ in range(2))
    return plans(_normed_block, *images, meta(512, grad=True), meta(512, grad=True))


def _predicted(found):
    return sum(segment.predicted_seconds for plan in found for segment in plan.segments)


def test_estimates_spare_most_schedules_and_lose_no_time(monkeypatch):
    def planned():
        monkeypatch.setattr(Pricer, "_memo", OrderedDict())
        return _predicted(_planned_block()), sum(key[0] is pricing._scheduled for key in Pricer._memo)

    seconds, scheduled = planned()
    monkeypatch.setattr(Pricer, "roughly", Pricer.exactly)
    monkeypatch.setattr(Search, "_spares_less", lambda *_: False)
    thorough_seconds, thoroughly_scheduled = planned()
    assert seconds < 1.01 * thorough_seconds
    assert scheduled < thoroughly_scheduled / 2


def test_exact_prices_mend_estimates_by_which_every_merge_wins(monkeypatch):
    def both_ways(x):
        return (x.softmax(0) * 2).softmax(1).softmax(0)

    usual, roughly = _predicted(plans(both_ways, meta(M, N))), Pricer.roughly
    monkeypatch.setattr(Pricer, "roughly", lambda self, own: roughly(self, own)._replace(seconds=1e-6))
    assert _predicted(plans(both_ways, meta(M, N))) < 1.05 * usual


def test_a_variance_over_many_rows_is_spread_over_the_grid():
    images = meta(512, 960, 7, 7).contiguous(memory_format=torch.channels_last)
    (segment,) = kernels(plans(lambda x: torch.var_mean(x.float(), (0, 2, 3)), images)[0])
    assert segment.launches == 2
    assert segment.bytes < 1.5 * images.nbytes
