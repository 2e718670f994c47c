"""What is only moved keeps its bits: the payloads of NaNs, and bytes of a bool that are neither 0 nor 1."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compile_for_the_gpu, ids

import tfuse

FLOATS = [torch.bfloat16, torch.float16, torch.float8_e5m2, torch.float8_e4m3fn, torch.float32, torch.float64]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def odd_bits(dtype, *shape):
    """Half of the elements have every bit of the exponent set: NaNs of both signs, signalling ones too."""
    raw = torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    raw[..., ::2, :, -1] |= 0x7F if dtype != torch.float8_e5m2 else 0x7C
    raw[..., ::2, :, -2:-1] |= {torch.bfloat16: 0x80, torch.float32: 0x80, torch.float64: 0xF0}.get(dtype, 0)
    return raw.view(dtype).squeeze(-1)


def moves(x, y, mask, rows):
    mixed = torch.where(mask, x, y)
    updated = x.clone()
    updated[1:3, ::2] = y[2:4, 1::2]
    return (
        x.t().contiguous(),
        torch.cat([x[:, :3], y[:, 5:], x[:, 1:2]], 1),
        F.pad(x, (1, 2)),
        x[rows],
        x.index_put((rows,), y[:4]),
        x.repeat(2, 1)[3:],
        mixed,
        torch.where(mask.t(), mixed, x.t()),
        updated,
    )


def assert_same_bits(fn, *args, **options):
    """Against the same moves of integers, since eager lacks some for float8 and mends some bools."""
    bits = INTEGERS[args[0].element_size()]
    with tfuse.record() as plans:
        actual = torch.compile(fn, backend="tfuse", fullgraph=True, options=options)(*args)
    wanted = fn(*(arg.view(bits) for arg in args[:2]), *args[2:])
    for n, (ours, theirs) in enumerate(zip(actual, wanted, strict=True)):
        assert torch.equal(ours.view(bits), theirs), f"result {n}"
    assert not any(plan.fallbacks for plan in plans)
    return plans


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool])
def test_moves_keep_every_bit(dtype):
    x, y, rows = odd_bits(dtype, 8, 8), odd_bits(dtype, 8, 8), torch.tensor([6, 0, 3, 1], device=DEVICE)
    assert_same_bits(moves, x, y, ids(2, 8, 8) == 0, rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.bool])
def test_prefetched_moves_keep_every_bit(dtype):
    def prefetching(segment):
        return segment.schedule.reset().parallelize("j", "lane").pipeline("i", 4, explicit=True)

    x, y, mask = odd_bits(dtype, 2, 8), odd_bits(dtype, 2, 8), ids(2, 2, 8) == 0
    plans = assert_same_bits(lambda x, y, mask: [torch.where(mask, x, y)], x, y, mask, schedule=prefetching)
    compile_for_the_gpu(plans)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_moved_elements_keep_their_bits_beside_computed_ones(dtype):
    def fn(x, y, mask):
        chosen = torch.where(mask, x, y * 2)
        return chosen, chosen.isnan(), x.masked_fill(mask, -1.5), torch.cat([x[:, :3], y[:, :2] + 1], 1)

    args = odd_bits(dtype, 8, 8), torch.randn(8, 8, device=DEVICE).to(dtype), ids(2, 8, 8) == 0
    for ours, eager in zip(torch.compile(fn, backend="tfuse")(*args), fn(*args), strict=True):
        assert torch.equal(ours.view(torch.uint8), eager.view(torch.uint8))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool])
def test_the_bytes_beside_a_field_stay_as_they_were(dtype):
    def fn(records, field):
        records.view(dtype)[:, 0] = field.to(dtype)
        return records.sum(1)

    records, field = odd_bits(dtype, 6, 4).view(torch.uint8), torch.arange(6.0, device=DEVICE)
    ours, eager = records.clone(), records.clone()
    assert torch.equal(torch.compile(fn, backend="tfuse")(ours, field), fn(eager, field))
    assert torch.equal(ours, eager)
