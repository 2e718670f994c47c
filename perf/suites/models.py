"""Five whole models in bfloat16, with random weights: training, inference and decoding.

They need transformers and timm.
"""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..workload import Workload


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


@torch.no_grad()
def language_logits(model: Module, tokens: Tensor) -> Any:
    return model(input_ids=tokens).logits


@torch.no_grad()
def vision_logits(model: Module, images: Tensor) -> Any:
    return model(images)


def inference(training: Workload) -> Workload:
    def inputs() -> tuple[Module, Tensor]:
        model, batch = training.inputs()
        return model.eval(), batch

    fn = language_logits if training.fn is language_loss else vision_logits
    return replace(training, name=f"{training.name}_inference", fn=fn, inputs=inputs, train=False)


class Decoder(Module):
    """Decodes the last token that its static cache has room for, so that every call does the same work."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.length = model, length
        self.cache: Any = None

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """The cache follows the model's dtype."""
        super().to(*args, **kwargs)
        self.cache = import_module("transformers").StaticCache(self.model.config, self.length)
        with torch.no_grad():
            prompt = torch.arange(self.length - 1, device=self.model.device)[None]
            self.model(input_ids=prompt, past_key_values=self.cache, use_cache=True)
        return self

    @torch.no_grad()
    def forward(self, token: Tensor) -> Any:
        logits = self.model(input_ids=token, past_key_values=self.cache, use_cache=True).logits
        for layer in self.cache.layers:
            layer.cumulative_length.sub_(1)
        return logits


def decoding(training: Workload, length: int) -> Workload:
    def inputs() -> tuple[Module, Tensor]:
        model, tokens = training.inputs()
        return Decoder(model.eval(), length).to(torch.bfloat16), tokens[:1, :1].clone()

    name = f"{training.name}_decoding"
    return replace(
        training, name=name, fn=lambda decoder, token: decoder(token), inputs=inputs, train=False, cudagraphs=True
    )


_QWEN3_SIZES = {
    "vocab_size": 151936,
    "num_hidden_layers": 8,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}

_TRAINING = [
    language("gpt2", "CausalLM", 16, 1024),
    language("bert", "MaskedLM", 32, 512),
    language("qwen3", "CausalLM", 4, 2048, **_QWEN3_SIZES),
    vision("resnet50", "resnet50", 128),
    vision("vit", "vit_base_patch16_224", 128),
]
WORKLOADS = [*_TRAINING, *map(inference, _TRAINING), decoding(_TRAINING[2], 1024)]
