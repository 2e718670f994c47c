"""The row sums of a softmax's backward, where they come from the next product's result."""

import pytest
import torch
from harness import DEVICE, check, meta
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
    return e @ v / e.sum(-1, keepdim=True)


def checkpointed(q, k, v):
    return checkpoint(called, q, k, v, use_reentrant=False)


def of_matrices(q, k, v):
    return called(q[0], k[0], v[0])


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (called, torch.float16),
        *((fn, torch.bfloat16) for fn in (divided_first, divided_last, checkpointed, of_matrices)),
    ],
)
def test_keys_and_values_with_a_mean(fn, dtype):
    q, k, v = (torch.rand(2, n, 16, device=DEVICE).add(mean).to(dtype) for n, mean in ((48, -0.5), (400, 1), (400, 0)))
    check(fn, q.requires_grad_(), k, v, products="generated")


@pytest.mark.parametrize(("keys", "results"), [(1024, 2), (128, 1)])
def test_only_a_long_row_saves_what_rounding_loses(keys, results):
    q, k, v = (meta(64, n, 32, grad=True) for n in (1024, keys, keys))
    forward, _ = tfuse.explain(called, q, k, v).plans
    assert forward.peak_bytes == pytest.approx(results * q.nbytes, rel=0.15)
