"""How each ATen op reaches primitives: by a lowering, through torch's decomposition, or not at all."""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from tfuse.frontend import custom_ops, torch_private  # noqa: F401 - the tables name its ops
from tfuse.frontend.autograd.torch_wiring import is_shared_base
from tfuse.frontend.ops import (  # noqa: F401 - they fill the tables
    counting,
    depthwise,
    hinges,
    indexing,
    interpolation,
    layout,
    norms,
    padding,
    pointwise,
    pooling,
    reductions,
    sampling,
    scans,
    special,
    strided,
)
from tfuse.frontend.ops.lowering import DECOMPOSITIONS, ELEMENTWISE, LOWERINGS, Unsupported
from tfuse.frontend.torch_private import OpOverload
from tfuse.frontend.torch_shapes import KEEP_STORAGE, has_spare_storage

aten = torch.ops.aten

_LIBRARY = frozenset(
    """mm addmm bmm baddbmm addbmm mv addmv dot vdot _int_mm _scaled_mm _grouped_mm _scaled_grouped_mm
    peeled_product wide_product convolution convolution_backward _convolution""".split()  # noqa: SIM905
)
# Eager raises on some values in the tensors that these take.
_CHECKING = frozenset(
    """index index_select take embedding gather index_put index_add index_copy index_fill index_reduce put scatter
    scatter_add scatter_reduce masked_scatter masked_fill searchsorted max_unpool2d max_unpool3d nll_loss_forward
    nll_loss2d_forward binary_cross_entropy checked""".split()  # noqa: SIM905
)
_DIVIDING = "div", "floor_divide", "remainder", "fmod"
_UNTAGGED = "hardswish", "leaky_relu", "_prelu_kernel"  # activations that torch does not mark as pointwise


def is_library(op: Any) -> bool:
    """Matrix products, convolutions and attention."""
    own = isinstance(op, OpOverload) and op.namespace in ("aten", "tfuse")
    return own and (name(op) in _LIBRARY or "_attention" in name(op))


def checks_values(op: Any, result: Any) -> bool:
    """Whether a fused op may raise on what its tensors hold."""
    return name(op) in _CHECKING or (name(op) in _DIVIDING and result.is_cpu and not result.is_floating_point())


def name(op: Any) -> str:
    return str(op.overloadpacket.__name__ if isinstance(op, OpOverload) else getattr(op, "__name__", op))


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = torch_private.decompositions_of(
        aten.native_layer_norm_backward,
        aten.native_group_norm_backward,
        aten.native_batch_norm_backward,
        aten.cudnn_batch_norm_backward,
        aten.batch_norm_backward,
        aten._fused_rms_norm_backward,
        aten.leaky_relu,
        aten.hardtanh,
        aten.nll_loss_forward,
        aten.nll_loss2d_forward,
        aten.linalg_vector_norm,
        aten.embedding_dense_backward,
        aten.reflection_pad1d,
        aten.reflection_pad2d,
        aten.replication_pad1d,
        aten.replication_pad2d,
        aten.dist,
        aten.rrelu_with_noise_backward,
        aten.tril_indices,
        aten.triu_indices,
    )
    table = {**torch_private.core_decompositions(), **more, **norms.TABLE, **DECOMPOSITIONS}
    return {
        op: partial(_unless_data_decides, f)
        for op, f in table.items()
        if not (is_library(op) or op.is_view or _is_random(op) or torch_private.is_mutable(op))
    }


def _unless_data_decides(decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return decomposition(*args, **kwargs)
    except torch_private.DATA_DEPENDENT as error:
        raise Unsupported("how it is computed depends on a size that only data gives") from error


def _is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def is_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and (op.is_view or op is aten._unsafe_view.default)


def is_alias(op: Any) -> bool:
    """Whether its result lies in its first operand's memory: a view, or one of several results."""
    return is_view(op) or op is operator.getitem


def with_exposed_storage(graph: fx.Graph) -> set[fx.Node]:
    """The ops whose result `as_strided` can see beyond. A kernel would give only its elements, from offset 0.

    An offset counts from the start of the storage, and no guard holds an input to its place in that.
    """
    readers = {aten.as_strided.default: 3, aten.as_strided_scatter.default: 4}  # each with its offset's position
    seen: dict[fx.Node, fx.Node | None] = {}  # each with the operand whose storage it shares or copies
    for node in reversed(graph.nodes):
        if node in seen and (is_alias(node.target) or node.target in KEEP_STORAGE):
            seen[node] = node.all_input_nodes[0]
        if seen.get(node) or node.target in readers:
            seen.setdefault(node.all_input_nodes[0])
    offsets = (offset for node in graph.nodes if node.target in readers for offset in node.args[readers[node.target] :])
    counts_from_the_start = any(offset is not None for offset in offsets)
    spare = {node for node in seen if counts_from_the_start and node.op == "placeholder" and not is_shared_base(node)}
    for node in graph.nodes:
        if node in seen and (seen[node] in spare or has_spare_storage(node.meta.get("val"))):
            spare.add(node)
    return {node for node in spare if node.target in KEEP_STORAGE}


def is_fusible(op: Any) -> bool:
    return op in LOWERINGS or op in decompositions()


def is_known(op: Any) -> bool:
    """Whether the op is likely to be fused, or to need no kernel."""
    return is_fusible(op) or is_view(op) or op is aten.copy_.default


def is_elementwise(op: Any) -> bool:
    return op in ELEMENTWISE or (op in decompositions() and (torch.Tag.pointwise in op.tags or name(op) in _UNTAGGED))
