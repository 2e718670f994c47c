"""Adapts Triton's private interpreter: runs one kernel on CPU tensors, and leaves no patch behind.

Beyond `triton_corrections`, every access goes through a `Ledger`, and masked lanes read poison.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tfuse.errors import IndexRangeError
from tfuse.graph.node import OUT_OF_RANGE
from tfuse.runtime.ledger import Ledger
from tfuse.runtime.triton_corrections import run_corrected

# Interpreting patches `triton.language` for the whole process, so nothing may compile meanwhile.
LOCK = threading.RLock()

_BUILDER = interpreter.interpreter_builder
_Handle = interpreter.TensorHandle


def interpret(function: Any, types: Sequence[str], matrices: Any, programs: int, args: Sequence[Any]) -> None:
    named = zip(function.arg_names, args, strict=False)
    ledger = Ledger(function.__name__, {name: arg for name, arg in named if isinstance(arg, torch.Tensor)})
    with LOCK:
        run_corrected(function, types, matrices, programs, args, partial(_audit, ledger, function.arg_names))


def _assert(condition: Any, message: str) -> None:
    if not condition and message == OUT_OF_RANGE:
        raise IndexRangeError(f"{message}: an index tensor holds a value outside the dimension that it indexes")
    if not condition:
        raise RuntimeError(message)


def _audit(ledger: Ledger, names: Sequence[str], scope: Any, arguments: Sequence[Any]) -> None:
    """Pointers remember which argument they came from, and each access is entered in that one's account."""

    def next_program(*at: int) -> None:
        ledger.next_program()
        type(_BUILDER).set_grid_idx(_BUILDER, *at)

    def inherit(method: str, position: int) -> None:
        original = getattr(_BUILDER, method)

        def call(*args: Any) -> Any:
            result = original(*args)
            result.attr = {"owner": args[position].attr.get("owner")}
            return result

        scope.set_attr(_BUILDER, method, call)

    def check(method: str, verb: str, pointer_at: int, mask_at: int) -> None:
        original = getattr(_BUILDER, method)

        def call(*args: Any, **named: Any) -> Any:
            pointers, mask = args[pointer_at], np.broadcast_to(args[mask_at].data, args[pointer_at].data.shape)
            ledger.enter(verb, pointers.attr["owner"], pointers.data[mask])
            # Triton's native code reads the arrays' memory as if they were dense.
            result = original(
                *(_Handle(np.ascontiguousarray(a.data), a.dtype) if isinstance(a, _Handle) else a for a in args),
                **named,
            )
            if verb == "loads" and args[2] is None and not mask.all():
                size = result.data.itemsize
                result.data.view(f"u{size}")[~mask] = (1 << 8 * size - 1) - 1  # a NaN, or a huge integer
            return result

        scope.set_attr(_BUILDER, method, call)

    def in_matrix(descriptor: Any, offsets: Any) -> Any:
        pointers, mask = materialize(descriptor, offsets)
        pointers.attr["owner"] = descriptor.base.attr["owner"]
        return pointers, mask if isinstance(mask, _Handle) else _Handle(mask, tl.int1)  # Triton 3.6 gives an array.

    materialize = interpreter.TensorDescHandle.materialize_pointers
    scope.set_attr(interpreter.TensorDescHandle, "materialize_pointers", in_matrix)
    for name, argument in zip(names, arguments, strict=False):
        argument.handle.attr["owner"] = ledger.accounts.get(name)
    for method in ("addptr", "splat", "broadcast", "bitcast", "expand_dims"):
        inherit(f"create_{method}", int(method == "splat"))
    check("create_masked_load", "loads", 0, 1)
    check("create_masked_store", "stores", 0, 2)
    check("create_atomic_rmw", "updates", 1, 3)
    scope.set_attr(_BUILDER, "create_barrier", ledger.barrier)
    scope.set_attr(_BUILDER, "create_assert", _assert)
    scope.set_attr(_BUILDER, "set_grid_idx", next_program)
