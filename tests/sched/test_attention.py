"""Chains of products with a softmax between them. No code knows them: they follow from laws on sums, and from masks."""

import re

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compare, kernels, meta, rand

import tfuse

INF = float("inf")
pytestmark = pytest.mark.usefixtures("long_rows")


def behind(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def attend(s, v):
    return s.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def causal(q, k, v):
    return attend(scores(q, k).masked_fill(behind(q, k) < 0, -INF), v)


def written_out(q, k, v):
    s = scores(q, k).float() + torch.full((q.shape[-2], k.shape[-2]), -INF, device=q.device).triu(1)
    weights = (s - s.amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(v.dtype) @ v


def by_its_log_sum_exp(q, k, v):
    s = scores(q, k).float().masked_fill(behind(q, k) < 0, -INF)
    return (s - s.logsumexp(-1, keepdim=True)).exp().to(v.dtype) @ v


def capped_window(q, k, v):
    is_near = (behind(q, k) >= 0) & (behind(q, k) < k.shape[-2] // 4)
    return attend(torch.where(is_near, 5 * torch.tanh(scores(q, k) / 5), -INF), v)


def ones_as_a_mask(q, k, v):
    return attend(scores(q, k).masked_fill(q.new_ones(q.shape[-2], k.shape[-2]).tril() == 0, -INF), v)


def no_normalizer(q, k, v):
    return (scores(q, k).sigmoid() * (behind(q, k) >= 0)) @ v


def edited(q, k, v):
    return (scores(q, k).softmax(-1) * (behind(q, k) & 3).to(v.dtype)) @ v


def grouped(q, k, v):
    return causal(q, *(x[:, :1].repeat_interleave(q.shape[1], 1) for x in (k, v)))


SKIPPING = causal, written_out, capped_window, ones_as_a_mask, no_normalizer, grouped, by_its_log_sum_exp


def small_tiles(segment):
    """Those that the test's sizes need for a mask to skip any."""
    if segment.kind != "product":
        return None
    schedule = segment.schedule.reset()
    products, roles = schedule.domain.products.values(), {}
    depths = {axis.name for own in products for axis in own.depth}
    for name, extent in schedule.axes.items():
        if extent > 32:
            schedule = schedule.split(name, 16)
            roles |= {f"{name}.inner": "lane", f"{name}.outer": "loop" if name in depths else "grid"}
        else:
            roles[name] = "lane" if extent > 8 else "grid"
    for name, role in roles.items():
        schedule = schedule.parallelize(name, role)
        schedule = schedule.dot(name) if role == "lane" and name.partition(".")[0] in depths else schedule
    loops = [name for name, role in roles.items() if role == "loop"]
    return schedule.skip(loops[-1]) if loops and schedule.dots else schedule


def heads(*shapes, dtype=torch.bfloat16, grad=False):
    return [rand(1, 2, *shape, dtype=dtype, grad=grad) for shape in shapes]


@pytest.mark.parametrize("fn", [*SKIPPING, edited])
def test_one_sweep_with_no_scores_in_memory(fn):
    (plan,) = tfuse.explain(fn, *(meta(2, 8, 4096, 64) for _ in "qkv"), products="auto").plans
    (segment,) = (own for own in plan.segments if own.kind != "no_op")
    assert segment.bytes < 8 * (2 * 8 * 4096 * 64 * 2)
    assert segment.source.count("tl.dot(") == 2
    assert ("stop_0" in segment.source, "start_0" in segment.source) == (fn in SKIPPING, fn is capped_window)


def test_an_odd_length_is_not_padded():
    (plan,) = tfuse.explain(causal, *(meta(2, 8, 4001, 64) for _ in "qkv"), products="auto").plans
    assert plan.launches == 1


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fn", [*SKIPPING, edited])
def test_values_where_tiles_are_skipped(fn, dtype):
    args = heads((53, 24), (70, 24), (70, 20), dtype=dtype)
    (plan,) = check(fn, *args, products="generated", schedule=small_tiles)
    assert len(kernels(plan)) == 1


@pytest.mark.parametrize("fill", [-INF, torch.finfo(torch.bfloat16).min], ids=["infinite", "finite"])
def test_rows_and_first_tiles_that_are_all_masked(fill):
    def fn(q, k, v):
        return attend(scores(q, k).masked_fill(behind(q, k) > -30, fill), v)

    q, k, v = heads((53, 24), (70, 24), (70, 20))
    compare(tfuse.fuse(fn, products="generated"), fn, q, k, v)
    check(fn, q * 100, k * 30, v, products="generated", schedule=small_tiles)


LOWEST = torch.finfo(torch.bfloat16).min


def added(q, k, v, mask):
    return attend(scores(q, k) + mask, v)


def filled(q, k, v, mask):
    return attend(scores(q, k).masked_fill(mask != 0, LOWEST), v)


def masked_twice(q, k, v, mask):
    return attend(torch.where(behind(q, k) >= 0, scores(q, k), LOWEST) + mask[-1:], v)


@pytest.mark.parametrize("fn", [added, filled, masked_twice])
def test_a_mask_that_is_loaded_or_finite_bounds_every_sweep(fn):
    plans = tfuse.explain(fn, *(meta(2, 8, 4096, 64, grad=True) for _ in "qkv"), meta(4096, 4096)).plans
    sweeps = [segment.source for plan in plans for segment in plan.segments if "tl.dot(" in segment.source]
    assert [source.count("tl.range(start_") for source in sweeps] == [1, 1, 1]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fill", [-INF, LOWEST], ids=["infinite", "finite"])
@pytest.mark.parametrize("fn", [added, filled, masked_twice])
def test_spans_with_holes_and_rows_that_have_none(fn, fill, monkeypatch):
    monkeypatch.setattr("tfuse.frontend.autograd.spans.LEAST_LENGTH", 1)
    monkeypatch.setattr("tfuse.frontend.autograd.spans.LEAST_SHARING", 1)
    q, k, v = heads((90, 16), (100, 16), (100, 16), grad=True)
    is_open = (behind(q, k).abs() < 20) & (torch.arange(100, device=DEVICE) % 7 > 0)
    is_open[40] = fill == -INF
    mask = torch.where(is_open, 0, fill).bfloat16()
    plans = check(fn, q, k, v, mask, products="generated", schedule=small_tiles)
    assert "tl.range(start_" in plans[0].source


def test_an_added_mask_skips_only_in_rows_whose_factor_is_finite():
    def fn(q, k, v, factor):
        mask = torch.full((53, 70), -INF, device=q.device).triu(-16)
        return ((scores(q, k) + mask).exp() * factor).to(v.dtype) @ v

    factor = rand(53, 1).index_fill(0, torch.tensor([3, 40], device=DEVICE), INF)
    (plan,) = check(fn, *heads((53, 24), (70, 24), (70, 20)), factor, products="generated", schedule=small_tiles)
    assert "stop_0" in plan.source


def test_a_bias_with_its_heads_innermost_is_copied_once():
    def fn(q, k, v, table, mask):
        return attend(scores(q, k) + (table.permute(2, 0, 1) + mask), v)

    args = (
        *(rand(3, 2, 80, 16, dtype=torch.bfloat16) for _ in "qkv"),
        rand(80, 80, 2).bfloat16(),
        rand(3, 1, 1, 80).bfloat16(),
    )
    (plan,) = check(fn, *args, products="generated")
    assert "a table for other kernels" in kernels(plan)[0].reason


def test_layers_that_share_a_stored_mask_all_keep_their_scores_out_of_memory():
    def fn(q, k, v, document):
        at = torch.arange(2048, device=q.device)
        is_open = (document[at][:, None] == document[at]) & (behind(q, k) >= 0)
        mask = torch.where(is_open, q.new_zeros(()), LOWEST)
        for _ in range(3):
            q = attend((scores(q, k) / 9).tanh() * 9 + mask, v)
        return q

    args = *(meta(1, 8, 2048, 128, grad=True) for _ in "qkv"), torch.empty(2048, dtype=torch.int64, device="meta")
    sources = "".join(plan.source for plan in tfuse.explain(fn, *args).plans)
    assert "8, 2048, 2048)" not in "".join(re.findall(r"empty\(.*", sources))


def documents(q, k, v, document):
    return attend(scores(q, k).masked_fill((document[:, None] != document) | (behind(q, k) < 0), -INF), v)


def test_masks_on_data_bound_the_loop_too():
    args = *heads(*[(70, 16)] * 3), torch.arange(70, device=DEVICE) // 27
    (plan,) = check(documents, *args, products="generated", schedule=small_tiles)
    assert "start_0" in plan.source
    args[2][..., :16, :] = torch.nan
    compiled = torch.compile(documents, backend="tfuse", options={"products": "generated", "schedule": small_tiles})
    assert not compiled(*args)[..., 32:, :].isnan().any()


@pytest.mark.parametrize("ids", [[5, -3, 5, 9], [2, 2, 7, 1]], ids=["scattered", "unsorted"])
def test_ids_need_no_order(ids):
    document = torch.tensor(ids, dtype=torch.int32, device=DEVICE).repeat_interleave(19)
    check(documents, *heads(*[(76, 16)] * 3), document, products="generated", schedule=small_tiles)


MASKS = {
    "or": lambda s, age: s.masked_fill((age < 0) | (age > 20), -INF),
    "not and": lambda s, age: s.masked_fill(~((age >= 0) & (age <= 20)), -INF),
    "not or": lambda s, age: s.where(~((age < 0) | (age > 20)), -INF),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_on_positions_is_applied_only_on_its_edges(name):
    def fn(q, k, v):
        return attend(MASKS[name](scores(q, k), behind(q, k)), v)

    (plan,) = check(fn, *heads(*[(64, 16)] * 3), products="generated", schedule=small_tiles)
    assert len(re.findall(r"if not .*\n.*tl.where", plan.source)) == 1


def test_a_distance_is_computed_in_floats():
    def fn(q, k, v):
        return attend(scores(q, k) + 0.1 * -behind(q, k).abs().clamp(max=30), v)

    (plan,) = check(fn, *heads((53, 16), (70, 16), (70, 16)), products="generated", schedule=small_tiles)
    assert re.search(r"sub_\d+ = convert_\d+\[:, None\] - convert_\d+\[None, :\]", plan.source)


@pytest.mark.parametrize(
    ("dtype", "options", "is_rough"),
    [
        (torch.bfloat16, {}, True),
        (torch.float16, {}, False),
        (torch.bfloat16, {"eager_rounding": True}, False),
        (torch.bfloat16, {"batch_invariant": True}, False),
    ],
)
def test_only_a_product_in_bfloat16_gets_the_rough_tanh(dtype, options, is_rough):
    x = torch.empty(256, 256, dtype=dtype, device="meta")
    (plan,) = tfuse.explain(lambda x: ((x @ x / 5).tanh(), x.tanh()), x, products="generated", **options).plans
    assert ("= rough_tanh(" in plan.source, "libdevice.tanh(" in plan.source) == (is_rough, True)


def dropped(q, k, v):
    return F.dropout(scores(q, k).softmax(-1), 0.5) @ v


def test_backward_computes_the_scores_again():
    plans = tfuse.explain(causal, *(meta(2, 8, 4096, 64, grad=True) for _ in "qkv"), products="auto").plans
    assert not [plan for plan in plans if "4096, 4096)" in "".join(re.findall(r"empty\(.*", plan.source))]
    assert sum(plan.source.count("tl.dot(") for plan in plans) == 2 + 7


@pytest.mark.long
def test_a_learned_shift_of_whole_rows_has_no_gradient():
    def fn(q, k, v, shift):
        return attend((q @ k.mT).float() + shift, v)

    check(fn, *heads((70, 8), (80, 8), (80, 8), grad=True), rand(70, 1, grad=True), products="generated")


@pytest.mark.sampled(14)
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize("fn", [*SKIPPING, edited])
def test_gradients(fn, scale):
    q, k, v = heads((100, 16), (120, 16), (120, 12))
    check(fn, *(x.requires_grad_() for x in (q * scale, k * scale, v)), products="auto")


@pytest.mark.long
def test_dropout_has_one_mask_in_both_passes():
    q, k = heads((100, 16), (120, 16), grad=True)
    v = torch.eye(120, dtype=q.dtype, device=DEVICE)[:, :20].expand(1, 2, -1, -1).clone().requires_grad_()
    result = tfuse.fuse(dropped, products="generated")(q, k, v)
    (gradient,) = torch.autograd.grad(result.sum(), v)
    torch.testing.assert_close(gradient[..., :20, 0], result.sum(-2), rtol=0.03, atol=0)


def test_few_queries_spread_the_keys_over_the_gpu():
    def fn(q, k, v, length):
        return attend(scores(q, k).masked_fill(torch.arange(k.shape[-2], device=k.device) >= length, -INF), v)

    length = torch.tensor(2900, device=DEVICE)
    (plan,) = check(fn, *heads((4, 32), (3000, 32), (3000, 32)), length, products="auto")
    assert [own.launches for own in kernels(plan)] == [2]


def test_eager_rounding_moves_no_rounding():
    (plan,) = check(causal, *heads(*[(20, 16)] * 3), products="generated", eager_rounding=True)
    assert "weighted" not in plan.source


def test_a_finite_mask_skips_nothing_where_a_score_may_make_up_for_it(monkeypatch):
    monkeypatch.setattr("tfuse.frontend.autograd.spans.LEAST_LENGTH", 1)
    q, k, v = heads((90, 16), (100, 16), (100, 16))
    mask = torch.where(behind(q, k) >= 0, 0, LOWEST).bfloat16()
    q[:, :, :20, 0], k[:, :, :20, 0] = 1, -INF
    q[:, :, 20:, 0] = q[:, :, 20:, 0].abs() + 1
    (plan,) = check(filled, q, k, v, mask, products="generated", schedule=small_tiles)
    assert "tl.range(start_" in plan.source


@pytest.mark.parametrize("by_data", [False, True], ids=["positions", "documents"])
def test_the_nan_of_a_row_that_is_masked_whole_reaches_every_key(by_data):
    def fn(q, k, v, of_query, of_key):
        is_open = of_query[:, None] == of_key if by_data else behind(q, k) >= 20
        return attend(scores(q, k) + torch.where(is_open, 0, -INF).to(q.dtype), v)

    documents = (torch.arange(n, device=DEVICE) // 40 + first for n, first in ((90, 0), (100, 1)))
    args = *heads((90, 16), (100, 16), (100, 16), grad=True), *documents
    _, backward = check(fn, *args, products="generated", schedule=small_tiles)
    assert "start_" in backward.source


def test_a_sink_whose_weights_are_returned():
    def fn(q, k, sink):
        s = scores(q, k)
        return torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]

    check(fn, *heads((53, 8), (70, 8)), rand(1).bfloat16())


@pytest.mark.parametrize(
    "kept", [lambda p: p.split([70, 1], -1)[0], lambda p: p.flip(-1)[..., :-1], lambda p: p.roll(1, -1)[..., :-1]]
)
def test_joined_columns_that_an_op_moves(kept):
    def fn(q, k, v, sink):
        s = scores(q, k)
        return kept(torch.cat([s, sink.expand(*s.shape[:-1], 1)], -1).softmax(-1)) @ v

    check(fn, *heads((53, 8), (70, 8), (70, 8)), rand(1).bfloat16())


@pytest.mark.filterwarnings("ignore:This overload")
def test_a_difference_with_its_factor_in_front():
    check(lambda a, b: a.sub(2, b), rand(4, grad=True), rand(4))


def with_a_sink(q, k, v, sink):
    s = scores(q, k).masked_fill(behind(q, k) < 3, -INF)
    joined = torch.cat([s, sink.view(-1, 1, 1).expand(*s.shape[:-1], 1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def with_sinks_in_front(q, k, v, sink):
    s = scores(q, k).masked_fill(behind(q, k) < 3, -INF)
    return torch.cat([sink.view(-1, 1, 1).expand(*s.shape[:-1], 2), s], -1).softmax(-1)[..., 2:] @ v


@pytest.mark.parametrize("fn", [with_a_sink, with_sinks_in_front])
def test_an_extra_column_costs_no_sweep(fn):
    plans = tfuse.explain(fn, *(meta(2, 8, 4096, 64, grad=True) for _ in "qkv"), meta(8, grad=True)).plans
    assert plans[0].source.count("tl.dot(") == 2
    assert sum(own.kind == "product" for own in plans[1].segments) <= 3
    check(
        fn, *heads((53, 24), (70, 24), (70, 20), grad=True), rand(2).bfloat16().requires_grad_(), products="generated"
    )


@pytest.mark.parametrize("sinks", [(300, -300), (INF, -INF)], ids=str)
def test_an_extra_column_far_from_the_scores(sinks):
    sinks = torch.tensor(sinks, dtype=torch.bfloat16, device=DEVICE)
    check(with_a_sink, *heads((53, 24), (70, 24), (70, 20)), sinks, products="generated", schedule=small_tiles)


def test_grouped_heads_are_not_copied_for_backward():
    def fn(q, k, v):
        return causal(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1))

    forward, _ = tfuse.explain(
        fn, meta(1, 16, 4096, 128, grad=True), *(meta(1, 4, 4096, 128, grad=True) for _ in "kv")
    ).plans
    assert forward.launches == 1
    assert forward.peak_bytes < 2.1 * 16 * 4096 * 128 * 2  # the result, and what its rounding loses
