"""`topk` of rows that are too long to rank, and sorts of keys that have few values."""

import math

import pytest
import torch
from harness import check, check_fused, ids, meta, param, rand

import tfuse


def route(logits, count=3):
    share, chosen = logits.float().softmax(-1).topk(count)
    return share / share.sum(-1, keepdim=True), chosen


def test_a_router():
    check(route, param(5, 40))


def test_a_router_is_one_kernel():
    (plan,) = tfuse.explain(lambda x: route(x, 8), meta(65536, 128, dtype=torch.float32)).plans
    assert plan.launches == 1


@pytest.mark.parametrize("length", [8, 40])
def test_a_selection_in_any_order_is_fused(length):
    def mask(x):
        values, places = x.topk(3, sorted=False)
        return torch.zeros_like(x).scatter(1, places, values)

    assert not any(plan.fallbacks for plan in check(mask, param(5, length)))


@pytest.mark.long
def test_a_router_with_symbolic_sizes():
    check_fused(route, (param(5, 40),), (param(1, 300),))


@pytest.mark.long
def test_sixteen_of_many_long_rows_need_no_fallback():
    (plan,) = tfuse.explain(lambda x: x.topk(16), meta(65536, 512)).plans
    assert not plan.fallbacks


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
@pytest.mark.parametrize("largest", [True, False])
def test_equals_keep_their_order_and_a_nan_is_greatest(largest, dtype):
    limits = (
        (-math.inf, math.inf, math.nan) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    x = rand(18, 2 * len(limits) + 1).mul(2).round().abs().to(dtype)
    for column, limit in enumerate(limits):
        x[3::5, column] = x[2:, column + len(limits)] = limit
    expected = x.sort(dim=0, descending=largest, stable=True)
    with tfuse.record() as plans:
        actual = torch.compile(lambda x: x.topk(5, 0, largest), backend="tfuse")(x)
    assert not plans[0].fallbacks
    torch.testing.assert_close(tuple(actual), tuple(own[:5] for own in expected), rtol=0, atol=0, equal_nan=True)


KEYS = {
    "a remainder": (lambda x, n: n % 7, True),
    "joined maxima": (lambda x, n: torch.cat([x.argmax(1), x.min(0).indices]), True),
    "picks": (lambda x, n: x.topk(2).indices.flatten(), True),
    "a choice": (lambda x, n: torch.where(n[:30] > 0, x.argmin(-1), n[:30] % 40), True),
    "negative ones": (lambda x, n: n % -7, False),
    "values": (lambda x, n: n.topk(50).values, False),
    "a position in the whole": (lambda x, n: x.argmax().expand(70), False),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("keys", "is_counted"), KEYS.values(), ids=KEYS)
def test_keys_with_few_values_are_sorted_by_counting(keys, is_counted):
    (plan,) = check(lambda x, n: keys(x, n).sort(stable=True), rand(30, 20), ids(50, 70, low=-50))
    assert ("scan" in [segment.kind for segment in plan.segments]) == is_counted


def test_keys_whose_number_only_data_gives_are_sorted():
    def fn(x):
        return (x[x > 2] % 5).sort().values

    x = ids(9, 8)
    assert torch.equal(tfuse.fuse(fn)(x), fn(x))
