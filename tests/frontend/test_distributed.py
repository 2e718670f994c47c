"""Two gloo ranks on the loopback interface, or with NCCL one rank for each of up to two GPUs."""

import json
import subprocess
import sys

import distributed_rank
import pytest
import torch
from harness import environment

pytestmark = pytest.mark.long
RANKS = min(torch.cuda.device_count(), 2) or 2


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = environment() | {
        "TFUSE_CACHE_DIR": str(folder / "cache"),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, distributed_rank.__file__, str(folder)]
    processes = [subprocess.Popen([*command, str(rank), str(RANKS)], env=settings) for rank in range(RANKS)]
    try:
        for process in processes:
            process.wait(400)
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in distributed_rank.SCENARIOS])
def test_on_every_rank(scenario, failures):
    for of_a_rank in failures:
        if failure := of_a_rank.get(scenario, "the rank died before it got there"):
            pytest.fail(failure, pytrace=False)
