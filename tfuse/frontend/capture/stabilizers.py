"""Detaches a row's maximum where it is subtracted only to keep `exp` finite. Its gradient is 0 but for rounding.

Backward would find that 0 by comparing each element with the maximum, and so need all of them saved. This works on
Dynamo's graph, where whatever else steers a gradient still shows: `detach`, `no_grad`, a hook, a custom backward.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import nodes_in

_CASTS = "float", "double", "half", "bfloat16", "to", "type_as", "contiguous"
_POWERS = {"mul": (1, 1), "truediv": (1, -1), "div": (1, -1), "reciprocal": (-1,)}  # of each operand


def detach_stabilizers(module: fx.GraphModule, options: Options) -> None:
    if options.eager_rounding or options.has_a_recipe_in_format_1:
        return
    for node in list(nodes_in(module)):
        if (
            _name(node) == "sub"
            and len(node.args) == 2
            and not node.kwargs
            and _is_less_its_maximum(*node.args)
            and _cancels(node)
        ):
            with node.graph.inserting_before(node):
                detached = node.graph.call_method("detach", node.args[1:])
            detached.meta = node.all_input_nodes[1].meta.copy()
            node.update_arg(1, detached)
            node.graph.owning_module.recompile()


def _name(node: Any) -> str:
    """Of one of torch's or Python's functions, or of a method."""
    if not isinstance(node, fx.Node) or node.op not in ("call_method", "call_function"):
        return ""
    home = getattr(node.target, "__module__", None) or "torch"
    is_known = home in ("torch", "torch.nn.functional", "_operator", "builtins")
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "") * is_known


def _tensor(node: Any) -> Tensor | None:
    """Its example, if it has a gradient."""
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return value if isinstance(value, Tensor) and value.requires_grad and value.is_floating_point() else None


def _is_along_rows(node: fx.Node, keeps: Any) -> bool:
    """Whether it works along the last dimension, and `keeps` has the rank of its operand."""
    x, result = _tensor(node.args[0]), _tensor(keeps)
    dim = node.args[1] if node.args[1:] else node.kwargs.get("dim", node.kwargs.get("axis"))
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    return x is not None and result is not None and x.dim() == result.dim() and dims in ([-1], [x.dim() - 1])


def _is_less_its_maximum(x: Any, shift: Any) -> bool:
    fold = shift.args[0] if _name(shift) in ("getitem", "getattr") and shift.args[1] in (0, "values") else shift
    return _name(fold) == ("amax" if fold is shift else "max") and fold.args[:1] == (x,) and _is_along_rows(fold, shift)


def _cancels(shifted: fx.Node) -> bool:
    """Follows the power of `exp(shift)` that each value is multiplied by, until none is left."""
    differences, powers = {shifted}, dict[fx.Node, int]()
    for node in shifted.graph.nodes:
        met = [own for own in node.all_input_nodes if own in differences or powers.get(own)]
        if not met:
            continue
        name, is_of_the_first = _name(node), met == list(node.args[:1]) and node.args.count(met[0]) == 1
        if _tensor(node) is None:
            return False
        if not differences.isdisjoint(met):
            if is_of_the_first and name in _CASTS:
                differences.add(node)
            elif is_of_the_first and name == "exp":
                powers[node] = 1
            elif not (is_of_the_first and name in ("softmax", "log_softmax") and _is_along_rows(node, node)):
                return False
        elif len(node.args) == len(_POWERS.get(name, ())) and not node.kwargs:
            operands = zip(node.args, _POWERS[name], strict=True)
            powers[node] = sum(powers.get(own, 0) * power for own, power in operands if isinstance(own, fx.Node))
        elif is_of_the_first and (name in _CASTS or _is_linear_in_each_row(node)):
            powers[node] = powers[met[0]]
        else:
            return False
    return True


def _is_linear_in_each_row(node: Any) -> bool:
    if _name(node) in ("matmul", "bmm", "mm"):
        return len(node.args) == 2 and all(own.meta["example_value"].dim() > 1 for own in node.args)
    return _name(node) == "sum" and _is_along_rows(node, node)
