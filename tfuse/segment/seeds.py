"""The segments that the search starts from.

A fusion that cannot lose is made without pricing it: a map joins its readers when they are all in
one segment and read each of its elements once. Every other node starts with a buffer of its own.
"""

from collections import Counter

import networkx as nx

from tfuse.graph.extents import product
from tfuse.graph.node import VIEWS, Fold, Node
from tfuse.graph.pointwise import CONVERSIONS, OPS
from tfuse.sched.monoids import MONOIDS

MAX_SEED_NODES = 150
MAX_POSITION_COST = 4  # up to `floor`; no division and no special function


def is_free(node: Node) -> bool:
    """Whether computing the node again costs no more than loading it would."""
    if node.op == "map" and all(arg.op == "constant" for arg in node.args):
        return True
    if node.op == "map":
        return node.attr in CONVERSIONS and node.dtype.itemsize >= node.args[0].dtype.itemsize
    return node.op in VIEWS or node.op in ("constant", "iota", "window") or _is_tuple(node)


def _of_positions(nodes: list[Node]) -> set[Node]:
    """Cheap arithmetic on coordinates alone, as in a mask or the taps of a filter. It loads nothing."""
    found: set[Node] = set()
    for node in nodes:
        cheap = node.op == "map" and (node.attr in CONVERSIONS or OPS[node.attr_as(str)].cost <= MAX_POSITION_COST)
        if (cheap or node.op in (*VIEWS, "constant", "iota")) and found.issuperset(node.args):
            found.add(node)
    return found


def _is_tuple(node: Node) -> bool:
    return node.op == "fold" and MONOIDS[node.attr_as(Fold).monoid].is_tuple


def initially_stored(dag: "nx.DiGraph[Node]", nodes: list[Node], pinned: set[Node]) -> set[Node]:
    """Of the nodes, which are in topological order, those that start with a buffer."""
    stored, positional = set(), _of_positions(nodes)
    # For each node, the segments that compute with its value, or None if one of them reads it unevenly.
    homes: dict[Node, set[Node] | None] = {}
    sizes: Counter[Node] = Counter()
    for node in reversed(nodes):
        found: set[Node] | None = set()
        for user in dag.successors(node):
            theirs = homes.get(user)
            even = user.op in ("map", "reshape", "permute", "write") and product(user.shape) == product(node.shape)
            found = found | theirs if found is not None and theirs and (even or user.op in ("fold", "scan")) else None
        if node.op == "part" and node not in pinned:
            found = None
        if node not in pinned and (is_free(node) or node in positional):
            homes[node] = {node} if _is_tuple(node) else found
            continue
        # A narrowing cast is where a cut costs least, so the model gets to decide on it.
        if node not in pinned and node.op == "map" and node.attr != "cast" and found and len(found) == 1:
            (home,) = found
            if home.op not in ("write", "cut", "call") and sizes[home] < MAX_SEED_NODES:
                sizes[home] += 1
                homes[node] = found
                continue
        stored.add(node)
        homes[node] = {node}
    return stored
