"""What forward saves for backward: a minimum cut of the joint graph, in the bytes that fused kernels move."""

from __future__ import annotations

import math
import operator
from typing import Any

import networkx as nx
import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from tfuse.frontend import ops
from tfuse.frontend.autograd.decompositions import WIDE_SUMS
from tfuse.frontend.autograd.fleeting import FLEETING
from tfuse.frontend.autograd.torch_wiring import overwritten_inputs
from tfuse.frontend.custom_ops import is_seed
from tfuse.frontend.importing.checks import keep
from tfuse.frontend.torch_private import OpOverload
from tfuse.frontend.torch_shapes import SYMBOLIC, hint_of, likely
from tfuse.graph.pointwise import NARROW_FLOATS

aten = torch.ops.aten
# Each step further from backward makes a tensor this much dearer, so that of two equal cuts the later wins.
DISTANCE_PENALTY = 0.01
ROUNDING_PENALTY = 2.5  # makes a sum in a narrow float dearer than in float32
RECOMPUTED = "tfuse_recomputed"  # marks, in its `meta`, a node that both passes compute


def choose_saved(graph: Graph, forward: set[Node], backward: set[Node]) -> list[Node]:
    """Saving costs a read, and a write too unless forward stores the tensor anyway. Recomputing a map is free."""
    era, calls = {}, 0  # how many unfused calls precede each node
    for node in graph.nodes:
        calls += node in forward and _is_call(node)
        era[node] = calls
    distance: dict[Node, int] = {}
    seen_by: dict[Node, list[Node]] = {}  # each node's users, through views
    for node in reversed(graph.nodes):
        seen_by[node] = [r for user in node.users for r in (seen_by[user] if ops.is_view(user.target) else [user])]
        distance[node] = min((distance[user] + 1 for user in node.users), default=50) if node in forward else 0
    overwritten, rounded = overwritten_inputs(graph), _rounded_sums(graph)

    stored: dict[Node, bool] = {}
    base: dict[Node, Node] = {}
    network: nx.DiGraph[Any] = nx.DiGraph()
    network.add_nodes_from(["source", "sink"])
    for node in graph.nodes:
        if node.op == "output":
            continue
        is_input = node.op == "placeholder" and "tangents" not in node.name
        if node in backward and not is_input and node not in forward:
            network.add_edge((node, "in"), "sink")
            continue
        if node in backward:  # Backward returns it as it is, as it does a DTensor's mesh.
            network.add_edge((node, "out"), "sink")
        readers = seen_by[node]
        is_alias = ops.is_alias(node.target)
        base[node] = base[node.all_input_nodes[0]] if is_alias else node
        storing = [user for user in readers if user.op == "output" or (user in forward and _is_call(user))]
        # Where all its readers come between the same two calls, it is computed there, however early it was written.
        eras = {era[user] for user in readers if user in forward and user not in storing}
        outlives = len(eras | {era[node]} if storing else eras) > 1
        in_memory = is_input or _is_call(node) or bool(storing) or outlives
        policy = node.meta.get("recompute")
        checkpointed = policy in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
        if is_seed(node.target, node.args):
            node.meta["recompute"], checkpointed = CheckpointPolicy.MUST_SAVE, False
        recomputable = node in forward and _may_recompute(node, readers, storing, forward, outlives)
        if is_input or (node in forward and not checkpointed and not recomputable):
            network.add_edge("source", (node, "in"))
        # A view is in memory if what it views is.
        stored[node] = in_memory or (ops.is_view(node.target) and stored.get(node.all_input_nodes[0], True))
        size = _bytes(node) * (1 if stored[node] else 2) * (ROUNDING_PENALTY if node in rounded else 1)
        size *= 1e6 if base[node] in overwritten else 1 + DISTANCE_PENALTY * min(distance[node], 50)
        if checkpointed or size == math.inf:
            network.add_edge((node, "in"), (node, "out"))
        else:
            network.add_edge((node, "in"), (node, "out"), capacity=round(size * 100))
        network.add_edges_from(((node, "out"), (user, "in")) for user in node.users)
    _, (early, _) = nx.minimum_cut(network, "source", "sink", flow_func=nx.flow.boykov_kolmogorov)  # the fastest here
    saved = [node for node in graph.nodes if (node, "in") in early and (node, "out") not in early]
    needed = {node for node in backward if node.op != "output"}
    for node in reversed(graph.nodes):
        if node.op != "output" and (node, "in") not in early and not needed.isdisjoint(node.users):
            needed.add(node)
            node.meta[RECOMPUTED] = node in forward or FLEETING in node.meta
    return saved


def _rounded_sums(graph: Graph) -> set[Node]:
    """The narrow floats that are computed from sums, element for element. They are few, and worth their digits."""
    found: set[Node] = set()
    for node in graph.nodes:
        passes_on = ops.is_view(node.target) or ops.is_elementwise(node.target)
        if passes_on and getattr(node.meta.get("val"), "dtype", None) in NARROW_FLOATS:
            sums = (arg for arg in node.all_input_nodes if arg in found or arg.target in WIDE_SUMS)
            found.update(node for arg in sums if _bytes(node) <= _bytes(arg))
    return found


def _may_recompute(node: Node, readers: list[Node], storing: list[Node], forward: set[Node], outlives: bool) -> bool:
    if node.meta.get("recompute") in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE):
        return False
    if node.meta.get(FLEETING):
        return True
    if node.op == "get_attr" or node.target is operator.getitem or isinstance(node.meta.get("val"), SYMBOLIC):
        return not node.meta.get("unbacked_bindings")
    if ops.is_view(node.target) or not any(
        isinstance(arg.meta.get("val"), torch.Tensor) for arg in node.all_input_nodes
    ):
        return not _is_call(node)
    if not ops.is_elementwise(node.target) or not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    if node.target is aten.clone.default and not node.kwargs and _is_of_an_input(node.all_input_nodes[0]):
        return False  # People write it so that they may update the input before backward.
    dtype = node.meta["val"].dtype
    if outlives:  # Recomputing it would span whole layers.
        return False
    if storing and dtype in NARROW_FLOATS and any(user in forward and user not in storing for user in readers):
        return False  # Forward went on from its rounded value.
    # For a call it would have to be written again, and the backward of a maximum looks for its very bits.
    comparisons = (aten.eq.Tensor, aten.ne.Tensor) if dtype.is_floating_point else ()
    return not any(_is_call(user) or user.target in comparisons for user in readers if user not in forward)


def _is_of_an_input(node: Node) -> bool:
    return node.op == "placeholder" or (ops.is_view(node.target) and _is_of_an_input(node.all_input_nodes[0]))


def _is_call(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and _is_call(node.args[0])
    if node.op != "call_function" or isinstance(node.meta.get("val"), SYMBOLIC) or is_seed(node.target, node.args):
        return False
    return node.target is not keep and not (isinstance(node.target, OpOverload) and ops.is_known(node.target))


def _bytes(node: Node) -> float:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        sizes = (likely(n) for n, stride in zip(value.shape, value.stride(), strict=True) if hint_of(stride) != 0)
        return int(math.prod(sizes)) * value.element_size() + 16
    return math.inf if isinstance(value, tuple | list) or node.op == "get_attr" else 1
