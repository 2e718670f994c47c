"""Gives each gradient memory of its own.

Autograd makes a dense gradient a leaf's `.grad` with no copy, if nothing else holds that tensor. It does not look for
other views of the memory. Eager seldom hands it two, but chosen layouts and merged repeats do.
"""

from __future__ import annotations

import operator
from collections import defaultdict

import torch
from torch import fx

from tfuse.frontend import ops
from tfuse.frontend.torch_shapes import is_dense_as_traced, lie_apart
from tfuse.frontend.torch_tracing import add_call, fake_of


def separate_gradients(backward: fx.GraphModule) -> None:
    """One tensor may still be returned twice, since autograd sees that."""
    graph, output = backward.graph, backward.graph.output_node()
    kept: dict[fx.Node, list[torch.Tensor]] = defaultdict(list)
    for gradient in output.all_input_nodes:
        fake, neighbours = fake_of(gradient), kept[_base(gradient)]
        if not (isinstance(fake, torch.Tensor) and is_dense_as_traced(fake)):
            continue
        if all(lie_apart(fake, other) for other in neighbours):
            neighbours.append(fake)
        else:
            with graph.inserting_before(output):
                output.replace_input_with(gradient, add_call(graph, gradient, torch.ops.aten.clone.default, gradient))
    backward.recompile()


def _base(node: fx.Node) -> fx.Node:
    while ops.is_view(node.target) or (node.target is operator.getitem and ops.is_view(node.all_input_nodes[0].target)):
        node = node.all_input_nodes[0]
    return node
