import dataclasses
import pickle
import random

import torch

import tfuse
from perf.calibrate import fitting, timings
from tfuse.sched.cost import price
from tfuse.sched.device import H100


def test_a_fit_recovers_the_bandwidth_of_a_slower_device(tmp_path):
    slower = dataclasses.replace(fitting.CONSTANTS, dram_speedup=0.8)
    x = torch.empty(8192, 2048, device="meta")
    kernels = []
    for fn in (lambda x: x.softmax(1), lambda x: x + 1):
        chosen = tfuse.explain(fn, x).plans[0].segments[0].schedule
        points = fitting.priceable(
            [timings.Timing(s, 0, 0, 0) for s in timings.candidates(chosen, 6, random.Random(0))]
        )
        registers = [price(point.profile, point.geometry, H100).registers for point in points]
        kernels.append(
            [
                timings.Timing(p.timing.schedule, p.predicted(slower), r, 0)
                for p, r in zip(points, registers, strict=True)
            ]
        )
    (tmp_path / "timings").write_bytes(pickle.dumps(kernels))

    loaded = [fitting.priceable(kernel) for kernel in timings.load(tmp_path / "timings")]
    assert [len(points) for points in loaded] == [6, 6]
    assert 0.75 < fitting.fit(loaded, steps=10).dram_speedup < 0.9
