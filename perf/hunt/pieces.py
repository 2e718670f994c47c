"""Cuts a graph into pieces: the connected fusible ops between two library calls or fallbacks."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import networkx as nx
import torch
from torch import Tensor, fx

from tfuse.frontend import ops

from ..workload import tensors


@dataclass(frozen=True)
class Piece:
    inputs: list[fx.Node]
    nodes: list[fx.Node]
    outputs: list[fx.Node]


def value(node: fx.Node) -> Any:
    """The fake tensor, or several, that tracing gave."""
    return node.meta.get("val")


def _is_fused(node: fx.Node) -> bool:
    op: Any = node.target
    if node.op != "call_function" or not tensors(value(node)):
        return False
    if op is operator.getitem:
        return _is_fused(node.all_input_nodes[0])
    # A check cannot allow for the few draws of a dropped path, or for memory that is read outside a tensor's elements.
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and ops.name(op) != "native_dropout"
    is_raw = ops.name(op).startswith(("as_strided", "empty", "new_empty"))
    return (ops.is_fusible(op) or ops.is_view(op)) and not (ops.is_library(op) or is_random or is_raw)


def pieces(graph: fx.Graph) -> Iterator[Piece]:
    """Views and constants cost nothing, so each piece has its own of those that it reads."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    constants: set[fx.Node] = set()
    free: set[fx.Node] = set()
    for node in filter(_is_fused, graph.nodes):
        operands = node.all_input_nodes
        if constants.issuperset(operands):
            constants.add(node)
        if node in constants or ops.is_view(node.target) or (node.target is operator.getitem and operands[0] in free):
            free.add(node)

    def reads(node: fx.Node) -> set[fx.Node]:
        found, waiting = set(), node.all_input_nodes
        while waiting:
            if (operand := waiting.pop()) not in found:
                found.add(operand)
                waiting += operand.all_input_nodes if operand in free else []
        return found

    def escapes(node: fx.Node, inside: set[fx.Node]) -> bool:
        return any(escapes(user, inside) if user in free else user not in inside for user in node.users)

    working = (node for node in graph.nodes if node.op == "call_function" and node not in free)
    for is_fused, group in groupby((node for node in working if node.target is not operator.getitem), _is_fused):
        run = [own for node in group for own in (node, *_results(node))] if is_fused else []
        links = nx.Graph((node, operand) for node in run for operand in reads(node) - constants)
        for linked in nx.connected_components(links):
            work = linked.intersection(run)
            read = set().union(*map(reads, work))
            outputs = [node for node in work if isinstance(value(node), Tensor) and escapes(node, work)]
            parts = read - work - free, work | (read & free), outputs
            if outputs:
                yield Piece(*(sorted(part, key=order.__getitem__) for part in parts))


def _results(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is operator.getitem]
