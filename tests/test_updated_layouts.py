"""A tensor that is updated in place keeps its layout, whichever the op's pure form would give."""

import pytest
import torch
from harness import check, check_fused, param, rand


def zeros(x):
    return torch.zeros(x.shape, dtype=torch.long, device=x.device)


def rows(x):
    return torch.arange(x.shape[0], device=x.device).flip(0)


UPDATES = {
    "scatter_add": lambda x: x.scatter_add_(0, zeros(x), x.clone()),
    "scatter": lambda x: x.scatter_(0, zeros(x), 1.0),
    "index_add": lambda x: x.index_add_(0, rows(x), x.clone()),
    "index_copy": lambda x: x.index_copy_(0, rows(x), x.clone()),
    "masked_fill": lambda x: x.masked_fill_(x > 0, 1),
    "cumsum": lambda x: x.cumsum_(0),
    "tril": lambda x: x.tril_(),
    "zero": lambda x: x.zero_(),
    "add": lambda x: x.add_(zeros(x)),
}
each_update = pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)


def heads(x):
    return x.unflatten(2, (3, -1)).permute(0, 2, 3, 1)


@each_update
def test_through_a_permuted_view_of_an_input(update):
    def fn(x):
        return update(heads(x)) + 1

    check(fn, rand(2, 5, 12))


@each_update
def test_through_a_permuted_view_with_gradients_and_other_sizes(update):
    def fn(x):
        y = x * 2
        update(heads(y))
        return y * x

    check_fused(fn, (param(2, 5, 12),), (param(4, 7, 6),))


@each_update
def test_the_views_that_eager_allows_afterwards(update):
    def fn(x):
        y = x.t() * 2
        earlier = y.t().view(-1)
        update(y)
        return earlier + y.t().view(-1), y + 1

    check(fn, rand(5, 7))


def test_a_result_that_is_written_to_a_view():
    def fn(x, y):
        torch.cumsum(y, 0, out=heads(x))
        return x + 1

    check_fused(fn, (rand(2, 5, 12), rand(2, 3, 4, 5)))


def test_a_permuted_cache_is_still_updated_where_it_lies():
    def fn(cache, position, new):
        cache.transpose(1, 2).index_copy_(2, position, new)

    cache = rand(2, 256, 3, 4)
    (plan,) = check(fn, cache, rows(cache)[:1], rand(2, 3, 1, 4))
    assert sum(segment.bytes for segment in plan.segments) < cache.nbytes / 10
