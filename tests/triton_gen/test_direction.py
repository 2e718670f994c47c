"""Large maps start from the end of their data."""

import re

import pytest
import torch
from harness import check, check_fused, meta, rand

import tfuse
from tfuse.sched import search
from tfuse.triton_gen import kernel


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


def joined(x, y, dim):
    return torch.cat([x.exp(), y, x[:, :9] if dim else x[:9]], dim)


@pytest.mark.parametrize(("rows", "dim", "expected"), [(65536, 1, True), (64, 1, False), (65536, 0, False)])
def test_the_pieces_of_long_rows_take_turns(rows, dim, expected):
    (plan,) = tfuse.explain(joined, meta(rows, 72), meta(rows, 72), dim).plans
    assert ("turn = " in plan.source) == expected


def test_every_piece_is_reached_in_turns(monkeypatch):
    monkeypatch.setattr(kernel, "SMALLEST_L2", 30_000)
    assert "turn = " in check(joined, rand(301, 72), rand(301, 200), 1)[0].source
    check_fused(joined, *((rand(rows, 72), rand(rows, width), 1) for rows, width in ((301, 200), (3, 17), (1000, 40))))
