"""The tensor cores' instructions: a warp's `mma`, and the `wgmma` of four warps."""

import re

import numpy as np

from ptx.exchanges import swizzled
from ptx.machine import WARP
from ptx.numbers import read, width, written


def _shape(instruction):
    return [int(own) for own in re.search(r"m(\d+)n(\d+)k(\d+)", instruction.text).groups()]


def _places(threads, registers, each, is_first):
    """The row and the column of each thread's elements. A register has `each`, and a second factor is transposed."""
    thread, register, element = np.indices((threads, registers, each))
    rows, lane = thread // WARP * 16 + thread % WARP // 4, thread % 4
    if is_first:
        rows, register = rows + register % 2 * 8, register // 2
    return rows, (register * 4 + lane) * each + element


def _held(machine, names, kind, threads, is_first=True):
    each = 32 // width(kind)
    elements = [[read(machine.get(name) >> n * width(kind), kind) for n in range(each)] for name in names]
    rows, columns = _places(threads, len(names), each, is_first)
    matrix = np.zeros((len(machine.active) // threads, rows.max() + 1, columns.max() + 1))
    matrix[:, rows, columns] = np.transpose(elements, (2, 0, 1)).reshape(-1, *rows.shape)
    return matrix


def _described(machine, descriptor, kind, count, depth, is_transposed):
    bits = machine.get(descriptor).astype(np.int64)[:, None, None]
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    size, (n, k) = width(kind) // 8, np.indices((count, depth))
    row = [16, 128, 64, 32][int(bits[0, 0, 0]) >> 62 & 3]
    start, leading, stride, active = start[::128], leading[::128], stride[::128], machine.active
    if not is_transposed:
        offsets = n % 8 * row + n // 8 * stride + k * size % row + k * size // row * leading
    else:
        across, down = (stride, leading) if row == 16 else (leading, stride)
        offsets = n * size % row + n * size // row * across + k % 8 * row + k // 8 * down
    machine.active = active[::128]
    addresses, machine.active = machine.placed(swizzled(start + offsets, row), "shared"), active
    return read(machine.load("shared", addresses, size), kind).astype(np.float64)


def _accumulate(machine, results, addends, kind, threads, a, b, keeps=True):
    rows, columns = _places(threads, len(results) // 2, 2, is_first=True)
    products = (a @ b.transpose(0, 2, 1))[:, rows, columns].reshape(-1, len(results))
    totals = [np.where(keeps, read(machine.get(own), kind), 0) + products[:, n] for n, own in enumerate(addends)]
    for name, total in zip(results, totals, strict=True):
        machine.set(name, written(total.astype(np.int64) if kind == "s32" else total, kind))


def of_a_warp(machine, instruction, results, a, b, addends):
    kind, first, second, _ = instruction.types
    a, b = _held(machine, a, first, WARP), _held(machine, b, second, WARP, is_first=False)
    _accumulate(machine, results, addends, kind, WARP, a, b)


def of_four_warps(machine, instruction, *operands):
    if instruction.has("mma_async"):
        (results, a, b, keeps, *flags), (kind, first, second) = operands, instruction.types
        rows, columns, depth = _shape(instruction)
        transposed = [False, False, *(own == "1" for own in flags[2:])][-2:]
        if isinstance(a, tuple):
            a = _held(machine, a, first, 4 * WARP)
        else:
            a = _described(machine, a, first, rows, depth, transposed[0])
        b = _described(machine, b, second, columns, depth, transposed[1])
        _accumulate(machine, results, results, kind, 4 * WARP, a, b, machine.get(keeps) & 1)


PRODUCTS = {"mma": of_a_warp, "wgmma": of_four_warps}
