"""Gives a bias with its heads innermost a contiguous copy. Each tile of scores would load it element by element."""

from __future__ import annotations

from functools import partial

import torch
from torch import fx

from tfuse.frontend import torch_tracing
from tfuse.frontend.autograd.fleeting import FLEETING, count, is_a_map
from tfuse.frontend.torch_shapes import likely
from tfuse.frontend.torch_tracing import fake_of

aten = torch.ops.aten


def copy_scattered_operands(graph: fx.Graph, scores: set[fx.Node]) -> None:
    copies: dict[fx.Node, fx.Node] = {}
    pending = sorted(node for node in scores if is_a_map(node))
    for node in pending:
        for own in (own for own in node.all_input_nodes if own not in scores and count(own) > 1):
            if count(own) == count(node):
                pending += [own] * (is_a_map(own) and own not in pending)
            elif _is_scattered(fake_of(own)) and not own.meta.get(FLEETING):
                if own not in copies:
                    with graph.inserting_before(min(own.users)):
                        call = partial(torch_tracing.add_call, graph, own)
                        dense = call(aten.clone.default, own, memory_format=torch.contiguous_format)
                        copies[own] = call(torch.ops.tfuse.cut.default, dense)
                node.replace_input_with(own, copies[own])


def _is_scattered(x: torch.Tensor) -> bool:
    return x.dim() > 2 and all(likely(x.size(dim)) > 1 and likely(x.stride(dim)) > 1 for dim in (-2, -1))
