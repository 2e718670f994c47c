"""Large maps start from the end of their data."""

import re

import pytest
import torch
from harness import check, check_fused, meta, rand

import tfuse
from tfuse.sched import search


def runs_backwards(plan):
    return bool(re.search(r"- (program\)|tl.program_id)", plan.source))


@pytest.mark.parametrize(
    ("fn", "rows", "expected"),
    [
        (lambda x, i: x.softmax(-1), 8192, True),
        (lambda x, i: x.softmax(-1), 64, False),
        (lambda x, i: x.sum(-1), 8192, False),
        (lambda x, i: x.index_fill_(0, i, 1), 8192, False),
    ],
    ids=["a map", "a small one", "a fold", "a scatter"],
)
def test_which_do(fn, rows, expected):
    (plan,) = tfuse.explain(fn, meta(rows, 4096), meta(rows, dtype=torch.long)).plans
    assert runs_backwards(plan) == expected


def test_every_element_is_reached_also_in_a_shared_launch(monkeypatch):
    def fn(x, y):
        return x.softmax(-1), y.sin(), y.sum(0)

    monkeypatch.setattr(search, "SMALLEST_L2", 0)
    assert runs_backwards(check(fn, rand(37, 300), rand(9, 1001))[0])
    assert runs_backwards(check_fused(fn, (rand(37, 300), rand(9, 1001)), (rand(2, 5), rand(0, 3)))[0])


def test_every_tile_of_a_row_is_reached(monkeypatch):
    monkeypatch.setattr(search, "SMALLEST_L2", 0)
    (plan,) = check(lambda x, y: x * y, rand(3, 9000), rand(9000))
    assert "tl.assume(program >= 0)" in plan.source
