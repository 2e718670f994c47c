"""A residual add and an RMS norm as one kernel forward and one backward, checked against eager and explained."""

import torch
from torch import Tensor

import tfuse


@tfuse.fuse
def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    h = x + residual
    wide = h.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype), h


device = "cuda" if torch.cuda.is_available() else "cpu"
rows, width = (16384, 4096) if device == "cuda" else (6, 32)
x, residual, weight = (
    torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    for shape in ((rows, width), (rows, width), (width,))
)

normed, h = add_norm(x, residual, weight, 1e-6)
(normed.float().square().mean() + h.float().mean()).backward()
add_norm(x[:3], residual[:3], weight, 1e-5)  # Another size and another number, and no new trace.

tfuse.check(add_norm, x, residual, weight, 1e-6)
explanation = tfuse.explain(add_norm, x, residual, weight, 1e-6)
print(explanation.measured() if device == "cuda" else explanation)
print("The results and the gradients match eager.")
