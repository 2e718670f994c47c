"""The kinds of program that other fusion compilers have been reported to get wrong.

Each case gives a function and the arguments of successive calls, so later calls run with symbolic shapes.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compare, compile_for_the_gpu, ids, param, rand

import tfuse

CASES = {}


def case(arguments):
    def register(fn):
        CASES[fn.__name__] = fn, arguments
        return fn

    return register


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@case(lambda: [(rand(2, 5, 9),), (rand(3, 3, 4),)])
def an_empty_piece_in_a_cat(x):
    empty = x[..., x.shape[-1] :].sin()
    return torch.cat([x[..., 4:] * 2, empty, x[..., :4].exp()], -1), empty, empty.sum(-1)


@case(lambda: [(param(), rand(6))])
def a_scalar_reduced_along_a_dimension(scalar, vector):
    y = scalar.exp()
    return y.sum(-1), y.mean(0, keepdim=True) * vector, y.amin(0), y.argmax(-1)


@case(lambda: [(rand(*shape).expand(3, 5, 4),) for shape in [(), (5, 1), (3, 1, 4)]])
def folds_of_an_expanded_input(x):
    return x.sum(), x.sum(1), (x * 2).mean((0, 2)), x.amin(0)


@case(lambda: [(param(3, 4, 2, 3), rand(4), rand(4).abs() + 1)])
def negative_padding_crops(x, mean, variance):
    flat = F.batch_norm(x, mean, variance).flatten(1)
    return F.pad(flat, (0, -19)).sin(), F.pad(flat, (-5, 2, 1, -2), value=3.0).exp()


@case(lambda: [(param(8, 5), tensor([-8, 7, -1, 0, -3]), tensor([-5, 4, -1]))])
def negative_indices_wrap(table, rows, columns):
    return table[rows].exp(), (table * 2)[:, columns], table[rows[:, None], columns].sum(0)


@case(lambda: [(rand(2, n),) for n in (20, 12, 9, 3)])
def slice_bounds_are_clamped(x):
    y = x + 1
    return y[:, -9:] * 2, y[:, -9:50:4].sum(1), -y[:, 2:-7:3], y[:, 5:1].abs()


@case(lambda: [(rand(10, 2),), (rand(2, 21).t(),)])
def a_reshape_across_an_expand_and_a_permute(x):
    y = x[..., None].expand(-1, 2, 7).reshape(-1, 7, 2).permute(2, 0, 1).reshape(7, -1)
    return y * 2, y.sum(0)


@case(lambda: [(rand(4, 7),)])
def neutral_arithmetic_gives_new_memory(x):
    copies = x + 0, x * 1, x / 1, x**1
    x.mul_(3)
    return copies


@case(lambda: [(rand(2, 4099), rand(2, 2))])
def a_buffer_shifted_over_itself(window, newest):
    window[:, 2:] = window[:, :-2].clone()
    window[:, :2] = newest
    return window.amin(1)


def ties_and_negatives(n):
    x = ids(3, 4, n, low=1).float()
    x[0, 0] = x[1, -1] = x[2, n // 2] = x[2, -1] = -1
    return (x,)


@case(lambda: [ties_and_negatives(11), ties_and_negatives(2500)])
def nan_wins_and_the_first_tie_does(x):
    y = x.log()
    return y.argmax(1), y.argmin(1), y.amax(1), y.amin(1)


@case(lambda: [(rand(4, n), torch.arange(n, device=DEVICE) >= tensor([[0], [n], [n - 1], [2]])) for n in (9, 4200)])
def rows_that_are_all_masked(x, visible):
    y = torch.where(visible, x, -math.inf)
    return y.softmax(1), y.log_softmax(1), y.logsumexp(1)


INTEGERS = (torch.int8, torch.int32, torch.int64)


@case(lambda: [(tensor([[n] for n in range(-9, 10)], dtype), tensor([-5, -2, -1, 1, 3], dtype)) for dtype in INTEGERS])
def the_signs_of_integer_division(a, b):
    return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -3, a % -3


@case(lambda: [(ids(256, 200).to(dtype), ids(256, 200).to(dtype)) for dtype in (torch.uint8, torch.int8)])
def bytes_wrap_before_they_widen(a, b):
    return (a + b).int(), a + b > b, (a * b).float() * 0.5, (a - b).sum()


@case(lambda: [(rand(3, 600),)])
def bools_are_counted_in_int64(x):
    mask, constant = x < 0.5, torch.full_like(x, 2.0).bool()
    return mask.sum(1), mask.cumsum(1), constant.cumsum(1), (mask + constant).sum(0)


@case(lambda: [(ids(99, 2, 5000, low=50).half(),)])
def a_half_sum_that_overflows_on_the_way_to_its_mean(x):
    return x.mean(), x.mean(1), x.sum(1, dtype=torch.float32)


@case(lambda: [(rand(5, 150) + 700,), (rand(2, 4500) - 900,)])
def variance_does_not_cancel(x):
    return *torch.var_mean(x, 1), x.std(1, correction=0)


@case(lambda: [(tensor([0.1, 0.10000000149011612, -3.25, 0.0], torch.float64),)])
def python_floats_are_doubles(x):
    return x * 5e200, x * 1e-100 * 1e100, x + 987654321.321 - 987654321.0, x == 0.1


@case(lambda: [(rand(17),), (rand(1400),)])
def positions_are_int64_values(x):
    position = torch.arange(len(x), device=x.device)
    scaled = position * 900_000_011
    return scaled, x[scaled % len(x)], position**3 * 997


@case(lambda: [(param(3, 8), rand(8, dtype=torch.int16), tensor(0.25, torch.float64), tensor(9))])
def scalars_do_not_promote_within_a_category(x, counts, scale, step):
    return x * scale, x.half() / scale, counts - step, counts * scale, x / scale[None]


@case(lambda: [(rand(6, 35),)])
def a_downcast_loses_its_bits(x):
    return x == x.bfloat16().float(), ((x - x.half().float()) * 2**20).round().long()


@case(lambda: [(rand(a), rand(b)) for a, b in [(12, 12), (20, 20), (4, 16), (28, 4), (4, 4), (0, 4)]])
def a_derived_size_turns_to_one_or_zero(a, b):
    y = a.view(len(a) // 4, 4) * b.view(len(b) // 4, 4)
    return y, y.sum(0)


@case(lambda: [(rand(2, 4, 5, 3).permute(0, 3, 1, 2),), (rand(5, 4, 3, 2).permute(3, 2, 1, 0),)])
def as_strided_exposes_the_layout(x):
    y = x.exp()
    return y, y.as_strided((7, 9), (13, 3), 2) + 1


@case(lambda: [(param(n, w), ids(groups, n), rand(groups, w) * 0) for n, w, groups in [(80, 3, 4), (2100, 1, 1)]])
def a_scatter_is_complete_before_it_is_read(x, group, totals):
    weight = (x * 4).round().abs().detach() + x * 0 + 1
    totals = totals.index_add(0, group, weight)
    return weight / totals[group], totals


@case(lambda: [(param(7, 4, 5), param(2, 4, 5))])
def an_expanded_gradient_through_an_overwritten_slice(base, patch):
    return base.slice_scatter(patch, 0, 1, 3).sum(0)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    fn, arguments = CASES[name]
    compiled = torch.compile(fn, backend="tfuse", fullgraph=True)
    with tfuse.record() as plans:
        for args in arguments():
            compare(compiled, fn, *args)
    assert plans
    assert not [op for plan in plans for op in plan.fallbacks]
    compile_for_the_gpu(plans)
