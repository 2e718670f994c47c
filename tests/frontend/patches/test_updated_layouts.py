"""A tensor that is updated in place keeps its layout, whichever the op's pure form would give."""

import pytest
import torch
from harness import as_in_eager, check, check_fused, compare, either_entry, param, rand

import tfuse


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


@pytest.mark.sampled(3)
@each_update
def test_through_a_permuted_view_of_an_input(update):
    def fn(x):
        return update(heads(x)) + 1

    check(fn, rand(2, 5, 12))


@pytest.mark.sampled(3)
@each_update
def test_through_a_permuted_view_with_gradients_and_other_sizes(update):
    def fn(x):
        y = x * 2
        update(heads(y))
        return y * x

    check_fused(fn, (param(2, 5, 12),), (param(4, 7, 6),))


@pytest.mark.sampled(3)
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


PARTS = {
    "gaps": lambda: rand(4, 12)[:, ::2],
    "one_dimension": lambda: rand(48)[::2],
    "offset": lambda: rand(8, 6)[1:],
}
each_part = pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
CHANGES = {
    "whole": lambda x: x.add_(1),
    "twice": lambda x: x.add_(1).cumsum_(0),
    "through_a_transpose": lambda x: x.t().mul_(2).t(),
    "through_a_slice": lambda x: (x[1:].mul_(2), x)[1],
    "in_a_copy": lambda x: x.select_scatter(x[0] * 2, 0, 1),
    "in_two_copies": lambda x: x.slice_scatter(x[:1] * 2, 0, 1, 2).select_scatter(x[1], 0, 0),
}
each_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


@pytest.mark.sampled(3)
@each_part
@each_change
def test_as_strided_sees_the_whole_storage_after_a_change(change, part):
    def fn(x):
        y = change(x)
        return y.as_strided((3, 4), (7, 2)) * 2, y.as_strided((40,), (1,), 3) + 1

    compare(torch.compile(fn, backend="tfuse", fullgraph=True), fn, part())


@each_part
def test_a_strided_view_from_before_an_update(part):
    def fn(x):
        earlier = x.as_strided((40,), (1,), 3)
        x.add_(1)
        return earlier * 2

    compare(torch.compile(fn, backend="tfuse", fullgraph=True), fn, part())


@pytest.mark.sampled(3)
@each_change
def test_gaps_are_kept_with_no_fallback(change):
    def fn(x):
        y = change(x)
        return y.select_scatter(y[0] + 1, 0, -1)

    check(fn, PARTS["gaps"]())
    check_fused(fn, (PARTS["gaps"](),), (rand(5, 14)[:, ::2],))


def test_a_copy_of_a_part_has_the_storage_of_the_whole():
    def fn(x):
        _, last = x[1:].select_scatter(x[0] * 2, 0, 1).chunk(2)
        return last.as_strided((40,), (1,), 3) + 1

    check(fn, rand(9, 6), fallbacks=["aten.select_scatter.default"])


def test_a_second_copy_of_a_part_starts_where_the_first_does():
    def fn(x):
        first, second = (x[1:].select_scatter(x[0] * n, 0, 1) for n in (2, 3))
        return first[1:].storage_offset() + x, second[1:].storage_offset() + x

    compare(tfuse.fuse(fn), fn, rand(4, 6))


def test_a_copy_with_gaps_keeps_them_when_it_is_updated():
    check(lambda x: x.select_scatter(x[0] * 2, 0, -1).index_copy_(0, rows(x), x + 1), PARTS["gaps"]())


def test_a_buffer_with_gaps_that_the_function_makes():
    def fn(x):
        y = torch.empty_strided((4, 6), (8, 1), device=x.device).copy_(x).mul_(2)
        return y, y.as_strided((3, 4), (8, 1), 1) + 1

    check(fn, rand(4, 6), fallbacks=["aten.copy.default"])


@either_entry
@pytest.mark.parametrize("part", [lambda x: x[:, 1::2], lambda x: x.t()[1:4]], ids=["rows", "columns"])
def test_an_argument_keeps_its_gaps_while_autograd_records_its_update(part, entry):
    def fn(x):
        copies = x.contiguous(), x.reshape(-1)
        x.mul_(2)[1:].add_(1)
        return *(own + 1 for own in copies), x.select_scatter(x[0] * 2, 0, 1), x.slice_scatter(x[:1], 0, 1, 2)

    def story(wrap):
        f, seen = wrap(fn), []
        for leaf in (param(4, 7), param(5, 9)):
            results = f(part(base := leaf * 1))
            total = sum(own.square().sum() for own in (*results, base))
            seen += [results, [own.stride() for own in results], base, torch.autograd.grad(total, leaf)]
        return seen

    with tfuse.record() as plans:
        as_in_eager(story, entry)
    assert plans
    assert not [op for plan in plans for op in plan.fallbacks]
