"""Train a small classifier with `torch.compile(backend="tfuse")`, the optimizer included."""

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, width, steps = (4096, 1024, 200) if device == "cuda" else (16, 8, 6)

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.GELU(), nn.Linear(2 * width, 4))
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(batch, width, device=device)
labels = x[:, :4].argmax(1)


# These two decorators are the only change to an eager script. The backend needs no import.
@torch.compile(backend="tfuse")
def loss_of(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(x), labels)


@torch.compile(backend="tfuse")
def update() -> None:
    optimizer.step()


losses = []
for _ in range(steps):
    optimizer.zero_grad()
    loss = loss_of(x, labels)
    loss.backward()
    update()
    losses.append(loss.item())
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f} in {steps} steps.")
