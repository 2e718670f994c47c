"""The row sums of a softmax's backward, where they come from the next product's result."""

import pytest
import torch
from harness import DEVICE, check, meta, rand
from torch.utils.checkpoint import checkpoint

import tfuse


def called(q, k, v):
    return (q @ k.mT / 4).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def divided_first(q, k, v):
    e = (q @ k.mT / 4).float().exp()
    return (e / e.sum(-1, keepdim=True)).to(v.dtype) @ v


def divided_last(q, k, v):
    s = q @ k.mT / 4
    e = (s - s.amax(-1, keepdim=True)).exp()
    return torch.einsum("bij,bjd->bid", e, v) / e.sum(-1, keepdim=True)


def gated(q, k, v):
    return called(q, k, v) * q.detach().sigmoid()


def checkpointed(q, k, v):
    return checkpoint(called, q, k, v, use_reentrant=False)


def of_matrices(q, k, v):
    return called(q[0], k[0], v[0])


def edited(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1, dtype=torch.float32).to(v.dtype)
    return weights * (torch.arange(k.size(1), device=k.device) > 0) * 4 @ v


def uniform(dtype, mean_of_the_values):
    means = (48, 0), (400, 4.5), (400, mean_of_the_values)
    q, k, v = (torch.rand(2, n, 16, device=DEVICE).add(mean - 0.5).to(dtype) for n, mean in means)
    return q.requires_grad_(), k, v


@pytest.mark.sampled(2)
@pytest.mark.parametrize("fn", [called, divided_first, gated, checkpointed, of_matrices, edited])
def test_keys_and_values_with_a_mean(fn):
    check(fn, *uniform(torch.float16 if fn is called else torch.bfloat16, 8), products="generated")


def test_a_product_that_is_divided_afterwards():
    check(divided_last, *uniform(torch.bfloat16, 0.5), products="generated")


@pytest.mark.parametrize("products", ["generated", "library"])
def test_rounded_weights_keep_their_sum(products):
    weights = rand(48, 200).abs()
    weights[0], weights[1] = 0, weights[1] - weights[1].mean()
    ones = torch.ones(200, 16, dtype=torch.bfloat16, device=DEVICE)
    result = tfuse.fuse(lambda a, b: torch.ops.tfuse.wide_product(a, b), products=products)(weights, ones)
    torch.testing.assert_close(result[2:], weights[2:] @ ones.float(), rtol=2e-6, atol=0)
    assert not result[0].any()
    assert result[1].abs().max() < 0.1


@pytest.mark.parametrize(("keys", "results"), [(1024, 2), (128, 1)])
def test_only_a_long_row_saves_what_rounding_loses(keys, results):
    q, k, v = (meta(64, n, 32, grad=True) for n in (1024, keys, keys))
    forward, _ = tfuse.explain(called, q, k, v).plans
    assert forward.peak_bytes == pytest.approx(results * q.nbytes, rel=0.15)


def test_sums_of_products_with_a_size():
    def fn(x, y):
        return (x * x.size(0)).sum(-1, keepdim=True) + (-x * (y / y.size(1))).sum(-1, keepdim=True)

    check(fn, rand(5, 7), rand(5, 7), dynamic=True)
