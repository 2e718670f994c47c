"""Adapts how AOTAutograd's cache names, saves and finds its entries. `key` has the versions of torch and Triton."""

from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._inductor import codecache, config
from torch.fx.experimental import proxy_tensor

from tfuse.frontend.torch_private import nodes_in, real_tensors
from tfuse.runtime import cache


def describe(key: str, usual: Any, details: Any, module: fx.GraphModule, inputs: Any, *others: Any) -> None:
    """Inductor's part of the key holds only what tracing reads, unless Inductor compiles `flex_attention` inside."""
    details.tfuse = key
    attends = any(str(node.target).startswith("flex_attention") for node in nodes_in(module))
    if attends or not isinstance(details, AOTAutogradCacheDetails):
        usual(details, module, inputs, *others)
        return
    matmul, has_tensors = torch.backends.cuda.matmul, any(isinstance(x, torch.Tensor) for x in inputs)
    details.gm, details.example_inputs = module, inputs
    details.settings = (  # type: ignore[attr-defined]
        torch.compiler.config.cache_key_tag,
        not has_tensors and torch.cuda.is_available() and torch.cuda.current_device(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        matmul.fp32_precision,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        config.enable_auto_functionalized_v2,
        config.post_grad_fusion_options,
        getattr(proxy_tensor, "_coor_enabled", bool)(),  # of newer releases
    )


def save(key: str, usual: Any, *args: Any, **kwargs: Any) -> None:
    with real_tensors():
        usual(*args, **kwargs)


def whole_entries(key: str, usual: Any, name: str) -> str:
    folder = cache.folder("graphs") / name
    for entry in folder.glob("[!.]*"):
        if entry.name != codecache.sha256_hash(entry.read_bytes()):
            entry.unlink(missing_ok=True)
    return str(folder)
