import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, ids, param, rand

import tfuse


def unique(n, count):
    return torch.randperm(n, device=DEVICE)[:count]


CASES = {
    "embedding": lambda x, i, j, u: F.embedding(i[:, None].expand(-1, 2), x, padding_idx=2) * 2,
    "embedding_then_norm": lambda x, i, j, u: F.layer_norm(F.embedding(i, x), x.shape[1:]),
    "gather": lambda x, i, j, u: x.exp().gather(1, j[None].expand(4, -1)),
    "gather_one_for_each_row": lambda x, i, j, u: x[:6].log_softmax(1).gather(1, j[:, None]),
    "index_select": lambda x, i, j, u: x.sin().index_select(1, j) + x.index_select(0, i[0]).sum(),
    "two_indices": lambda x, i, j, u: x[i[:, None] - 9, j] + 1,
    "indices_apart": lambda x, i, j, u: x.view(9, 2, -1)[i, :, j % 3].cos(),
    "index_of_an_index": lambda x, i, j, u: x[i[j % 6]].sum(1),
    "index_of_a_fold": lambda x, i, j, u: x.sum(1)[i] * x[:6, 0],
    "padded_gather": lambda x, i, j, u: F.pad(x[i.flip(0) + 9 - 9], (0, 0, 3, 2)).exp(),
    "index_add": lambda x, i, j, u: x.index_add(0, i, x[:6] * 2, alpha=0.5).tanh(),
    "scatter_add": lambda x, i, j, u: x.scatter_add(1, j[None].expand(5, -1), x[:5, :6].cos()),
    "scatter": lambda x, i, j, u: x.scatter(0, u[:, None].expand(-1, 3), x[:4, :3] * 3),
    "scatter_a_number": lambda x, i, j, u: x[:6].scatter(1, j[:, None], 7.0),
    "index_put": lambda x, i, j, u: x.index_put((u,), x[0] + 1),
    "index_put_accumulates": lambda x, i, j, u: x.index_put((i, j), x[0, :6], accumulate=True),
    "index_copy": lambda x, i, j, u: x.index_copy(0, u, x[:4].exp()),
    "decomposed_in_place": lambda x, i, j, u: torch.ops.aten._unsafe_masked_index(x, i[:, None] > 3, [i], 0),
    "masked_assignment": lambda x, i, j, u: x.detach().index_put((x > 0,), x.new_full((), 3.0)) * x,
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, dynamic):
    check(CASES[name], param(9, 20), ids(9, 6), ids(20, 6), unique(9, 4), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.int64, torch.float64])
def test_many_additions_into_one_slot(dtype):
    source = rand(700, 3, dtype=dtype)
    check(lambda base, index, source: base.index_add(0, index, source), source[:2].clone(), ids(2, 700).int(), source)


@pytest.mark.sampled(3)
@pytest.mark.skipif(DEVICE == "cuda", reason="as in eager, a failed device assertion ends the CUDA context")
@pytest.mark.parametrize("bad", [9, -10, 2**40])
@pytest.mark.parametrize(
    "fn", [lambda x, i: x[i] + 1, lambda x, i: x.index_put((i,), x[0]), lambda x, i: x.t().scatter(1, i[:, None], 1.0)]
)
def test_an_index_out_of_range_raises_and_is_not_followed(fn, bad):
    with pytest.raises(IndexError, match="out of range") as raised:
        tfuse.fuse(fn)(rand(9, 2), torch.tensor([1, bad]))
    assert isinstance(raised.value, tfuse.Error)


def test_deterministic_mode_leaves_float_atomics_to_pytorch():
    torch.use_deterministic_algorithms(True)
    try:
        check(lambda x, i: x.index_add(0, i, x * 2), rand(9, 4), ids(9, 9), fallbacks=["aten.index_add.default"])
    finally:
        torch.use_deterministic_algorithms(False)
