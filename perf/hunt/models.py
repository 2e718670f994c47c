"""The models that a hunt draws, from all of timm and transformers, and the sizes that it calls them at."""

from __future__ import annotations

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..errors import UsageError

HEADS = {"CausalLM": "CAUSAL_LM", "MaskedLM": "MASKED_LM"}
LAYERS = 2  # of a language model; the others would repeat their pieces


@dataclass(frozen=True)
class Call:
    """`loss(module, x)` is what training differentiates. Both the module and `x` are on the meta device."""

    about: str
    module: Module
    x: Tensor
    loss: Callable[[Callable[..., Any], Tensor], Any]


def drawn(pattern: str, count: int, seed: int) -> list[str]:
    """Names such as `timm/resnet50` and `CausalLM/llama`: from each library in turn, and one of each architecture."""
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
    rng = random.Random(seed)
    turns: dict[str, int] = {}
    for library, architectures in (("timm", _timm), ("transformers", _transformers)):
        groups = [list(filter(matches, names)) for names in architectures()] if find_spec(library) else []
        names = [rng.choice(group) for group in groups if group]
        turns |= {name: turn for turn, name in enumerate(rng.sample(names, len(names)))}
    if not turns:
        raise UsageError(f"no model matches {pattern!r} in what is installed of timm and transformers")
    return sorted(turns, key=turns.__getitem__)[:count]


def _timm() -> list[list[str]]:
    timm = import_module("timm")
    return [[f"timm/{name}" for name in timm.list_models(module=module)] for module in sorted(timm.list_modules())]


def _transformers() -> list[list[str]]:
    auto = import_module("transformers.models.auto.modeling_auto")
    kinds = {head: getattr(auto, f"MODEL_FOR_{table}_MAPPING_NAMES") for head, table in HEADS.items()}
    every = sorted(set().union(*kinds.values()))
    return [[f"{head}/{kind}" for head in HEADS if kind in kinds[head]] for kind in every]


def call(name: str, rng: random.Random) -> Call:
    """The model with random sizes, of which half are odd."""
    head, _, kind = name.partition("/")
    with torch.device("meta"):
        return _vision(kind, rng) if head == "timm" else _language(head, kind, rng)


def _vision(kind: str, rng: random.Random) -> Call:
    module = import_module("timm").create_model(kind)
    channels, height, width = module.pretrained_cfg["input_size"]
    batch = rng.choice([rng.choice([32, 64, 128]), rng.randrange(3, 100, 2)])
    if rng.random() < 0.5:
        odd = torch.empty(2, channels, rng.randrange(161, 321, 2), rng.randrange(161, 321, 2))
        height, width = odd.shape[2:] if _takes(module, odd) else (height, width)
    layout = rng.choice([torch.channels_last, torch.contiguous_format])
    images = torch.empty(batch, channels, height, width, memory_format=layout)
    about = f"{batch} images of {height} x {width}" + ", channels-last" * (layout == torch.channels_last)
    return Call(about, module.to(memory_format=layout), images, lambda run, x: run(x).float().logsumexp(-1).mean())


def _takes(module: Module, images: Tensor) -> bool:
    """Many models have a fixed size, or need a multiple of their stride."""
    try:
        module(images)
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def _language(head: str, kind: str, rng: random.Random) -> Call:
    transformers = import_module("transformers")
    config = transformers.AutoConfig.for_model(kind)
    text = config.get_text_config()
    text.use_cache = False
    if getattr(text, "num_hidden_layers", 0) > LAYERS:
        text.num_hidden_layers = LAYERS
    attention = rng.choice(["eager", None])
    module = getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation=attention)
    batch = rng.randint(1, 16)
    length = rng.choice([rng.choice([128, 256, 512]), rng.randrange(65, 512, 2)])
    about = f"{batch} x {length} tokens" + ", plain attention" * bool(attention)
    tokens = torch.empty(batch, length, dtype=torch.int64)
    return Call(about, module, tokens, lambda run, x: run(input_ids=x, labels=x).loss)
