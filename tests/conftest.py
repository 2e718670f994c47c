import warnings
from collections import Counter

import pytest
import torch
from harness import TINY
from verifiers import verifying

from tfuse.runtime import torch_cuda


def pytest_configure():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "tfuse found no GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if seen[item.function] % sampled.args[0]:
                item.add_marker("long")
            seen[item.function] += 1


@pytest.fixture(autouse=True, scope="session")
def _verified_passes():
    with verifying():
        yield


@pytest.fixture(autouse=True)
def _fresh_state():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture
def tiny_device(monkeypatch):
    monkeypatch.setattr(torch_cuda, "describe", lambda device: TINY)


@pytest.fixture
def long_rows(monkeypatch):
    """A softmax's backward takes short rows as it does long ones."""
    monkeypatch.setattr("tfuse.frontend.autograd.exchange.SHORT_ROW", 0)


@pytest.fixture(params=["h100", "tiny"])
def any_device(request):
    if request.param == "tiny":
        request.getfixturevalue("tiny_device")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFUSE_CACHE_DIR", str(tmp_path / "cache"))
