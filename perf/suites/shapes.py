"""Single products of random shapes in bfloat16, on which the choice between a kernel and the library is judged."""

from __future__ import annotations

import itertools
import random
import zlib
from collections.abc import Iterator

from torch import Tensor

from ..workload import Function, Workload
from .functions import bias_gelu
from .inputs import Maker, arguments, data

COUNT, SEEDS = 200, 16
# An H100 takes under half a millisecond for the largest product, and for the largest copy.
MOST_FLOPS, MOST_ELEMENTS = 2**38, 2**27
# Most draws are so small that any form takes the time of a launch, so few of those are kept.
SMALL_ELEMENTS, SMALL_KEPT = 2**22, 0.15
ALIGNED_SHARE = 0.6
# Whether each operand is stored as it is used (n) or transposed (t)
LAYOUTS = ("nn", "nt", "tn", "tt")


def plain(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def gelu(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return bias_gelu(a @ b, bias)


def residual(a: Tensor, b: Tensor, bias: Tensor, skipped: Tensor) -> Tensor:
    return a @ b + bias + skipped


def _size(rng: random.Random, least_bits: int, most_bits: int, multiple: int) -> int:
    """Uniform in its logarithm. A third are powers of two."""
    if rng.random() < 1 / 3:
        return 1 << rng.randint(least_bits, most_bits)
    size = round(2 ** rng.uniform(least_bits, most_bits))
    return size if size < multiple else size - size % multiple


def _sizes(seed: int) -> Iterator[tuple[int, int, int]]:
    """Each M, N and K belongs to one seed, by its checksum, so no two seeds share a shape."""
    rng, seen = random.Random(seed), set()
    while True:
        multiple = rng.choice((8, 64)) if rng.random() < ALIGNED_SHARE else 1
        m, n, k = sizes = _size(rng, 0, 16, multiple), _size(rng, 4, 14, multiple), _size(rng, 4, 14, multiple)
        fits = 2 * m * n * k <= MOST_FLOPS and max(m * n, m * k, n * k) <= MOST_ELEMENTS
        is_kept = m * n + m * k + n * k >= SMALL_ELEMENTS or rng.random() < SMALL_KEPT
        if fits and is_kept and sizes not in seen and zlib.crc32(repr(sizes).encode()) % SEEDS == seed:
            seen.add(sizes)
            yield sizes


def _matrix(rows: int, columns: int, layout: str, scale: float = 1.0) -> Maker:
    return lambda: data(rows, columns)() * scale if layout == "n" else (data(columns, rows)() * scale).t()


def _workload(m: int, n: int, k: int, layout: str, fn: Function) -> Workload:
    more = [] if fn is plain else [data(n)] if fn is gelu else [data(n), data(m, n)]
    inputs = arguments(_matrix(m, k, layout[0]), _matrix(k, n, layout[1], k**-0.5), *more)
    return Workload(f"{m}x{n}x{k}_{layout}_{fn.__name__}", fn, inputs, family="shape", flops=2 * m * n * k)


def drawn(seed: int) -> list[Workload]:
    functions: list[Function] = [plain, gelu, plain, residual]
    kinds = itertools.islice(itertools.cycle(itertools.product(functions, LAYOUTS)), COUNT)
    return [_workload(*sizes, layout, fn) for (fn, layout), sizes in zip(kinds, _sizes(seed), strict=False)]


WORKLOADS = drawn(0)
