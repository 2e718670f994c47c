"""Arithmetic on positions, in the code that Triton makes of it."""

import random

import pytest
from fuzz_positions import check_positions, random_positions
from ptx.run import simulating


@pytest.fixture(autouse=True)
def _as_compiled():
    with simulating():
        yield


def test_negative_positions_are_divided_one_by_one():
    check_positions(
        "def program(x, table):\n    return x + (torch.arange(1024, device=x.device) - 64) // 32", (16, 1024)
    )


@pytest.mark.sampled(15)
@pytest.mark.parametrize("seed", range(150))
def test_random_arithmetic_on_positions(seed):
    check_positions(*random_positions(random.Random(seed)))
