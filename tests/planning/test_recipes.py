"""Manual cuts and schedules, and plans that are pasted back."""

import warnings

import pytest
import torch
from conftest import TINY
from harness import check, check_fused, ids, kernels, meta, param, rand
from stored_recipes import GELU_IN_BFLOAT16, STORED, add_norm, gelu_layer, scores

import tfuse
from tfuse import Recipe
from tfuse.runtime import torch_cuda

pytestmark = pytest.mark.filterwarnings("error:no recipe fits", "error:the automatic schedule")


def pasted(plans):
    return [eval(plan.recipe) for plan in plans]


def schedules(plans):
    return sorted(repr(schedule) for plan in plans for segment in plan.segments for schedule in segment.schedules)


def updating(x, total):
    total += x.sum(0)
    return torch.cat([x, x.flip(0)]) * total, total[ids(1, 3)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("fn", "shapes", "make"),
    [
        (add_norm, [(9, 70), (9, 70), (70,)], param),
        (scores, [(9, 70), (70, 5)], param),
        (updating, [(9, 7), (7,)], rand),
    ],
)
def test_a_pasted_plan_stays_when_the_cost_model_changes(fn, shapes, make, monkeypatch):
    args = [make(*shape) for shape in shapes]
    with monkeypatch.context() as patch:
        patch.setattr(torch_cuda, "describe", lambda device: TINY)
        first = tfuse.explain(tfuse.fuse(fn), *args).plans
    assert schedules(tfuse.explain(tfuse.fuse(fn), *args).plans) != schedules(first)
    again = check_fused(fn, args, recipe=pasted(first))
    assert schedules(again) == schedules(first)
    assert [plan.recipe.count("lambda") for plan in again] == [plan.recipe.count("lambda") for plan in first]


@pytest.mark.parametrize(("fn", "shapes", "recipes"), STORED)
def test_recipes_of_every_format_still_apply(fn, shapes, recipes):
    plans = check_fused(fn, [param(*shape) for shape in shapes], recipe=recipes)
    for plan, recipe in zip(plans, recipes, strict=True):
        assert eval(plan.recipe).kernels.keys() == recipe.kernels.keys()


def test_a_recipe_in_format_1_still_names_the_parts_of_a_narrow_gelu():
    args = [param(*shape, dtype=torch.bfloat16) for shape in ((64, 32), (32, 128), (128, 32))]
    for plan, recipe in zip(check_fused(gelu_layer, args, recipe=GELU_IN_BFLOAT16), GELU_IN_BFLOAT16, strict=True):
        assert eval(plan.recipe).kernels.keys() == recipe.kernels.keys()


def test_a_value_that_gets_its_buffer_back_is_recomputed_nowhere():
    def shared(x, y, w):
        v = x * y[0]
        a = v.softmax(0)
        return a, a @ w + v, v * v.var(0) * v.var(1, keepdim=True)

    args = (
        meta(1 << 20, 24, dtype=torch.float32),
        meta(1 << 20, 24, dtype=torch.float32),
        meta(24, 24, dtype=torch.float32),
    )
    inputs = [tfuse.Input(tuple(x.shape), x.dtype) for x in args]
    plan = tfuse.fuse(shared, inputs).plan(*args)
    assert tfuse.fuse(shared, inputs, recipe=eval(plan.recipe)).plan(*args).source == plan.source


def test_torch_compile_takes_a_recipe_for_each_graph():
    def fn(x):
        h = x.exp() + 1
        torch._dynamo.graph_break()
        return h.sin() * 2

    x, options = rand(4, 5), {"recipe": [Recipe(cut=["exp_0"]), Recipe(cut=["sin_0"])]}
    with tfuse.record() as plans:
        torch.testing.assert_close(torch.compile(fn, backend="tfuse", options=options)(x), fn(x))
    assert [plan.launches for plan in plans] == [2, 2]


def test_a_cut_can_be_forced_in_one_pass():
    forward, backward = check(lambda x: x.sin().exp(), param(4, 5), recipe=Recipe(cut=["cos_0"], backward=True))
    assert (forward.launches, backward.launches) == (1, 2)
    assert "stores cos_0 because the recipe says so" in backward.segments[0].reason


def test_a_cut_can_be_forbidden():
    def fn(x):
        return x - x.sum(0) * x.sum(1, keepdim=True)

    automatic = tfuse.fuse(fn).plan(meta(4096, 4096, dtype=torch.float32))
    assert len(kernels(automatic)) > 1
    names = [name for key in list(eval(automatic.recipe).kernels)[:-1] for name in key.split()]
    assert len(kernels(tfuse.fuse(fn, recipe=Recipe(join=names)).plan(meta(4096, 4096, dtype=torch.float32)))) == 1
    check_fused(fn, (rand(7, 9),), recipe=Recipe(join=names))


def test_what_a_recipe_leaves_open_is_planned_automatically():
    recipe = Recipe({"rsqrt_0": lambda schedule: schedule.warps(2)})
    (plan,) = check_fused(add_norm, (rand(5, 9), rand(5, 9), rand(9)), recipe=recipe)
    assert [repr(segment.schedule).endswith(".warps(2)") for segment in kernels(plan)] == [True, False]


def test_an_accepted_schedule_serves_every_size():
    recipe = Recipe({"sum_0": lambda schedule: schedule.reset().parallelize("j", "unroll")})
    with pytest.warns(UserWarning, match="automatic schedule serves these sizes.*(make 'j' unroll|no axis 'j')"):
        check_fused(
            lambda x: x.sum(1), *((rand(*s),) for s in ((3, 5), (9, 40), (2, 100), (0, 4), (1, 1))), recipe=recipe
        )


def test_a_recipe_that_fits_no_graph_warns_and_lists_the_names():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_fused(lambda x: x.sin() + 1, (rand(3),), recipe=Recipe(cut=["cos_0"]))
    assert any("It has no cos_0; the nearest names are sin_0" in str(warning.message) for warning in caught)


def test_a_second_recipe_for_one_graph_warns():
    recipes = [Recipe(cut=["sin_0", "cos_0"]), Recipe(cut=["exp_0"])]
    with pytest.warns(UserWarning, match="that for exp_0 is ignored"):
        assert tfuse.fuse(lambda x: x.sin().cos().exp() + 1, recipe=recipes).plan(rand(3)).launches == 3


def test_a_printed_recipe_gives_each_domains_results_and_extents():
    assert "# for sum_0: i < 37, j < 100" in tfuse.fuse(lambda x: x.sum(1)).plan(rand(37, 100)).recipe


def planned(fn, recipe, shape=(40, 40)):
    return lambda: tfuse.fuse(fn, recipe=recipe()).plan(rand(*shape))


def whole(fn, key, change=None, **shape):
    """One kernel that stores the named values."""
    return planned(fn, lambda: Recipe({key: change and (lambda schedule: change(schedule.reset()))}), **shape)


def stencils(x):
    for step in range(9):
        x = (x[: -(2**step)] + x[2**step :]).sin()
    return x


def many_folds(x):
    x = x.view(2, 2, 2, 2, 2, 50)
    return sum(x.amax(dim, keepdim=True).sum() for dim in range(6)).neg()


def long_chain(x):
    for _ in range(610):
        x = x.sin()
    return x.neg()


def normalized(x):
    x.add_(1)
    return x / x.sum(1, keepdim=True)


def foreign(schedule):
    return tfuse.fuse(torch.sin).plan(rand(3)).segments[0].schedule


def rows(x):
    return x.sum(1)


OPTION_ERRORS = [
    (lambda: Recipe(format=3), "in format 3, and this release of tfuse reads 1 to 2"),
    (lambda: Recipe(["add_0"]), "a dict whose keys name what each stores"),
    (lambda: Recipe({"add_0": 4}), "a function of its automatic one"),
    (lambda: Recipe(cut="add_0"), "lists of names"),
    (lambda: Recipe({"add_0": None, "mul_0 add_0": None}), "names add_0 twice"),
    (lambda: Recipe(cut=["add_0"], join=["add_0"]), "both joins add_0 and stores or cuts it"),
    (lambda: tfuse.fuse(abs, recipe="tfuse.Recipe()"), "not a dict or its text"),
]
REFUSALS = [
    (whole(rows, "sum_0", lambda s: s.tile()), "schedule for sum_0 is refused: its function raised AttributeError"),
    (planned(rows, lambda: Recipe({"sum_0": lambda s: s.split("i", 2)})), r"no axis 'i'.*use schedule.reset\(\)"),
    (lambda: tfuse.fuse(rows, schedule=lambda s: s.warps(8)).plan(rand(4, 4)), "is segment.schedule"),
    (whole(rows, "sum_0", foreign), "belongs to another segment"),
    (
        whole(lambda x: x + 1, "add_0", lambda s: s.split("i", 2).merge("i.inner", "j", "i.outer")),
        "such an axis already",
    ),
    (whole(rows, "sum_0", lambda s: s.pipeline("i").parallelize("i", "grid")), "'i' grid: it is pipelined"),
    (whole(rows, "sum_0", lambda s: s.parallelize("i", "unroll").parallelize("j", "unroll")), "axes 'i', 'j' tog.* 64"),
    (
        whole(rows, "sum_0", lambda s: s.parallelize("j", "lane").pipeline("i", 16), shape=(4, 16384)),
        "pipeline along 'i' overfills shared memory",
    ),
    (whole(lambda x: x[ids(4, 9)].sum(1), "sum_0", lambda s: s.peel("j")), "cannot peel 'j': .* no plain offset"),
    (whole(lambda x: x.cumsum(1), "cumsum_0", lambda s: s.reorder("j", "i")), "loop 'j' must be inside"),
    (whole(lambda x: (x * x.sum(1, keepdim=True)).sum(0), "sum_1", lambda s: s.reorder("j", "i")), "fold along 'j'"),
    (whole(lambda x: x.cumsum(1).flip(1), "flip_0"), "no kernel can store flip_0: a scan is read in another order"),
    (whole(stencils, "sin_8", shape=(600,)), "at more than 128 positions"),
    (whole(many_folds, "neg_0"), "at most 5 different sets of axes"),
    (whole(long_chain, "neg_0", shape=(2,)), "at most 600 operations"),
    (whole(lambda x: x.copy_(x.T + 1), "copy.write_0"), "reads at another position"),
    (whole(normalized, "copy.write_0 div_0", lambda s: s.parallelize("j", "grid")), "the grid along 'j'"),
    (whole(lambda x: (h := x.sin(), (h @ h).cos()), "sin_0 cos_0"), "other work must run between"),
    (whole(lambda x: tfuse.cut(x.sin()).cos(), "cut_0 cos_0"), "a cut is forced"),
    (whole(lambda x: x.index_add(0, ids(4, 40), x).cos(), "index_add.scatter_0 cos_0"), "scatter"),
    (whole(lambda x: (x.sin(), x[:3].cos()), "sin_0 cos_0", lambda s: s), "it has 2 domains, and needs a list"),
    (planned(lambda x: x.sin() @ x, lambda: Recipe(join=["sin_0"])), "PyTorch runs mm, which needs it in memory"),
    (planned(lambda x: (h := x.sin(), h.cos()), lambda: Recipe({"cos_0": None}, join=["sin_0"])), "kernels whole"),
]


@pytest.mark.parametrize(("action", "message"), OPTION_ERRORS)
def test_a_malformed_recipe_says_what_is_wrong(action, message):
    with pytest.raises(tfuse.OptionError, match=message):
        action()


@pytest.mark.sampled(5)
@pytest.mark.parametrize(("action", "message"), REFUSALS, ids=[message[:40] for _, message in REFUSALS])
def test_a_refusal_says_where_and_why(action, message):
    with pytest.raises(tfuse.ScheduleError, match=message):
        action()


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda x: x.relu(), "threshold_backward_1"),
        (lambda x: x.relu().cos().relu(), "threshold_backward_2"),
        (lambda x: torch.nn.functional.hardtanh(x), "hardtanh_backward_1"),
        (lambda x: x.logit(), "logit_backward_3"),
        (lambda x: torch.nn.functional.smooth_l1_loss(x, x.detach() * 2), "smooth_l1_loss_backward_4"),
    ],
)
def test_a_gradient_keeps_the_name_that_format_1_gave_it(fn, name):
    recipe = tfuse.Recipe({name: lambda schedule: schedule.warps(2)}, backward=True)
    x = torch.empty(64, 256, dtype=torch.bfloat16, device="meta", requires_grad=True)
    _, backward = tfuse.explain(tfuse.fuse(fn, recipe=recipe), x).plans
    assert "warps(2)" in repr(backward.segments[-1].schedule)
