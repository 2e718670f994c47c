"""Merges equal nodes, so that a value is saved once and rounded alike. Torch's own pass would import Inductor."""

from torch import fx

from tfuse.frontend.ops import is_alias
from tfuse.frontend.torch_private import is_mutable
from tfuse.frontend.torch_tracing import CUSTOM_BACKWARD, is_repeatable, storage_of


def merge_repeats(graph: fx.Graph) -> None:
    """None across an update. A node whose memory is returned stays apart, since the caller may update it."""
    graph.eliminate_dead_code()
    returned, pending = set(), list(graph.output_node().all_input_nodes)
    while pending:
        returned.add(node := pending.pop())
        pending += node.all_input_nodes[:1] if is_alias(node.target) else []
    storages = {storage_of(node.meta.get("val")) for node in graph.output_node().all_input_nodes} - {None}
    seen: dict[object, fx.Node] = {}
    for node in list(graph.nodes):
        if is_mutable(node.target):
            seen.clear()
        elif is_repeatable(node) and node not in returned and storage_of(node.meta.get("val")) not in storages:
            operands = repr((node.args, node.kwargs))  # `==` would take 1 for 1.0, and 0.0 for -0.0.
            first = seen.setdefault((node.target, operands, node.meta.get(CUSTOM_BACKWARD)), node)
            if first is not node and not node.meta.get("unbacked_bindings"):
                node.replace_all_uses_with(first)
                graph.erase_node(node)
