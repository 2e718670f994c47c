"""One bfloat16 training step of five whole models, with random weights. They need transformers and timm."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from perf.workload import Workload


def language_loss(model: Module, tokens: Tensor) -> Any:
    return model(input_ids=tokens, labels=tokens).loss


def vision_loss(model: Module, images: Tensor) -> Any:
    return model(images).float().logsumexp(dim=-1).mean()


def language(name: str, head: str, batch: int, length: int, **sizes: int) -> Workload:
    def inputs() -> tuple[Module, Tensor]:
        transformers = import_module("transformers")
        config = transformers.AutoConfig.for_model(name, **sizes)
        config.use_cache = False
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        return model.to(torch.bfloat16).train(), torch.randint(1000, (batch, length))

    return Workload(name, language_loss, inputs, family="model", train=True, model=True)


def vision(name: str, architecture: str, batch: int) -> Workload:
    def inputs() -> tuple[Module, Tensor]:
        model = import_module("timm").create_model(architecture).to(memory_format=torch.channels_last)
        images = torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16)
        return model.to(torch.bfloat16).train(), images.contiguous(memory_format=torch.channels_last)

    return Workload(name, vision_loss, inputs, family="model", train=True, model=True)


_QWEN3_SIZES = {
    "vocab_size": 151936,
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}

WORKLOADS = [
    language("gpt2", "CausalLM", 16, 1024),
    language("bert", "MaskedLM", 32, 512),
    language("qwen3", "CausalLM", 4, 2048, **_QWEN3_SIZES),
    vision("resnet50", "resnet50", 128),
    vision("vit", "vit_base_patch16_224", 128),
]
