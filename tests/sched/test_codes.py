"""Quantized factors. Multiplied by the identity, each of the 256 bytes must give exactly what eager makes of it."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, GENERATED, compile_for_the_gpu, rand

import tfuse

FIELDS = {
    "whole": lambda b, dtype: b.to(dtype),
    "centred": lambda b, dtype: b.to(dtype) - 128,
    "raised": lambda b, dtype: b.to(dtype) - -1,
    "low": lambda b, dtype: (b & 15).to(dtype) - 8,
    "high": lambda b, dtype: (b >> 4).to(dtype) - 8,
    "middle": lambda b, dtype: ((b >> 2) & 3).to(dtype),
    "past the sign": lambda b, dtype: ((b >> 4) & 63).to(dtype),
    "shifted last": lambda b, dtype: ((b & 0x58) >> 3).to(dtype) - 16,
    "seven bits": lambda b, dtype: (b >> 1).to(dtype) - 64,
    "pairs": lambda b, dtype: torch.stack([b & 15, b >> 4], -1).flatten(1)[:, :64].to(dtype) - 8,
}


def every_byte(dtype):
    return (torch.arange(32 * 64, device=DEVICE) * 7 % 256).view(32, 64).to(dtype)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("options", [GENERATED, {"products": "generated"}], ids=["on tensor cores", "by price"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("byte", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("name", FIELDS)
def test_every_byte(name, byte, dtype, options):
    def fn(x, codes, scales):
        return F.linear(x, FIELDS[name](codes, dtype) * scales)

    x = torch.eye(64, dtype=dtype, device=DEVICE)[: 64 if "schedule" in options else 1]
    args = x, every_byte(byte), rand(32, 1, dtype=dtype)
    with tfuse.record() as plans:
        assert torch.equal(tfuse.fuse(fn, **options)(*args), fn(*args))
    assert "unpacked(" in plans[0].source
    compile_for_the_gpu(plans)


def test_a_tile_of_fewer_than_four_bytes():
    def fn(x, codes):
        return F.linear(x, (codes >> 3).float() - 2)

    args = torch.ones(1, 2, device=DEVICE), torch.tensor([[-128, 77]], dtype=torch.int8, device=DEVICE)
    with tfuse.record() as plans:
        assert tfuse.fuse(fn, products="generated")(*args).item() == -11
    compile_for_the_gpu(plans)


@pytest.mark.parametrize("rows", [1, 16])
def test_an_infinite_scale_meets_each_code(rows):
    def fn(x, codes, scales):
        return F.linear(x, codes.to(x.dtype) * scales)

    codes = torch.ones(32, 64, dtype=torch.int8, device=DEVICE)
    codes[0, 5], codes[1, 9] = 0, -1
    x, scales = (torch.ones(shape, dtype=torch.bfloat16, device=DEVICE) for shape in ((rows, 64), (32, 1)))
    result = tfuse.fuse(fn, products="generated")(x, codes, scales * torch.inf)
    assert result[:, :2].isnan().all()
    assert (result[:, 2:] == torch.inf).all()
