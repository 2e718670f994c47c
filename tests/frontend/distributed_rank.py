"""One rank of test_distributed.py: `python distributed_rank.py FOLDER RANK RANKS`. It writes how each scenario went."""

import copy
import datetime
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from harness import DEVICE, assert_matches
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import tfuse


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check_training(distribute, split_along):
    """Two steps, each rank on its share of the batch, against one process on all of it."""
    model, batches = Model().to(DEVICE), torch.randn(2, 4, 6, 8, device=DEVICE)

    def trained(model, run, share, scale):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
        for batch in batches:
            optimizer.zero_grad()
            (run(share(batch)).square().mean() * scale).backward()
            optimizer.step()
        return [whole(parameter.detach()) for parameter in model.parameters()]

    single, wide = copy.deepcopy(model), copy.deepcopy(model).double()
    expected = trained(single, single, lambda x: x, 1), trained(wide, wide, torch.Tensor.double, 1)
    ranks, rank = dist.get_world_size(), dist.get_rank()
    # Data parallelism averages the ranks' gradients, and tensor parallelism adds them.
    scale = 1 if split_along == 0 else 1 / ranks
    with tfuse.record() as plans:
        actual = trained(model, distribute(model), lambda x: x.chunk(ranks, split_along)[rank].contiguous(), scale)
    for results in zip(actual, *expected, strict=True):
        assert_matches(*results)
    assert len(plans) >= 2
    assert all(plan.launches and not plan.fallbacks for plan in plans), [plan.fallbacks for plan in plans]
    return plans


def ddp(mesh):
    def distribute(model):
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-3), backend="tfuse")

    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000):
        assert len(check_training(distribute, 0)) > 2  # Dynamo cuts the graph at each bucket, so that they overlap.


def fsdp2(mesh):
    def distribute(model):
        for block in model.blocks:
            block.compile(backend="tfuse")
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    check_training(distribute, 0)


def fsdp2_compiled_whole(mesh):
    def distribute(model):
        for block in model.blocks:
            fully_shard(block, mesh=mesh)
        return torch.compile(fully_shard(model, mesh=mesh), backend="tfuse")

    check_training(distribute, 0)


def tensor_parallel(mesh):
    def distribute(model):
        for block in model.blocks:
            up, down = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
            parallelize_module(block, mesh, {"norm": SequenceParallel(), "up": up, "down": down})
        return torch.compile(model, backend="tfuse", fullgraph=True)

    plans = check_training(distribute, 1)
    assert mesh.size() == 1 or any("reduce_scatter_tensor" in segment.ops for segment in plans[0].segments)


def waits_are_late_and_collectives_in_order(mesh):
    def fn(x, w):
        total = collectives.all_reduce(x * 2, "sum", mesh)
        gathered = collectives.all_gather_tensor(x, 0, mesh)
        scaled = total * 3
        x.add_(1)
        return scaled @ (w @ w), gathered

    ranks, x, w = mesh.size(), torch.randn(4, 4, device=DEVICE), torch.randn(4, 4, device=DEVICE)
    own = x + dist.get_rank()
    with tfuse.record() as plans:
        actual = torch.compile(fn, backend="tfuse", fullgraph=True)(own, w)
    every = [x + rank for rank in range(ranks)]
    torch.testing.assert_close(actual, (sum(every) * 6 @ (w @ w), torch.cat(every)), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(own, x + dist.get_rank() + 1)
    calls = [segment.ops[0] for segment in plans[0].segments if segment.kind == "library"]
    assert calls == ["all_reduce", "all_gather_into_tensor", "mm", "wait_tensor", "mm", "wait_tensor"], calls
    assert ".all_reduce_." in plans[0].source  # The other form clones its operand.


def ranks_share_a_cache_but_not_their_shards(mesh):
    def fn(x):
        return x.redistribute(mesh, [Shard(0)]).to_local() * 2

    x = torch.randn(4, 3, device=DEVICE)
    replicated = distribute_tensor(x, mesh, [Replicate()])
    for turn in [*range(mesh.size())] * 2:
        if turn == dist.get_rank():
            torch.compiler.reset()
            actual = torch.compile(fn, backend="tfuse", fullgraph=True)(replicated)
        dist.barrier()
    assert torch.equal(actual, x.chunk(mesh.size())[dist.get_rank()] * 2)


SCENARIOS = [
    ddp,
    fsdp2,
    fsdp2_compiled_whole,
    tensor_parallel,
    waits_are_late_and_collectives_in_order,
    ranks_share_a_cache_but_not_their_shards,
]


def main(folder, rank, ranks):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend, patience = "nccl" if DEVICE == "cuda" else "gloo", datetime.timedelta(seconds=90)
    dist.init_process_group(backend, f"file://{folder}/store", patience, ranks, rank)
    mesh, failures = init_device_mesh(DEVICE, (ranks,)), {}
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            scenario(mesh)
            failures[scenario.__name__] = None
        except Exception:
            failures[scenario.__name__] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
