import pytest
import torch
import torch.nn.functional as F
from harness import check, check_fused, compare, ids, param, rand

import tfuse

pytestmark = pytest.mark.usefixtures("any_device")


def read_again_in_a_later_sweep(x, w):
    x.add_(1)
    return x / x.sum(1, keepdim=True)


def broadcast_target(x, w):
    w.add_(1)
    return x * w


def shifted(x, w):
    x[:, 1:] = x[:, :-1].clone()


def transposed(x, w):
    x.copy_(x.t().clone() + 1)


def swapped(x, w):
    row = x[0].clone()
    x[0] = w
    w.copy_(row)


def old_value_is_read_after_a_product(x, w):
    before = x * 2
    x.mul_(w)
    return (x @ x) + before


def normalized_by_a_whole_sum(x, w):
    x.div_(x.abs().sum())
    w.sub_(x.mean(0))


def view_of_a_mutated_input(x, w):
    diagonal = x.diagonal() * 2
    x.zero_()
    return diagonal + w


PROGRAMS = [
    read_again_in_a_later_sweep,
    broadcast_target,
    shifted,
    transposed,
    swapped,
    old_value_is_read_after_a_product,
    normalized_by_a_whole_sum,
    view_of_a_mutated_input,
]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("fn", PROGRAMS)
def test_matches_eager(fn):
    check(fn, rand(45, 45).abs(), rand(45))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("fn", [read_again_in_a_later_sweep, broadcast_target, shifted])
def test_every_size_class_is_safe(fn):
    check_fused(fn, *[(rand(m, n).abs(), rand(n)) for m, n in [(2, 3), (300, 5), (3, 300)]])


def test_an_optimizer_step_is_one_launch_and_allocates_nothing():
    def step(weights, gradients, momenta):
        for weight, gradient, momentum in zip(weights, gradients, momenta, strict=True):
            weight.sub_(momentum.lerp_(gradient, 0.1), alpha=0.01)

    (plan,) = check(step, *([rand(*shape) for shape in [(7, 9), (30,), (4, 4)]] for _ in range(3)))
    assert "empty(" not in plan.source


def test_a_strided_input_keeps_its_gaps():
    whole = rand(8, 12)
    expected = whole.clone()
    expected[1::2, 3:9].mul_(2)
    tfuse.fuse(lambda x: x.mul_(2))(whole[1::2, 3:9])
    assert torch.equal(whole, expected)


def test_a_cache_updated_by_index():
    def fn(cache, position, new):
        cache[:, position] = new
        return cache.sum(1)

    check(fn, rand(3, 20, 8), ids(20, 1), rand(3, 1, 8))


@pytest.mark.sampled(3)
def test_running_statistics_in_training():
    check(lambda x, mean, var: F.batch_norm(x, mean, var, training=True), param(9, 5, 7), rand(5), rand(5).abs())


def test_backward_does_not_recompute_from_an_overwritten_input():
    def fn(w, x):
        y = w * x.sin()
        x.add_(1)
        return y

    check(fn, param(30), rand(30))


@pytest.mark.parametrize("inner", [lambda x: x.mul_(2).sin(), lambda x: (x + 1).sin() + x.add_(1)], ids=["new", "old"])
def test_an_input_that_needs_a_gradient_is_not_saved_if_it_is_overwritten(inner):
    compiled = torch.compile(inner, backend="tfuse", fullgraph=True)
    compare(lambda x: compiled(x * 1), lambda x: inner(x * 1), param(30))
