"""Which products are generated, and what their kernels take in. Plans are for an H100, at the sizes of real models."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from harness import check, compare, kernels, meta, rand

import tfuse
from tfuse.runtime import torch_cuda
from tfuse.sched.device import H100
from tfuse.segment import pricing


def plan_of(fn, *args, **options):
    return tfuse.explain(fn, *args, **{"products": "auto"} | options).plans[0]


def kinds(plan):
    return [own.kind for own in plan.segments if own.kind != "no_op"]


def linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias), approximate="tanh")


def unpacked(packed, scale):
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2).to(scale.dtype) - 8
    return (codes.unflatten(-1, (scale.size(1), -1)) * scale[..., None]).flatten(-2)


# Each with its arguments, and then small ones.
FUSED = {
    "an activation": (linear_gelu, [(16384, 768), (3072, 768), (3072,)], [(40, 48), (56, 48), (56,)]),
    "a gate": (
        lambda x, a, b: F.silu(x @ a) * (x @ b),
        [(4096, 4096), *[(4096, 14336)] * 2],
        [(40, 48), *[(48, 56)] * 2],
    ),
    "a norm": (lambda x, w: F.layer_norm(x @ w, w.shape[1:]), [(200000, 256), (256, 256)], [(40, 48), (48, 56)]),
    "a fold": (lambda x, w: (x @ w.t()).logsumexp(-1), [(8192, 1024), (65536, 1024)], [(40, 48), (70, 48)]),
    "a chain": (
        lambda x, a, b: (x @ a).relu() @ b,
        [(1 << 21, 32), (32, 64), (64, 16)],
        [(70, 32), (32, 20), (20, 16)],
    ),
    "one row": (lambda x, w: F.rms_norm(x, x.shape[1:]) @ w.t(), [(1, 4096), (14336, 4096)], [(1, 48), (70, 48)]),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_product_takes_in(name):
    fn, large, small = FUSED[name]
    plan = plan_of(fn, *(meta(*shape) for shape in large))
    assert kinds(plan) == ["product"]
    assert "as one kernel, and" in plan.segments[0].reason
    check(fn, *(rand(*shape, dtype=torch.bfloat16) for shape in small), products="auto")


def test_a_folded_product_is_never_stored():
    fn, large, _ = FUSED["a fold"]
    (segment,) = plan_of(fn, *(meta(*shape) for shape in large)).segments
    assert "empty((8192, 65536)" not in segment.source
    assert segment.bytes < 8192 * 65536 * 2


@pytest.mark.parametrize("rows", [1, 16])
def test_packed_weights_are_read_once(rows):
    def fn(x, packed, scale):
        return F.linear(x, unpacked(packed, scale))

    (segment,) = plan_of(fn, meta(rows, 8192), meta(28672, 4096, dtype=torch.uint8), meta(28672, 64)).segments
    assert segment.bytes < 1.25 * 28672 * 4096
    packed = rand(70, 64, dtype=torch.uint8) * 5
    check(fn, rand(rows, 128, dtype=torch.bfloat16), packed, rand(70, 4, dtype=torch.bfloat16), products="generated")


def test_a_sum_of_products_has_one_accumulator():
    def fn(x, w, h, b):
        return x @ w + 0.3 * (h @ b)

    (segment,) = plan_of(fn, meta(8192, 2048), meta(2048, 2048), meta(8192, 16), meta(16, 2048)).segments
    assert segment.compile().registers < 200


def test_a_plain_product_stays_with_the_library_and_shows_both_prices():
    (segment,) = plan_of(torch.mm, meta(8192, 8192), meta(8192, 8192)).segments
    assert segment.kind == "library"
    assert "with the library, and" in segment.reason
    assert 1.2e-3 < segment.predicted_seconds < 1.5e-3


def test_a_long_sum_with_a_small_result_is_split():
    (segment,) = plan_of(lambda a, b: a.t() @ b, meta(1 << 18, 64), meta(1 << 18, 32), products="generated").segments
    assert segment.launches == 2
    assert "atomic" not in segment.source


@pytest.mark.parametrize("architecture", [80, pytest.param(75, marks=pytest.mark.long)])
def test_older_cards_get_pointers(architecture, monkeypatch):
    args = meta(1024, 768), meta(512, 768), meta(512)
    recipe = eval(plan_of(linear_gelu, *args, products="generated").recipe.replace(".warps(", ".tma().warps("))
    monkeypatch.setattr(torch_cuda, "describe", lambda device: replace(H100, architecture=architecture))
    (segment,) = kernels(
        plan_of(linear_gelu, *args, **{"recipe": recipe} if architecture == 80 else {"products": "generated"})
    )
    assert "descriptor" not in segment.source
    assert ("tl.dot" in segment.source) == (architecture >= 80)
    segment.compile(f"sm_{architecture}")


def test_a_printed_recipe_gives_the_same_kernels_whatever_the_option():
    def fn(x, w, bias, v):
        return linear_gelu(x, w, bias) @ v

    args = meta(16384, 768), meta(3072, 768), meta(3072), meta(3072, 8192)
    plan = plan_of(fn, *args)
    assert kinds(plan) == ["product", "library"]
    assert plan_of(fn, *args, recipe=eval(plan.recipe), products="library").source == plan.source


def test_larger_sizes_go_back_to_the_library(monkeypatch):
    def fn(x, w, bias):
        return F.linear(x.sin(), w[1:], bias).relu()

    monkeypatch.setattr(torch_cuda, "describe", lambda device: replace(H100, processors=1))
    fused, calls = tfuse.fuse(fn, products="auto"), []
    for rows, width in ((2, 4), (300, 200)):
        args = rand(rows, width), rand(width + 2, width), rand(width + 1)
        compare(fused, fn, *args)
        with torch.autograd.profiler.profile() as profile:
            fused(*args)
        calls.append("aten::addmm" in {event.name for event in profile.function_events})
    assert calls == [False, True]


def test_an_unknown_form_is_refused():
    with pytest.raises(tfuse.OptionError, match="'auto', 'generated' or 'library'"):
        tfuse.fuse(torch.mm, products="triton")


def test_the_default_is_auto_unless_the_kernels_are_steered_by_hand():
    def form(**options):
        return kinds(tfuse.explain(lambda x, w: (x @ w).relu(), meta(16384, 64), meta(64, 64), **options).plans[0])

    assert form() == form(schedule=lambda _: None, products="auto") == ["product"]
    assert (
        form(schedule=lambda _: None) == form(recipe=tfuse.Recipe({"relu.maximum_0": None})) == ["library", "pointwise"]
    )


@pytest.mark.parametrize("printed_under", ["library", "auto"])
def test_a_printed_recipe_keeps_its_products_when_their_prices_change(printed_under, monkeypatch):
    def fn(q, k, v, w):
        return (q @ k.mT).softmax(-1) @ v, w @ w

    args = *(meta(2, 2048, 64, grad=True) for _ in "qkv"), meta(4096, 4096)
    first = tfuse.explain(fn, *args, products=printed_under).plans
    monkeypatch.setattr(pricing, "library_seconds", lambda *_: 1.0)
    again = tfuse.explain(fn, *args, recipe=[eval(plan.recipe) for plan in first]).plans
    assert [plan.source for plan in again] == [plan.source for plan in first]


def test_a_long_fold_across_a_factor_is_not_priced_with_its_product(monkeypatch):
    def estimated(fragment, *rest):
        folds.append(sum(node.op == "fold" for node in fragment.body))
        return usual(fragment, *rest)

    folds, usual = [], pricing._estimated
    monkeypatch.setattr(pricing, "_estimated", estimated)
    x = torch.empty(12544, 384, dtype=torch.bfloat16, device="meta")
    assert "library" in kinds(plan_of(lambda x, y: (x / x.amax(1, keepdim=True)).t() @ y, x, x.clone()))
    assert max(folds) == 1


def test_a_product_that_is_stored_takes_in_the_first_part_of_its_fold():
    def loss(h, w, labels):
        return F.cross_entropy(F.linear(h, w).float(), labels)

    plan = plan_of(loss, meta(8192, 1024, grad=True), meta(65536, 1024), meta(8192, dtype=torch.int64))
    assert kinds(plan) == ["product", "reduction"]
    assert kernels(plan)[1].bytes < 1e7


def test_a_mask_on_data_tips_a_close_choice_towards_storing_no_scores():
    def attend(q, k, v, documents):
        i = torch.arange(q.size(1), device=q.device)
        mask = torch.where((documents[:, None] == documents) & (i[:, None] >= i), 0, torch.finfo(q.dtype).min)
        scores = 50 * torch.tanh(q @ k.mT / 11 / 50) + mask.to(q.dtype)
        return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    q, k, v = (meta(8, 4096, 128, grad=True) for _ in "qkv")
    _, backward = tfuse.explain(attend, q, k, v, meta(4096, dtype=torch.long)).plans
    assert backward.peak_bytes < 8 * 4096**2
