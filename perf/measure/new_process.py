"""Prints the seconds that a workload's first call takes in a process of its own, with the caches that it is given."""

import sys
import time
from pathlib import Path

import torch

from perf.measure import backends
from perf.suites import Entry
from perf.workload import Step


def main(source: str, name: str, backend: str, device: str, binaries: str, graphs: str) -> None:
    workload = Entry(source, name).load()
    args = workload.arguments(device)
    backends.use_caches(Path(binaries), Path(graphs))
    step = Step(backends.compiled(workload, backend), args, workload.train)
    start = time.perf_counter()
    step()
    torch.get_device_module(device).synchronize()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
