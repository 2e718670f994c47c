"""The registers and memory of a launch, with a row in each array for each thread of each program."""

import ctypes
import re

import numpy as np

from ptx.numbers import joined, low, width

WARP = 32
POISON = 0x7FFF7FFF7FFF7FFF  # a NaN in each float type, and a huge integer
_NUMBER = re.compile(r"0[fd]([0-9A-Fa-f]{8,16})|(-?(?:0x[0-9A-Fa-f]+|\d+))U?")


class Memory:
    def __init__(self, name, data, start=0, allowed=None):
        """`data` begins at the address `start`. `allowed` has the sorted starts and the ends of what may be touched."""
        self.name, self.data, self.start, self.allowed = name, data, start, allowed

    @staticmethod
    def of_the_host(spans):
        starts, ends = np.array(sorted(spans)).T
        first, count = int(starts[0]) & -16, (int(ends.max() - starts[0]) + 32) & -16
        whole = np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(first))
        return Memory("global", whole, first, (starts, np.maximum.accumulate(ends)))

    def words(self, addresses, size, alignment):
        """An array of such words, and the places in it."""
        assert not (addresses % alignment).any(), f"a misaligned access to {self.name} memory"
        if self.allowed:
            which = np.searchsorted(self.allowed[0], addresses, "right") - 1
            assert ((which >= 0) & (addresses + size <= self.allowed[1][which])).all(), "an access outside all tensors"
        return self.data.view(f"u{size}"), (addresses - self.start) // size


class Machine:
    def __init__(self, kernel, programs, threads, shared_bytes, arguments, spans, matrices):
        self.matrices = matrices  # what each descriptor of the copy engine describes
        self.count, self.threads, self.all = programs * threads, threads, np.arange(programs * threads)
        self.arguments, self.registers = dict(zip(kernel.parameters, arguments, strict=False)), {}
        self.rooms = {"shared": shared_bytes + 1023 & -1024, "local": kernel.local_bytes + 15 & -16}
        tables = {name: np.frombuffer(data, np.uint8).copy() for name, data in kernel.tables.items()}
        self.memories = {
            "global": Memory.of_the_host([*spans, *((t.ctypes.data, t.ctypes.data + t.size) for t in tables.values())]),
            "shared": Memory("shared", np.full(programs * self.rooms["shared"] // 8, POISON, np.uint64)),
            "local": Memory("local", np.zeros(self.count * self.rooms["local"], np.uint8)),
        }
        self._tables = tables
        self._known = {"global_smem": 0, "__local_depot0": 0} | {name: t.ctypes.data for name, t in tables.items()}
        self._known |= {"%tid.x": self.all % threads, "%laneid": self.all % WARP, "%ctaid.x": self.all // threads}
        self._known |= {"%nctaid.x": programs, "%ntid.x": threads} | self.arguments
        self._known |= {f"%{name}.{axis}": 0 for name in ("tid", "ctaid") for axis in "yz"}
        self.active = self.all  # the threads that run the current instruction

    def _whole(self, name):
        if name not in self.registers:
            if number := _NUMBER.fullmatch(name):
                bits = (int(number[1], 16) if number[1] else int(number[2], 0)) % 2**64
            else:
                bits = self._known.get(name, POISON)
            self.registers[name] = np.broadcast_to(np.asarray(bits).astype(np.uint64), self.count)
        return self.registers[name]

    def get(self, operand, kind="b64"):
        """The bits that the active threads have there."""
        if isinstance(operand, tuple):
            return joined([self.get(own) for own in operand], width(kind) // len(operand))
        if operand[0] == "!":
            return self.get(operand[1:]) & 1 ^ 1
        return self._whole(operand) if self.active is self.all else self._whole(operand)[self.active]

    def set(self, operand, bits, kind="b64"):
        if isinstance(operand, tuple):
            step = width(kind) // len(operand)
            for n, own in enumerate(operand):
                self.set(own, low(bits >> np.uint64(n * step), step))
        elif self.active is self.all:
            self.registers[operand] = bits.astype(np.uint64, copy=False)
        else:
            self.registers[operand] = self._whole(operand).copy()
            self.registers[operand][self.active] = bits

    def addresses(self, operand, space):
        """Each program has its own part of shared memory, and each thread of local memory."""
        base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
        return self.placed(self.get(base).astype(np.int64) + int(offset or "0", 0), space)

    def placed(self, addresses, space):
        if space == "global":
            return addresses
        addresses = addresses & 0xFFFFFFFF
        assert (addresses < self.rooms[space]).all(), f"an access beyond {space} memory"
        owners = self.active // self.threads if space == "shared" else self.active
        return addresses + owners.reshape(-1, *[1] * (addresses.ndim - 1)) * self.rooms[space]

    def load(self, space, addresses, size):
        words, places = self.memories[space].words(addresses, size, size)
        return words[places].astype(np.uint64)

    def store(self, space, addresses, size, bits):
        words, places = self.memories[space].words(addresses, size, size)
        words[places] = bits
