"""A seeded sample of the OpInfo suite. `TFUSE_OPINFO_CASES` sets its size, and `TFUSE_OPINFO_SEED` picks another."""

import os

import pytest
import torch
from harness import DEVICE, GENERATED
from opinfo_cases import SAMPLES, Case, database, shuffled_cases
from opinfo_check import run

PRODUCTS = [
    "addmm",
    "mm",
    "addmm.decomposed",
    "bmm",
    "baddbmm",
    "addbmm",
    "mv",
    "addmv",
    "dot",
    "vdot",
    "matmul",
    "__rmatmul__",
    "einsum",
    "tensordot",
    "inner",
    "nn.functional.linear",
    "nn.functional.bilinear",
    "linalg.multi_dot",
    "linalg.matrix_power",
    "linalg.vecdot",
    "cov",
    "corrcoef",
]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("position", range(int(os.environ.get("TFUSE_OPINFO_CASES", "20"))))
def test_matches_eager(position):
    cases = shuffled_cases(int(os.environ.get("TFUSE_OPINFO_SEED", "0")))
    if position >= len(cases):
        pytest.skip(f"the suite has {len(cases)} cases")
    outcome = run(cases[position], compile_kernels=True)
    assert outcome.status != "failed", outcome.detail
    if outcome.status != "passed":
        pytest.skip(f"{cases[position]}: {'aot_eager fails it too' if outcome.detail else 'eager rejects it'}")


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("number", range(SAMPLES))
def test_a_generated_product_matches_eager(name, dtype, number):
    if not database()[name].supports_dtype(dtype, DEVICE):
        pytest.skip("eager lacks the dtype")
    outcome = run(Case(name, dtype, number), compile_kernels=True, options=GENERATED)
    assert outcome.status != "failed", outcome.detail


def test_an_unread_question_about_sizes_is_no_fallback():
    outcome = run(Case("kron", torch.bool, 1))
    assert (outcome.status, list(outcome.left)) == ("passed", [])
