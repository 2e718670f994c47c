"""Sees each op of a function that is being traced."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from tfuse.api import effects
from tfuse.api.arguments import check_plain
from tfuse.api.numbers import Number, Tape
from tfuse.api.signature import planned_device, static_fake
from tfuse.errors import ArgumentError, Error, ShapeError, TraceError
from tfuse.frontend import lines, torch_private
from tfuse.frontend.torch_private import as_compiling, pytree, uncompiled
from tfuse.frontend.torch_shapes import hint_of

_made_in = WeakTensorKeyDictionary()  # for each traced tensor, the run of a function that it belongs to


class Watcher(TorchFunctionMode):
    """Swaps captured tensors for fake ones, notes each op's source line, and words its errors."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.ops: list[str] = []
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.frame: Any = None
        self.run = object()
        self.refusal: Error | None = None

    def call(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        self.frame, self.ops, self.run = inspect.currentframe(), [], object()
        _made_in.update(dict.fromkeys(tensors, self.run))
        try:
            with self, uncompiled(), as_compiling(), effects.guarded_modules(self.stands_for):
                result = function(*tensors)
            result = pytree.tree_map_only(torch.Size, tuple, result)  # Its sizes are results too.
            self.note("return", result)
            return pytree.tree_map(lambda x: self.tape.operand(x) if isinstance(x, Number) else self.swap(x), result)
        except torch_private.DATA_DEPENDENT as error:
            raise _data_dependent(lines.innermost_line(error)) from error
        except TypeError as error:
            # An operator of torch's turns any TypeError into NotImplemented, and Python then raises its own.
            if self.refusal is None or not re.match("unsupported operand|'.*' not supported between", str(error)):
                raise
            raise self.refusal from None
        finally:
            self.frame = self.refusal = None  # They lead to the caller's tensors.

    def note(self, name: str, arguments: Any) -> None:
        leaves = pytree.tree_leaves(arguments)
        parts = (part for x in leaves for part in ((x.start, x.stop, x.step) if isinstance(x, slice) else [x]))
        values = (x.value if isinstance(x, Number) else hint_of(x) for x in parts)
        self.ops.append(f"{name} {[value for value in values if isinstance(value, int | float | str)]}")

    def swap(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return planned_device(value) if value.type == "meta" else value
        if not isinstance(value, torch.Tensor):
            return value
        if torch_private.is_traced(value):
            if _made_in.get(value, self.run) is not self.run:
                raise TraceError(
                    "the function has kept a tensor that it made while it was traced, and that has no data; "
                    "clear that cache, and fill it with a plain call first"
                )
            return value
        if id(value) not in self.stand_ins:
            try:
                check_plain(value, lambda: "a tensor that the function captures")
            except ArgumentError as refusal:
                self.refusal = refusal
                raise
            self.stand_ins[id(value)] = value, static_fake(value)
        return self.stand_ins[id(value)][1]

    def stands_for(self, value: Any, original: Any) -> bool:
        return value is self.stand_ins.get(id(original), (None, original))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_private.is_faking(inspect.currentframe().f_back):  # type: ignore[union-attr]
            return func(*args, **(kwargs or {}))
        written, name = (args, kwargs or {}), getattr(func, "__name__", "")
        args, kwargs = pytree.tree_map(self.swap, self.tape.resolved(func, *written) if self.tape.given else written)
        if name == "to" or "device" in kwargs:
            args, kwargs = pytree.tree_map_only(str, _planned_name, (args, kwargs))
        stack = lines.user_frame(inspect.currentframe(), self.frame)
        effects.check_op(func, kwargs, stack)
        if stack:
            fx_traceback.set_stack_trace([stack])
        try:
            result = func(*args, **kwargs)
        except (Error, *torch_private.DATA_DEPENDENT):
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            about_shapes = re.search(r"size|shape|dim|broadcast|bounds|range|length", str(error), re.IGNORECASE)
            kind = ShapeError if about_shapes else ArgumentError
            tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            given = ", ".join(f"{t.dtype} {tuple(map(hint_of, t.shape))}" for t in tensors)
            said = self.tape.shapes.with_values(str(error).splitlines()[0])
            self.refusal = kind(f"{name} cannot take {given}: {said}\n  {lines.describe(stack)}")
            raise self.refusal from error
        if isinstance(result, torch.Tensor | list | tuple | None):
            self.note(name, written)
            _made_in.update((leaf, self.run) for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def _planned_name(text: str) -> str:
    return str(planned_device(torch.device(text))) if text == "meta" else text


def _data_dependent(line: str) -> TraceError:
    return TraceError(
        "the function branches on, or converts to Python, a value that only a tensor's data gives. "
        f"Use torch.where, or torch.compile, which can break the graph there.\n  {line}"
    )
