"""The five cases that tfuse exists for, each as its whole kind."""

import pytest
import sympy
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, kernels, rand

import tfuse
from tfuse import Input
from tfuse.graph.index import Guard
from tfuse.sched import nest

# 1. An extent lost between segments


def padded_sum(a, b):
    return F.pad(tfuse.cut(a[1:]) + b, (0, 1))


def declared(fn):
    return tfuse.fuse(fn, inputs=[Input(("m", "n"), torch.float32), Input(("k", "n"), torch.float32)])


def evaluate(shape, **sizes):
    return tuple(int(extent.subs({s: sizes[s.name] for s in extent.free_symbols})) for extent in shape)


def test_the_output_extent_is_known_from_the_inputs():
    plan = declared(padded_sum).plan()
    m, n = sympy.symbols("m n", integer=True, nonnegative=True)
    assert plan.output_shapes == ((sympy.Max(m - 1, 0), n + 1),)
    assert evaluate(plan.output_shapes[0], m=5, n=10) == (4, 11)
    assert len(kernels(plan)) == 2


@pytest.mark.parametrize(("m", "n"), [(5, 10), (2, 7), (1, 4), (0, 3), (4, 0), (40, 33)])
def test_the_padded_sum_at_every_size(m, n):
    a, b = rand(m, n), rand(max(m - 1, 0), n)
    torch.testing.assert_close(declared(padded_sum)(a, b), F.pad(a[1:] + b, (0, 1)))


@pytest.mark.parametrize("rows", [3, 5, 1, 0])
def test_the_forced_extent_is_checked_on_every_call(rows):
    fused = declared(padded_sum)
    fused(rand(5, 10), rand(4, 10))
    with pytest.raises(tfuse.ShapeError, match=rf"b.shape\[0\] is {rows}, .* a.shape\[0\] - 1 = 4\n.*test_founding.py"):
        fused(rand(5, 10), rand(rows, 10))


@pytest.mark.parametrize("position", range(5))
def test_every_buffer_has_its_extents_wherever_the_cut_is(position):
    def fn(a, b):
        steps = [lambda x: x[1:] * 2, lambda x: x + b, lambda x: F.pad(x, (0, 1)), lambda x: torch.cat([x, x[::2]])]
        for number, step in enumerate([*steps, lambda x: x.flatten()[3:].cumsum(0)]):
            a = tfuse.cut(step(a)) if number == position else step(a)
        return a, a.new_ones(b.shape[0])

    check_fused(fn, *[(rand(m, n), rand(m - 1, n)) for m, n in [(5, 10), (8, 3)]])


# 2. Split and merge of size zero


def six_slices(x):
    return [x[a:b] + 1 for a, b in ((0, 2), (2, 4), (4, 6), (6, 6), (6, 6), (6, 8))]


def test_empty_slices_among_others():
    (plan,) = check(six_slices, rand(8))
    assert plan.launches == 1


def test_bare_slices_launch_nothing():
    (plan,) = check(lambda x: [x[a:b] for a, b in ((0, 2), (6, 6), (6, 8))], rand(8))
    assert plan.launches == 0


def test_slices_that_are_empty_only_at_run_time():
    check_fused(six_slices, *[(rand(*shape),) for shape in [(8, 3), (7, 3), (5, 3), (1, 3), (0, 3), (8, 0)]])


ZERO_SAFE = {
    "inner_split": lambda s: s.split("i", 4).parallelize("i.outer", "grid").parallelize("i.inner", "lane"),
    "outer_split": lambda s: s.split("j", 3, inner=False).parallelize("j.outer", "grid"),
    "merge": lambda s: (
        s.merge("i", "j", "m").split("m", 8).parallelize("m.inner", "lane").parallelize("m.outer", "grid")
    ),
    "merge_reordered": lambda s: s.reorder("j", "i").merge("j", "i", "m").parallelize("m", "grid"),
    "unroll": lambda s: s.split("j", 2).parallelize("j.inner", "unroll").unswitch("j.outer"),
    "pipeline": lambda s: s.split("j", 2).parallelize("j.inner", "lane").pipeline("j.outer", 3, explicit=True),
}


@pytest.mark.parametrize("name", ZERO_SAFE)
def test_every_primitive_takes_an_extent_that_turns_out_to_be_zero(name):
    # Sizes 17 to 64 of the first dimension share a variant, and so do the odd ones of the second.
    calls = [(rand(m, n),) for m, n in [(23, 23), (20, 23), (23, 19), (20, 19)]]
    plans = check_fused(lambda x: x[20:, 19:] + 1, *calls, schedule=lambda s: ZERO_SAFE[name](s.schedule.reset()))
    assert plans[0].launches == 1


def test_an_empty_grid_is_not_launched(monkeypatch):
    from tfuse.runtime import launchable

    monkeypatch.setattr(launchable, "interpret", None)
    monkeypatch.setattr(launchable, "loaded", None)
    assert tfuse.fuse(lambda x: x[20:] + 1)(rand(20, 5)).shape == (0, 5)


# 3. Unswitch with double buffering read past the end


def double_buffered(stages, switched):
    def schedule(segment):
        pieces = segment.schedule.reset().split("i", 8).split("i.outer", 1, inner=False)
        buffered = pieces.parallelize("i.inner", "lane").pipeline("i.outer.inner", stages, explicit=True)
        return buffered.unswitch(switched)

    return schedule


@pytest.mark.parametrize("stages", [2, 3, 5])
@pytest.mark.parametrize("switched", ["i.outer.outer", "i.outer.inner"])
def test_no_prefetch_leaves_the_tensor(stages, switched):
    schedule = double_buffered(stages, switched)
    (plan,) = check(lambda x: x + 1, rand(16), schedule=schedule)
    assert "ahead" in plan.source
    check_fused(lambda x: x + 1, *[(rand(n),) for n in (1, 7, 8, 16, 17, 41, 48)], schedule=schedule)


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("switched", ["m.outer.outer", "m.outer.inner"])
def test_merged_axes_whose_overhang_is_not_monotonic(stages, switched):
    """The tail of each row comes back every few iterations, so the last iteration proves nothing."""

    def schedule(segment):
        tiles = segment.schedule.reset().split("j", 4).parallelize("j.inner", "lane").merge("i", "j.outer", "m")
        loops = tiles.split("m", 1).split("m.outer", 4).parallelize("m.outer.outer", "grid")
        return loops.pipeline("m.outer.inner", stages, explicit=True).unswitch(switched)

    check_fused(lambda x: x + 1, *[(rand(m, n),) for m, n in [(5, 10), (3, 7), (9, 13), (2, 16)]], schedule=schedule)


def interior_tiles(segment):
    tiles = segment.schedule.reset().split("i", 8).split("i.outer", 4).parallelize("i.inner", "lane")
    return tiles.parallelize("i.outer.outer", "grid").pipeline("i.outer.inner", explicit=True).unswitch("i.outer.outer")


def test_the_interior_runs_without_tail_masks_and_stops_short_of_the_run_ahead():
    (plan,) = check(lambda x: x + 1, rand(100), schedule=interior_tiles)
    body = nest.lower(kernels(plan)[0].schedule).body
    (condition,) = (guard for guard in body.interior if guard.bound == min(g.bound for g in body.interior))
    # A program covers 32 elements and looks 8 ahead.
    assert (list(condition.index.terms.values()), condition.bound) == ([32], 100 - 39)


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter checks addresses")
def test_the_address_check_sees_a_prefetch_past_the_end(monkeypatch):
    monkeypatch.setattr(nest, "guard", lambda index, relation, bound: frozenset([Guard(index, relation, bound + 1)]))
    with pytest.raises(tfuse.InternalError, match=r"loads in_x\[16\], which has 16 elements"):
        check(lambda x: x + 1, rand(16), schedule=double_buffered(2, "i.outer.outer"))


# 4. A no-op that computes


def test_the_sum_of_two_scalars_is_one_pointwise_kernel():
    (plan,) = check(lambda a, b: a + b, rand(), rand())
    assert [(segment.kind, segment.launches) for segment in plan.segments] == [("pointwise", 1)]


@pytest.mark.parametrize("n", [0, 1, 9])
@pytest.mark.parametrize("product", [torch.dot, torch.matmul, lambda a, b: (a * b).sum()])
def test_a_product_of_vectors_is_never_a_no_op(product, n):
    (plan,) = check(product, rand(n), rand(n))
    assert plan.segments[-1].kind != "no_op"


def test_each_segment_says_why_and_only_idle_ones_are_no_ops():
    def fn(x, scalar):
        y = x.softmax(-1) @ x.t()
        return x.t(), x[:0] + 1, scalar.sum(), scalar.clone(), y.kthvalue(2).values.cumsum(0), tfuse.cut(y).sum(1)

    (plan,) = check(fn, rand(4, 5), rand(), fallbacks=["aten.kthvalue.default"], products="library")
    assert {segment.kind for segment in plan.segments} >= {"no_op", "library", "fallback", "normalization"}
    for segment in plan.segments:
        assert segment.reason
        assert (segment.launches == 0) == (segment.kind in ("no_op", "library", "fallback"))


# 5. A negative index into a shape


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        (lambda x: x.new_ones(x.shape[-1]), lambda x: x.new_ones(x.shape[2])),
        (lambda x: x.new_ones(x.size(-3) * 2 - 1), lambda x: x.new_ones(x.size(0) * 2 - 1)),
        (lambda x: x.new_zeros(x.shape[-2:]) + x.shape[-1], lambda x: x.new_zeros(x.shape[1:]) + x.shape[2]),
        (lambda x: x.view(-1, x.shape[-1]).sum(-2), lambda x: x.view(x.shape[0] * x.shape[1], x.shape[2]).sum(0)),
    ],
)
def test_a_negative_index_gives_the_same_plan(negative, positive):
    calls = [(rand(2, 3, 4),), (rand(5, 6, 7),)]
    (first,), (second,) = check_fused(negative, *calls), check_fused(positive, *calls)
    assert first.launches == 1
    assert first.output_shapes == second.output_shapes
    assert [segment.source for segment in first.segments] == [segment.source for segment in second.segments]
