"""Writes to a part of an input, which store that part alone."""

import math

import pytest
import torch
from harness import DEVICE, check, check_fused, kernels, rand


def by_index(cache, new, position):
    cache[:, position] = new


def by_index_copy(cache, new, position):
    cache.index_copy_(1, position, new)


def by_slice(cache, new, position):
    cache[:, 5:7] = new


def by_nested_views(cache, new, position):
    cache[1:][0, 3:9:3, 2:] = new[0, :, 2:]


def by_index_into_a_view(cache, new, position):
    cache[2].t()[1:, position] = new[0].t()[1:]


def by_index_into_a_reshape(cache, new, position):
    cache.view(-1, 8)[position + 64] = new[1]


def added_to_a_slice(cache, new, position):
    cache[:, 5:7] += new


def added_by_index(cache, new, position):
    cache.index_add_(1, position, new)


def twice(cache, new, position):
    cache[0, position] = new[0]
    cache[1, 4] = new[1, 0]


PARTIAL_WRITES = [
    by_index,
    by_index_copy,
    by_slice,
    by_nested_views,
    by_index_into_a_view,
    by_index_into_a_reshape,
    added_to_a_slice,
    added_by_index,
    twice,
]


def cache_arguments():
    return rand(3, 64, 8), rand(3, 2, 8), torch.tensor([9, 4], device=DEVICE)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("write", PARTIAL_WRITES)
def test_a_partial_write_stores_its_part_and_a_call_reads_the_input_itself(write):
    def fn(cache, new, position):
        write(cache, new * 2, position)
        return cache @ new.mT, cache[1] @ new[1].mT

    check(fn, *cache_arguments())
    (plan,) = check(fn, *cache_arguments(), products="library")
    assert "empty((3, 64, 8)" not in plan.source
    assert max(math.prod(each.reset().axes.values()) for segment in kernels(plan) for each in segment.schedules) <= 48


def old_and_new(cache, new, position):
    before = cache * 2
    cache[:, position] = new
    return before + cache


def a_clone_of_each_state(cache, new, position):
    first = cache.clone()
    cache[:, position] = new
    second = cache.clone()
    cache[:, 4] = 7
    return first @ new.mT, second @ new.mT, cache @ new.mT


def the_original_is_read_last(cache, new, position):
    updated = cache.index_copy(1, position, new)
    product = cache @ updated.mT
    cache.copy_(updated)
    return product, updated


def repeated_indices_read_before_they_write(cache, new, position):
    again = position[:1].expand(40)
    cache[:, again] = cache[:, again] + 1


def overlapping_slices(cache, new, position):
    cache[:, 2:] = cache[:, :-2] * 2
    return cache.sum(1)


def a_product_is_scattered_into_and_still_read(cache, new, position):
    product = cache @ cache.mT
    return product.index_fill(1, position, 0), product.index_copy(2, position, cache @ new.mT), product + 1


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "fn",
    [
        old_and_new,
        a_clone_of_each_state,
        the_original_is_read_last,
        repeated_indices_read_before_they_write,
        overlapping_slices,
        a_product_is_scattered_into_and_still_read,
    ],
)
@pytest.mark.usefixtures("tiny_device")
def test_readers_of_what_was_overwritten(fn):
    check(fn, *cache_arguments())


def test_a_partial_write_at_any_size_and_position():
    def fn(cache, new):
        end = cache.shape[1] // 2
        cache[:, end - new.shape[1] : end] = new
        return cache[:, :end].sum(1)

    plans = check_fused(fn, (rand(2, 20, 8), rand(2, 3, 8)), (rand(3, 70, 5), rand(3, 9, 5)))
    assert all(plan.source.count("= empty(") == 1 for plan in plans)


def test_a_whole_update_that_a_call_reads_is_stored_once():
    (plan,) = check(lambda x, w: x.add_(1) @ w, rand(9, 16), rand(16, 4), products="library")
    assert "empty(" not in plan.source


@pytest.mark.parametrize("write", [by_index, by_index_into_a_reshape, lambda cache, new, position: cache.mul_(2)])
def test_an_updated_input_is_returned_without_a_copy(write):
    def fn(cache, new, position):
        write(cache, new, position)
        return cache, cache[1, 3:]

    _, *others = cache_arguments()
    (plan,) = check(fn, rand(4, 64, 8)[1:], *others)
    assert "empty(" not in plan.source
