"""Traces a Python function on fake tensors, without Dynamo."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import traceback as fx_traceback

from tfuse.api import effects
from tfuse.api.arguments import Call, Snapshot
from tfuse.api.numbers import Tape
from tfuse.api.signature import TensorKey, blank, fake_tensor, static_fake, tensor_key
from tfuse.api.watcher import Watcher
from tfuse.errors import TraceError
from tfuse.frontend import torch_private, torch_wiring
from tfuse.frontend.backend import compile_module
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import pytree
from tfuse.frontend.torch_shapes import SYMBOLIC, Shapes, to_extent
from tfuse.frontend.torch_wiring import Wiring
from tfuse.graph.extents import Extent, Shape, bounds, maximum, symbols_in
from tfuse.runtime.plan import Plan
from tfuse.triton_gen.host import bind_symbols
from tfuse.triton_gen.torch_sympy import python

_RESULTS = (torch.Tensor, *SYMBOLIC, int, float, complex, str, bytes, Enum, torch.dtype, torch.device, type(None))


class Layout(NamedTuple):
    """Of a tensor that a trace takes."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool
    shape: Shape
    strides: Shape


@dataclass(eq=False)
class Trace:
    """`run` takes a call's tensors, the `captured` tensors and the operands, and `rebuild` its results."""

    run: Callable[..., Any]
    rebuild: Callable[[Sequence[Any]], Any]
    plans: list[Plan]
    wiring: Wiring
    layouts: list[Layout]  # of the call's tensors
    guards: list[sympy.Basic]
    tape: Tape
    captured: list[torch.Tensor]  # from globals and closures
    captured_keys: list[TensorKey]
    called: Snapshot  # the modules from there
    mutated: list[int]
    relations: Sequence[Any] = field(default_factory=list)  # between declared sizes

    def suits(self, call: Call) -> bool:
        """Whether what it captures is as it was, and each tensor that it updates is a leaf only if it was one."""
        if any(call.tensors[n].is_leaf != self.layouts[n].is_leaf for n in self.mutated if n < len(self.layouts)):
            return False
        return self.captured_keys == [tensor_key(t, static=True) for t in self.captured] and self.called.is_current()

    def reads(self, names: Sequence[str], symbols: set[sympy.Symbol]) -> list[str]:
        """Statements that read these symbols off the tensors, given the names of those."""
        named = list(zip(names, self.layouts, strict=True))
        known = [(n, f"{name}.size({dim})") for name, own in named for dim, n in enumerate(own.shape)]
        known += [(n, f"{name}.stride({dim})") for name, own in named for dim, n in enumerate(own.strides)]
        return bind_symbols(known, {symbol for symbol in symbols if not symbol.name.startswith("number_")})

    @property
    def symbols(self) -> set[sympy.Symbol]:
        return symbols_in([(layout.shape, layout.strides) for layout in self.layouts])

    def sizes(self, tensors: Sequence[torch.Tensor], operands: Sequence[Any]) -> dict[str, int]:
        """The value of each integer symbol in a call."""
        found = {name: value for name, value in zip(self.tape.operands, operands, strict=True) if type(value) is int}
        names = [f"tensors[{n}]" for n in range(len(self.layouts))]
        exec("\n".join(self.reads(names, self.symbols)), {"tensors": tensors}, found)
        return found

    @cached_property
    def admit(self) -> Callable[[Sequence[torch.Tensor], Sequence[float]], tuple[Any, ...] | None]:
        """From a call's tensors and numbers to its operands, or to None if it breaks what the trace assumed."""
        requiring = "if not ({}): return None".format
        body = [
            *(f"{number.name} = numbers[{n}]" for n, number in enumerate(self.tape.given)),
            *self.reads([f"tensors[{n}]" for n in range(len(self.layouts))], symbols_in(self.guards) | self.tape.sizes),
            *self.tape.source(requiring),
            *(requiring(python(guard)) for guard in self.guards),
            f"return ({''.join(f'{name}, ' for name in self.tape.operands)})",
        ]
        namespace: dict[str, Any] = {}
        exec(_ADMIT.format("\n        ".join(body)), namespace)
        return namespace["admit"]  # type: ignore[no-any-return]


# Where the arithmetic fails, a new trace meets the error at the user's own line.
_ADMIT = """\
import math, torch
def admit(tensors, numbers):
    try:
        {}
    except (ArithmeticError, TypeError):
        return None
"""


def rehearsal(function: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> list[str]:
    """The ops that the function runs on tensors like these, each with its constants."""
    tape = Tape([])
    watcher = Watcher(tape)
    with tape.shapes.tracing(), tape.shapes.rehearsing():
        with torch_private.real_tensors():
            keys = [tensor_key(tensor, static=True) for tensor in tensors]
        watcher.call(function, [fake_tensor(key, key.sizes, int) for key in keys])
    return watcher.ops


def trace(call: Call, fakes: Sequence[torch.Tensor], tape: Tape, options: Options, ops: list[str] | None) -> Trace:
    """The call on fake tensors and the tape's numbers. A first run finds what it captures and returns.

    If `ops` is given and that run has others, the function has told the stand-ins from numbers, as `type` can.
    """
    shapes, watcher, touched = tape.shapes, Watcher(tape), dict[torch.nn.Module, None]()
    extents = ([tuple(map(shapes.expression, own)) for own in (x.shape, x.stride())] for x in fakes)
    layouts = [
        Layout(x.dtype, x.device, x.requires_grad, x.is_leaf, *own) for x, own in zip(fakes, extents, strict=True)
    ]

    def function(*tensors: torch.Tensor) -> Any:
        return call.on(tensors, tape.arguments())

    with shapes.tracing():
        # Copies, so that what the function does to their metadata happens once.
        with shapes.mode:
            probes = [blank(fake.shape, fake.stride(), fake) for fake in fakes]
        with shapes.rehearsing(), effects.noting_modules(touched):
            first = watcher.call(function, probes)
        tape.pin_guarded(shapes.guards)
        if ops is not None and ops != watcher.ops:
            tape.pin_all()
        if tape.stale:
            raise _Stale
        leaves, tree = pytree.tree_flatten(first)
        _check_results(leaves, call, [*fakes, *(real for real, _ in watcher.stand_ins.values())])
        computed = [n for n, leaf in enumerate(leaves) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
        captured = [real for real, _ in watcher.stand_ins.values()]
        probes += [fake for _, fake in watcher.stand_ins.values()]
        with shapes.mode:
            tensors = [*fakes, *(static_fake(real) for real in captured)]
        module, static = _Flat(function, watcher, len(fakes), computed), range(call.argument_count, len(tensors))
        with fx_traceback.preserve_node_meta():
            run, plans = compile_module(module, [*tensors, *tape.close()], options, shapes.names, static=static)
        wiring, updated = torch_wiring.wiring(), torch_wiring.updated_inputs()
        del module.parts  # AOTAutograd keeps the module, and these lead to the caller's tensors.
    tape.pin_guarded(shapes.guards)
    results = (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))
    plans[0]._output_shapes = [tuple(_extent(size, shapes) for size in result.shape) for result in results]
    template = [None if n in computed else leaf for n, leaf in enumerate(leaves)]

    def rebuild(results: Sequence[Any]) -> Any:
        filled = template.copy()
        for position, result in zip(computed, results, strict=True):
            filled[position] = result
        return tree.unflatten(filled)

    is_flat = tree == pytree.tree_structure(tuple(computed))
    own = set(call.snapshot.modules if len(fakes) == len(call.tensors) else ())
    return Trace(
        run,
        operator.itemgetter(0) if computed and tree.is_leaf() else tuple if is_flat else rebuild,
        plans,
        wiring,
        layouts,
        [guard for guard in dict.fromkeys(shapes.guards) if guard.free_symbols],
        tape,
        captured,
        [tensor_key(real, static=True) for real in captured],
        Snapshot(module for module in touched if module not in own),
        [n for n, probe in enumerate(probes) if n in updated or torch_private.version(probe)],
    )


class _Stale(Exception):
    """Cuts short an attempt that has to be made again."""


def _extent(size: Any, shapes: Shapes) -> Extent:
    """Tracing takes sizes to be at least 2, and so drops the clamp of `max(m - 1, 0)`."""
    extent: Extent = to_extent(size, shapes.names)
    return extent if bounds(extent)[0] >= 0 else sympy.Max(maximum(extent, 0), 0)


def _check_results(results: Sequence[Any], call: Call, inputs: Sequence[torch.Tensor]) -> None:
    for result in results:
        if not isinstance(result, _RESULTS) and not any(result is given for given in call.leaves):
            raise TraceError(
                f"the function returns a {type(result).__name__}, which tracing cannot look into; return tensors "
                "and constants in lists, tuples and dicts, or use torch.export.register_dataclass"
            )
    # `autograd.Function.apply` shows its arguments to no mode, so a captured one would lose its gradient.
    pending = [result.grad_fn for result in results if isinstance(result, torch.Tensor)]
    seen = set()
    while pending:
        step: Any = pending.pop()
        if step is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            if hasattr(step, "variable") and not torch_private.is_traced(step.variable):
                raise TraceError("an autograd.Function takes a captured tensor; pass it as an argument instead")
    learns = any(isinstance(result, torch.Tensor) and result.requires_grad for result in results)
    if learns and not any(tensor.requires_grad for tensor in inputs):
        raise TraceError("a result requires grad, but no argument does; call requires_grad_() outside the function")


class _Flat(torch.nn.Module):
    """The function as AOTAutograd wants it: from all its tensors to a flat list."""

    def __init__(self, function: Callable[..., Any], watcher: Watcher, count: int, computed: list[int]) -> None:
        super().__init__()
        self.parts = function, watcher, count, computed

    def forward(self, *inputs: Any) -> list[Any]:
        function, watcher, count, computed = self.parts
        tensors, operands = inputs[: count + len(watcher.stand_ins)], inputs[count + len(watcher.stand_ins) :]
        watcher.tape.symbols = dict(zip(watcher.tape.symbols, operands, strict=True))
        known = zip(watcher.stand_ins.items(), tensors[count:], strict=True)
        watcher.stand_ins = {key: (real, traced) for (key, (real, _)), traced in known}
        leaves = pytree.tree_leaves(watcher.call(function, tensors[:count]))
        return [leaves[n] for n in computed]
