"""Prints one small program at each level of the compiler, as docs/architecture.md shows it.

It is a tour for contributors: most of the names that it imports are not public.
"""

from collections.abc import Iterator

import torch

from tfuse.api.pieces import pieces_of
from tfuse.frontend.options import Options
from tfuse.graph.index import Axis, Index
from tfuse.graph.node import Graph
from tfuse.sched.values import Join, Value


def scaled(x: torch.Tensor) -> torch.Tensor:
    return x / x.abs().amax(1, keepdim=True)


def nodes(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        args = ", ".join(f"n{graph.position[arg]}" for arg in node.args)
        yield f"n{graph.position[node]} = {f'{node.op}({args})':14} {node.attr!s:37} {node.shape}"


def index(own: Index) -> str:
    terms = ((atom.name, step) for atom, step in own.terms.items() if isinstance(atom, Axis))
    return " + ".join(name if step == 1 else f"{step}*{name}" for name, step in terms)


def value(own: Value, names: dict[Value, str]) -> str:
    names[own], sources = f"v{len(names)}", [names[source] for source in own.sources]
    if own.op in ("load", "store"):
        words = [f"buffer{own.buffer.slot}[{index(own.index)}]", *sources]
    else:
        words = [str(own.arg.op if isinstance(own.arg, Join) else own.arg)] * (own.arg is not None) + sources
        words += [f"over {axis.name}" for axis in own.over]
    words += [f"if {index(guard.index)} {guard.relation} {guard.bound}" for guard in own.guards]
    return f"{names[own]} = {own.op} {' '.join(words)}"


def levels() -> dict[str, str]:
    ((compiled, _),) = pieces_of(scaled, (torch.empty(8192, 4000, device="meta"),), Options.parse({})).graphs
    program = compiled.plans[0]._program
    nest = program.steps[0].scheduled[0].domains[0][0].nest
    domain = nest.schedule.domain
    names: dict[Value, str] = {}
    lowered: dict[Value, str] = {}
    *_, kernel, launcher, host = program.source.strip().split("\n\n\n")
    calls = [node for node in compiled.atens[0].graph.nodes if node.op == "call_function"]
    return {
        "ATen": "\n".join(f"{node.name} = {node.target}({', '.join(map(str, node.args))})" for node in calls),
        "Graph": "\n".join(nodes(program.graph)),
        "Domain": "\n".join(
            [", ".join(f"{name} < {extent}" for name, extent in domain.axes), *(value(v, names) for v in domain.values)]
        ),
        "Schedule": "\n".join(nest.schedule.calls),
        "Nest": "\n".join(value(own, lowered) for own, _ in nest.body.walk()),
        "Kernel": kernel,
        "Launch": f"{launcher}\n\n\n{host}",
    }


if __name__ == "__main__":
    for level, text in levels().items():
        print(f"# {level}\n{text}\n")
