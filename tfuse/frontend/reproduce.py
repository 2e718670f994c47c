"""Turns a fault of tfuse's own into an error with a script that reproduces it."""

from typing import Any

import torch

from tfuse.errors import InternalError
from tfuse.frontend.torch_shapes import likely
from tfuse.runtime import cache

_SCRIPT = """\
import math
import operator
from math import inf, nan

import torch
from torch import device

import tfuse

{code}

def tensor(shape, strides, dtype, device):
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


args = [
    {args}
]
torch.compile(lambda *args: forward(None, *args), backend="tfuse", dynamic={dynamic})(*args)
"""


def internal_error(graph: torch.fx.GraphModule, cause: Exception) -> InternalError:
    values = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    dynamic = any(
        isinstance(n, torch.SymInt) for v in values for n in (v.shape if isinstance(v, torch.Tensor) else [v])
    )
    script = _SCRIPT.format(code=graph.code.strip() + "\n", args=",\n    ".join(map(_example, values)), dynamic=dynamic)
    message = f"a fault in tfuse ({type(cause).__name__}: {cause}). This script reproduces it"
    try:
        path = cache.folder("reproduce") / f"fault_{cache.key(script)[:12]}.py"
        path.write_text(script, encoding="utf-8")
    except OSError:
        return InternalError(f"{message}:\n{script}")
    return InternalError(f"{message}: {path}")


def _example(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(likely(value))
    return (
        f"tensor({[*map(likely, value.shape)]}, {[*map(likely, value.stride())]}, {value.dtype}, {str(value.device)!r})"
    )
