"""Traces a Python function on fake tensors, without Dynamo."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from tfuse.errors import ArgumentError, Error, ShapeError, TraceError
from tfuse.frontend import lines, torch_private
from tfuse.frontend.backend import compile_module
from tfuse.frontend.options import Options
from tfuse.frontend.signature import TensorKey, blank, fake_tensor, planned_device, tensor_key
from tfuse.frontend.torch_private import SYMBOLIC, Shapes, pytree
from tfuse.graph.extents import Extent, bounds, maximum
from tfuse.runtime.plan import Plan


@dataclass
class Trace:
    """`run` takes the tensor arguments and then the `captured` tensors, and `rebuild` its results."""

    run: Callable[..., Any]
    rebuild: Callable[[Sequence[Any]], Any]
    plans: list[Plan]
    captured: list[torch.Tensor]  # from globals and closures
    captured_keys: list[TensorKey]
    mutated: list[int]


def trace(
    function: Callable[..., Any], fakes: Sequence[torch.Tensor], shapes: Shapes, options: Options, arguments: int
) -> Trace:
    """`function` takes the fake tensors and returns any tree. A first run finds what it captures and returns.

    The first `arguments` tensors are the caller's, and the rest are the state of modules.
    """
    watcher = _Watcher(shapes)
    with shapes.tracing():
        # Copies, so that what the function does to their metadata happens once.
        with shapes.mode:
            probes = [blank(fake.shape, fake.stride(), fake) for fake in fakes]
        with shapes.rehearsing():
            first = watcher.call(function, probes)
        leaves, tree = pytree.tree_flatten(first)
        _check_gradients_are_traced(leaves)
        computed = [n for n, leaf in enumerate(leaves) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
        captured = [real for real, _ in watcher.stand_ins.values()]
        probes += [fake for _, fake in watcher.stand_ins.values()]
        with shapes.mode:
            inputs = [*fakes, *(_static_fake(real) for real in captured)]
        module = _Flat(function, watcher, len(fakes), computed)
        with fx_traceback.preserve_node_meta():
            run, plans = compile_module(module, inputs, options, shapes.names, static=range(arguments, len(inputs)))
    results = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    plans[0]._output_shapes = [tuple(_extent(size, shapes) for size in result.shape) for result in results]
    template = [None if n in computed else leaf for n, leaf in enumerate(leaves)]

    def rebuild(results: Sequence[Any]) -> Any:
        filled = template.copy()
        for position, result in zip(computed, results, strict=True):
            filled[position] = result
        return tree.unflatten(filled)

    mutated = [n for n, probe in enumerate(probes) if torch_private.version(probe)]
    keys = [tensor_key(real, static=True) for real in captured]
    return Trace(
        run, operator.itemgetter(0) if computed and tree.is_leaf() else rebuild, plans, captured, keys, mutated
    )


def _extent(size: Any, shapes: Shapes) -> Extent:
    """Tracing takes sizes to be at least 2, and so drops the clamp of `max(m - 1, 0)`."""
    extent: Extent = torch_private.to_extent(size, shapes.names)
    return extent if bounds(extent)[0] >= 0 else sympy.Max(maximum(extent, 0), 0)


def _check_gradients_are_traced(results: Sequence[Any]) -> None:
    """`autograd.Function.apply` shows its arguments to no mode, so a captured one would lose its gradient."""
    pending = [result.grad_fn for result in results if isinstance(result, torch.Tensor)]
    seen = set()
    while pending:
        step: Any = pending.pop()
        if step is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            if hasattr(step, "variable") and not torch_private.is_traced(step.variable):
                raise TraceError("an autograd.Function takes a captured tensor; pass it as an argument instead")


def _static_fake(real: torch.Tensor) -> torch.Tensor:
    return fake_tensor(tensor_key(real, static=True), real.shape, real.stride)


class _Flat(torch.nn.Module):
    """The function as AOTAutograd wants it: from all its tensors to a flat list."""

    def __init__(self, function: Callable[..., Any], watcher: _Watcher, count: int, computed: list[int]) -> None:
        super().__init__()
        self.parts = function, watcher, count, computed

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        function, watcher, count, computed = self.parts
        known = zip(watcher.stand_ins.items(), tensors[count:], strict=True)
        watcher.stand_ins = {key: (real, traced) for (key, (real, _)), traced in known}
        leaves = pytree.tree_leaves(watcher.call(function, tensors[:count]))
        return [leaves[n] for n in computed]


class _Watcher(TorchFunctionMode):
    """Swaps captured tensors for fake ones, notes each op's source line, and words its errors."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.shapes = shapes
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.frame: Any = None

    def call(self, function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
        self.frame = inspect.currentframe()
        try:
            with self:
                result = function(*tensors)
            return pytree.tree_map(self.swap, result)
        except torch_private.DATA_DEPENDENT as error:
            raise _data_dependent(lines.innermost_line(error)) from error

    def swap(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return planned_device(value) if value.type == "meta" else value
        if not isinstance(value, torch.Tensor) or torch_private.is_traced(value):
            return value
        if id(value) not in self.stand_ins:
            self.stand_ins[id(value)] = value, _static_fake(value)
        return self.stand_ins[id(value)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map(self.swap, (args, kwargs or {}))
        stack = lines.user_frame(inspect.currentframe(), self.frame)
        if stack:
            fx_traceback.set_stack_trace([stack])
        try:
            return func(*args, **kwargs)
        except (Error, *torch_private.DATA_DEPENDENT):
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            about_shapes = re.search(r"size|shape|dim|broadcast|bounds|range|length", str(error), re.IGNORECASE)
            kind = ShapeError if about_shapes else ArgumentError
            tensors = [leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            given = ", ".join(f"{t.dtype} {tuple(map(torch_private.hint_of, t.shape))}" for t in tensors)
            name = getattr(func, "__name__", func)
            raise kind(
                f"{name} cannot take {given}: {str(error).splitlines()[0]}\n  {lines.describe(stack)}"
            ) from error


def _data_dependent(line: str) -> TraceError:
    return TraceError(
        "the function branches on, or converts to Python, a value that only a tensor's data gives. "
        f"Use torch.where, or torch.compile, which can break the graph there.\n  {line}"
    )
