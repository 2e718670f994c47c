"""The seconds that a workload's first call takes in a process of its own, with the caches that it is given."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ..suites import Entry
from ..workload import Step
from . import backends


@contextmanager
def started(arguments: Sequence[str]) -> Iterator[Callable[[], float]]:
    """The process imports and builds the workload at once. It makes the call when the function is called."""
    command = [sys.executable, "-m", __name__, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def seconds() -> float:
            printed = process.communicate("go\n")[0]
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
            return float(printed.split()[-1])

        try:
            yield seconds
        finally:
            process.kill()


def main(source: str, name: str, backend: str, device: str, binaries: str, graphs: str) -> None:
    workload = Entry(source, name).load()
    args = workload.arguments(device)
    input()
    backends.use_caches(Path(binaries), Path(graphs))
    step = Step(backends.compiled(workload, backend), args, workload.train)
    start = time.perf_counter()
    step()
    torch.get_device_module(device).synchronize()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
