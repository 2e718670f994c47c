"""Compile a transformer block, explain its plan, and check forward and backward against eager."""

import copy
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from triton.testing import do_bench

import tfuse

Model = Callable[[Tensor], Tensor]
FULL_SIZE = 16, 1024, 1024, 16  # batch, length, width and heads


class Block(nn.Module):
    """Pre-norm attention with rotary positions, and a SwiGLU feed-forward."""

    angles: Tensor

    def __init__(self, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        frequencies = 10000 ** -torch.linspace(0, 1, width // heads // 2)
        self.register_buffer("angles", torch.arange(length)[:, None] * frequencies)

    def rotate(self, x: Tensor) -> Tensor:
        (low, high), cos, sin = x.chunk(2, -1), self.angles.cos(), self.angles.sin()
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.feed_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(F.silu(gate) * value)
        return result


def step(model: Model, block: Block, x: Tensor, gradient: Tensor) -> list[Tensor]:
    y = model(x)
    return [y, *torch.autograd.grad(y, [x, *block.parameters()], gradient)]


def error(results: list[Tensor], exact: list[Tensor]) -> float:
    return max(float(((a.double() - b).norm() / b.norm()).detach()) for a, b in zip(results, exact, strict=True))


def main() -> int:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    batch, length, width, heads = FULL_SIZE
    with torch.device("meta"):  # Such tensors need no memory and no GPU.
        block = Block(width, heads, length).bfloat16()
        x = torch.empty(batch, length, width, dtype=torch.bfloat16, requires_grad=True)
    print(tfuse.explain(block, x), end="\n\n")

    batch, length, width, heads = FULL_SIZE if on_gpu else (2, 16, 64, 4)
    torch.manual_seed(0)
    block = Block(width, heads, length).to(device, dtype)
    x = torch.randn(batch, length, width, device=device, dtype=dtype, requires_grad=True)
    gradient = torch.randn_like(x)

    compiled = torch.compile(block, backend="tfuse")
    results = step(compiled, block, x, gradient)

    wide = copy.deepcopy(block).double()
    exact = step(wide, wide, x.double(), gradient.double())
    ours, eagers = error(results, exact), error(step(block, block, x, gradient), exact)
    matches = ours <= 2 * eagers + torch.finfo(dtype).eps
    print(f"Largest relative error of output and gradients against float64: tfuse {ours:.1e}, eager {eagers:.1e}")
    print("tfuse matches eager." if matches else "tfuse does NOT match eager.")

    if on_gpu:
        print(f"\nForward and backward on {torch.cuda.get_device_name()}:")
        models: dict[str, Model] = {"eager": block, "inductor": torch.compile(block), "tfuse": compiled}
        for name, model in models.items():
            print(f"  {name:9}{do_bench(partial(step, model, block, x, gradient), return_mode='median'):7.3f} ms")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
