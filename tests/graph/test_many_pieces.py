"""A cat or a split of many tensors, each with a symbolic size of its own."""

import cProfile
import functools
import gc
import pstats

import pytest
import torch
from harness import check_fused, rand

import tfuse
from tfuse.frontend.autograd import passes
from tfuse.segment.pricing import Pricer


def _split(*pieces):
    return [a * b for a, b in zip(torch.cat(pieces).sin().split([x.shape[0] for x in pieces]), pieces, strict=True)]


FUNCTIONS = {
    "rows": lambda *pieces: torch.cat(pieces),
    "columns": lambda *pieces: torch.cat([x.t() for x in pieces], 1),
    "flat": lambda *pieces: torch.cat([x.flatten() for x in pieces]),
    "pointwise": lambda *pieces: torch.cat(pieces).sin().flatten() * 2,
    "softmax": lambda *pieces: torch.cat(pieces).softmax(0),
    "split": _split,
}


def _pieces(count, first=17, grad=False):
    """All are in one class of sizes, so each takes as much work as another."""
    return [rand(first + 2 * (n % 6), 12, grad=grad) for n in range(count)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_many_pieces_give_eagers_results_and_gradients(name):
    check_fused(FUNCTIONS[name], _pieces(11, grad=True), _pieces(11, first=19, grad=True))


def _calls_while_planning(function, pieces, monkeypatch):
    """Python's calls of any function, from cold caches."""
    for cached in gc.get_objects():
        if type(cached) is functools._lru_cache_wrapper and str(cached.__module__).startswith(("tfuse", "sympy")):
            cached.cache_clear()
    Pricer._memo.clear()
    profile, plan = cProfile.Profile(), passes.compile_program
    with monkeypatch.context() as patch:
        patch.setattr(passes, "compile_program", lambda *args, **kwargs: profile.runcall(plan, *args, **kwargs))
        source = tfuse.fuse(function).plan(*pieces).source
    return pstats.Stats(profile).total_calls, len(source)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["columns", "pointwise"])
def test_planning_grows_in_step_with_the_pieces(name, monkeypatch):
    few, many = (_calls_while_planning(FUNCTIONS[name], _pieces(count), monkeypatch) for count in (12, 48))
    assert many[0] < 5 * few[0]
    assert many[1] < 5 * few[1]


@pytest.mark.long
def test_pieces_of_many_widths_give_eagers_results():
    check_fused(lambda *pieces: torch.cat(pieces, 1), [rand(3, 65 + n) for n in range(14)])
