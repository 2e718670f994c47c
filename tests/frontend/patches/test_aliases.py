"""Programs whose tensors share memory in ways that PyTorch's tracing, left alone, gets wrong."""

from contextlib import suppress

import pytest
import torch
from harness import DEVICE, check, check_fused, compare, either_entry, param, rand

import tfuse


@torch.library.custom_op("tests::negate", mutates_args=["x"])
def negate(x: torch.Tensor) -> None:
    x.neg_()


WINDOWS = {
    "with_elements_between": lambda x: x.unfold(1, 2, 3),
    "with_elements_left_over": lambda x: x.unfold(0, 2, 2),
    "one_of_overlapping": lambda x: x.unfold(1, 3, 1)[:, 2],
    "expanded_to_its_own_size": lambda x: x.expand(1, -1, -1).contiguous(),
    "one_of_expanded": lambda x: x.t().expand(3, -1, -1)[1, 1:],
    "both": lambda x: x[1:].expand(2, -1, -1).unfold(2, 2, 3)[0],
}
UPDATES = {
    "whole": lambda x: x.mul_(-2),
    "part": lambda x: x[-1].fill_(3),
    "custom_op": negate,
    "custom_op_detached": lambda x: negate(x.detach()),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_an_update_through_expand_or_unfold_changes_only_its_own_elements(window, update):
    def fn(x):
        update(view := window(x))
        return view + 1, x + 1

    x = rand(5, 7)
    x[1, ::2] = -torch.inf
    check(fn, x, fallbacks=["tests.negate.default"] * (update in (negate, UPDATES["custom_op_detached"])))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_such_an_update_with_gradients_and_other_sizes(window):
    def fn(x):
        y = x * x
        window(y).mul_(3)
        return y * x

    check_fused(fn, (param(5, 7),), (param(7, 10),))


@pytest.mark.parametrize("shared", [lambda x: x.expand(3, -1), lambda x: x.unfold(0, 3, 2)])
def test_elements_that_share_memory_may_be_filled_and_no_more(shared):
    check(lambda x: shared(x).fill_(2) + 1, rand(8))
    x = rand(8)
    before = x.clone()
    with pytest.raises(tfuse.TraceError, match="masked_fill_ updates a tensor whose elements share memory"):
        tfuse.fuse(lambda x: shared(x).masked_fill_(shared(x) > 0, 2))(x)
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.expand(1, 4, 4).view(torch.int32).add_(1),
        lambda x: (view := x.unfold(0, 2, 2), x.t_(), view.add_(1)),
    ],
)
def test_an_update_that_cannot_be_followed_back_is_refused(fn):
    with pytest.raises(tfuse.TraceError, match="back through expand or unfold"):
        tfuse.fuse(lambda x: fn(x * 2))(rand(4, 4))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("part", [lambda x: x[2:4], lambda x: x[:, -1:], lambda x: x[1]])
@pytest.mark.parametrize("earlier_updates", [0, 3])
def test_a_custom_op_updates_part_of_an_argument_that_does_not_start_its_storage(part, earlier_updates):
    def fn(x):
        for _ in range(earlier_updates):
            x[0].add_(1)
        negate(part(x))

    ours = rand(8, 6)
    theirs = ours.clone()
    torch.compile(fn, backend="tfuse", fullgraph=True)(ours[1:7])
    fn(theirs[1:7])
    assert torch.equal(ours, theirs)


@either_entry
def test_a_storage_offset_after_an_update_counts_from_the_storage_in_each_call(entry):
    def fn(x):
        x.mul_(2).as_strided((2, 2), (4, 1), 5).add_(1)
        return x + 1

    compiled = entry(fn)
    for start in (0, 3):
        ours, theirs = torch.arange(20.0, device=DEVICE), torch.arange(20.0, device=DEVICE)
        assert torch.equal(compiled(ours[start : start + 12]), fn(theirs[start : start + 12]))
        assert torch.equal(ours, theirs)


@either_entry
def test_an_argument_keeps_its_gaps_when_an_update_gives_it_a_gradient(entry):
    def fn(x, weight):
        return x.mul_(weight).as_strided((2, 2), (5, 1)) * 2

    def observed(function):
        x, weight = torch.arange(20.0, device=DEVICE).view(4, 5), torch.full((4,), 3.0, device=DEVICE)
        result = function(x[:, :4].detach(), weight.requires_grad_())
        return result, x, torch.autograd.grad(result.sum(), weight)

    torch.testing.assert_close(observed(entry(fn)), observed(fn), rtol=0, atol=0)


@pytest.mark.sampled(3)
@either_entry
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("width", [3, 4], ids=["gaps", "dense"])
def test_an_argument_that_is_reshaped_and_updated_stays_where_it_is(width, grad, entry):
    def fn(x, weight):
        return x.neg_().t_() * weight

    def observed(function, row):
        batch = torch.arange(24.0, device=DEVICE).view(3, 2, 4)
        x, weight = batch[row, :, :width], torch.ones(2, device=DEVICE, requires_grad=grad)
        return function(x, weight), batch, x, x.storage_offset(), x.stride()

    compiled = entry(fn)
    for row in (0, 2, 1):
        torch.testing.assert_close(observed(compiled, row), observed(fn, row), rtol=0, atol=0)


def test_a_view_of_an_argument_that_is_reshaped_and_updated_is_right_or_refused():
    def fn(x):
        return x[1:].add_(1), x.t_()

    with suppress(tfuse.TraceError):  # Newer releases of Dynamo break the graph there.
        compare(tfuse.fuse(fn), fn, rand(3, 4))


@either_entry
def test_an_updated_argument_is_returned_while_another_gains_a_gradient(entry):
    def fn(x, count, weight):
        x.mul_(weight)
        return count.add_(1)

    def observed(function):
        x, count, weight = (torch.full((4,), value, device=DEVICE) for value in (2.0, 10.0, 3.0))
        assert function(x, count, weight.requires_grad_()) is count
        return x, count

    torch.testing.assert_close(observed(entry(fn)), observed(fn), rtol=0, atol=0)


@pytest.mark.parametrize("width", [3, 4], ids=["gaps", "dense"])
def test_a_view_of_an_argument_that_gains_a_gradient_lies_in_that_argument(width):
    def fn(x, weight):
        return x.mul_(weight)[x.shape[0] // 2 :]

    def observed(function):
        batch, weight = torch.arange(48.0, device=DEVICE).view(3, 4, 4), torch.full((width,), 3.0, device=DEVICE)
        result = function(batch[1, :, :width].detach(), weight.requires_grad_())
        return result, result.storage_offset(), batch, torch.autograd.grad(result.sum(), weight)

    torch.testing.assert_close(observed(tfuse.fuse(fn)), observed(fn), rtol=0, atol=0)


RESULTS = {
    "a_transpose_and_its_detached_twin": lambda x: (y := (x * 2).t(), y.detach()),
    "a_slice_and_its_detached_twin": lambda x: (y := (x * 2)[1:], y.detach()),
    "a_view_of_a_result_transposed_in_place": lambda x: (y := (x * 2).t_(), y[0]),
    "overlapping_windows_of_a_detached_result": lambda x: (y := x * 2, y.detach().unfold(0, 2, 1)),
    "two_such_views": lambda x: ((y := (x * 2).t_())[1], y[0]),
    "a_view_of_a_detached_view": lambda x: (y := (x * 2).t().detach().add_(x), y[0]),
    "two_views_of_a_detached_view": lambda x: ((y := (x * 2).t().detach().add_(x))[1], y[0]),
}


@pytest.mark.sampled(3)
@either_entry
@pytest.mark.parametrize("fn", RESULTS.values(), ids=RESULTS)
def test_results_that_are_views_of_a_view(fn, entry):
    compiled, x = entry(fn), param(3, 3)
    compare(compiled, fn, x)
    assert [result.requires_grad for result in compiled(x)] == [result.requires_grad for result in fn(x)]


@pytest.mark.parametrize("x", [rand, param])
def test_a_detached_argument_that_gains_a_gradient_is_returned_only_as_a_clone(x):
    with pytest.raises(tfuse.TraceError, match="detached argument that has gained a gradient"):
        tfuse.fuse(lambda x, weight: x.detach().add_(weight))(x(4), param(4))
    check(lambda x, weight: x.detach().add_(weight).clone(), rand(4), param(4))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, alias):
        return alias(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient, None


PAST_A_FUNCTION = {
    "of_an_argument": lambda reverse, x: (reverse(x).view(-1), x * 2),
    "beside_its_base": lambda reverse, x: (y := x * 2, reverse(y).view(-1)),
    "beside_another": lambda reverse, x: ((y := reverse(x * 2))[0], y[1]),
    "beside_the_functions_result": lambda reverse, x: (y := reverse(x * 2), y[1]),
}


@pytest.mark.sampled(3)
@either_entry
@pytest.mark.parametrize("alias", [lambda x: x.view_as(x), lambda x: x.detach()], ids=["view", "detach"])
@pytest.mark.parametrize("results", PAST_A_FUNCTION.values(), ids=PAST_A_FUNCTION)
def test_a_returned_view_keeps_the_backward_of_an_autograd_function(results, alias, entry):
    def fn(x):
        return results(lambda y: Reversed.apply(y, alias), x)

    compare(entry(fn), fn, param(3, 3))


@pytest.mark.parametrize("fn", [lambda x: (x * 2).sin().values(), lambda x: x.values()[1:]])
def test_a_jagged_tensor(fn):
    compiled = torch.compile(fn, backend="tfuse", fullgraph=True)
    for lengths in ((2, 4), (5, 1, 3)):
        x = torch.nested.nested_tensor([rand(n, 3) for n in lengths], layout=torch.jagged, requires_grad=True)
        ours, theirs = ((y := f(x), torch.autograd.grad(y.sum(), x)[0].values()) for f in (compiled, fn))
        torch.testing.assert_close(ours, theirs)
