"""Eager runs a checkpoint's body again in backward, with its updates."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, ENTRIES, as_in_eager, either_entry, param
from torch import nn
from torch.utils.checkpoint import checkpoint

import tfuse

ALL_ENTRIES = ENTRIES | {"fullgraph": partial(torch.compile, backend="tfuse", fullgraph=True)}


def counts_last(norm, x):
    """A backward that is not reentrant stops before the update."""
    y = x.sin()
    norm.running_mean.add_(1)
    return y


BODIES = {
    "batch norm": lambda norm, x: norm(x).sin(),
    "no new version": lambda norm, x: F.batch_norm(x, norm.running_mean, norm.running_var, training=True).sin(),
    "reads its update": lambda norm, x: (x * norm.running_var[:].mul_(2).clone()).sin(),
    "counts last": counts_last,
}


@pytest.mark.parametrize("entry", ALL_ENTRIES.values(), ids=ALL_ENTRIES)
@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_updates_are_made_again(body, reentrant, entry):
    def story(wrap):
        norm, x = nn.BatchNorm1d(3, device=DEVICE), param(5, 3)
        y = wrap(lambda x: checkpoint(lambda x: body(norm, x), x, use_reentrant=reentrant) * 2)(x)
        y.sum().backward()
        return y, x.grad, norm.weight.grad, list(norm.buffers())

    as_in_eager(story, entry)


@either_entry
@pytest.mark.parametrize("case", ["evaluates", "no_grad"])
def test_any_other_checkpoint_stays_in_the_graph(case, entry):
    def story(wrap):
        norm = nn.BatchNorm1d(3, device=DEVICE).train(case != "evaluates")
        f = wrap(lambda x: checkpoint(lambda x: norm(x).relu_(), x.sin().add_(1), use_reentrant=False))
        with torch.set_grad_enabled(case != "no_grad"):
            return f(param(5, 3)), list(norm.buffers())

    with tfuse.record() as plans:
        as_in_eager(story, entry)
    assert len(plans) == 1
    assert plans[0].launches
