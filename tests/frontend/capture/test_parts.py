"""A fused function keeps its recipe and its schedule inside `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compare, param, rand
from torch.utils.checkpoint import checkpoint

import tfuse

pytestmark = pytest.mark.filterwarnings("error:.*(without its recipe|no recipe fits)")
long = pytest.mark.long


def scaled(x):
    return x.exp() / x.exp().sum(1, keepdim=True).add(1)


def with_warps(count, fn=scaled):
    return tfuse.fuse(fn, schedule=lambda segment: segment.schedule.warps(count))


def warps(plans):
    return [segment.schedule.warp_count for plan in plans for segment in plan.segments if segment.schedule]


def plans_of(around, fused, *args, plain=scaled, **settings):
    compiled = torch.compile(around, backend="tfuse", **{"fullgraph": True} | settings)
    with tfuse.record() as plans:
        compare(lambda *args: compiled(fused, *args), lambda *args: around(plain, *args), *args)
    return plans


def between(inner, x):
    return inner(x.sin()).cos() * x


def test_the_schedule_holds_forward_and_backward_and_only_inside():
    counts = warps(plans_of(between, with_warps(16), param(4, 8)))
    assert [count == 16 for count in counts] == [False, True, False, False, True, False]


def test_the_recipe_names_the_functions_own_values():
    fused = tfuse.fuse(scaled, recipe=tfuse.Recipe(cut=["exp_0"]))

    def around(inner, x):
        return inner(inner(x.exp()))

    for plans in (plans_of(around, fused, x := rand(4, 8)), tfuse.explain(around, fused, x).plans):
        assert [plan.launches for plan in plans] == [1, *[fused.plan(x).launches] * 2] == [1, 2, 2]


def test_another_schedule_compiles_again():
    compiled = torch.compile(lambda inner, x: inner(x), backend="tfuse")
    for count in (8, 16):
        with tfuse.record() as plans:
            compiled(with_warps(count), rand(4, 8))
        assert warps(plans) == [count]


def test_other_backends_see_one_graph():
    graphs = []
    torch.compile(between, backend=lambda module, _: graphs.append(module) or module)(with_warps(16), rand(4, 8))
    assert len(graphs) == 1


def without_grad(inner, x):
    with torch.no_grad():
        fixed = inner(x + 1) * 2
    return fixed * x


def in_autocast(inner, x):
    with torch.autocast(DEVICE, torch.bfloat16):
        y = inner(x @ x.t()) @ x
    return y.to(x.dtype) @ x.t()


def updating(inner, x):
    y = x.detach() * 2
    row, rows = y[0], x.shape[0]
    z = inner(y)
    row.add_(z[1])
    return y.view(rows, -1) * x, z.t(), rows + 1


def in_pieces(inner, x):
    low, high = x.chunk(2, 1)
    return torch.cat([inner(low), high], 1)


@long
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("around", [without_grad, in_autocast, updating, in_pieces])
def test_what_passes_between_the_parts(around, dynamic):
    fused = with_warps(16)
    for rows in (4, 5):
        assert 16 in warps(plans_of(around, fused, param(rows, 8) * 0.1, dynamic=dynamic))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled(DEVICE)


@long
def test_a_changing_number_reaches_each_part():
    def around(inner, x, scale):
        return inner(x * scale, scale) + scale

    def plain(x, scale):
        return scaled(x) * scale

    fused = with_warps(16, plain)
    for scale in (0.5, 0.25, 0.125):
        assert 16 in warps(plans_of(around, fused, param(4, 8), scale, plain=plain))


@long
def test_a_fused_module():
    norm = torch.nn.LayerNorm(8, device=DEVICE)
    compiled, x = torch.compile(between, backend="tfuse", fullgraph=True), param(4, 8)
    with tfuse.record() as plans:
        results = compiled(with_warps(16, norm), x), between(norm, x)
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), [x, norm.weight])] for y in results))
    assert 16 in warps(plans)


@long
def test_a_library_result_reaches_the_next_part_with_its_traced_strides():
    def around(inner, x):
        return inner(F.conv2d(x, x[:1, :, :1, :1].expand(3, -1, -1, -1)))

    x = rand(2, 4, 3, 3).contiguous(memory_format=torch.channels_last) * 0.1
    assert 16 in warps(plans_of(around, with_warps(16), x))


def noisy(x):
    y = x + 1
    print(end="")
    return y * 2


DROPPED = {
    "the graph breaks inside it": (between, noisy, {"fullgraph": False}),
    "it is called inside a checkpoint": (lambda inner, x: checkpoint(inner, x, use_reentrant=False), scaled, {}),
    "the recipe of torch.compile": (between, scaled, {"options": {"recipe": tfuse.Recipe(cut=["sin_0"])}}),
    "add_ later updates a tensor": (lambda inner, x: inner(y := x * 2) * y.add_(1), scaled, {}),
    "the graph changes a setting": (lambda inner, x: torch.vmap(inner)(x[None]), scaled, {}),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("reason", DROPPED)
def test_a_schedule_that_cannot_be_kept_warns(reason):
    around, plain, settings = DROPPED[reason]
    with pytest.warns(
        UserWarning, match=f"{plain.__name__} is compiled without its recipe and schedule, because {reason}"
    ):
        assert 16 not in warps(plans_of(around, with_warps(16, plain), param(4, 8), plain=plain, **settings))
