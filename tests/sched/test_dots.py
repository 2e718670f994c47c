"""Products on tensor cores, under the schedules that a user may give them."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, GENERATED, check, ids, meta, rand

import tfuse

BF16 = torch.bfloat16


def half(*shape):
    return rand(*shape, dtype=BF16)


def tiled(schedule, stages=2, **sizes):
    """Folded axes loop, and the others are spread over the grid."""
    schedule = schedule.reset()
    depths = {axis.name for own in schedule.domain.products.values() for axis in own.depth}
    folded = {axis.name for fold in schedule.domain.folds for axis in fold.over}
    for name in list(schedule.axes):
        schedule = schedule.split(name, sizes.get(name, 16)).parallelize(f"{name}.inner", "lane")
        if name in depths:
            schedule = schedule.dot(f"{name}.inner").pipeline(f"{name}.outer", stages)
        elif name not in folded:
            schedule = schedule.parallelize(f"{name}.outer", "grid")
    return schedule


def scheduled(rewrite, fn, *args):
    """The source of the one kernel that computes `fn`."""
    hook = lambda segment: rewrite(segment.schedule) if segment.kind == "product" else None  # noqa: E731
    (plan,) = check(fn, *args, products="generated", schedule=hook)
    (segment,) = (own for own in plan.segments if own.kind == "product")
    return segment.source


def test_the_end_of_the_sum_is_zero_after_the_prologue():
    def fn(x, w):
        return (x / x + x.log()) @ (w + 3).reciprocal()

    args = half(20, 19).abs() + 1, half(19, 18).abs()
    recipe = tfuse.Recipe({"mm.product_0": tiled})
    (plan,) = check(fn, *args, recipe=recipe)
    assert plan.launches == 1


@pytest.mark.parametrize("layouts", ["nn", "nt", "tn", "tt"])
def test_the_copy_engine_takes_ragged_tiles(layouts):
    a, b = (
        half(*shape) if how == "n" else half(*shape[::-1]).t()
        for how, shape in zip(layouts, [(40, 56), (56, 24)], strict=True)
    )
    source = scheduled(lambda s: tiled(s).tma().persist(4, flatten=True), lambda a, b: (a @ b).relu(), a, b)
    assert source.count("tensordesc") == 3
    assert "tl.load" not in source


def test_a_misaligned_matrix_gets_pointers():
    source = scheduled(lambda s: tiled(s).tma(), lambda a, b: a[:, 3:43] @ b[8:], half(20, 48), half(48, 24))
    assert (source.count("tensordesc"), source.count("tl.load")) == (2, 1)


def test_a_sum_that_is_split_over_the_grid():
    def rewrite(schedule):
        schedule = schedule.reset().split("k", 16).split("k.outer", 3).parallelize("k.outer.inner", "grid")
        for name in ("i", "j", "k.inner"):
            schedule = schedule.parallelize(name, "lane")
        return schedule.dot("k.inner")

    assert (
        scheduled(rewrite, lambda a, b, c: torch.addmm(c, a, b).tanh(), half(9, 100), half(100, 20), half(20)).count(
            "@launchable"
        )
        == 2
    )


@pytest.mark.parametrize("role", ["loop", "grid"])
def test_folds_of_the_result(role):
    def fn(a, b):
        scores = a @ b.t()
        return scores.logsumexp(-1), scores.amin(-1), scores.sum(-1, dtype=torch.float32)

    def rewrite(schedule):
        return tiled(schedule).parallelize("j.outer", role)

    scheduled(rewrite, fn, half(20, 24), half(37, 24))


def test_several_lanes_in_one_part_of_a_product():
    def fn(x, packed):
        return (
            F.linear(x, torch.stack((packed & 15, packed >> 4), -1).flatten(-2).to(x.dtype))
            .unflatten(0, (3, 6))
            .amax(1)
        )

    def rewrite(schedule):
        schedule = schedule.reset()
        for name in schedule.axes:
            schedule = schedule.parallelize(name, "lane")
        (product,) = schedule.domain.products.values()
        return schedule.dot(min(product.depth).name)

    packed = torch.randint(256, (20, 12), dtype=torch.uint8, device=DEVICE)
    assert "tl.reshape" in scheduled(rewrite, fn, half(18, 24), packed)


def test_rows_that_are_gathered():
    recipe = tfuse.Recipe({"mm.product_0": tiled})
    check(lambda table, rows, w: table[rows] @ w, half(50, 24), ids(50, 21), half(24, 18), recipe=recipe)


def test_a_prefetch_beyond_the_end_of_the_sum():
    scheduled(lambda s: tiled(s).pipeline("k.outer", 3, explicit=True), torch.mm, half(20, 24), half(24, 18))


def test_columns_in_two_lanes_ahead_of_the_rows():
    def rewrite(schedule):
        schedule = schedule.reset().split("j", 8).reorder("j.outer", "j.inner", "i", "k")
        for name in schedule.axes:
            schedule = schedule.parallelize(name, "lane")
        return schedule.dot("k")

    scheduled(rewrite, torch.mm, half(32, 16), half(16, 32))


REFUSED = {
    "must be lanes": lambda s: s.reset().dot("k"),
    "no product": lambda s: s.reset().parallelize("i", "lane").dot("i"),
    "at least 16 lanes": lambda s: tiled(s, k=8),
    "apply dot first": lambda s: s.reset().tma(),
    "guards the edges itself": lambda s: tiled(s).tma().unswitch("i.outer"),
    "positive int": lambda s: tiled(s).persist(0),
}


@pytest.mark.parametrize("complaint", REFUSED)
def test_refusals_say_why(complaint):
    recipe = tfuse.Recipe({"mm.product_0": REFUSED[complaint]})
    with pytest.raises(tfuse.ScheduleError, match=complaint):
        tfuse.explain(torch.mm, half(20, 24), half(24, 18), recipe=recipe)


def _unpacked(pairs, like):
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).to(like.dtype) - 8


def whole_lanes(schedule):
    schedule = schedule.reset()
    for name in schedule.axes:
        schedule = schedule.parallelize(name, "lane")
    return schedule.dot("k0")


def test_pairs_of_codes_need_a_depth_of_32():
    """Triton would add each term twice."""
    args = half(32, 16), rand(48, 8, dtype=torch.uint8)
    with pytest.raises(Exception, match="needs at least 32 lanes"):
        scheduled(whole_lanes, lambda x, pairs: x @ _unpacked(pairs, x).T, *args)
    check(lambda x, pairs: x @ _unpacked(pairs, x).T, *args, **GENERATED)


def test_a_fold_over_pairs_beside_a_dot():
    def fn(x, pairs):
        return x @ _unpacked(pairs, x).T + x.float().amax(1, keepdim=True)

    scheduled(whole_lanes, fn, half(16, 32), rand(16, 16, dtype=torch.uint8))


def test_only_one_loop_can_be_flattened():
    def rewrite(schedule):
        schedule = schedule.reset().split("j", 16).parallelize("j.inner", "lane")
        return schedule.parallelize("i", "lane").parallelize("k", "lane").dot("k").tma().persist(3, flatten=True)

    with pytest.raises(Exception, match="can flatten only"):
        scheduled(rewrite, torch.mm, half(64, 16), half(16, 64))


def test_a_product_is_rounded_before_it_is_widened():
    x, w, scale = ids(3, 24, 16).to(BF16), ids(127, 16, 8).to(BF16), rand(8)
    assert torch.equal(tfuse.fuse(lambda: x @ w * scale, **GENERATED)(), x @ w * scale)


def test_backward_unpacks_a_quantized_weight_again():
    def fn(x, pairs, scales):
        return F.linear(x, _unpacked(pairs, x) * scales).tanh()

    plans = tfuse.explain(fn, meta(16, 4096, grad=True), meta(4096, 2048, dtype=torch.uint8), meta(4096, 1)).plans
    assert max(plan.peak_bytes for plan in plans) < 4096 * 4096 / 2
    check(fn, half(8, 64).requires_grad_(), rand(24, 32, dtype=torch.uint8), half(24, 1) / 64)


def test_the_best_of_a_long_row_of_a_product_is_not_stored():
    (plan,) = tfuse.explain(lambda a, b: (a @ b.T).topk(1), meta(1024, 128), meta(100_000, 128)).plans
    assert not plan.fallbacks
    assert plan.peak_bytes < 20e6
