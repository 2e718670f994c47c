"""Stands in for `softmax_4096` with a tenth more rows, to check that `compare` catches a slowdown of 10%."""

from dataclasses import replace

from tfuse_perf.suites import load
from tfuse_perf.suites.inputs import arguments, data

WORKLOADS = [replace(load("workloads")["softmax_4096"], inputs=arguments(data(round(16384 * 1.1), 4096)))]
