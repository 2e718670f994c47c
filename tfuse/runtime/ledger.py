"""Audits what interpreted kernels read and write.

The interpreter runs programs one after another, so a race gives the right numbers there. It shows only here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from tfuse.errors import InternalError
from tfuse.triton_gen.body import READ_ONLY, SCATTERED

_stores: WeakKeyDictionary[torch.UntypedStorage, np.ndarray] = WeakKeyDictionary()  # whether each element was stored
_audits: list[list[tuple[torch.Size, np.ndarray]]] = []


def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A new buffer, in which an element that no kernel writes shows: as a NaN, or as -1."""
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    tensor.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
    if _audits:
        stored = _stores[tensor.untyped_storage()] = np.zeros(_span(tensor), np.bool_)
        _audits[-1].append((tensor.shape, np.lib.stride_tricks.as_strided(stored, shape, strides)))
    return tensor


@contextmanager
def complete_writes() -> Iterator[None]:
    """Raises unless kernels write every element of each buffer that is allocated inside. It may take many launches."""
    buffers: list[tuple[torch.Size, np.ndarray]] = []
    _audits.append(buffers)
    try:
        yield
    finally:
        _audits.pop()
    for shape, stored in buffers:
        if not stored.all():
            raise InternalError(f"no kernel stores {np.argwhere(~stored)[0]} of a buffer of shape {tuple(shape)}")


def _span(tensor: torch.Tensor) -> int:
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


class Account(NamedTuple):
    """A pointer argument, and what has happened in this launch to each element from its first to its last."""

    name: str
    start: int
    size: int  # bytes of an element
    span: int
    history: np.ndarray | None  # the times of the first and the last read, and whether it is written
    stored: np.ndarray | None  # in any launch, if the buffer is being audited


class Ledger:
    """One launch. Time goes on with each program, and with each barrier inside one."""

    def __init__(self, kernel: str, pointers: Mapping[str, torch.Tensor]) -> None:
        self._kernel, self._now, self._program_start = kernel, 0, 0
        # Arguments that share memory share a history, and memory that is only read needs none.
        histories = {
            _memory(tensor): np.zeros((3, tensor.untyped_storage().nbytes() // tensor.element_size()), np.int32)
            for name, tensor in pointers.items()
            if not name.startswith(READ_ONLY)
        }
        self.accounts = {}
        for name, tensor in pointers.items():
            span, first = _span(tensor), int(tensor.storage_offset())
            whole = histories.get(_memory(tensor)), _stores.get(tensor.untyped_storage())
            history, stored = (None if array is None else array[..., first : first + span] for array in whole)
            self.accounts[name] = Account(name, tensor.data_ptr(), tensor.element_size(), span, history, stored)

    def next_program(self) -> None:
        self._now = self._program_start = self._now + 1

    def barrier(self) -> None:
        self._now += 1

    def enter(self, verb: str, account: Account, addresses: np.ndarray) -> None:
        """Raises before an access that `loads`, `stores` or atomically `updates` what it must not."""
        at = (addresses.astype(np.int64) - account.start) // account.size

        def refuse(wrong: np.ndarray, why: str) -> None:
            if wrong.any():
                raise InternalError(f"{self._kernel} {verb} {account.name}[{at[wrong][0]}], which {why}")

        refuse((at < 0) | (at >= account.span), f"has {account.span} elements")
        if account.history is None:
            return refuse(np.full(at.shape, verb != "loads"), "other programs take to be constant")
        first_read, last_read, written = account.history
        if verb == "loads":
            refuse(written[at] > 0, "this launch has overwritten")
            first_read[at[first_read[at] == 0]] = self._now
            if not account.name.startswith(READ_ONLY):  # A spent buffer is reused only where one thread has an element.
                last_read[at] = self._now
            return
        refuse((first_read[at] > 0) & (first_read[at] < self._program_start), "another program reads")
        refuse(last_read[at] == self._now, "other warps may still be reading, with no barrier between")
        if verb == "stores" and not account.name.startswith(SCATTERED):
            refuse(written[at] > 0, "is stored already")
            written[at] = lanes = np.arange(1, at.size + 1)
            refuse(written[at] != lanes, "another lane stores too")
        written[at] = 1
        if account.stored is not None:
            account.stored[at] = True


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.untyped_storage().data_ptr(), tensor.element_size()
