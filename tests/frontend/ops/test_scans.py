"""Cumulative sums and products that are made of other scans."""

import pytest
import torch
from harness import DEVICE, check, check_fused, meta, param, rand

import tfuse
from tfuse.frontend.autograd import long_scans


@pytest.fixture
def short_blocks(monkeypatch):
    for name, value in {"MANY_ELEMENTS": 16, "BLOCK": 16, "SHORTEST_BLOCK": 8}.items():
        monkeypatch.setattr(long_scans, name, value)


def is_in_blocks(plan):
    return plan.launches >= 3 and not plan.fallbacks


@pytest.mark.usefixtures("short_blocks")
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [((2, 77), 1, torch.float32), ((2, 50, 3), 1, torch.bfloat16), ((64,), -1, torch.float64)],
)
def test_a_long_sum_in_blocks(shape, dim, dtype):
    assert all(map(is_in_blocks, check(lambda x: x.cumsum(dim), param(*shape, dtype=dtype))))


@pytest.mark.usefixtures("short_blocks")
def test_blocks_count_in_the_dtype_of_the_result():
    assert all(map(is_in_blocks, check(lambda x: (x > 0).cumsum(0), rand(300))))
    check(lambda x: x.cumsum(0, dtype=torch.int8), torch.full([70], 100, device=DEVICE))


@pytest.mark.usefixtures("short_blocks")
def test_an_infinity_reaches_nothing_before_it():
    check(lambda x: x.cumsum(0), rand(70).index_fill(0, torch.tensor(37, device=DEVICE), torch.inf))


@pytest.mark.long
@pytest.mark.usefixtures("short_blocks")
def test_blocks_with_symbolic_sizes():
    check_fused(lambda x: x.cumsum(1), *[(rand(2, n),) for n in (77, 64, 130, 9, 0)])


@pytest.mark.parametrize(("shape", "dim"), [((8, 1_000_003), 1), ((1_000_003, 8), 0), ((8, 16384, 64), 1)])
def test_few_long_lines_fill_the_gpu(shape, dim):
    (plan,) = tfuse.explain(lambda x: x.cumsum(dim), meta(*shape, dtype=torch.float32)).plans
    assert is_in_blocks(plan)
    assert sum(segment.predicted_seconds for segment in plan.segments) < 100e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_a_running_product_with_zeros(dtype):
    x = rand(70, 5, dtype=dtype).mul(0.1).add(1)
    x[0, 0] = x[69, 1] = x[20, 2] = x[20, 3] = x[30, 3] = 0
    _, backward = check(lambda x: x.cumprod(0), x.requires_grad_())
    assert backward.launches <= 4
