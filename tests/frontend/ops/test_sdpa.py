"""`scaled_dot_product_attention` in its generated form, and the choice between that and the library's."""

import pytest
import torch
from harness import DEVICE, check, check_fused, compare, meta, rand
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

import tfuse


def factors(heads=2, shared=2, queries=40, keys=48, dtype=torch.bfloat16, grad=True):
    """With their heads inside their positions, as a projection leaves them."""
    shapes = (2, queries, heads, 16), (2, keys, shared, 16), (2, keys, shared, 16)
    return [rand(*shape, dtype=dtype).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def calls(plans):
    return [own for plan in plans for own in plan.segments if own.kind == "library" and "attention" in own.ops[0]]


def large(batch, heads, shared, queries, keys, width, grad=False):
    return meta(batch, heads, queries, width, grad=grad), *(meta(batch, shared, keys, width, grad=grad) for _ in "kv")


@pytest.mark.parametrize(
    "settings", [{"is_causal": True, "enable_gqa": True}, {"scale": 0.3}], ids=["causal groups", "a scale"]
)
def test_values_and_gradients(settings):
    args = factors(heads=4 if "enable_gqa" in settings else 2)
    assert not calls(check(lambda *args: attend(*args, **settings), *args, products="generated"))


def test_a_learned_bias():
    bias = rand(1, 2, 40, 48, dtype=torch.float16, grad=True)
    assert not calls(check(attend, *factors(dtype=torch.float16), bias, products="generated"))


def test_a_row_with_every_key_masked_gives_zeros():
    keep = rand(2, 1, 40, 48, dtype=torch.bool).index_fill(2, torch.tensor([3], device=DEVICE), False)
    assert not calls(check(attend, *factors(), keep, products="generated"))


def test_no_score_is_rounded():
    q, k, v = factors(queries=3, grad=False)
    check(attend, q * 4 + 20, k / 8 + 20, v, products="generated")


def test_symbolic_lengths():
    def fn(q, k, v):
        at = torch.arange(k.size(2), device=q.device)
        return attend(q, k, v, at[: q.size(2), None] >= at)

    lengths = (20, 24), (35, 41), (9, 70)
    args = [factors(queries=m, keys=n, grad=False) for m, n in lengths]
    assert not calls(check_fused(fn, *args, products="generated"))


def test_under_checkpointing_and_autocast():
    def fn(*args):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(attend, *args, use_reentrant=False)

    assert not calls(check(fn, *factors(dtype=torch.float32), products="generated"))


def test_views_whose_base_was_updated():
    def fn(q, cache, mask):
        k, v, wide = cache[0], cache[1], mask[None, None]
        k[:, :, 7:8], v[:, :, 7:8], mask[:, 30:] = q, -q, -torch.inf
        return attend(q, k, v, attn_mask=wide)

    args = rand(1, 2, 1, 16).bfloat16(), rand(2, 1, 2, 40, 16).bfloat16(), rand(1, 40).bfloat16()
    assert not calls(check(fn, *args, products="generated"))


def test_dropout_has_one_mask_in_both_passes():
    q, k, _ = factors(keys=16, grad=False)
    identity = torch.eye(16, dtype=q.dtype, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()
    weights = tfuse.fuse(lambda *args: attend(*args, dropout_p=0.5), products="generated")(q, k, identity)
    weights.sum().backward()
    assert 0.4 < (weights == 0).float().mean() < 0.6
    torch.testing.assert_close(identity.grad[..., 0], weights.sum(2), rtol=0.02, atol=0.02)


def test_a_transform_of_torch_func_keeps_the_library():
    def fn(q, k, v):
        return torch.func.grad(lambda q: attend(q, k, v).float().square().sum())(q)

    compare(torch.compile(fn, backend="tfuse", options={"products": "generated"}), fn, *factors(grad=False))


def test_a_kernel_that_the_user_names_is_kept():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert calls(tfuse.explain(attend, *large(2, 8, 8, 512, 512, 64), products="generated").plans)


def test_a_causal_mask_bounds_the_loops_under_checkpointing():
    def layer(q, k, v):
        at = torch.arange(q.size(2), device=q.device)
        return attend(q, k, v, at[:, None] >= at, enable_gqa=True)

    def fn(*args):
        return checkpoint(layer, *args, use_reentrant=False)

    plans = tfuse.explain(fn, *large(4, 16, 8, 2048, 2048, 128, grad=True)).plans
    sweeps = [own.source for plan in plans for own in plan.segments if own.kind == "product"]
    assert sweeps
    assert all("stop_0" in source or "start_0" in source for source in sweeps)
    assert plans[1].peak_bytes < 150e6


def test_a_learned_bias_is_generated_by_default():
    args = *large(32, 12, 12, 512, 512, 64, grad=True), meta(1, 12, 512, 512, grad=True)
    plans = tfuse.explain(attend, *args).plans
    assert not calls(plans)
    assert plans[1].peak_bytes < 32 * 12 * 512 * 512 * 2  # of the scores alone


def test_a_call_that_stays_has_both_prices():
    (call,) = calls(tfuse.explain(attend, *large(1, 16, 16, 4096, 4096, 128)).plans)
    assert "us with the library, and" in call.reason
