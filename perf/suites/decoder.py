"""One token of a Llama-shaped decoder under CUDA graphs, with bfloat16, int8 and int4 weights.

The copy beside each moves as many bytes as its matrices and their scales hold.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..workload import Function, Workload
from .functions import rms_norm, rope
from .inputs import Maker, data, weight
from .product_functions import INT4_GROUP, cached_attention, int4_linear, int8_linear
from .products import int4_weight, int8_weight


@dataclass(frozen=True)
class Sizes:
    layers: int = 8
    width: int = 4096
    hidden: int = 14336
    head: int = 128
    cached_heads: int = 8
    capacity: int = 1024
    vocabulary: int = 32000

    @property
    def projected(self) -> int:
        """The queries, keys and values of one token."""
        return self.width + 2 * self.cached_heads * self.head


class Format(NamedTuple):
    linear: Function
    makers: Callable[[int, int], Sequence[Maker]]
    channel_bytes: Callable[[int], int]  # from the depth


FORMATS = {
    "bfloat16": Format(F.linear, lambda *shape: [weight(*shape)], lambda depth: 2 * depth),
    "int8": Format(int8_linear, int8_weight, lambda depth: depth + 2),
    "int4": Format(int4_linear, int4_weight, lambda depth: depth // 2 + 2 * depth // INT4_GROUP),
}


def _frozen(make: Maker) -> nn.Parameter:
    return nn.Parameter(make(), requires_grad=False)


def _gain(width: int) -> nn.Parameter:
    return _frozen(lambda: 1 + data(width)() / 10)


class Linear(nn.Module):
    def __init__(self, form: Format, channels: int, depth: int) -> None:
        super().__init__()
        self.linear, self.stored = form.linear, nn.ParameterList(map(_frozen, form.makers(channels, depth)))

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.linear(x, *self.parameters())
        return result


class Layer(nn.Module):
    def __init__(self, form: Format, sizes: Sizes) -> None:
        super().__init__()
        self.attention_gain, self.mlp_gain = _gain(sizes.width), _gain(sizes.width)
        self.qkv, self.out = Linear(form, sizes.projected, sizes.width), Linear(form, sizes.width, sizes.width)
        self.gate, self.up = (Linear(form, sizes.hidden, sizes.width) for _ in range(2))
        self.down = Linear(form, sizes.width, sizes.hidden)
        cache = data(1, sizes.cached_heads, sizes.capacity, sizes.head)
        self.keys, self.values = nn.Buffer(cache()), nn.Buffer(cache())

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        _, cached, _, head = self.keys.shape
        heads = self.qkv(rms_norm(x, self.attention_gain)).view(1, -1, 1, head)
        query, key, value = heads.split([x.shape[1] // head, cached, cached], dim=1)
        self.keys[:, :, position] = rope(key, cos, sin)
        self.values[:, :, position] = value
        x = x + self.out(cached_attention(rope(query, cos, sin), self.keys, self.values, position + 1).view(1, -1))
        normed = rms_norm(x, self.mlp_gain)
        result: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return result


class Decoder(nn.Module):
    def __init__(self, form: Format, sizes: Sizes) -> None:
        super().__init__()
        self.embedding, self.gain = _frozen(data(sizes.vocabulary, sizes.width)), _gain(sizes.width)
        self.layers = nn.ModuleList(Layer(form, sizes) for _ in range(sizes.layers))
        self.head = Linear(form, sizes.vocabulary, sizes.width)
        rates = 10000 ** -(torch.arange(0, sizes.head, 2) / sizes.head)
        angles = (torch.arange(sizes.capacity)[:, None] * rates).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos().bfloat16()), nn.Buffer(angles.sin().bfloat16())

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, cos, sin = F.embedding(token, self.embedding), self.cos[position], self.sin[position]
        for layer in self.layers:
            x = layer(x, position, cos, sin)
        logits: Tensor = self.head(rms_norm(x, self.gain))
        return logits


@torch.no_grad()
def next_logits(decoder: Decoder, token: Tensor, position: Tensor) -> Tensor:
    logits: Tensor = decoder(token, position)
    return logits


def decoding(name: str, sizes: Sizes) -> Workload:
    """Of the last position that the cache has room for, so that every call does the same work."""
    form = FORMATS[name]

    def inputs() -> tuple[Decoder, Tensor, Tensor]:
        return Decoder(form, sizes), torch.randint(sizes.vocabulary, (1,)), torch.tensor([sizes.capacity - 1])

    wide = sizes.layers * (sizes.projected + sizes.width + 2 * sizes.hidden) + sizes.vocabulary
    moved = wide * form.channel_bytes(sizes.width) + sizes.layers * sizes.width * form.channel_bytes(sizes.hidden)
    return Workload(f"llama_{name}", next_logits, inputs, family="decoder", cudagraphs=True, bytes=moved)


WORKLOADS = [decoding(name, Sizes()) for name in FORMATS]
