"""The cache's key keeps Inductor's part for a graph that Inductor compiles some of."""

import pytest
import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._higher_order_ops import flex_attention

from tfuse.frontend.patches import torch_keys


def calling_in_a_body(op):
    body = fx.Graph()
    body.output(body.call_function(op))
    return torch.nn.Sequential(fx.GraphModule({}, body))


@pytest.mark.parametrize("op", [torch.ops.aten.sin.default, flex_attention], ids=str)
def test_inductors_part_is_left_out_only_of_a_plain_graph(op):
    details, asked = object.__new__(AOTAutogradCacheDetails), []
    torch_keys.describe("ours", lambda *args: asked.append(args), details, calling_in_a_body(op), [])
    assert (details.tfuse, not asked) == ("ours", op is torch.ops.aten.sin.default)
