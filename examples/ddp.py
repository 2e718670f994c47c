"""Train with DistributedDataParallel, on one GPU for each process, or with no GPU on gloo.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
batch, width, steps = (4096, 1024, 100) if on_gpu else (8, 8, 4)
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

torch.manual_seed(dist.get_rank())  # Each rank has data of its own. DDP copies the first one's weights to all.
model = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Linear(width, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5 / width)
x = torch.randn(batch, width, device=device)

# Compile the wrapper, so that Dynamo can cut the graph where gradients are ready to be reduced.
compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="tfuse")

losses = torch.zeros(steps, device=device)
for step in range(steps):
    optimizer.zero_grad()
    loss = F.mse_loss(compiled(x), x[:, :1])
    loss.backward()
    optimizer.step()
    losses[step] = loss.detach() / dist.get_world_size()
dist.all_reduce(losses)

weights = nn.utils.parameters_to_vector(model.parameters()).detach()
first = weights.clone()
dist.broadcast(first, 0)
torch.testing.assert_close(weights, first)
if dist.get_rank() == 0:
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, and all ranks have the same weights.")
dist.destroy_process_group()
