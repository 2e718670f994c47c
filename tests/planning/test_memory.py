"""What plans hold at the sizes of real models. Meta tensors need none of it."""

import gc
import re
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import either_entry, meta, rand

import tfuse
from tfuse.planning import economy
from tfuse.segment.reuse import saved_buffers

TOKENS, WIDTH, VOCABULARY = 16384, 4096, 128256
LOGITS = 2 * TOKENS * VOCABULARY  # bytes
GRADIENTS = 2 * WIDTH * (TOKENS + VOCABULARY)

LOSSES = {
    "plain": lambda z, y: F.cross_entropy(z, y),
    "smoothed": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1, ignore_index=0),
    "capped": lambda z, y: F.cross_entropy(30 * torch.tanh(z / 30), y),
    "z-loss": lambda z, y: F.cross_entropy(z, y) + 1e-4 * z.logsumexp(-1).square().mean(),
}


def loss(h, w, y):
    return F.cross_entropy(F.linear(h, w).float(), y)


def head(tokens=TOKENS, width=WIDTH, vocabulary=VOCABULARY, grad=True):
    return meta(tokens, width, grad=grad), meta(vocabulary, width, grad=grad), meta(tokens, dtype=torch.long)


def peak(explanation):
    return max(plan.peak_bytes for plan in explanation.plans)


def seconds(explanation):
    return sum(segment.predicted_seconds for plan in explanation.plans for segment in plan.segments)


def is_chunked(explanation):
    return any("chunks" in segment.reason for plan in explanation.plans for segment in plan.segments)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_on_a_large_head_holds_a_fraction_of_its_logits(name):
    def fn(h, w, y):
        return LOSSES[name](F.linear(h, w).float(), y)

    default, fastest = tfuse.explain(fn, *head()), tfuse.explain(fn, *head(), memory_limit=1e12)
    assert peak(default) - GRADIENTS < 0.3 * LOGITS
    assert peak(fastest) > LOGITS
    assert seconds(default) < 1.03 * seconds(fastest)


def token_log_probs(h, w, y):
    return F.linear(h, w).log_softmax(-1).gather(-1, y[..., None]).mean()


def flattened(h, w, y):
    return loss(h.flatten(0, 1), w, y.flatten())


def declared(rows):
    return [
        tfuse.Input(("b", "t", WIDTH), torch.bfloat16),
        tfuse.Input(("v", WIDTH), torch.bfloat16),
        tfuse.Input(rows, torch.long),
    ]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("inputs", [None, declared(("b", "t")), declared(("m", "n"))])
@pytest.mark.parametrize("fn", [flattened, token_log_probs])
def test_labels_with_symbolic_sizes_of_their_own_are_chunked_too(fn, inputs):
    args = meta(4, 4096, WIDTH, grad=True), meta(VOCABULARY, WIDTH, grad=True), meta(4, 4096, dtype=torch.long)
    assert peak(tfuse.explain(tfuse.fuse(fn, inputs), *args)) - GRADIENTS < 0.55 * LOGITS


def test_a_padded_product_is_overwritten_by_its_gradient():
    assert peak(tfuse.explain(loss, *head(width=768, vocabulary=50257))) < 0.45 * 2 * TOKENS * 50257


def test_a_small_saving_buys_no_chunks():
    assert not is_chunked(tfuse.explain(loss, *head(2048, 1024, 32768)))


def test_a_wide_layer_runs_in_chunks_of_its_sequence():
    def mlp(x, gate, up, down):
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    hidden = 2 * 65536 * 14336
    args = meta(1, 65536, 4096), meta(14336, 4096), meta(14336, 4096), meta(4096, 14336)
    assert peak(tfuse.explain(mlp, *args, products="library")) < hidden
    assert peak(tfuse.explain(mlp, *args)) < 1.3 * hidden  # One kernel makes the gated product, and is faster.


def test_the_users_own_chunks_are_held_one_at_a_time():
    def fn(h, w, y):
        return sum(F.cross_entropy(a @ w.T, b, reduction="sum") for a, b in zip(h.chunk(8), y.chunk(8), strict=True))

    assert peak(tfuse.explain(fn, *head(4096, 256, 32768, grad=False))) < 2.05 * (2 * 512 * 32768)


def test_a_limit_is_met_or_the_least_is_named():
    args = head(8192, 1024, 32768, grad=False)
    assert 100e6 < peak(tfuse.explain(loss, *args, memory_limit=200e6, products="library")) <= 200e6
    with pytest.raises(tfuse.MemoryLimitError, match=r"memory_limit=1,000; the least .* is \d") as caught:
        tfuse.explain(torch.exp, meta(1000), memory_limit=1000)
    assert peak(tfuse.explain(torch.exp, meta(1000), memory_limit=caught.value.least)) == 2000


@pytest.mark.parametrize("limit", ["1GB", -1, True, float("nan")])
def test_a_limit_is_a_number_of_bytes(limit):
    with pytest.raises(tfuse.OptionError, match="give a number of bytes"):
        tfuse.fuse(torch.exp, memory_limit=limit)


def test_a_limit_may_be_one_of_numpys_numbers():
    assert peak(tfuse.explain(torch.exp, meta(1000), memory_limit=np.int64(2000))) == 2000


def test_a_limit_keeps_a_narrow_heads_logits_out_of_memory():
    def each(h, w, y):
        return F.cross_entropy(F.linear(h, w).float(), y, reduction="none")

    assert peak(tfuse.explain(each, *head(16384, 256, 32000), memory_limit=100e6)) <= 100e6


def test_a_refusal_names_the_option_that_forbids_chunks():
    with pytest.raises(tfuse.MemoryLimitError, match="with eager_rounding no product runs in chunks"):
        tfuse.explain(loss, *head(grad=False), memory_limit=1e9, eager_rounding=True)


def test_hopeless_numbers_of_chunks_are_not_planned(monkeypatch):
    counts, chunked = [], economy.chunked
    monkeypatch.setattr(economy, "chunked", lambda *args: counts.append(args[-1]) or chunked(*args))
    assert peak(tfuse.explain(loss, *head(), memory_limit=2e9)) <= 2e9
    assert max(counts) <= 8


def test_explain_suggests_a_limit_where_a_large_product_is_stored():
    def ranked(h, w, y):
        return F.cross_entropy(F.linear(h, w), y, reduction="none")

    assert "Try a memory_limit" in " ".join(str(tfuse.explain(ranked, *head())).split())
    assert "memory_limit" not in str(tfuse.explain(F.linear, *head(grad=False)[:2]))


def test_the_listing_counts_partial_results():
    assert "partial results of that step" in tfuse.explain(lambda x: x.sum(0), meta(65536, 512)).listing()


def test_torchs_budget_of_0_saves_no_gradient_either():
    with torch._functorch.config.patch(activation_memory_budget=0):
        forward, _ = tfuse.explain(loss, *head()).plans
    assert sum(own.bytes for own in saved_buffers(forward._program.graph)) < 1e6
    with torch._functorch.config.patch(activation_memory_budget=2), pytest.raises(tfuse.OptionError, match="0 to 1"):
        tfuse.explain(loss, *head())


def layers(x, *weights):
    for w in weights:
        x = F.gelu(x @ w)
    return x.sum()


def test_torchs_budget_trades_time_for_what_is_saved():
    found = []
    for budget in (1.0, 0.5, 0.0):
        with torch._functorch.config.patch(activation_memory_budget=budget):
            found.append(tfuse.explain(layers, meta(8192, 512), *(meta(512, 512, grad=True) for _ in range(4))))
    saved = [sum(own.bytes for own in saved_buffers(own.plans[0]._program.graph)) for own in found]
    assert saved[2] < saved[1] <= saved[0] / 2
    assert seconds(found[0]) < seconds(found[1]) < seconds(found[2])


def excited(x, w):
    h = F.silu(x @ w)
    return h * (h.mean(0, keepdim=True) @ w).sigmoid()


def test_an_activation_that_outlives_a_product_is_not_saved_beside_its_input():
    args = meta(8192, 512, grad=True), meta(512, 512, grad=True)
    saved = [
        sum(own.bytes for own in saved_buffers(tfuse.explain(excited, *args, **options).plans[0]._program.graph))
        for options in ({}, {"recipe": tfuse.Recipe(format=1)})
    ]
    assert [round(own / args[0].nbytes) for own in saved] == [1, 2]


def test_explain_says_what_is_alive_at_the_peak_and_what_is_saved():
    explanation = tfuse.explain(layers, meta(1 << 20, 512), meta(512, 512, grad=True))
    assert re.search(r"peak: 1.07 GB, during step \d\n +1.07 GB  mm  test_memory.py", explanation.listing())
    assert re.search(r"saved for backward: 1.07 GB\n +1.07 GB  mm  test_memory.py", explanation.listing())
    assert re.search(r"Memory, in \w+\n  peak: ", str(explanation))


def test_a_printed_recipe_of_a_chunked_plan_holds():
    args = head(grad=False)
    first = tfuse.explain(loss, *args).plans
    again = tfuse.explain(loss, *args, recipe=[eval(plan.recipe) for plan in first]).plans
    assert "chunk3." in first[0].recipe
    assert [plan.recipe for plan in again] == [plan.recipe for plan in first]


def updating(x, y):
    y.detach().mul_(2)
    return (x * y).sin()


@either_entry
@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize(
    "fn", [torch.mul, updating, lambda x, y: (x.view(-1), y.exp().t())], ids=["plain", "updating", "views"]
)
def test_the_first_arguments_are_not_kept(fn, has_gradient, entry, tmp_path, monkeypatch):
    monkeypatch.setenv("TFUSE_CACHE_DIR", str(tmp_path))
    compiled, args = entry(lambda x, y: fn(x, y)), [rand(4, 8, grad=has_gradient) * 2 for _ in "xy"]
    memory = [weakref.ref(x.untyped_storage()) for x in args]
    compiled(*args)
    del args
    gc.collect()
    assert [own() for own in memory] == [None, None]


def test_a_loss_with_class_weights_holds_one_chunk():
    def weighted(h, w, y, weights):
        return F.cross_entropy(F.linear(h, w).float(), y, weights, label_smoothing=0.1)

    assert peak(tfuse.explain(weighted, *head(), meta(VOCABULARY, dtype=torch.float32))) < GRADIENTS + LOGITS / 3.9


@pytest.mark.long
def test_with_no_room_for_a_wide_sum_forward_still_takes_the_inputs_gradient():
    forward, backward = tfuse.explain(loss, *head(), memory_limit=GRADIENTS + 131e6).plans
    assert sum(segment.kind == "library" for segment in forward.segments) == 2 * 4
    assert max(forward.peak_bytes, backward.peak_bytes) <= GRADIENTS + 131e6


def test_a_weights_gradient_goes_first_where_that_frees_its_input():
    def layer(x, w, u, b):
        return F.linear(F.gelu(F.linear(x, w, b)), u, b[:1024])

    args = (meta(*shape, grad=True) for shape in ((16384, 1024), (4096, 1024), (1024, 4096), (4096,)))
    _, backward = tfuse.explain(layer, *args, products="library").plans
    assert backward.peak_bytes < 2.5 * (2 * 16384 * 4096)
