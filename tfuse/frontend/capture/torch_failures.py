"""Adapts the errors of Dynamo's capture: tells their kinds apart, and words them for the user."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import exc, utils
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tfuse.errors import ArgumentError, Error, ShapeError, TraceError
from tfuse.frontend import lines
from tfuse.frontend.torch_private import tensors_in
from tfuse.frontend.torch_shapes import hint_of


class NotWhole(TraceError):
    """The function does something that one graph cannot hold, but that can run between two."""


class ForEager(TraceError):
    """This one call is for the plain function."""


def worded(error: Exception) -> Exception:
    """What to raise in its place."""
    if own := next((cause for cause in _causes(error) if isinstance(cause, Error)), None):
        return own
    if not isinstance(error, exc.TorchDynamoException) and not _failed_op(error):
        return error
    line = lines.describe("".join(traceback.format_list(getattr(error, "real_stack", None) or [])))
    first = str(error).strip().partition("\n")[0]
    if first.startswith("Data-dependent branching") or any(
        isinstance(own, GuardOnDataDependentSymNode) for own in _causes(error)
    ):
        return TraceError(
            "the function branches on, or converts to Python, a value that only a tensor's data gives. "
            f"Use torch.where, or torch.compile, which can break the graph there.\n  {line}"
        )
    if first.startswith(("Observed exception", "Data-dependent assertion")):  # Dynamo would lose its type or message.
        return ForEager(f"the function raises\n  {line}")
    if failed := _failed_op(error):
        name, operands, said = failed
        kind = ShapeError if re.search(r"size|shape|dim|broadcast|bounds|range|length", said, re.I) else ArgumentError
        given = ", ".join(f"{x.dtype} {tuple(map(hint_of, x.shape))}" for x in operands)
        return kind(f"{name} cannot take {given}: {said}\n  {line}".rstrip())
    explanation = re.search(r"Explanation: (.*)", str(error))
    return NotWhole(f"one graph cannot hold the function: {explanation[1] if explanation else first}\n  {line}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _failed_op(error: Exception) -> tuple[str, list[torch.Tensor], str] | None:
    """The op that raised on fake tensors: its name, its operands and its message."""
    if not isinstance(error, exc.TorchRuntimeError | IndexError):
        return None
    for cause in reversed(list(_causes(error))):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_code is utils.run_node.__code__:
                target: Any = frame.f_locals["node"].target
                operands = tensors_in(frame.f_locals["args"])
                return getattr(target, "__name__", target), operands, str(cause).partition("\n")[0]
    return None
