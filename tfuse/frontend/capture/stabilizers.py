"""Detaches a row's maximum where it is subtracted only to keep `exp` finite. Its gradient is 0 but for rounding.

Backward would take two more sweeps to find that 0. This works on Dynamo's graph, where whatever else steers a gradient
still shows: `detach`, `no_grad`, a hook, a custom backward.
"""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from torch import Tensor, fx

from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import leaves_of, nodes_in, origin_of_a_view
from tfuse.graph.order import post_order

_CASTS = "float", "double", "half", "bfloat16", "to", "type_as", "contiguous", "clone"
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}  # of each operand
_POWERS = {"mul": (1, 1), "truediv": (1, -1), "div": (1, -1), "reciprocal": (-1,)}
_BASES = {"exp": 1.0, "exp2": math.log(2)}
_HOMOGENEOUS = "dropout", "tril", "triu", "relu", "abs"  # A positive factor passes through them.
_ADJUSTING = *_CASTS, "getitem", "getattr", "unsqueeze", "clamp", "clamp_min", "max", "maximum", "masked_fill", "where"


class _Drift(NamedTuple):
    """When its row's shift grows by `d`, a value is multiplied by `exp(rate * d)`, or else grows by `rate * d`."""

    rate: float
    is_a_factor: bool
    has_columns: bool  # whether a last dimension follows those of the rows


_STILL = _Drift(0, False, False)


def detach_stabilizers(module: fx.GraphModule, options: Options) -> None:
    if options.eager_rounding or options.has_a_recipe_in_format_1:
        return
    for fold in [node for node in nodes_in(module) if _name(node) in ("amax", "max") and _is_along_rows(node)]:
        adjusted = post_order([fold], lambda node: (user for user in node.users if _name(user) in _ADJUSTING))
        if shift := next((own for own in reversed(adjusted) if _cancels(own)), None):
            with shift.graph.inserting_after(shift):
                detached = shift.graph.call_method("detach", (shift,))
            detached.meta = shift.meta.copy()
            for user in [user for user in shift.users if user is not detached]:
                user.replace_input_with(shift, detached)
            shift.graph.owning_module.recompile()


def _name(node: Any) -> str:
    """Of one of torch's or Python's functions, or of a method."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    home = getattr(node.target, "__module__", None) or "torch"
    is_known = home in ("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins")
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "") * is_known


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _has_a_gradient(node: Any) -> bool:
    """A view that is taken with gradients off says that it requires one, and passes none on."""
    is_learned = isinstance(value := _example(node), Tensor) and value.requires_grad and value.is_floating_point()
    return is_learned and origin_of_a_view(value) not in ("NO_GRAD_MODE", "INFERENCE_MODE")


def _dim(node: fx.Node) -> Any:
    dim = node.args[1] if node.args[1:] else node.kwargs.get("dim", node.kwargs.get("axis"))
    return dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim


def _is_along_rows(node: fx.Node) -> bool:
    return bool(node.args) and _has_a_gradient(node.args[0]) and _dim(node) in (-1, _example(node.args[0]).dim() - 1)


def _has_one_column(node: Any) -> bool:
    return [str(size) for size in _example(node).shape[-1:]] == ["1"]  # Comparing these adds no guard.


def _cancels(shift: fx.Node) -> bool:
    """Whether all that is made of it stays the same when it changes."""
    if not _has_a_gradient(shift) or not shift.users:
        return False
    drifts = {shift: _Drift(1, False, _has_one_column(shift))}
    for node in shift.graph.nodes:
        if met := [own for own in node.all_input_nodes if own in drifts]:
            drift = _passed_on(node, drifts) if _has_a_gradient(node) else None
            if drift is None or len({drifts[own].has_columns for own in met}) > 1:
                return False
            if drift.rate:
                drifts[node] = drift
    return True


def _passed_on(node: fx.Node, drifts: dict[fx.Node, _Drift]) -> _Drift | None:
    """None if it moves in any other way."""
    name, moving = _name(node), [own for own in leaves_of(fx.Node, (node.args, node.kwargs)) if own in drifts]
    drift = drifts[moving[0]]
    if len(node.args) == len((_SIGNS | _POWERS).get(name, ())) and not node.kwargs:
        return _of_arithmetic(node, [drifts.get(own) if isinstance(own, fx.Node) else None for own in node.args])
    if moving != list(node.args[name == "einsum" :][:1]):
        return None
    if name in _CASTS:
        return drift
    if _adds_a_column(node) and not drift.has_columns:
        return drift._replace(has_columns=True)
    if name == "squeeze" and drift.has_columns and _is_along_rows(node) and _has_one_column(node.args[0]):
        return drift._replace(has_columns=False)
    return _of_a_factor(node, drift) if drift.is_a_factor else _of_a_term(node, drift)


def _of_arithmetic(node: Any, operands: list[_Drift | None]) -> _Drift | None:
    name, drift = _name(node), next(own for own in operands if own)
    if any(own and own.is_a_factor != drift.is_a_factor for own in operands):
        return None
    if name in (table := _POWERS if drift.is_a_factor else _SIGNS):
        return drift._replace(rate=sum(own.rate * n for own, n in zip(operands, table[name], strict=True) if own))
    if drift.is_a_factor:  # It passes a sum if all terms have it.
        return drift if set(operands) == {drift} else None
    numbers = [own for own in node.args if type(own) in (int, float) and 0 < abs(own) < math.inf]
    if numbers and (name == "mul" or operands[0]):
        return drift._replace(rate=drift.rate * numbers[0] ** _POWERS[name][1])
    return None


def _of_a_term(node: fx.Node, drift: _Drift) -> _Drift | None:
    if (name := _name(node)) in _BASES:
        return drift._replace(rate=drift.rate * _BASES[name], is_a_factor=True)
    return _STILL if name in ("softmax", "log_softmax") and drift.has_columns and _is_along_rows(node) else None


def _of_a_factor(node: Any, drift: _Drift) -> _Drift | None:
    if (name := _name(node)) == "log":
        return drift._replace(is_a_factor=False)
    if name in _HOMOGENEOUS or (name == "masked_fill" and node.args[2:] == (0,)):
        return drift
    if name == "sum" and drift.has_columns and _is_along_rows(node):
        return drift._replace(has_columns=_example(node).dim() == _example(node.args[0]).dim())
    return drift if drift.has_columns and _multiplies_each_row(node) else None


def _adds_a_column(node: Any) -> bool:
    if _name(node) == "getitem":
        whole = [slice(None)] * _example(node.args[0]).dim()
        return node.args[1] in ((..., None), (*whole, None))
    return _name(node) == "unsqueeze" and _dim(node) in (-1, _example(node).dim() - 1)


def _multiplies_each_row(node: Any) -> bool:
    """By a matrix, and leaves the rows where they are."""
    if _name(node) == "einsum":
        keeps_rows = re.fullmatch(r"(.*)\w,.*->\1\w", str(node.args[0]).replace(" ", ""))
        return bool(keeps_rows) and _example(node).dim() == _example(node.args[1]).dim()
    is_a_product = _name(node) in ("matmul", "bmm", "mm") and len(node.args) == 2
    return is_a_product and all(_example(own).dim() > 1 for own in node.args)
