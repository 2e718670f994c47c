"""Arguments that share memory, otherwise in each call, while one of them is updated."""

import pytest
import torch
from harness import as_in_eager, either_entry, rand

import tfuse

pytestmark = either_entry

PAIRS = {
    "apart": lambda x: (x[:4].clone(), x[4:8].clone()),
    "beside": lambda x: (x[:4], x[4:8]),
    "shifted": lambda x: (x[:4], x[1:5]),
    "shifted back": lambda x: (x[3:7], x[1:5]),
    "equal": lambda x: (x[2:6], x[2:6]),
    "one": lambda x: (x[:4],) * 2,
}


def updates_then_reads(a, b):
    a.mul_(3)
    return b.cumsum(0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("first", PAIRS)
def test_each_call_gives_eagers_result(first, entry):
    def story(wrap):
        f, wholes = wrap(updates_then_reads), [rand(9) for _ in range(len(PAIRS) + 1)]
        return [f(*PAIRS[name](x)) for name, x in zip([first, *PAIRS], wholes, strict=True)], wholes

    as_in_eager(story, entry)


def updates_unrecorded(a, b):
    with torch.no_grad():
        a.add_(1)
    return b * 3, b.detach()


def returns_a_view(a, b):
    (kept := a.detach()).add_(2)
    return kept, kept * b


@pytest.mark.sampled(3)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fn", [updates_unrecorded, returns_a_view])
def test_what_tracing_cannot_merge(fn, grad, entry):
    def story(wrap):
        x = rand(5, 10, grad=grad)
        return wrap(fn)(x[:, 2:6], x[:, :4]), x

    as_in_eager(story, entry)


def test_an_update_of_an_expanded_argument_raises(entry):
    x = rand(4)
    with pytest.raises((RuntimeError, tfuse.Error), match=r"more than one element|share memory"):
        entry(lambda a, b: a.add_(1) + b)(x.expand(3, 4), x)


def test_one_row_of_an_expanded_argument_may_be_assigned(entry):
    def story(wrap):
        row = rand(1, 4)
        return wrap(lambda x, y: x[:1].copy_(y) + x)(row.expand(3, 4), rand(4)), row

    as_in_eager(story, entry)


def test_separate_columns_of_one_tensor_are_updated_by_kernels(entry):
    def story(wrap):
        x = rand(4, 6)
        wrap(lambda q, k: (q.mul_(2), k.add_(q)))(*x.chunk(2, 1))
        return x

    with tfuse.record() as plans:
        as_in_eager(story, entry)
    assert [bool(plan.launches) for plan in plans] == [True]


def test_an_argument_that_is_also_captured(entry):
    def story(wrap):
        table = rand(6)
        f = wrap(lambda a: a.add_(1).sum() + table.square().sum())
        return f(rand(3)), f(table[1:4]), table

    as_in_eager(story, entry)


def test_a_write_to_the_gaps_of_an_argument(entry):
    def story(wrap):
        x = rand(8)
        return wrap(lambda a: a.as_strided((3,), (1,)).mul_(5).sum())(x[::2]), x

    as_in_eager(story, entry)


def test_a_kernel_never_reads_what_it_has_overwritten(entry):
    def story(wrap):
        f, x = wrap(lambda a, b: a.copy_(b * 2)), torch.arange(5000.0, device=rand(1).device)
        f(x[:-1].clone(), x[1:].clone())
        f(x[1:], x[:-1])
        return x

    as_in_eager(story, entry)


def test_one_row_of_an_expanded_argument_with_a_gradient_may_be_assigned(entry):
    def story(wrap):
        row = (leaf := rand(1, 4, grad=True)).clone()
        result = wrap(lambda x, y: x[:1].copy_(y * leaf[0]) + 1)(row.expand(3, 4), rand(4))
        return row, result, torch.autograd.grad(result.sum(), leaf)

    as_in_eager(story, entry)


@pytest.mark.parametrize("updated_has_a_gradient", [False, True])
def test_a_detached_result_beside_arguments_of_one_storage(updated_has_a_gradient, entry):
    def fn(a, b, weight):
        a.add_(b * 2)
        return (first := weight.sin()).detach(), first, weight.cos(), weight.exp()

    def story(wrap):
        x = rand(4, 8, grad=updated_has_a_gradient).clone()
        return wrap(fn)(x[:, ::2], x[:, 1::2], rand(3, grad=True))

    as_in_eager(story, entry)
