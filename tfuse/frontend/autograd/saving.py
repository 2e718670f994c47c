"""What forward saves for backward: a minimum cut of the joint graph, in the bytes that fused kernels move."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import networkx as nx
import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from tfuse.frontend import ops
from tfuse.frontend.autograd.advancing import ADVANCED
from tfuse.frontend.autograd.decompositions import WIDE_SUMS
from tfuse.frontend.autograd.depthwise import has_few_taps
from tfuse.frontend.autograd.exchange import LOST
from tfuse.frontend.autograd.fleeting import FLEETING, PRODUCTS, looks_for_its_bits
from tfuse.frontend.autograd.layouts import OF_AN_INPUT, is_of_an_input
from tfuse.frontend.autograd.rounding import EXTREMES, ROUNDED
from tfuse.frontend.autograd.torch_wiring import overwritten_inputs
from tfuse.frontend.custom_ops import is_seed
from tfuse.frontend.importing.checks import keep
from tfuse.frontend.torch_private import OpOverload, leaves_of
from tfuse.frontend.torch_shapes import SYMBOLIC, hint_of, likely
from tfuse.frontend.torch_tracing import is_repeatable
from tfuse.graph.order import post_order
from tfuse.graph.pointwise import NARROW_FLOATS

aten = torch.ops.aten
# Each step further from backward makes a tensor this much dearer, so that of two equal cuts the later wins.
DISTANCE_PENALTY = 0.01
ROUNDING_PENALTY = 2.5  # makes a sum in a narrow float dearer than in float32
FLOPS_PER_BYTE = 230  # in bfloat16 on an H100
WORTHS, BISECTIONS = (0.01, 1e5), 14  # the range of what a byte of memory is worth in traffic, and the steps through it
MOST_PACKED = 0.6  # of a factor's bytes, in the inputs that backward makes it from again
_MOVING = aten.cat.default, aten.stack.default, aten.index.Tensor, aten.index_select.default, aten.embedding.default
_UNCHECKED = "saved_tensor_with_no_vc_check"  # torch's mark on what may be updated before backward
RECOMPUTED = "tfuse_recomputed"  # marks, in its `meta`, a node that both passes compute


def choose_saved(graph: Graph, forward: set[Node], backward: set[Node], budget: float, is_frugal: bool) -> list[Node]:
    """With a `budget` of 1 the fastest choice, with 0 the smallest, and in between at most that share of the way."""
    given = [node for node in graph.nodes if ADVANCED in node.meta or LOST in node.meta]
    forward = forward.union(post_order(given, lambda node: node.all_input_nodes))
    choices = _choices(graph, forward, backward, is_frugal)
    cut = choices.fastest() if budget >= 1 else choices.within(budget)
    saved = list(dict.fromkeys(map(_unviewed, cut.saved))) if is_frugal else cut.saved
    needed = {node for node in backward if node.op != "output"}
    for node in reversed(graph.nodes):
        if node.op != "output" and (node, "in") not in cut.early and not needed.isdisjoint(node.users):
            needed.add(node)
            node.meta[RECOMPUTED] = node in forward or FLEETING in node.meta
            if node in forward and ops.is_library(node.target) and FLEETING not in node.meta:
                node.meta[ROUNDED] = True  # One pass may store it, and a softmax's sum must fit its terms in the other.
    return saved


def _unviewed(node: Node) -> Node:
    """What a view shows the whole of. Making a view, and detaching it to save it, takes the host 4 us.

    The view of an argument or a result stays. The user may give that tensor other `.data`, or have a hook keep it.
    """
    while ops.is_view(node.target) and node.target is not aten.as_strided.default and not node.meta.get(_UNCHECKED):
        base, *sizes = node.all_input_nodes
        is_whole = not sizes and ops.is_known(node.target) and _bytes(base) <= _bytes(node)
        is_seen = base.op == "placeholder" or any(user.op == "output" for user in base.users)
        if is_seen or not is_whole or base.meta.get(_UNCHECKED):
            break
        node = base
    return node


class _Cut(NamedTuple):
    early: set[Any]
    saved: list[Node]
    held: float  # bytes


class _Choices(NamedTuple):
    """Capacities are traffic, in hundredths of bytes. A node that hangs from the source is saved, or not needed."""

    network: nx.DiGraph[Any]
    held: dict[Node, float]  # the memory that saving each takes
    prices: dict[Node, float]  # the traffic that is worth computing a node again, where only memory can justify that

    def fastest(self) -> _Cut:
        _, (early, _) = nx.minimum_cut(
            self.network, "source", "sink", flow_func=nx.flow.boykov_kolmogorov
        )  # the fastest
        saved = [node for node in self.held if (node, "in") in early and (node, "out") not in early]
        return _Cut(early, saved, sum(self.held[node] for node in saved))

    def within(self, budget: float) -> _Cut:
        """Bisects for the least that memory must be worth."""
        low, high = WORTHS
        fastest, best = self.fastest(), self._weighing(high)
        allowed = best.held + budget * (fastest.held - best.held)
        for _ in range(BISECTIONS):
            cut = self._weighing(worth := math.sqrt(low * high))
            low, high, best = (low, worth, cut) if cut.held <= allowed else (worth, high, best)
        return fastest if fastest.held <= allowed else best

    def _weighing(self, worth: float) -> _Cut:
        """A byte counts for more the longer it is held. So equal layers give theirs up one by one."""
        network = self.network.copy()
        for number, (node, held) in enumerate(self.held.items()):
            if "capacity" in (edge := network.get_edge_data((node, "in"), (node, "out"), {})):
                edge["capacity"] += round(100 * held * worth * (2 - number / len(self.held)))
        network.add_edges_from(
            ("source", (node, "in"), {"capacity": round(100 * n)}) for node, n in self.prices.items()
        )
        return self._replace(network=network).fastest()


def _choices(graph: Graph, forward: set[Node], backward: set[Node], is_frugal: bool) -> _Choices:
    """Saving costs a read, and a write too unless forward stores the tensor anyway. Recomputing a map is free.

    Of a chain of maps that outlive calls, such as a residual stream, the first is recomputed if `is_frugal`.
    """
    era, calls = {}, 0  # how many unfused calls precede each node
    for node in graph.nodes:
        calls += node in forward and _is_call(node)
        era[node] = calls
    distance: dict[Node, int] = {}
    seen_by: dict[Node, list[Node]] = {}  # each node's users, through views
    for node in reversed(graph.nodes):
        seen_by[node] = [r for user in node.users for r in (seen_by[user] if ops.is_view(user.target) else [user])]
        distance[node] = min((distance[user] + 1 for user in node.users), default=50) if node in forward else 0
    overwritten, rounded, unpacked = overwritten_inputs(graph), _rounded_sums(graph), _unpacked(graph, forward)

    stored: dict[Node, bool] = {}
    base: dict[Node, Node] = {}
    lasting: set[Node] = set()  # the maps that outlive a call, and those that are made of them
    held: dict[Node, float] = {}
    prices: dict[Node, float] = {}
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
        checkpointed |= node.meta.get(OF_AN_INPUT, False)
        if is_seed(node.target, node.args):
            node.meta["recompute"], checkpointed = CheckpointPolicy.MUST_SAVE, False
        passes_on = ops.is_view(node.target) or ops.is_elementwise(node.target)
        is_chained = passes_on and not lasting.isdisjoint(node.all_input_nodes)
        lasting.update([node] * (is_chained or (outlives and ops.is_elementwise(node.target))))
        spans_layers = outlives and (is_chained or not is_frugal)
        recomputable = node in forward and _may_recompute(node, readers, storing, forward, spans_layers)
        recomputable |= is_frugal and node in unpacked and _may_repeat(node, readers, forward)
        if is_input or (node in forward and not checkpointed and not recomputable):
            network.add_edge("source", (node, "in"))
            prices |= {node: _price(node)} if _may_repeat(node, readers, forward) else {}
        # A view is in memory if what it views is.
        stored[node] = in_memory or (ops.is_view(node.target) and stored.get(node.all_input_nodes[0], True))
        size = _bytes(node) * (1 if stored[node] else 2) * (ROUNDING_PENALTY if node in rounded else 1)
        size *= 1e6 if base[node] in overwritten else 1 + DISTANCE_PENALTY * min(distance[node], 50)
        if checkpointed or size == math.inf:
            network.add_edge((node, "in"), (node, "out"))
        else:
            network.add_edge((node, "in"), (node, "out"), capacity=round(size * 100))
        network.add_edges_from(((node, "out"), (user, "in")) for user in node.users)
        held[node] = 0 if base[node].op == "placeholder" else _bytes(node)
    return _Choices(network, held, prices)


def _unpacked(graph: Graph, forward: set[Node]) -> set[Node]:
    """The factors that are far larger than the inputs they are made of, as quantized weights are, with all between."""
    cheap: set[Node] = set()
    for node in (node for node in graph.nodes if node in forward or node.op == "placeholder"):
        is_cheap = ops.is_alias(node.target) or ops.is_elementwise(node.target) or node.target in _MOVING
        is_made = node.all_input_nodes and not isinstance(node.meta.get("val"), SYMBOLIC) and node.op != "get_attr"
        if is_cheap and cheap.issuperset(node.all_input_nodes) if is_made else not _is_call(node):
            cheap.add(node)
    found: set[Node] = set()
    for factor in {own for node in forward if node.target in PRODUCTS for own in node.all_input_nodes} & cheap:
        sources = post_order([factor], lambda node: node.all_input_nodes)
        if sum(_bytes(own) for own in sources if own.op == "placeholder") <= MOST_PACKED * _bytes(factor):
            found.update(sources)
    return found


def _rounded_sums(graph: Graph) -> set[Node]:
    """The narrow floats that are computed from sums, element for element. They are few, and worth their digits."""
    found: set[Node] = set()
    for node in graph.nodes:
        passes_on = ops.is_view(node.target) or ops.is_elementwise(node.target)
        if passes_on and getattr(node.meta.get("val"), "dtype", None) in NARROW_FLOATS:
            sums = (arg for arg in node.all_input_nodes if arg in found or _is_a_wide_fold(arg))
            found.update(node for arg in sums if _bytes(node) <= _bytes(arg))
    return found


def _is_a_wide_fold(node: Node) -> bool:
    return node.target in WIDE_SUMS or (node.target in EXTREMES and node.meta["val"].dtype == torch.float32)


def _may_recompute(
    node: Node, readers: list[Node], storing: list[Node], forward: set[Node], spans_layers: bool
) -> bool:
    is_kept = node.meta.get("recompute") in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
    if is_kept or ADVANCED in node.meta or LOST in node.meta:
        return False
    if node.meta.get(FLEETING):
        return True
    if node.op == "get_attr" or node.target is operator.getitem or isinstance(node.meta.get("val"), SYMBOLIC):
        return not node.meta.get("unbacked_bindings")
    if ops.is_view(node.target) or not any(
        isinstance(arg.meta.get("val"), torch.Tensor) for arg in node.all_input_nodes
    ):
        return not _is_call(node)
    is_a_map = ops.is_elementwise(node.target) or has_few_taps(node)
    if not is_a_map or not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    if _keeps_an_input(node) or spans_layers:
        return False
    dtype = node.meta["val"].dtype
    if storing and dtype in NARROW_FLOATS and any(user in forward and user not in storing for user in readers):
        return False  # Forward went on from its rounded value.
    # For a call it would have to be written again.
    return not any(_is_call(user) or looks_for_its_bits(user) for user in readers if user not in forward)


def _may_repeat(node: Node, readers: list[Node], forward: set[Node]) -> bool:
    """Whether backward would get the same from it."""
    is_kept = node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE or ADVANCED in node.meta or _keeps_an_input(node)
    is_pure = is_repeatable(node) and (ops.is_known(node.target) or ops.is_library(node.target))
    is_sought = any(looks_for_its_bits(user) for user in readers if user not in forward)
    return is_pure and not (is_kept or is_sought or node.meta.get("unbacked_bindings"))


def _price(node: Node) -> float:
    """Its operands are read, and its results written and read."""
    results = leaves_of(torch.Tensor, node.meta.get("val"))
    operands = leaves_of(torch.Tensor, [own.meta.get("val") for own in leaves_of(Node, (node.args, node.kwargs))])
    if not ops.is_library(node.target):
        return float(sum(map(_size, [*operands, *results])))
    first, second = operands[-2:] if node.target in PRODUCTS else operands[:2]
    depth = likely(first.size(-1)) if node.target in PRODUCTS else math.prod(map(likely, second.shape[1:]))
    arithmetic = 2 * likely(results[0].numel()) * depth / FLOPS_PER_BYTE * results[0].element_size() / 2
    return float(sum(map(_size, [*operands, *results, *results])) + arithmetic)


def _keeps_an_input(node: Node) -> bool:
    """People write such a copy so that they may update the input before backward."""
    return node.target is aten.clone.default and not node.kwargs and is_of_an_input(node.all_input_nodes[0])


def _is_call(node: Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and _is_call(node.args[0])
    if node.op != "call_function" or isinstance(node.meta.get("val"), SYMBOLIC) or is_seed(node.target, node.args):
        return False
    return node.target is not keep and not (isinstance(node.target, OpOverload) and ops.is_known(node.target))


def _size(x: torch.Tensor) -> int:
    sizes = (likely(n) for n, stride in zip(x.shape, x.stride(), strict=True) if hint_of(stride) != 0)
    return int(math.prod(sizes)) * x.element_size() + 16


def _bytes(node: Node) -> float:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return _size(value)
    return math.inf if isinstance(value, tuple | list) or node.op == "get_attr" else 1
