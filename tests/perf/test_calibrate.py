import dataclasses
import pickle
import random

import pytest
import torch
from perf_support import CountingInstruments

import tfuse
from perf import suites
from perf.calibrate import fitting, timings
from perf.calibrate.__main__ import print_fit
from perf.suites.inputs import arguments, data
from perf.suites.product_functions import linear_gelu
from perf.workload import Workload
from tfuse.sched.cost import price
from tfuse.sched.device import H100
from tfuse.sched.library_cost import library_seconds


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
    (tmp_path / "timings").write_bytes(pickle.dumps(timings.Measured(kernels, {})))

    loaded = [fitting.priceable(kernel) for kernel in timings.load([tmp_path / "timings"]).kernels]
    assert [len(points) for points in loaded] == [6, 6]
    assert 0.75 < fitting.fit(loaded, fitting.CONSTANTS, steps=10).dram_speedup < 0.9


def layer(m, n, k):
    return Workload("layer", linear_gelu, arguments(data(m, k), data(n, k), data(n)))


def test_a_fit_follows_slower_tensor_cores():
    (chosen, *_), _ = timings.planned(layer(4096, 4096, 4096))
    spread = pickle.loads(pickle.dumps(timings.candidates(chosen, 6, random.Random(0))))
    points = fitting.priceable([timings.Timing(schedule, 0, 0, 0) for schedule in spread])
    assert [bool(point.profile.dots) for point in points] == [True] * 6

    present = fitting.DOT_CONSTANTS
    slower = [(1.3 * p.predicted(present), p.cost(present).registers) for p in points]
    points = [p._replace(timing=timings.Timing(None, *own, 0)) for p, own in zip(points, slower, strict=True)]
    fitted = fitting.fit([points], present, steps=10)
    assert points[0].predicted(fitted) == pytest.approx(slower[0][0], rel=0.1)


def test_a_fit_follows_a_slower_library():
    _, (product,) = timings.planned(layer(4096, 4096, 4096))
    assert [arg.strides for arg in product.args[-2:]] == [(4096, 1), (1, 4096)]
    matmul = pickle.loads(pickle.dumps(product)).matmul()
    assert matmul[:4] == (1, 4096, 4096, 4096)
    calls = [(matmul, 1.3e6 * library_seconds(matmul, H100))]
    fitted = fitting.fit_library(calls, fitting.LIBRARY_CONSTANTS, steps=10)
    assert fitting.judge_library(calls, fitting.LIBRARY_CONSTANTS).startswith("median error 2")
    assert fitting.judge_library(calls, fitted).startswith("median error 0.")


SUITE = """
from perf.suites.inputs import arguments, data
from perf.workload import Workload
WORKLOADS = [Workload(name, lambda a, b: (a @ b).relu(), arguments(data(512, 256), data(k, 512)))
             for name, k in (("broken", 3), ("layer", 256))]
"""


@pytest.mark.long
def test_measuring_outlives_a_broken_workload_and_its_file_can_be_fitted(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(timings.tuning, "seconds", lambda kernels, *_: [1e-5] * len(kernels))
    (tmp_path / "suite.py").write_text(SUITE)
    timings.measure(suites.select([str(tmp_path / "suite.py")]), 2, 0, tmp_path / "timings", CountingInstruments())
    assert "left out broken" in capfd.readouterr().out

    measured = timings.load([tmp_path / "timings"])
    assert [timing.registers > 16 for timing in measured.kernels[0]] == [True, True]
    assert list(measured.products.values()) == [10.0]
    print_fit(measured, steps=2)
    assert "class DotConstants:" in capfd.readouterr().out
