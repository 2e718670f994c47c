"""Runs each workload of the benchmark suite on fewer rows, and checks it against eager.

Under `compute-sanitizer`, set PYTORCH_NO_CUDA_MEMORY_CACHING=1, so that each tensor is an allocation of its own.
"""

import argparse
import dataclasses
import sys

import torch
from harness import DEVICE
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import tfuse
from perf import suites
from perf.measure.accuracy import Reference, observe
from perf.workload import Step, tensors


class Resized(TorchFunctionMode):
    """Replaces some sizes wherever a workload's inputs are made, so that equal ones stay equal."""

    def __init__(self, sizes):
        super().__init__()
        self.sizes = sizes

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*tree_map_only(int, lambda n: self.sizes.get(n, n), args), **(kwargs or {}))


def reduced(workload, divisor):
    """Rows keep their length, and an odd count of them stays as far from a round one as it was."""
    shapes = [tensor.shape[:-1] for tensor in tensors(workload.arguments("meta"))]
    sizes = {shape[0]: max(shape[0] // divisor, 2) for shape in shapes if shape}
    sizes |= {n: n - round(n / 1024) * (1024 - 1024 // divisor) for shape in shapes for n in shape if n >= 1024}

    def inputs():
        with Resized(sizes):
            return workload.inputs()

    return dataclasses.replace(workload, inputs=inputs)


def complaint(workload):
    torch._dynamo.reset()
    compiled = torch.compile(workload.fn, backend="tfuse", fullgraph=True, dynamic=workload.dynamic)
    args = workload.arguments(DEVICE)
    with tfuse.record() as plans:
        outputs, gradients = Step(compiled, args, workload.train)()
    if not any(plan.launches for plan in plans):
        return "no kernel of tfuse's ran"
    fn = workload.replay(outputs, gradients) if workload.replay else workload.fn
    return Reference(workload, DEVICE, fn).judge(observe(workload, args, outputs, gradients)).complaint


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the names of workloads")
    parser.add_argument("--suite", default="workloads", help="several, with commas between")
    parser.add_argument("--shard", default="1/1", help="2/8 is the second of eight")
    parser.add_argument("--divisor", type=int, default=16, choices=[1, 2, 4, 8, 16, 32], help="of the number of rows")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    if not 1 <= shard <= shards:
        parser.error(f"there is no shard {options.shard}")
    chosen = [entry.load() for entry in suites.select(options.suite.split(","), options.only)][shard - 1 :: shards]
    wrong = 0
    for workload in chosen:
        found = complaint(reduced(workload, options.divisor) if options.divisor > 1 else workload)
        print(f"{workload.name}: {found or 'right'}", flush=True)
        wrong += bool(found)
    print(f"{len(chosen)} workloads, {wrong} wrong")
    return bool(wrong) or not chosen


if __name__ == "__main__":
    sys.exit(main())
