"""Measures how long a graph takes to trace and plan, and in how much memory. It needs no GPU."""

from __future__ import annotations

import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

import tfuse

from ..records import Planning
from ..suites.planning import GRAPHS


def measurements(jobs: int) -> Iterator[Planning]:
    """Each graph has a new process, which has planned nothing like it."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        yield from pool.map(measure, GRAPHS)


def measure(key: tuple[str, int]) -> Planning:
    with torch.device("meta"):
        fn, args = GRAPHS[key]()
        tfuse.explain(torch.sin, torch.empty(8, requires_grad=True))  # The first plan also imports the compiler.
    start, resident = time.process_time(), _most_resident_bytes()
    plans = tfuse.explain(fn, *args).plans
    seconds, grown = time.process_time() - start, _most_resident_bytes() - resident
    return Planning(*key, round(seconds, 2), grown, sum(plan.launches for plan in plans))


def _most_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
