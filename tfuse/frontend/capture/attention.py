"""Keeps attention on its fused kernels. It works on Dynamo's graph, before PyTorch picks a kernel by the mask.

Libraries cannot look at a mask while they are traced, so they pass one where eager would pass none.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.functional import scaled_dot_product_attention

from tfuse.frontend import torch_private, torch_tracing
from tfuse.frontend.importing.torch_higher_order import is_higher_order
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import TorchDispatchMode, tensors_in
from tfuse.frontend.torch_shapes import hint_of

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_OF_DATA = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])


def simplify_masks(module: fx.GraphModule, options: Options) -> None:
    """Drop a constant mask that hides nothing, name one that is causal, and lay out one that the kernels refuse."""
    if options.eager_rounding or options.eager_random:  # Another kernel rounds and draws otherwise.
        return
    kinds: dict[fx.Node, str | None] = {}
    for node in module.graph.find_nodes(op="call_function", target=scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask = given.get("attn_mask")
        if mask is None or given.get("is_causal", False) is not False or not _is_plain(mask) or not _is_plain(node):
            continue
        if mask not in kinds:
            kinds[mask] = _kind(mask)
        shape = _example(mask).shape
        whole = shape[-2:] == (_example(given["query"]).size(-2), _example(given["key"]).size(-2)) if kinds[mask] else 0
        if kinds[mask] == "open" or (kinds[mask] == "causal" and whole):
            given |= {"attn_mask": None, "is_causal": kinds[mask] == "causal"}
        elif shape and hint_of(_example(mask).stride(-1)) not in (1, None):
            with module.graph.inserting_before(node):
                given["attn_mask"] = module.graph.call_method("contiguous", (mask,))
        else:
            continue
        node.args, node.kwargs = (), given
        if not all(map(_ignores_layout, node.users)):
            _keep_layout(node)
    module.recompile()


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_plain(node: fx.Node) -> bool:
    return isinstance(_example(node), Tensor) and torch_private.is_traced(_example(node))


def _kind(mask: fx.Node) -> str | None:
    """Whether the mask is always "open" or "causal"."""
    value = _constant(mask)
    if value is None or value.is_meta or not value.numel():
        return None
    if value.is_floating_point():
        if not bool(((value == 0) | (value == -torch.inf)).all()):
            return None
        value = value == 0
    if bool(value.all()):
        return "open"
    causal = value.dim() > 1 and bool((value == value.new_ones(value.shape[-2:]).tril()).all())
    return "causal" if causal and value.size(-1) == value.size(-2) else None


def _constant(goal: fx.Node) -> Tensor | None:
    """The node's value, if it depends on no input and its ingredients are shown to be only read."""
    needed, pending = {goal}, [goal]
    while pending:
        node = pending.pop()
        if not _is_a_call(node) or not _is_plain(node) or _example(node).requires_grad:
            return None
        pending += [operand for operand in node.all_input_nodes if operand not in needed]
        needed.update(node.all_input_nodes)
    interpreter = fx.Interpreter(goal.graph.owning_module)
    try:
        _check_readers(needed)
        with torch_private.real_tensors(), _Harmless(repeatable=True):
            for node in sorted(needed):
                interpreter.env[node] = interpreter.run_node(node)
    except _NotConstant:
        return None
    value: Tensor = interpreter.env[goal]
    return value if value.dtype == _example(goal).dtype else None  # Autocast was on for a part of it.


def _is_a_call(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method") and not is_higher_order(node.target)


def _check_readers(ingredients: set[fx.Node]) -> None:
    """Runs, on fake tensors, each node that is given the memory of an ingredient, and stops at anything but a read.

    Versions would not do, since an update through `.data` or by a foreach op leaves them as they are.
    """
    pending, seen = list(ingredients), set()
    while pending:
        holder = pending.pop()
        for user in [user for user in holder.users if user not in seen]:
            if user.op == "output" or user.target is scaled_dot_product_attention:
                continue
            seen.add(user)
            operands = tensors_in([_example(node) for node in user.all_input_nodes])
            results = tensors_in([_rerun(user), _example(user)])
            if any(torch_tracing.share_memory(result, operand) for result in results for operand in operands):
                pending.append(user)


def _rerun(node: fx.Node) -> Any:
    operands = {operand: _example(operand) for operand in node.all_input_nodes}
    if not _is_a_call(node) or any(value is None for value in operands.values()):
        raise _NotConstant
    interpreter = fx.Interpreter(node.graph.owning_module)
    interpreter.env = operands
    try:
        with torch_private.faking(tensors_in(list(operands.values()))), torch_tracing.as_eager_composes(), _Harmless():
            return interpreter.run_node(node)
    except Exception as error:  # Nothing is shown of a node that does not run here.
        raise _NotConstant from error


class _NotConstant(Exception):
    pass


class _Harmless(TorchDispatchMode):
    """Lets through only PyTorch's own ops that write nothing, and that give no size which only data tells."""

    def __init__(self, repeatable: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.repeatable = repeatable

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace not in ("aten", "prim") or torch_tracing.may_write(op) or _is_sized_by_data(op, args):
            raise _NotConstant
        if self.repeatable and (torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.__name__):
            raise _NotConstant
        return op(*args, **(kwargs or {}))


def _is_sized_by_data(op: Any, args: Any) -> bool:
    if op is torch.ops.aten.index.Tensor:  # It has the tag for the sake of masks.
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
    return not _OF_DATA.isdisjoint(op.tags)


def _ignores_layout(user: fx.Node) -> bool:
    name = user.target if isinstance(user.target, str) else getattr(user.target, "__name__", "")
    if name in ("transpose", "permute", "reshape"):
        return all(map(_ignores_layout, user.users))
    return name in ("contiguous", "linear")


def _keep_layout(node: fx.Node) -> None:
    """Another kernel may lay its result out otherwise, and the code after it was traced for this layout."""
    strides = [hint_of(stride) or 0 for stride in _example(node).stride()]
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    users, back = list(node.users), [order.index(dim) for dim in range(len(order))]
    with node.graph.inserting_before(node.next):
        dense = node.graph.call_method("contiguous", (node.graph.call_method("permute", (node, order)),))
        restored = node.graph.call_method("permute", (dense, back))
    for user in users:
        user.replace_input_with(node, restored)
