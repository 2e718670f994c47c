"""The `autotune` option: time the model's best few schedules, and remember the winner on disk.

Candidates run on buffers of their own, filled from a generator of their own, so the user's tensors
and random state are never touched.
"""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from tfuse.graph.extents import hint, hinting
from tfuse.runtime import cache, torch_cuda, triton_compiler
from tfuse.runtime.launchable import Launchable, binaries
from tfuse.runtime.support import execute
from tfuse.sched.device import Device
from tfuse.sched.domain import Domain
from tfuse.sched.search import Stages, best_few
from tfuse.sched.values import Buffer, Check
from tfuse.triton_gen import launcher
from tfuse.triton_gen.kernel import Kernel, kernel

log = logging.getLogger(__name__)

CANDIDATES, SAMPLES = 16, 7
LEAST_GAIN = 0.01  # below it, timings tell noise apart and not schedules


def may_time(gpu: torch.device) -> bool:
    """Timings differ from run to run and from cache to cache, and another schedule or form rounds otherwise."""
    return gpu.type == "cuda" and not torch.are_deterministic_algorithms_enabled()


def tuned(
    chosen: Stages, device: Device, gpu: torch.device, hints: Mapping[sympy.Symbol, int], contract: bool
) -> Stages:
    """The fastest way to compute the domain of the `chosen` stages, at the sizes in `hints`."""
    if not may_time(gpu) or sum(stage.cost.seconds for stage in chosen) < device.launch_seconds:
        return chosen
    if chosen[0].nest.schedule.skipped:  # Its time depends on masks that made-up data does not have.
        return chosen
    domain = chosen[0].nest.schedule.reset().domain
    candidates = best_few(domain, device, CANDIDATES)
    kernels = [[kernel([stage], "tuned", lambda _, b: b, contract) for stage in stages] for stages in candidates]
    names = [[made.name for made in own] for own in kernels]
    name = cache.key(names, torch.cuda.get_device_name(gpu), triton_compiler.settings(device.architecture))
    winner = cache.read("tuned", name)
    if winner is None:
        if torch.cuda.is_current_stream_capturing():
            return chosen
        try:
            with hinting(hints):
                times = seconds(kernels, domain, gpu)
        except torch.OutOfMemoryError:
            log.warning("there is no memory to time schedules in, so the model's choice stands")
            return chosen
        # Other warps than the model's may keep the kernel from sharing a launch.
        apart = [own[0].nest.schedule.warp_count != chosen[0].nest.schedule.warp_count for own in candidates]
        handicaps = [
            bool(n) * LEAST_GAIN * min(times) + other * device.launch_seconds / 4 for n, other in enumerate(apart)
        ]
        winner = min(range(len(candidates)), key=lambda n: times[n] + handicaps[n])
        cache.write("tuned", name, winner)
    return candidates[int(winner)]


def unchecked(made: Kernel) -> Launchable:
    """Made-up indices may be out of range. They are never followed, and must not trip an assertion."""
    own: Launchable = execute(launcher.module([made]))[made.name]
    return replace(own, options=own.options | {"debug": False})


def seconds(candidates: Sequence[Sequence[Kernel]], domain: Domain, gpu: torch.device) -> list[float]:
    """The median time of each sequence of kernels, starting from a cold L2 cache; infinite if it cannot be launched."""
    functions = {made: unchecked(made) for kernels in candidates for made in kernels}
    built = dict(zip(functions, binaries([*functions.values()], torch_cuda.architecture(gpu.index)), strict=True))
    limit = torch_cuda.describe(gpu).shared_bytes
    fitting = [n for n, own in enumerate(candidates) if all(built[made].result().shared <= limit for made in own)]
    generator = torch.Generator(gpu)
    buffers: list[Any] = [buffer for made in functions for buffer in made.tensors]
    tensors = {buffer: filled(buffer, [domain], generator) for buffer in dict.fromkeys(buffers)}

    def runner(kernels: Sequence[Kernel]) -> Callable[[], object]:
        calls: list[Any] = [
            (functions[k], hint(k.programs), *map(tensors.get, k.tensors), *map(hint, k.scalars)) for k in kernels
        ]
        return lambda: [function(*arguments) for function, *arguments in calls]

    times = dict(zip(fitting, median_seconds([runner(candidates[n]) for n in fitting], gpu), strict=True))
    return [times.get(n, math.inf) for n in range(len(candidates))]


def filled(buffer: Buffer, domains: Sequence[Domain], generator: torch.Generator) -> torch.Tensor:
    """With numbers like those that the domains meet."""
    narrow = buffer.dtype.is_floating_point and buffer.dtype.itemsize == 1
    tensor = torch.empty(hint(buffer.span), dtype=torch.uint8 if narrow else buffer.dtype, device=generator.device)
    if tensor.is_floating_point():
        # Tensor cores draw more power for mixed signs, and the clock then falls.
        return tensor.uniform_(-1.1 if any(domain.products for domain in domains) else 0.1, 1.1, generator=generator)
    if tensor.element_size() < 4:
        return tensor.random_(2, generator=generator)
    checks = (value.arg_as(Check) for domain in domains for value in domain.values if value.op == "checked")
    limit = min((hint(check.extent) for check in checks), default=2)
    return tensor.random_(min(max(limit, 1), 2**31 - 1), generator=generator)


def median_seconds(runs: Sequence[Callable[[], object]], gpu: torch.device, steps: int = 1) -> list[float]:
    """Of runs with up to that many steps.

    They take turns, so that drift meets all alike, and so do the lines that one of them pins in L2.
    """
    events = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(SAMPLES + 1)] for _ in runs]
    with torch.cuda.device(gpu):
        # Reading this evicts the cache, and keeps the GPU busy while the host enqueues a step.
        filler = torch.zeros(2 * torch_cuda.describe(gpu).l2_bytes, dtype=torch.float32, device=gpu)
        for sample in range(SAMPLES + 1):
            for run, own in zip(runs, events, strict=True):
                for _ in range(steps):
                    filler.max()
                own[sample][0].record()
                run()
                own[sample][1].record()
        torch.cuda.current_stream().synchronize()
        return [statistics.median(start.elapsed_time(stop) for start, stop in own[1:]) / 1e3 for own in events]
