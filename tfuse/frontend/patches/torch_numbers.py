"""Keeps the arithmetic of traced floats as it was written."""

from typing import Any

import sympy
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy import functions, interp


class Identity(functions.Identity):
    """Torch's, which its printers know by this name, stays even around a number."""

    @classmethod
    def eval(cls, value: sympy.Expr) -> sympy.Expr | None:
        return value if value.is_number else None


interp.handlers()[Identity] = "identity"


def as_written(usual: Any, a: SymNode, b: SymNode) -> SymNode:
    result: SymNode = usual(a, b)
    if result.is_float() and isinstance(result._expr, sympy.Add | sympy.Mul | sympy.Pow):
        result._expr = Identity(result._expr)
    return result
