"""What must hold of each IR. Every test, and the fuzzer, checks it after each pass of `pipeline.py`."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import sympy
import torch

from tfuse.graph.build import broadcast_shape
from tfuse.graph.extents import product
from tfuse.graph.node import Call, Fold, Indexing, Node, Result, Scan, Slide, Span
from tfuse.graph.order import post_order
from tfuse.graph.pointwise import CONVERSIONS, OPS
from tfuse.planning import economy, pipeline, planner
from tfuse.sched.monoids import MONOIDS
from tfuse.sched.nest import Block

NONE, MANY = type(None), 1 << 30
# The type of each op's attribute, and the fewest and the most arguments that it takes.
NODES = {
    "input": (int, 0, 0),
    "constant": (int | float | sympy.Basic, 0, 0),
    "iota": (NONE, 0, 0),
    "map": (str, 1, 4),
    "reshape": (NONE, 1, 1),
    "permute": (tuple, 1, 1),
    "expand": (NONE, 1, 1),
    "slice": (Span, 1, 1),
    "window": (Slide, 2, 2),
    "pad": (Span, 2, 2),
    "cat": (int, 2, MANY),
    "gather": (Indexing, 1, MANY),
    "scatter": (Indexing, 2, MANY),
    "fold": (Fold, 1, MANY),
    "part": (int, 1, 1),
    "scan": (Scan, 1, 1),
    "cut": (NONE, 1, 1),
    "write": (NONE, 2, 2),
    "call": (Call, 0, MANY),
    "result": (Result, 1, 1),
}
LOWERED, UNLOWERED = (
    {"reduce", "carry", "state", "update", "narrow", "dot", "regroup"},
    {"fold", "tuple", "factor", "running"},
)


def _expected_shape(node):
    source = node.args[0].shape if node.args else None
    match node.op:
        case "permute":
            return tuple(source[dim] for dim in node.attr)
        case "fold":
            return tuple(1 if dim in node.attr.dims else n for dim, n in enumerate(source))
        case "map" | "expand":
            return broadcast_shape([*(arg.shape for arg in node.args), node.shape])
        case "slice" | "pad" | "cat":
            along = node.attr if node.op == "cat" else node.attr.dim
            return tuple(node.shape[dim] if dim == along else n for dim, n in enumerate(source))
        case "part" | "scan" | "cut" | "write" | "scatter":
            return source
    return node.shape


def _agree(a, b):
    """Tracing may know two symbolic sizes to be equal that are spelled differently."""
    return a == b or not (isinstance(a, int) and isinstance(b, int))


def verify_node(node):
    kind, fewest, most = NODES[node.op]
    assert isinstance(node.attr, kind), f"{node} needs a {kind}"
    assert fewest <= len(node.args) <= most, f"{node} has {len(node.args)} arguments"
    expected = _expected_shape(node)
    assert len(node.shape) == len(expected), f"{node} should have the shape {expected}"
    assert all(map(_agree, node.shape, expected)), f"{node} should have the shape {expected}"
    if node.op == "reshape":
        assert _agree(product(node.shape), product(node.args[0].shape)), f"{node} loses or gains elements"
    elif node.op == "map":
        assert node.attr in OPS or node.attr in CONVERSIONS, f"{node} is no pointwise op"
    elif node.op == "fold":
        assert node.attr.monoid in MONOIDS, f"{node} has no monoid"
    elif node.op in ("gather", "scatter"):
        indices = node.args[1 + (node.op == "scatter") :]
        assert node.attr.dims.count(None) == len(indices), f"{node} has {len(indices)} indices"
    elif node.op in ("part", "result"):
        assert node.args[0].op == ("fold" if node.op == "part" else "call"), f"{node} reads {node.args[0]}"


def verify_graph(graph):
    overwritten = set()
    for node in graph.nodes:
        verify_node(node)
        for own in post_order([node.pattern], lambda own: own.args) if node.pattern else ():
            verify_node(own)
        assert all(graph.position[arg] < graph.position[node] for arg in node.args), f"{node} precedes an argument"
        assert overwritten.isdisjoint(node.overwrites), f"{node} overwrites what is gone"
        overwritten.update(node.overwrites)
    return graph


def verify_domain(domain):
    assert len({axis.name for axis in domain.axes}) == len(domain.axes), f"{domain.axes} share a name"
    for value in domain.values:
        assert value.op not in LOWERED, f"{value} is in a domain"
        assert value.axes | value.over <= set(domain.axes), f"{value} varies along an axis that its domain lacks"
        if value.op == "map" and value.name == "where":
            assert value.sources[0].dtype == torch.bool, f"{value} chooses by {value.sources[0].dtype}"
    for store in domain.stores:
        assert store.axes == store.over, f"{store} varies along {store.axes - store.over}, and does not run over it"


def verify_nest(nest):
    verify_domain(nest.schedule.domain)
    _verify_block(nest.body, {*nest.grid, *nest.lanes}, set())


def _verify_block(block, opened, known):
    """What a loop computes is gone after it, except for what it carries."""
    for step in block.steps:
        if isinstance(step, Block):
            _verify_block(step, opened | {step.leaf.axis}, set(known))
            known.update(step.carried)
            continue
        assert step.op not in UNLOWERED, f"{step} is in a nest"
        assert step.axes <= opened, f"{step} is outside its loops along {step.axes - opened}"
        assert known.issuperset(step.needs), f"{step} precedes what it needs"
        if step.op == "dot":
            a, b, *_ = step.sources
            assert (a.op, b.op, a.over & b.over) == ("narrow", "narrow", step.over), f"{step} has the wrong operands"
        known.add(step)


def verify_steps(steps, given, wanted):
    """They make the `wanted` buffers from those `given`, and none reads what an earlier one has overwritten."""
    made, gone = set(given), set()
    for step in steps:
        assert made.issuperset(step.needs), f"{step.roots} are made before {set(step.needs) - made}"
        assert made.isdisjoint(step.roots), f"{step.roots} are made twice"
        read = [node.contents for one in step.scheduled for node in one.fragment.loads]
        assert gone.isdisjoint(read), f"{step.roots} read {gone.intersection(read)} after it is overwritten"
        made.update(step.roots)
        gone.update(step.spent, (old for node in ([step.call] if step.call else step.roots) for old in node.overwrites))
        for nest, _ in (stage for one in step.scheduled for stages in one.domains for stage in stages):
            verify_nest(nest)
    assert made.issuperset(wanted), f"nothing makes {set(wanted) - made}"
    return steps


@contextmanager
def verifying():
    def rewrite(usual):
        return lambda graph, *rest: verify_graph(usual(verify_graph(graph), *rest))

    def chunking(usual):
        return lambda *args: (graph := usual(*args)) and verify_graph(graph)

    def whole(usual):
        def verified(graph, *rest):
            inputs = [node for node in graph.nodes if node.op == "input"]
            wanted = [node for node in (*graph.outputs, *graph.effects) if isinstance(node, Node) and node.op != "call"]
            return verify_steps(usual(graph, *rest), inputs, wanted)

        return verified

    def variant(usual):
        return lambda graph, step, *rest: verify_steps(usual(graph, step, *rest), step.needs, step.roots)

    with ExitStack() as stack:
        for module, name, wrap in (
            (pipeline, "invariant", rewrite),
            (pipeline, "simplify", rewrite),
            (pipeline, "with_factors", rewrite),
            (economy, "chunked", chunking),
            (pipeline, "with_spent_buffers", whole),
            (planner, "variant_steps", variant),
        ):
            stack.enter_context(mock.patch.object(module, name, wrap(getattr(module, name))))
        yield
