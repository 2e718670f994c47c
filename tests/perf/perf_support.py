"""Synthetic histories, and instruments that run on the CPU and time nothing."""

import random

from perf import history
from perf.records import Header, Kernel, Result, Segment

H100 = "NVIDIA H100 80GB HBM3"


class CountingInstruments:
    """Makes the calls that `Cuda` would time, and reports fixed figures."""

    device = "cpu"

    def name(self):
        return "Test device"

    def synchronize(self):
        pass

    def release(self):
        pass

    def gpu_us(self, call, samples):
        call()
        return [10.0] * samples

    def flops_per_us(self):
        return 100.0

    def host_us(self, call, samples):
        return 5.0

    def peak_bytes(self, call):
        return 1000

    def kernels(self, call):
        return [Kernel("tfuse_test", 1, 9.0)]


def header(number=0, label="", device=H100, torch="2.11.0", hour=0, **fields):
    commit = f"{random.Random(number).getrandbits(160):040x}"
    dates = {"started": f"2025-03-01T{hour:02}:00:00+00:00", "committed": f"2025-01-{number + 1:02}T00:00:00+00:00"}
    return Header(commit, label, device, torch, "3.6.0", **{**dates, "subject": f"Change {number}", **fields})


def result(name, us=100.0, backend="tfuse", spread=0.005, rng=None, source="x = 1\ny = 2", launches=1, **fields):
    """`us` may be "wrong" or "failed"."""
    known = {"suite": "workloads", "family": "norm", **fields}
    if isinstance(us, str):
        return Result(name, backend, status=us, message=f"it went {us}", **known)
    rng = rng or random.Random(name)
    samples = [us * (1 + rng.gauss(0, spread)) for _ in range(25)]
    segment = Segment(
        0, 1, "normalization", ["add", "sum"], "a reason", ["a schedule"], launches, 10**8, us * 0.9, source
    )
    kernels = [Kernel("tfuse_add_sum" if backend == "tfuse" else "other", launches, us)]
    segments = [segment] if backend == "tfuse" else []
    return Result(name, backend, status="ok", gpu_us=samples, kernels=kernels, segments=segments, **known)


def write(folder, head, results):
    writer = history.Writer(folder, head)
    for each in results:
        writer.add(each)
    return writer.path
