"""Measurements that others are read against. They count towards no mean."""

from __future__ import annotations

from dataclasses import replace

from ..workload import Workload
from . import functions as f
from . import workloads
from .inputs import arguments, data

_TINY = Workload("tiny_softmax", f.softmax, arguments(data(8, 64)), family="host")

WORKLOADS = [
    *(
        replace(workload, name=workload.name.replace("dynamic", "static"), family="control", dynamic=False)
        for workload in workloads.WORKLOADS
        if workload.dynamic
    ),
    _TINY,
    replace(_TINY, name="tiny_softmax_standalone", standalone=True),
]
