"""Traces a call to the ATen graphs that a compiler would get, on fake tensors. It adapts the private AOTAutograd."""

from __future__ import annotations

from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._subclasses import FakeTensorMode

from tfuse.frontend import ops

from ..gate.planning import as_on_cuda
from .models import Call

aten = torch.ops.aten
# Whole, these save other statistics on the CPU than on CUDA.
_NORMS = (
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
    aten.native_group_norm,
    aten.native_group_norm_backward,
    aten.native_batch_norm,
    aten.native_batch_norm_backward,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._softmax,
    aten._log_softmax,
)


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """One library call, whatever its options. The CPU would write some cases out."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    return aten._scaled_dot_product_cudnn_attention(query, key, value, attn_mask, True)[0]


class _Traced(Exception):
    """The graphs are there, and need not run."""


def graphs(call: Call, train: bool, autocast: bool) -> list[fx.Graph]:
    """Forward, and backward if `train`. It computes in bfloat16, from float32 weights if `autocast`."""
    dtype = torch.float32 if autocast else torch.bfloat16
    module = call.module.train(train)
    found: list[fx.Graph] = []

    def fake(x: Tensor) -> Tensor:
        # On the meta device, a convolution's result would never be channels-last.
        made = torch.empty_strided(x.shape, x.stride(), dtype=dtype if x.is_floating_point() else x.dtype)
        return made.requires_grad_(train and x.requires_grad)

    def loss(state: dict[str, Tensor], x: Tensor) -> Any:
        with (
            as_on_cuda(scaled_dot_product_attention=_attention),
            torch.autocast("cpu", torch.bfloat16, autocast, cache_enabled=False),
        ):
            return call.loss(lambda *args, **kwargs: torch.func.functional_call(module, state, args, kwargs), x)

    def partition(*args: Any, **kwargs: Any) -> Any:
        found.extend(each.graph for each in min_cut_rematerialization_partition(*args, **kwargs))
        raise _Traced

    def keep(gm: fx.GraphModule, example_inputs: Any) -> Any:
        found.append(gm.graph)
        raise _Traced

    table = {**core_aten_decompositions(), **get_decompositions(_NORMS)}
    table = {op: function for op, function in table.items() if not ops.is_library(op)}
    # Models that are being compiled skip their branches on data.
    compiling = patch.object(torch.compiler, "is_compiling", return_value=True)
    with compiling, FakeTensorMode(allow_non_fake_inputs=True), suppress(_Traced):
        state = {name: fake(x) for name, x in (*module.named_parameters(), *module.named_buffers())}
        aot_function(loss, keep, partition_fn=partition, decompositions=table)(state, fake(call.x))
    return found
