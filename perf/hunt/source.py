"""Writes pieces as the Python source of a suite."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from tfuse.frontend import ops

from .pieces import Piece, value
from .ranges import Ranges

aten = torch.ops.aten
_PACKAGE = __name__.partition(".")[0]
_IMPORTS = f"""import torch
from torch import Tensor

from {_PACKAGE}.suites.inputs import arguments, data, integers, positive, strided
from {_PACKAGE}.workload import Workload

aten, prims = torch.ops.aten, torch.ops.prims
WORKLOADS = []
"""


class Source(NamedTuple):
    """Equal pieces have equal sources, whatever their nodes were named."""

    parameters: str
    body: str
    makers: tuple[str, ...]


def source(piece: Piece) -> Source:
    """It raises `NoValidInputs` if the piece cannot be given random inputs."""
    ranges = Ranges(piece)
    read = dict.fromkeys(operand for node in piece.nodes for operand in node.all_input_nodes)
    inputs = [node for node in read if node in piece.inputs]
    names = {node: f"x{n}" for n, node in enumerate(inputs)}
    parameters = ", ".join(f"{name}: Tensor" for name in names.values())

    def text(argument: Any) -> str:
        if isinstance(argument, fx.Node):
            return names[argument]
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(text, argument))}]"
        if isinstance(argument, float) and not math.isfinite(argument):
            return f'float("{argument}")'
        return "x0.device" if isinstance(argument, torch.device) else repr(argument)

    lines: list[str] = []
    for node in piece.nodes:
        if node.target is aten.alias.default:
            names[node] = text(node.args[0])
            continue
        # A compiler, or the reference in wider floats, may give a value strides that allow no view.
        op = aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
        given = [*map(text, node.args), *(f"{key}={text(own)}" for key, own in node.kwargs.items() if _matters(key))]
        names[node] = f"{'part' if op is operator.getitem else ops.name(op).strip('_')}_{len(lines)}"
        call = f"{given[0]}[{given[1]}]" if op is operator.getitem else f"{op}({', '.join(given)})"
        lines.append(f"    {names[node]} = {call}")
    lines.append(f"    return ({', '.join(map(text, piece.outputs))}{',' * (len(piece.outputs) == 1)})")
    return Source(parameters, "\n".join(lines), tuple(_maker(node, ranges) for node in inputs))


def _matters(keyword: str) -> bool:
    return keyword not in ("layout", "pin_memory")


def _maker(node: fx.Node, ranges: Ranges) -> str:
    x: Tensor = value(node)
    given = [*map(str, x.shape), *[f"dtype={x.dtype}"] * (x.dtype != torch.bfloat16)]
    if node in ranges.positive and node not in ranges.below and x.dtype != torch.bool:
        kind = "positive"
    elif x.is_floating_point():
        kind = "data"
    else:
        kind = "integers"
        given.insert(x.dim(), f"below={ranges.below.get(node, 2)}")
    maker = f"{kind}({', '.join(given)})"
    return maker if x.is_contiguous() else f"strided({maker}, {x.stride()})"


def suite(about: str, named: Sequence[tuple[str, str, Source]]) -> str:
    """The file, from each piece's name, origin and source."""
    blocks = [f'"""{about}"""\n\n{_IMPORTS}']
    for name, origin, (parameters, body, makers) in named:
        inputs = "".join(f"    {maker},\n" for maker in makers)
        blocks.append(f'def {name}({parameters}) -> tuple[Tensor, ...]:\n    """{origin}."""\n{body}\n')
        workload = f'Workload("{name}", {name}, inputs, family="cliff")'
        blocks.append(f"inputs = arguments(\n{inputs})\nWORKLOADS.append({workload})\n")
    return "\n\n".join(blocks)
