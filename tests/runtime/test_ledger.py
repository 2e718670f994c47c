"""The interpreter refuses kernels whose numbers would be right there, and wrong on a GPU."""

import pytest
import torch

import tfuse
from tfuse.runtime import ledger
from tfuse.runtime.support import execute
from tfuse.triton_gen.launcher import HEADER

KERNEL = """
@launchable("*fp32 *fp32 *fp32")
@triton.jit
def kernel_{name}(in_0, out_0, scattered_0):
    own = tl.program_id(0) * 4 + tl.arange(0, 4)
    {body}
"""


def launch(body, source=None, out=None):
    """Two programs of four lanes."""
    name = abs(hash(body))
    kernel = execute(HEADER + KERNEL.format(name=name, body=body))[f"kernel_{name}"]
    tensors = [torch.arange(8.0) if given is None else given for given in (source, out, None)]
    kernel(2, *tensors)
    return tensors


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("tl.load(in_0 + own + 1)", r"loads in_0\[8\], which has 8 elements"),
        ("tl.atomic_add(out_0 + (own - 1), 1.0)", r"updates out_0\[-1\], which has 8 elements"),
        ("tl.store(out_0 + own % 4, 1.0)", "is stored already"),
        ("tl.store(out_0 + own // 2, 1.0)", "another lane stores too"),
        ("tl.store(in_0 + own, 1.0)", "take to be constant"),
        ("tl.store(out_0 + own, tl.load(out_0 + own))", "no barrier"),
        ("tl.store(out_0 + own, 1.0); tl.load(out_0 + own - 4, own > 3)", "this launch has overwritten"),
        ("tl.store(out_0 + own, 1.0); tl.load(out_0 + own + 4, own < 4)", "another program reads"),
    ],
)
def test_a_stray_address_or_a_race_raises(body, why):
    with pytest.raises(tfuse.InternalError, match=why):
        launch(body)


def test_a_race_is_seen_through_two_views_of_one_tensor():
    whole = torch.zeros(12)
    with pytest.raises(tfuse.InternalError, match="another program reads"):
        launch("tl.store(out_0 + own, tl.load(in_0 + own))", whole[4:], whole[:8])


def test_an_update_in_place_a_scatter_and_atomics_are_no_races():
    assert launch("x = tl.load(out_0 + own); tl.debug_barrier(); tl.store(out_0 + own, -x)")[1][7] == -7
    assert launch("tl.store(scattered_0 + own // 8, 9.0)")[2][0] == 9
    assert launch("tl.atomic_add(out_0 + own // 8, 1.0)")[1][0] == 8


def test_an_element_that_no_launch_stores_raises():
    def fill(*masks):
        with ledger.complete_writes():
            out = ledger.poisoned((8,), (1,), torch.float32)
            return [launch(f"tl.store(out_0 + own, 1.0, {mask})", out=out) for mask in masks][-1][1]

    assert fill("own < 5", "own >= 5").tolist() == [1] * 8
    with pytest.raises(tfuse.InternalError, match=r"no kernel stores \[5\]"):
        fill("own < 5", "own > 5")
