"""Runs the PTX that Triton makes of a kernel, with no GPU. Unlike the interpreter, it shows that compiler's faults.

The threads of all programs go in step, so it shows no race. Nor does it show what the assembler gets wrong.
"""

import re
import struct
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from unittest import mock

import numpy as np
import torch

from ptx.arithmetic import ARITHMETIC
from ptx.exchanges import EXCHANGES
from ptx.machine import WARP, Machine
from ptx.products import PRODUCTS
from ptx.text import UnsupportedError, parsed
from tfuse.errors import IndexRangeError
from tfuse.graph.node import OUT_OF_RANGE
from tfuse.runtime import ledger, triton_compiler
from tfuse.runtime.launchable import Launchable

_WITH_THE_MACHINE = EXCHANGES | PRODUCTS
_MOVES, _IDLE, _CONTROL = (
    ("mov", "cvta"),
    ("bar", "barrier", "fence", "createpolicy", "prefetch"),
    ("bra", "ret", "call"),
)
_KNOWN = {*ARITHMETIC, *_WITH_THE_MACHINE, *_MOVES, *_IDLE, *_CONTROL, "trap", "exit"}
_TOGETHER = {"wgmma": 4 * WARP} | dict.fromkeys(("shfl", "redux", "elect", "ldmatrix", "stmatrix", "mma"), WARP)
DONE = 1 << 30


def _execute(machine, instruction):
    name, operands = instruction.name, instruction.operands
    if name in _WITH_THE_MACHINE:
        _WITH_THE_MACHINE[name](machine, instruction, *operands)
    elif name in _MOVES:
        kind = instruction.types[0]
        bits = machine.get(operands[1], kind)
        machine.set(operands[0], bits & 1 if kind == "pred" else bits, kind)
    elif name in ARITHMETIC:
        results = ARITHMETIC[name](instruction, *map(machine.get, operands[1:]))
        for register, bits in zip(
            operands[0].split("|"), results if isinstance(results, list) else [results], strict=True
        ):
            machine.set(register, bits)


def _ready(machine, instruction, places, place):
    """The threads at this instruction, less those that must wait for others to come."""
    is_here = places == place
    is_a_barrier = instruction.name in ("bar", "barrier")
    size = (
        (WARP if instruction.has("warp") else machine.threads) if is_a_barrier else _TOGETHER.get(instruction.name, 1)
    )
    return np.flatnonzero(is_here & (is_here | (places == DONE)).reshape(-1, size).all(1).repeat(size))


def _fail(kernel, machine, place):
    """The first argument of the call is the message."""
    named = (own for earlier in kernel.instructions[place::-1] for own in re.findall(r"assertMessage\w+", earlier.text))
    message = kernel.tables[next(named)].rstrip(b"\0").decode()
    raise (IndexRangeError if message == OUT_OF_RANGE else RuntimeError)(message)


def run(kernel, machine):
    """The threads that are furthest behind go first, so that those which part at a branch meet again."""
    places = np.zeros(machine.count, int)
    while (waiting := np.unique(places))[0] != DONE:
        for place in waiting[waiting != DONE]:
            if (group := _ready(machine, kernel.instructions[place], places, place)).size:
                break
        else:
            raise AssertionError("the threads of a program wait for each other at different places")
        _run_in_step(kernel, machine, machine.all if group.size == machine.count else group, places, place, waiting)


def _run_in_step(kernel, machine, group, places, place, waiting):
    """Until the group parts, reaches other threads, or may have to wait for some."""
    while True:
        instruction, machine.active, goal = kernel.instructions[place], group, None
        if instruction.guard and not (holds := machine.get(instruction.guard) & 1 == 1).all():
            machine.active = group[holds]
        if instruction.name == "bra":
            goal = min(kernel.labels[instruction.operands[0]], key=lambda own: abs(own - place))
        elif instruction.name in ("ret", "exit"):
            goal = DONE
        elif machine.active.size:
            if instruction.name in ("call", "trap"):
                _fail(kernel, machine, place)
            try:
                _execute(machine, instruction)
            except Exception as error:
                error.add_note(instruction.text)
                raise
        place += 1
        following = kernel.instructions[place].name if goal is None else ""
        may_wait = group is not machine.all and (place in waiting or following in (*_TOGETHER, "bar", "barrier"))
        if goal is not None or may_wait:
            places[group] = place
            places[machine.active] = place if goal is None else goal
            return


@lru_cache(64)
def _compiled(kernel, arch, aligned):
    job = triton_compiler.Job(kernel.types, aligned, kernel.options, arch)
    assembled = triton_compiler.compile_kernel(kernel.function, job)
    program = parsed(assembled.ptx)
    if unknown := {own.name for own in program.instructions} - _KNOWN or {
        own.text for own in program.instructions if own.has("cc") or "%SP" in own.text
    }:
        raise UnsupportedError(min(unknown))
    return program, triton_compiler.binary(assembled)


def _bits(argument, kind):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    return struct.unpack("Q", struct.pack("d", argument))[0] if kind == "fp64" else int(argument) % 2**64


def _launch(kernel, arch, programs, args):
    tensors = [own for own in args if isinstance(own, torch.Tensor)]
    aligned = tuple(not own.data_ptr() & 15 for own in tensors)
    if kernel.matrices and not all(aligned):
        raise UnsupportedError("a misaligned matrix")
    program, binary = _compiled(kernel, arch, aligned)
    arguments, matrices = list(map(_bits, args, kernel.types)), []
    described = kernel.matrices(*args) if kernel.matrices else []
    for form, (tensor, start, height, length, stride, _) in zip(binary.boxes, described, strict=True):
        arguments += [len(matrices), height, length, stride, 1]
        matrices.append((form, tensor.data_ptr() + start * form.element_bytes, height, length, stride))
    storages = [own.untyped_storage() for own in tensors if own.data_ptr()]
    spans = [(own.data_ptr(), own.data_ptr() + own.nbytes()) for own in storages]
    machine = Machine(program, programs, binary.threads, binary.shared, arguments, spans, matrices)
    with np.errstate(all="ignore"):
        run(program, machine)


@contextmanager
def simulating(arch=90):
    """Kernels on the CPU run as PTX. Counts the launches that did, and by their reason those that were interpreted."""
    counts, interpreted = Counter(), Launchable._launch

    def launch(kernel, programs, *args):
        if programs <= 0 or args[0].is_cuda:
            return interpreted(kernel, programs, *args)
        try:
            _launch(kernel, arch, programs, args)
            counts["simulated"] += 1
        except UnsupportedError as error:
            counts[str(error)] += 1
            interpreted(kernel, programs, *args)
        return None

    with (
        mock.patch.object(Launchable, "__call__", launch),
        mock.patch.object(ledger, "complete_writes", nullcontext),
    ):
        yield counts
