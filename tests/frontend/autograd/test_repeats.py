"""Equal nodes of a joint graph are merged, where no one could tell."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tfuse.frontend.autograd.repeats import merge_repeats

aten = torch.ops.aten


def across_an_update(x):
    before = x.sin() + x.sin()
    x.add_(1)
    return before * x.sin()


@pytest.mark.parametrize(
    ("fn", "op", "count"),
    [
        (lambda x: x.sin().cos() + x.sin().cos(), aten.cos.default, 1),
        (across_an_update, aten.sin.default, 2),
        (lambda x: (x.sin()[1:], x.sin().split(2)[0], x.sin() + 1), aten.sin.default, 3),
        (lambda x: torch.rand_like(x) - torch.rand_like(x), aten.rand_like.default, 2),
        (lambda x: 1 / (x * 0.0) + 1 / (x * -0.0) + x * 0, aten.mul.Tensor, 5),
    ],
)
def test_what_is_left(fn, op, count):
    graph = make_fx(fn, tracing_mode="fake")(torch.ones(3)).graph
    merge_repeats(graph)
    assert len(graph.find_nodes(op="call_function", target=op)) == count
