"""The process for one model. It prints a line for each mode, and fails if either does."""

from __future__ import annotations

import fcntl
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

import tfuse

from ..errors import summary
from ..suites.zoo import MODELS
from .trial import Trial

MOST_FALLBACK_SHARE = 0.02
ON_GPU = torch.cuda.is_available()


def shares(step: Callable[[], object], ops: Iterable[str]) -> dict[str, float]:
    """Each op's share of a step's GPU time, or with no GPU of its time in PyTorch's ops."""
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * ON_GPU]) as profiler:
        step()
        if ON_GPU:
            torch.cuda.synchronize()
    events: list[Any] = list(profiler.events())
    spent: Counter[str] = Counter()
    for event in filter(_is_outermost_op, events):
        spent[event.name] += event.device_time_total if ON_GPU else event.cpu_time_total
    kernels = (e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation)
    total = sum(kernel.device_time_total for kernel in kernels) if ON_GPU else spent.total()
    names = ("::".join(op.split(".")[:2]) for op in ops)
    return {name: spent[name] / total for name in names}


def _is_outermost_op(event: Any) -> bool:
    parent = event.cpu_parent
    while parent is not None and not parent.name.startswith("aten::"):
        parent = parent.cpu_parent
    return parent is None and event.device_type.name == "CPU" and event.name.startswith("aten::")


def examine(name: str, training: bool, real: bool, lock: Path) -> tuple[bool, str]:
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    trial = Trial(MODELS[name], training, real, device, dtype)
    torch.cuda.empty_cache()
    run, start = torch.compile(trial.module, backend="tfuse"), time.perf_counter()
    with tfuse.record() as plans:
        complaints = trial.complaints(run) + ["no plan ran"] * (not plans)
    seconds = time.perf_counter() - start
    torch.cuda.empty_cache()

    def step() -> None:
        trial.module.zero_grad()
        trial.step(run)

    shares(step, ())  # The profiler takes seconds to start, which other processes need not wait for.
    with lock.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        left = shares(step, (op for plan in plans for op in plan.fallbacks))
    share = sum(left.values())
    verdict = "WRONG" if complaints else "SLOW" if ON_GPU and share >= MOST_FALLBACK_SHARE else "ok"
    ops = ", ".join(f"{op.removeprefix('aten::')} {left[op]:.1%}" for op in sorted(left, key=lambda op: -left[op]))
    details = "; ".join(filter(None, [ops, *complaints[:3]]))
    return verdict == "ok", f"{verdict:<7}{len(plans):>5}{seconds:>11.0f}{share:>11.2%}  {details}"


def main(name: str, size: str, lock: str) -> int:
    torch.backends.cudnn.allow_tf32 = False  # for the float32 reference
    failures = 0
    for mode in ("training", "inference"):
        try:
            passed, line = examine(name, mode == "training", size == "real", Path(lock))
        except Exception as error:
            traceback.print_exc()
            passed, line = False, f"FAILED {summary(error)}"
        print(f"{name:<22}{mode:<11}{line}".rstrip(), flush=True)
        failures += not passed
        torch.compiler.reset()
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
