"""Adapts how floats are traced: their arithmetic stays as it was written, and their values decide no layout."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode
from torch.utils._sympy import functions, interp

aten = torch.ops.aten
_ARITHMETIC = frozenset({aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.rsub.Scalar})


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


def key_for_any_float(usual: Any, mode: Any, state: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """Under it fake tensors cache the result's dtype and layout. These ops refuse no float."""
    if op in _ARITHMETIC and type(args[1]) is float:
        args = args[0], 1.0, *args[2:]
    return usual(mode, state, op, args, kwargs)
