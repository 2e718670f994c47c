"""The simulator runs what kernels are made of, and its results are those of the PTX."""

from unittest import mock

import pytest
import torch
from harness import DEVICE, GENERATED, check, rand

from ptx import run
from ptx.text import parsed

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU runs the kernels itself")


def attention(q, k, v):
    return (q @ k.mT).masked_fill(torch.ones(64, 64, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


def with_the_copy_engine(segment):
    return GENERATED["schedule"](segment).tma(stores=True)


@pytest.mark.parametrize(
    ("arch", "options"), [(80, GENERATED), (90, GENERATED), (90, GENERATED | {"schedule": with_the_copy_engine})]
)
def test_attention_runs_as_ptx(arch, options):
    with run.simulating(arch) as launches:
        check(attention, *rand(3, 64, 64, dtype=torch.float16).clone().unbind(), **options)
    assert list(launches) == ["simulated"]


def test_a_wrong_instruction_gives_a_wrong_number():
    wrong = mock.patch.object(run, "parsed", lambda text: parsed(text.replace("max.s32", "min.s32")))
    with wrong, run.simulating(), pytest.raises(AssertionError, match="output 0"):
        check(lambda x: x.clamp(min=7), rand(100, dtype=torch.int32))
