"""The instruments: everything in a measurement that needs a GPU."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import torch

from .. import COMMAND
from ..errors import UsageError
from ..records import Kernel

Call = Callable[[], object]

# 256 MB of float32, several times any L2 cache.
FILLER_ELEMENTS = 2**26
# The GPU spins for about twice the time that the host takes over a call, at a clock of 2 GHz.
SPIN_CYCLES_PER_HOST_SECOND = 4e9
SPIN_MARGIN_SECONDS = 3e-4
LONGEST_SPIN_SECONDS = 0.02
PRODUCT_SIDE, PRODUCT_SAMPLES = 8192, 15


class Instruments(Protocol):
    """An instance is pickled into each worker."""

    device: str

    def name(self) -> str: ...

    def synchronize(self) -> None:
        """Wait for the device. It raises if a kernel has broken the process's context."""

    def release(self) -> None:
        """Give cached memory back, for the other workers."""

    def gpu_us(self, call: Call, samples: int) -> list[float]: ...

    def flops_per_us(self) -> float: ...

    def host_us(self, call: Call, samples: int) -> float: ...

    def peak_bytes(self, call: Call) -> int: ...

    def kernels(self, call: Call) -> list[Kernel]: ...


class Cuda:
    device = "cuda"
    _flops_per_us: float | None = None

    def name(self) -> str:
        if not torch.cuda.is_available():
            others = f"`tfuse.explain` predicts times, `tfuse.check` checks values and `{COMMAND} gate` checks plans"
            raise UsageError(f"there is no CUDA GPU to time on; without one, {others}")
        return torch.cuda.get_device_name()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release(self) -> None:
        torch.cuda.empty_cache()

    def gpu_us(self, call: Call, samples: int) -> list[float]:
        """Times between CUDA events, each with a cold L2 cache and with no wait for the host.

        The filler is read and not written, or the call would pay for evicting its dirty lines.
        """
        filler = torch.ones(FILLER_ELEMENTS, device=self.device)
        filler.max()
        call()
        lead = min(self._host_seconds(call) + SPIN_MARGIN_SECONDS, LONGEST_SPIN_SECONDS)
        starts = [torch.cuda.Event(enable_timing=True) for _ in range(samples)]
        stops = [torch.cuda.Event(enable_timing=True) for _ in range(samples)]
        for start, stop in zip(starts, stops, strict=True):
            torch.cuda._sleep(int(lead * SPIN_CYCLES_PER_HOST_SECOND))
            filler.max()
            start.record()
            call()
            stop.record()
        self.synchronize()
        return [round(start.elapsed_time(stop) * 1e3, 2) for start, stop in zip(starts, stops, strict=True)]

    def flops_per_us(self) -> float:
        """Of a large bfloat16 product in the library. It is measured once, since it heats the GPU."""
        if self._flops_per_us is None:
            square = torch.randn(PRODUCT_SIDE, PRODUCT_SIDE, device=self.device, dtype=torch.bfloat16)
            times = self.gpu_us(lambda: square @ square.t(), PRODUCT_SAMPLES)
            self._flops_per_us = 2 * PRODUCT_SIDE**3 / statistics.median(times)
        return self._flops_per_us

    def host_us(self, call: Call, samples: int) -> float:
        """The median time until the call returns, on an idle GPU, whose queue cannot push back."""
        return round(statistics.median(self._host_seconds(call) for _ in range(samples)) * 1e6, 1)

    def _host_seconds(self, call: Call) -> float:
        self.synchronize()
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def peak_bytes(self, call: Call) -> int:
        """The most that the call holds at once, beyond its arguments.

        Autograd's thread may hold the last call's gradients until it has more to do. They would make room for this one.
        """
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device=self.device, requires_grad=True).neg().backward()
        self.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def kernels(self, call: Call) -> list[Kernel]:
        self.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
            call()
            self.synchronize()
        times: dict[str, list[float]] = defaultdict(list)
        for event in profiler.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:  # type: ignore[attr-defined]
                times[event.name[:100]].append(event.device_time)
        return [Kernel(name, len(each), round(sum(each), 2)) for name, each in times.items()]
