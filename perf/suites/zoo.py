"""Unmodified models from transformers, timm, diffusers and peft, with random weights, each at a tiny and a real size.

A real size has a published model's widths, and as few layers as show every kind of block. Dropout
is off, so that results can be compared with eager's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

Built = tuple[Module, dict[str, Any]]


@dataclass(frozen=True)
class Model:
    """`build(real)` gives the module and its keyword arguments. Only training is given the `labels` among them."""

    name: str
    build: Callable[[bool], Built]
    blocks: str  # the classes of its repeated blocks

    def blocks_of(self, module: Module) -> list[Module]:
        return [inner for inner in module.modules() if type(inner).__name__ in self.blocks.split()]


def _transformer(kind: str, head: str, **settings: Any) -> Any:
    transformers = import_module("transformers")
    config = transformers.AutoConfig.for_model(kind, **settings)
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def _text(real: bool, batch: int = 4, padded: bool = False) -> dict[str, Tensor]:
    tokens = torch.randint(3, 1000, (batch, 512)) if real else torch.randint(3, 50, (2, 8))
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    if padded:
        inputs["attention_mask"] = torch.ones_like(tokens)
        inputs["attention_mask"][0, -3:] = 0
    return inputs


_SPECIAL = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_TINY = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, **_SPECIAL}


def _decoder(kind: str, real: bool, widths: dict[str, Any], **tiny: Any) -> Any:
    sizes = widths if real else {**_TINY, "num_key_value_heads": 1, "head_dim": 8, **tiny}
    return _transformer(kind, "CausalLM", **{"num_hidden_layers": 2, **sizes})


def _widths(vocabulary: int, hidden: int, inner: int, heads: int, shared_heads: int) -> dict[str, Any]:
    names = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (vocabulary, hidden, inner, heads, shared_heads), strict=True))


def _gpt2(real: bool) -> Built:
    tiny = {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_positions": 32, **_SPECIAL}
    return _transformer("gpt2", "CausalLM", n_layer=2, **{} if real else tiny), _text(real)


def _bert(real: bool) -> Built:
    return _transformer("bert", "MaskedLM", num_hidden_layers=2, **{} if real else _TINY), _text(real, 8, padded=True)


def _t5(real: bool) -> Built:
    tiny = {"vocab_size": 50, "d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2}
    sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12} if real else tiny
    model = _transformer("t5", "Seq2SeqLM", num_layers=1, decoder_start_token_id=0, **sizes)
    inputs = _text(real, 8, padded=True)
    return model, {**inputs, "decoder_input_ids": inputs["labels"].roll(1, 1)}


def _llama(real: bool) -> Built:
    return _decoder("llama", real, _widths(32000, 2048, 5632, 32, 4)), _text(real)


def _qwen3(real: bool) -> Built:
    return _decoder("qwen3", real, {**_widths(151936, 1024, 3072, 16, 8), "tie_word_embeddings": True}), _text(real, 2)


def _mixtral(real: bool) -> Built:
    widths = {**_widths(32000, 4096, 14336, 32, 8), "num_local_experts": 8, "num_experts_per_tok": 2}
    return _decoder("mixtral", real, {**widths, "num_hidden_layers": 1}, num_local_experts=4), _text(real)


def _small_experts(real: bool) -> Built:
    """Mixtral's code with many narrow experts, about as in Granite's 1B mixture. Routing then weighs far more."""
    widths = {**_widths(49152, 1024, 512, 16, 8), "num_local_experts": 32, "num_experts_per_tok": 8}
    return _decoder("mixtral", real, widths, num_local_experts=6, num_experts_per_tok=3), _text(real, 8)


def _lora(real: bool) -> Built:
    peft, (model, inputs) = import_module("peft"), _llama(real)
    # By default half of each adapter starts at zero, and so would the other half's gradient.
    config = peft.LoraConfig(r=16 if real else 4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config), inputs


def _whisper(real: bool) -> Built:
    width, heads, frames = (768, 12, 3000) if real else (16, 2, 16)
    sizes = {"layers": 1, "attention_heads": heads, "ffn_dim": 4 * width}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tiny = {"vocab_size": 50, "decoder_start_token_id": 1, "begin_suppress_tokens": None, **_SPECIAL}
    model = _transformer(
        "whisper", "SpeechSeq2Seq", d_model=width, max_source_positions=frames // 2, **both, **{} if real else tiny
    )
    labels = _text(real)["labels"][:, :128].contiguous()
    features = torch.randn(len(labels), 80, frames)
    return model, {"input_features": features, "decoder_input_ids": labels.roll(1, 1), "labels": labels}


def _vision(name: str, real: bool, both: dict[str, Any], tiny: dict[str, Any], side: int = 32) -> Built:
    model = import_module("timm").create_model(name, **{**both, **({} if real else {"num_classes": 8, **tiny})})
    return model, {"x": torch.randn(32, 3, 224, 224) if real else torch.randn(2, 3, side, side)}


def _vit(real: bool) -> Built:
    return _vision("vit_base_patch16_224", real, {"depth": 2}, {"img_size": 32, "embed_dim": 16, "num_heads": 2})


def _swin(real: bool) -> Built:
    both = {"depths": (2, 1), "num_heads": (3, 6), "drop_path_rate": 0.0}
    return _vision("swin_tiny_patch4_window7_224", real, both, {"img_size": 16, "embed_dim": 12, "window_size": 2}, 16)


def _convnext(real: bool) -> Built:
    return _vision("convnext_tiny", real, {"depths": (1, 1, 1, 1), "ls_init_value": 0.5}, {"dims": (8, 8, 16, 16)})


def _resnet(real: bool, layout: torch.memory_format) -> Built:
    both = {"layers": (2, 1, 1, 1), "zero_init_last": False}
    model, inputs = _vision(
        "resnet50", real, both, {"channels": (4, 4, 4, 4), "stem_type": "deep", "stem_width": 4}, 64
    )
    return model.to(memory_format=layout), {"x": inputs["x"].contiguous(memory_format=layout)}  # type: ignore[call-overload]


def _unet(real: bool) -> Built:
    batch, side, words, text_width = (8, 32, 77, 768) if real else (2, 4, 3, 8)
    model = import_module("diffusers").UNet2DConditionModel(
        block_out_channels=(320, 640) if real else (8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        mid_block_type=None,
        layers_per_block=1,
        cross_attention_dim=text_width,
        attention_head_dim=8 if real else 1,
        norm_num_groups=32 if real else 2,
    )
    noisy, text = torch.randn(batch, 4, side, side), torch.randn(batch, words, text_width)
    return model, {"sample": noisy, "timestep": torch.randint(1000, (batch,)), "encoder_hidden_states": text}


def _dit(real: bool) -> Built:
    batch, side = (16, 32) if real else (2, 4)
    tiny = {"num_attention_heads": 2, "attention_head_dim": 8, "num_embeds_ada_norm": 10}
    model = import_module("diffusers").DiTTransformer2DModel(num_layers=2, sample_size=side, **{} if real else tiny)
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0.0
    steps, classes = torch.randint(1000, (batch,)), torch.randint(10, (batch,))
    return model, {"hidden_states": torch.randn(batch, 4, side, side), "timestep": steps, "class_labels": classes}


MODELS = {
    model.name: model
    for model in [
        Model("gpt2", _gpt2, "GPT2Block"),
        Model("bert", _bert, "BertLayer"),
        Model("t5", _t5, "T5Block"),
        Model("llama", _llama, "LlamaDecoderLayer"),
        Model("qwen3", _qwen3, "Qwen3DecoderLayer"),
        Model("mixtral", _mixtral, "MixtralDecoderLayer"),
        Model("mixtral_small_experts", _small_experts, "MixtralDecoderLayer"),
        Model("lora", _lora, "LlamaDecoderLayer"),
        Model("whisper", _whisper, "WhisperEncoderLayer WhisperDecoderLayer"),
        Model("vit", _vit, "Block"),
        Model("swin", _swin, "SwinTransformerBlock"),
        Model("convnext", _convnext, "ConvNeXtBlock"),
        Model("resnet", partial(_resnet, layout=torch.contiguous_format), "Bottleneck"),
        Model("resnet_channels_last", partial(_resnet, layout=torch.channels_last), "Bottleneck"),
        Model("unet", _unet, "ResnetBlock2D BasicTransformerBlock"),
        Model("dit", _dit, "BasicTransformerBlock"),
    ]
}
