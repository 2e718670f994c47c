"""A workload file of your own: `tfuse-perf run --suite perf/examples/own_workloads.py --out results`."""

import torch
import torch.nn.functional as F

from tfuse_perf.workload import Workload


def geglu(x: torch.Tensor) -> torch.Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.gelu(gate) * value


def inputs() -> tuple[torch.Tensor]:
    return (torch.randn(8192, 8192, dtype=torch.bfloat16, requires_grad=True),)


WORKLOADS = [Workload("geglu_train", geglu, inputs, train=True)]
