"""The instructions that move data: to and from memory, and between the threads of a warp. Every copy ends at once."""

import re

import numpy as np

from ptx.arithmetic import PLAIN
from ptx.machine import WARP
from ptx.numbers import is_float, joined, read, width, written


def _space(instruction):
    return next((own for own in ("param", "shared", "local") if any(own in s for s in instruction.suffixes)), "global")


def _elements(machine, instruction, address, registers):
    """For each register: its name, space, addresses and size."""
    space, size = _space(instruction), width(instruction.types[0]) // 8
    registers, first = [registers] if isinstance(registers, str) else registers, machine.addresses(address, space)
    assert not (first % (size * len(registers))).any(), "a misaligned vector"
    return [(name, space, first + n * size, size) for n, name in enumerate(registers)]


def load(machine, instruction, registers, address, *_):
    kind = instruction.types[0]
    extended = (lambda bits: read(bits, kind)) if kind[0] == "s" else (lambda bits: bits)
    if _space(instruction) == "param":
        return machine.set(registers, extended(machine.get(address.strip("[]"))))
    for name, *where in _elements(machine, instruction, address, registers):
        machine.set(name, extended(machine.load(*where)))
    return None


def store(machine, instruction, address, registers, *_):
    if _space(instruction) != "param":  # Those are the arguments of a failed assertion.
        for name, *where in _elements(machine, instruction, address, registers):
            machine.store(*where, machine.get(name))


def atomic(machine, instruction, *operands):
    """No kernel of tfuse's reads what it returns."""
    address, registers = operands[instruction.name == "atom" :][:2]
    kind, op = instruction.types[0], instruction.has("add", "min", "max", "and", "or", "xor")
    for name, space, addresses, size in _elements(machine, instruction, address, registers):
        pending, terms = np.arange(len(addresses)), machine.get(name)
        while pending.size:
            firsts = np.unique(addresses[pending], return_index=True)[1]
            now, pending = pending[firsts], np.delete(pending, firsts)
            total = PLAIN[op](read(machine.load(space, addresses[now], size), kind), read(terms[now], kind))
            machine.store(space, addresses[now], size, written(total, kind))


def shuffle(machine, instruction, result, source, lane, limits, _):
    own, lane, limits = machine.active % WARP, machine.get(lane).astype(int) & 31, machine.get(limits).astype(int)
    segment = limits >> 8 & 31
    edge, mode = own & segment | limits & 31 & ~segment, instruction.has("bfly", "idx", "up", "down")
    other = {"bfly": own ^ lane, "idx": own & segment | lane & ~segment, "up": own - lane, "down": own + lane}[mode]
    other = np.where(other >= edge if mode == "up" else other <= edge, other, own)
    machine.set(result, machine.get(source)[np.arange(len(own)) - own + other])


def reduce(machine, instruction, result, source, _):
    kind, op = instruction.types[0], instruction.has("add", "min", "max", "and", "or", "xor")
    function = {"add": np.add, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}.get(op, PLAIN[op])
    assert not is_float(kind)
    machine.set(
        result, written(function.reduce(read(machine.get(source), kind).reshape(-1, WARP), 1), kind).repeat(WARP)
    )


def elect(machine, _, results, mask):
    machine.set(results.split("|")[1], machine.active % WARP == 0)


def matrices(machine, instruction, *operands):
    """Eight lanes give the addresses of a matrix's rows, and four lanes hold each row."""
    registers, address = operands if instruction.name == "ldmatrix" else operands[::-1]
    rows, lanes = machine.addresses(address, "shared").reshape(-1, WARP), np.arange(WARP)
    for n, name in enumerate([registers] if isinstance(registers, str) else registers):
        pairs = [(lanes // 4, lanes % 4 * 2 + half)[:: -1 if instruction.has("trans") else 1] for half in (0, 1)]
        places = [(rows[:, 8 * n + row] + 2 * column).ravel() for row, column in pairs]
        if instruction.name == "ldmatrix":
            machine.set(name, joined([machine.load("shared", own, 2) for own in places], 16))
        else:
            for half, own in enumerate(places):
                machine.store("shared", own, 2, machine.get(name) >> 16 * half)


def swizzled(addresses, row_bytes):
    """The 16-byte pieces of a row change places, by a rule that repeats after eight rows."""
    return addresses ^ (addresses >> 7 & row_bytes // 16 - 1) << 4


def copy(machine, instruction, *operands):
    if instruction.has("tensor"):
        _copy_a_box(machine, instruction, *operands)
    elif instruction.has("global"):
        goal, source = machine.addresses(operands[0], "shared"), machine.addresses(operands[1], "global")
        size = int(operands[2], 0)
        assert not (goal % size).any(), "a misaligned copy"
        wanted = machine.get(operands[3]) if operands[3:] else np.full(len(goal), size)
        for offset in range(0, size, 4):
            words, is_read = np.zeros(len(goal), np.uint64), wanted > offset
            assert not (source[is_read] % size).any(), "a misaligned copy"
            words[is_read] = machine.load("global", source[is_read] + offset, 4)
            machine.store("shared", goal + offset, 4, words)


def _copy_a_box(machine, instruction, *operands):
    is_a_load = instruction.suffixes[4].startswith("shared")
    shared, box = operands[:2] if is_a_load else operands[1::-1]
    descriptor, *corner = re.findall(r"[^][{},\s]+", box)
    starts, numbers = machine.addresses(shared, "shared"), machine.get(descriptor)
    for start, number, x, y in zip(starts, numbers, *(read(machine.get(own), "s32") for own in corner), strict=True):
        form, first, height, length, stride = machine.matrices[number]
        rows, columns = np.indices((form.rows, form.columns))
        size, is_inside = form.element_bytes, (y + rows >= 0) & (y + rows < height) & (x + columns < length)
        there = (first + ((y + rows) * stride + x + columns) * size)[is_inside]
        here = swizzled(start + (rows * form.columns + columns) * size, 16 << form.swizzle)
        if is_a_load:
            machine.store("shared", here, size, 0)
            machine.store("shared", here[is_inside], size, machine.load("global", there, size))
        else:
            machine.store("global", there, size, machine.load("shared", here[is_inside], size))


def memory_barrier(machine, instruction, result, *_):
    if instruction.has("try_wait", "test_wait"):
        machine.set(result, np.ones(len(machine.active)))


EXCHANGES = {
    "ld": load, "st": store, "atom": atomic, "red": atomic, "shfl": shuffle, "redux": reduce, "elect": elect,
    "ldmatrix": matrices, "stmatrix": matrices, "cp": copy, "mbarrier": memory_barrier,
}  # fmt: skip
