"""Draws plans with Graphviz: the ATen ops of each segment in a box of its colour, and an edge for each value."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import networkx as nx

from tfuse.errors import ExportError
from tfuse.graph.extents import substitute, symbols_in
from tfuse.graph.node import VIEWS, Node
from tfuse.graph.pointwise import OPS
from tfuse.planning.plan import Plan
from tfuse.triton_gen.host import MAX_QUOTED_LINES, source_lines

# Light tints that neighbours in order do not share, for kernels. PyTorch's calls are grey, and fallbacks red.
_TINTS = "#cfe3f7", "#d5efcf", "#fbe3bd", "#e4d7f3", "#c9eeea", "#f6f0b8"
_CALLS = {"library": "#e6e6e6", "no_op": "#f7f7f7", "fallback": "#f8c9c4"}
_MISSING = "a picture needs Graphviz: pip install graphviz, and its program, as with apt install graphviz"


class Panel(NamedTuple):
    title: str
    plan: Plan
    figures: Sequence[str]  # of each segment
    inputs: Sequence[str]  # the names of the first few


def render(panels: Iterable[Panel], kind: str) -> bytes:
    """`kind` is a format, such as svg."""
    try:
        import graphviz
    except ImportError:
        raise ExportError(_MISSING) from None
    font = {"fontname": "Helvetica", "fontsize": "11"}
    shape = {"shape": "box", "style": "filled,rounded", "fillcolor": "white", "color": "#555555", "height": "0.25"}
    picture = graphviz.Digraph(
        graph_attr=font | {"ranksep": "0.3", "nodesep": "0.2", "labeljust": "l"},
        node_attr=font | shape | {"width": "0.4"},
        edge_attr=font | {"fontsize": "9", "color": "#777777", "arrowsize": "0.6"},
    )
    for number, panel in enumerate(panels):
        with picture.subgraph(name=f"cluster_{number}") as frame:
            frame.attr(label=_label([panel.title], 200), color="#bbbbbb", fontsize="14", margin="14")
            _draw(frame, f"p{number}", panel)
    try:
        return bytes(picture.pipe(format=kind, quiet=True))
    except graphviz.ExecutableNotFound:
        raise ExportError(_MISSING) from None


def _label(lines: Iterable[str], width: int = 46) -> str:
    """Flush left. To Graphviz a backslash starts an escape, and an ampersand an entity."""
    wrapped = (part for line in lines for part in textwrap.wrap(line, width, subsequent_indent="    "))
    return "".join(part.replace("\\", "\\\\").replace("&", "&amp;") + "\\l" for part in wrapped)


def _draw(frame: Any, prefix: str, panel: Panel) -> None:
    plan, hints, known = (
        panel.plan,
        panel.plan._program.graph.hints,
        panel.plan._program.planner.steering.directions.names,
    )

    def described(node: Node) -> str:
        shape = (substitute(n, hints) if symbols_in(n) <= hints.keys() else "?" for n in node.shape)
        return f"{str(node.buffer_dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"

    def terminal(name: str, title: str, node: Node) -> None:
        frame.node(name, _label([title, described(node)]), style="filled", fontsize="9")

    stored = {node: f"{prefix}_in{node.attr}" for node in plan._program.graph.nodes if node.op == "input"}
    for node, name in stored.items():
        position = node.attr_as(int)
        terminal(name, panel.inputs[position] if position < len(panel.inputs) else f"input {position}", node)
    edges: dict[tuple[str, str], str] = {}  # with what passes through memory, where that is a cut
    tints = itertools.cycle(_TINTS)
    for number, (step, segment) in enumerate(zip(plan._program.steps, plan.segments, strict=True)):
        body = [*step.nodes, *step.roots] if step.call else step.nodes
        # A view or a constant within a kernel is no work, and is left out.
        hidden: set[Node] = set()
        for node in (node for node in body if node not in step.roots):
            is_fill = node.op == "map" and not any(_sources(node, hidden))
            hidden.update([node] * (is_fill or node.op in (*VIEWS, "constant")))
        names = _names([node for node in body if node not in hidden], hidden, f"{prefix}_{number}")
        with frame.subgraph(name=f"cluster_{prefix}_{number}") as box:
            fill = _CALLS.get(segment.kind) or next(tints)
            box.attr(label=f"{number}  {segment.kind}", fillcolor=fill, tooltip=_label(str(segment).splitlines()))
            box.attr(fontsize="12", style="filled,rounded", color="#999999", margin="8")
            # As a node, since edges go around those and through labels.
            quoted = source_lines(step)
            quoted[MAX_QUOTED_LINES:] = ["..."] * (len(quoted) > MAX_QUOTED_LINES)
            notes = [*panel.figures[number].split("; "), *quoted, segment.reason]
            box.node(f"{prefix}_{number}", _label(notes), shape="plain", style="", fontsize="9")
            box.edge(f"{prefix}_{number}", next(iter(names.values())), style="invis", minlen="0")
            for name, node in {name: node for node, name in names.items()}.items():
                box.node(
                    name, _label([known.get(node) or node.origin.op or "copy"]), tooltip=_label([node.origin.line])
                )
        is_view = segment.kind == "no_op"
        for node, name in names.items():
            for source in _sources(node, hidden):
                if (start := names.get(source) or stored.get(source)) and start != name:
                    edges[start, name] = "" if source in names or source.op == "input" or is_view else described(source)
        stored |= {root: names[root] for root in step.roots}
    for position, output in enumerate(plan._program.graph.outputs):
        if isinstance(output, Node) and output.op != "input":
            terminal(
                f"{prefix}_out{position}",
                f"output {position}" if position < plan._program.graph.first_saved else "saved",
                output,
            )
            edges[stored[output], f"{prefix}_out{position}"] = ""
    for (start, end), cut in edges.items():
        frame.edge(start, end, **({"label": f" {cut}", "color": "black", "penwidth": "2"} if cut else {}))


def _sources(node: Node, hidden: set[Node]) -> Iterator[Node]:
    pending = list(node.args)
    while pending:
        if (arg := pending.pop(0)) in hidden:
            pending += arg.args
        else:
            yield arg


def _names(nodes: Sequence[Node], hidden: set[Node], prefix: str) -> Mapping[Node, str]:
    """The nodes of one ATen op share an origin, and the ops of one decomposition its name and line."""
    pieces: nx.Graph[Node] = nx.Graph()
    first: dict[int, Node] = {}
    for node in nodes:
        pieces.add_edge(node, first.setdefault(id(node.origin), node))
        if node.origin.op not in OPS:
            alike = (
                other for other in _sources(node, hidden) if other in pieces and other.origin[:2] == node.origin[:2]
            )
            pieces.add_edges_from([(node, other) for other in alike])
    group = {node: n for n, members in enumerate(nx.connected_components(pieces)) for node in members}
    return {node: f"{prefix}_{group[node]}" for node in nodes}
