"""An elementwise op's result lies in memory as eager's does."""

import pytest
import torch
from harness import compare, either_entry, rand

pytestmark = either_entry
CASES = {
    "a number": (lambda a, b: a * 2 + b, ((4, 1, 1), (1, 8, 1)), ((1, 3), (1, 2))),
    "a comparison": (torch.lt, ((1, 1, 3), (1, 3, 1)), ((4, 3), (3, 1))),
    "an earlier op": (lambda a, b: a.sin() + b, ((1, 3, 1), (1, 4, 2)), ((3, 3), (1, 3))),
    "a factory": (lambda a, b: torch.ones_like(a) + b, ((4, 2), (2, 1)), ((1, 1, 2), (1, 2, 1))),
    "a cast": (lambda a, b: a.double() + b, ((1, 3, 3, 1), (1, 1, 3, 3)), ((3, 3, 4), (1, 3, 9))),
    "floor_divide": (torch.floor_divide, ((40, 30, 1), (1, 40, 1200)), ((1, 30, 1), (1, 1, 1))),
    "logical_and": (torch.logical_and, ((1, 7), (7, 1)), ((5, 7), (1, 5))),
    "indexing": (lambda a, b: a[(b > 0).long()], ((16,), (1,)), ((4, 5), (1, 4))),
    "indexing rows": (lambda a, b: a[:, (b > 0).long()], ((3, 2, 6), (1, 18, 3)), ((4, 5), (1, 4))),
    "ldexp": (lambda a, b: a.ldexp(b.round()), ((1, 7), (7, 1)), ((5, 7), (1, 5))),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_the_order_of_a_results_dimensions(name, entry):
    fn, *layouts = CASES[name]
    compare(entry(fn), fn, *(rand(1200).as_strided(*layout) for layout in layouts))


def test_that_order_holds_for_other_sizes(entry):
    compiled = entry(fn := lambda a, b: a.t() // b)
    for m, n in ((5, 7), (9, 3), (2, 6)):
        compare(compiled, fn, rand(m, n), rand(m))
