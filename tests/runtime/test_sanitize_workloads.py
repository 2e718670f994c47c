from sanitize_workloads import complaint, reduced

from perf.suites.workloads import WORKLOADS
from perf.workload import tensors


def test_every_workload_still_fits_its_smaller_inputs():
    for workload in WORKLOADS:
        full, small = (own.arguments("meta") for own in (workload, reduced(workload, 16)))
        assert sum(x.nbytes for x in tensors(small)) <= sum(x.nbytes for x in tensors(full)), workload.name
        assert "adamw" in workload.name or tensors(workload.fn(*small)), workload.name


def test_a_reduced_workload_runs():
    (workload,) = (own for own in WORKLOADS if own.name == "slice_add_pad")
    assert not complaint(reduced(workload, 32))
