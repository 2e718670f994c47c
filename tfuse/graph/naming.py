"""Names for a graph's values. Users store them in recipes, so a change here needs a new format and a migration."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from tfuse.graph.node import Graph, Node
from tfuse.graph.pointwise import CONVERSIONS

CHUNK = "chunk"
# In format 1 the casts inside these ops took numbers too, so their results had higher ones.
_RENUMBERED = "threshold_backward", "hardtanh_backward", "logit_backward", "smooth_l1_loss_backward"


def value_names(graph: Graph) -> dict[Node, str]:
    """`mul_1` is the result of the second `mul`, `mean.fold_0` the first fold inside any `mean`, and
    `mm.product_0` what the first `mm` gives. `chunk2.mul_0` is the first `mul` in a third chunk.
    """
    names: dict[Node, str] = {}
    counts: Counter[str] = Counter()
    tuples = {node.args[0] for node in graph.nodes if node.op == "part"}
    for node in graph.nodes:
        is_product = node.op == "result" and node.args[0].pattern
        if is_product or (node.op not in ("input", "call", "result") and node not in tuples):
            op = "".join(filter(lambda letter: letter.isalnum() or letter == "_", node.origin.op))
            op, step = op.strip("_").removeprefix("native_"), node.attr if node.op == "map" else node.op
            step = "product" if is_product else step
            is_result = step == op or (step in CONVERSIONS and node.strides is not None)
            stem = op if is_result else f"{op}.{step}"
            stem = stem if node.origin.chunk is None else f"{CHUNK}{node.origin.chunk}.{stem}"
            names[node] = f"{stem}_{counts[stem]}"
            counts[stem] += 1
    return names


def from_format_1(used: Collection[str], names: Mapping[Node, str]) -> dict[str, Node]:
    """What those of a recipe's names stand for that `value_names` gives to nothing, or to another value."""
    found: dict[str, Node] = {}
    for op in _RENUMBERED:
        numbers = sorted(int(match[1]) for name in used if (match := re.fullmatch(rf"{op}_(\d+)", name)))
        inside = [node for node in names if node.origin.op == op] if numbers else []
        read = {arg for node in inside for arg in node.args}
        results = [node for node in inside if node not in read]
        if len(numbers) != len(results):  # Of the first two kinds, all ops shared one cast, of a 0.
            numbers = [n + 1 for n in range(len(results))] if op in _RENUMBERED[:2] else []
        found |= {f"{op}_{n}": node for n, node in zip(numbers, results, strict=False)}
    return found
