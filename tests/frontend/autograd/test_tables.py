"""The gradient of a table of which few rows are looked up."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, check_fused, ids, meta, param, rand

import tfuse
from tfuse.frontend.autograd import tables

BF16 = torch.bfloat16


@pytest.fixture
def _small_is_large(monkeypatch):
    monkeypatch.setattr(tables, "LEAST_SPARSE", 1)


def has_slots(plans):
    return any("atomic_max" in plan.source for plan in plans)


@pytest.mark.usefixtures("_small_is_large")
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_embedding_with_equal_ids(padding, dtype):
    given = torch.tensor([[3, 0, 39], [3, 7, 7]], dtype=dtype, device=DEVICE).T
    assert has_slots(check(lambda w, i: F.embedding(i, w, padding).sin(), param(40, 8, dtype=BF16), given))


@pytest.mark.usefixtures("_small_is_large")
def test_a_tied_table_at_several_sizes():
    calls = [(param(40, 8), ids(5, *shape)) for shape in ((2, 6), (3, 30), (1, 1), (0, 4))]
    assert has_slots(check_fused(lambda w, i: F.embedding(i, w).tanh() @ w.T, *calls))


@pytest.mark.usefixtures("_small_is_large")
def test_indexing_counts_from_the_end_and_checks_its_range():
    given = torch.tensor([-1, 39, 0, -40, 5], device=DEVICE)
    assert has_slots(check(lambda w, i: w[i].exp(), param(40, 2, 4, dtype=BF16), given))
    assert has_slots(check_fused(lambda w, i: w[i].exp(), (param(40, 8, dtype=BF16), given)))
    if DEVICE == "cpu":
        put = torch.compile(lambda i, x: x.new_zeros(40, 8).index_put([i], x, True) * 2, backend="tfuse")
        with pytest.raises((IndexError, RuntimeError), match=r"range|bounds"):
            put(given - 1, rand(5, 8))


def test_a_tied_table_has_no_float32_copy():
    def tied(w, i):
        return (F.embedding(i, w) @ w.T).sum()

    w = meta(128256, 4096, grad=True)
    _, backward = tfuse.explain(tied, w, meta(512, dtype=torch.long)).plans
    assert backward.peak_bytes < 1.2 * w.nbytes
