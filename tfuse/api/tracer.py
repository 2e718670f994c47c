"""Makes one trace of a fused function: Dynamo captures the call, with the sizes and numbers chosen here as symbols."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from tfuse.api.arguments import Invocation
from tfuse.api.declared import Declaration, Terms
from tfuse.api.interface import Interface, Names, Reading
from tfuse.errors import InternalError, ScheduleError
from tfuse.frontend.backend import Compiled, compile_graph, nothing_to_compile, with_rare_collections
from tfuse.frontend.capture.torch_capture import Captured, Opaque, Scene, capture, new_history
from tfuse.frontend.capture.torch_failures import NotWhole, worded
from tfuse.frontend.lines import line_of
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import forward_of, nodes_in, pytree
from tfuse.frontend.torch_shapes import SYMBOLIC, as_traced, hint_of, symbols_of, to_extent
from tfuse.graph.extents import Extent, Shape, bounds, maximum, substitute
from tfuse.runtime import progress

# A size or an exponent is a constant of this many traces, as the head counts of queries and keys should be.
MAX_PINNED_VALUES = 2
# Tracing unrolls a recurrent layer. Beyond this many steps that plans too long, and cuDNN is the faster anyway.
MAX_UNROLLED_STEPS = 32
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_POWERS = (operator.pow, operator.ipow, torch.pow, "pow", "pow_")


class Around:
    """What a trace's plans tell of the function. It is known only once the capture has ended."""

    result_shapes: list[Shape] | None = None
    has_hooks = False  # on gradients
    export: Any  # an `Exporter`


@dataclass(eq=False)
class Trace:
    captured: Captured
    compiled: Compiled
    around: Around
    interface: Interface
    eager: Callable[..., Any] | None  # runs the graph, if there is one, as it was captured
    has_effects: bool  # in Python
    has_data: bool  # whether no input is a meta tensor


class _Pin(Exception):
    """Cuts short an attempt in which the numbers at these places should have been constants."""


class Tracer:
    """Makes the traces of one function, and learns from each which values change."""

    def __init__(self, declared: Declaration | None, options: Options, static: bool) -> None:
        self._declared, self._options, self._static = declared, options, static
        self._history = new_history()
        self._pinned: dict[str, set[float]] = defaultdict(set)  # the values that each place had as a constant

    @progress.stage("tracing")
    @with_rare_collections()
    def trace(self, call: Invocation) -> Trace:
        """Where PyTorch cannot trace a symbol, it gets the constant. Only an error with none left is the user's."""
        terms = self._declared.terms(call) if self._declared else None
        numbers = {place for place, value in call.numbers.items() if repr(value) != "-0.0"}  # Sympy has none.
        tensors = {place for place, leaf in call.leaves.items() if isinstance(leaf, Tensor)}
        fixed = set(call.numbers) - numbers
        for varying in dict.fromkeys([] if self._static else [frozenset(tensors | numbers), frozenset(tensors)]):
            while True:
                try:
                    return self._attempt(call, terms, self._history, varying, fixed)
                except _Pin as pin:
                    if fixed.issuperset(pin.args):  # Dynamo has no constant for a number that it reads from a tensor.
                        break
                    fixed |= set(pin.args)
                except (InternalError, ScheduleError, NotWhole):
                    raise
                except Exception:
                    fixed |= numbers
                    break
        try:
            return self._attempt(call, terms, new_history(), frozenset(), fixed)
        except Exception as error:
            failure = worded(error)
            raise failure from (error if failure is not error else error.__cause__)

    def _attempt(
        self, call: Invocation, terms: Terms | None, history: Any, varying: frozenset[str], fixed: set[str]
    ) -> Trace:
        declared: Names = {}
        scene = Scene(terms and (lambda fakes: declared.update(terms.imposed_on(fakes))))
        made: list[Any] = []
        around = Around()

        def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            _refuse_long_recurrences(module)
            self._pin_or_free(module, scene)
            reading, eager = Reading(call, scene, declared), forward_of(module)
            reading.label_inputs(module)
            has_data = not any(isinstance(x, Tensor) and x.is_meta for x in examples)
            around.has_hooks = any(str(node.target) == "register_hook" for node in nodes_in(module))
            compiled = compile_graph(module, examples, self._options, reading.names, will_run=False, function=around)
            made[:] = reading, module, compiled, eager, has_data
            return compiled.run

        captured = capture(call.scope, scene, backend, history, varying, fixed)
        if not made:
            made += Reading(call, scene, declared), None, nothing_to_compile(self._options, around), None, True
        reading, module, compiled, eager, has_data = made
        if not isinstance(scene.result, Opaque):
            results = (leaf for leaf in pytree.tree_leaves(scene.result) if isinstance(leaf, Tensor))
            around.result_shapes = [tuple(_extent(n, reading.names, terms) for n in result.shape) for result in results]
        return Trace(captured, compiled, around, reading.interface(module), eager, scene.has_effects, has_data)

    def _pin_or_free(self, module: fx.GraphModule, scene: Scene) -> None:
        """A constant makes a better kernel of a size or an exponent, until it has had too many values."""
        powers = [node for node in module.graph.nodes if node.target in _POWERS and _has_a_symbolic_exponent(node)]
        used = symbols_of([*_extents(module), *(_example(node.args[1]) for node in powers)])
        numbers = {place: value for place, value in scene.values.items() if isinstance(value, SYMBOLIC)}
        pins = {place: hint_of(value) for place, value in numbers.items() if as_traced(value) in used}
        pins = {place: value for place, value in pins.items() if self._is_worth_pinning(place, value)}
        for place, value in pins.items():
            self._pinned[place].add(value)
        if pins:
            raise _Pin(*pins)
        for node in powers:
            _with_a_tensor_as_exponent(node)
        module.recompile()

    def _is_worth_pinning(self, place: str, value: float) -> bool:
        """What declared sizes must satisfy was solved for this very value."""
        is_small = type(value) is int and value < 2
        return bool(self._declared) or is_small or len(self._pinned[place] - {value}) < MAX_PINNED_VALUES


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _refuse_long_recurrences(module: fx.GraphModule) -> None:
    for node in (node for node in module.graph.nodes if node.target in _RECURRENT):
        x, state = _example(node.args[0]), _example(pytree.tree_leaves(node.args[1])[0])
        is_packed, is_batch_first = x.dim() < 3, node.args[-1] is True
        if is_packed or hint_of(x.shape[is_batch_first]) * hint_of(state.shape[0]) > MAX_UNROLLED_STEPS:
            raise NotWhole(f"it has over {MAX_UNROLLED_STEPS} steps of a recurrent layer\n  {line_of(node)}")


def _extents(module: fx.GraphModule) -> Iterator[Any]:
    for value in pytree.tree_leaves(list(map(_example, module.graph.nodes))):
        if isinstance(value, Tensor) and value.layout == torch.strided:
            yield from (*value.shape, value.storage_offset())


def _has_a_symbolic_exponent(node: fx.Node) -> bool:
    base, exponent = map(_example, (*node.args, None)[:2]) if node.args else (None, None)
    return isinstance(base, Tensor) and base.is_floating_point() and base.dim() > 0 and isinstance(exponent, SYMBOLIC)


def _with_a_tensor_as_exponent(node: fx.Node) -> None:
    """Autograd would look at a number's value."""
    base = _example(node.args[0])
    like = {"dtype": torch.promote_types(base.dtype, torch.float32), "device": base.device}
    with node.graph.inserting_before(node):
        node.update_arg(1, node.graph.call_function(torch.full, ((), node.args[1]), like))


def _extent(size: Any, names: Names, terms: Terms | None) -> Extent:
    """Tracing takes sizes to be at least 2, and so drops the clamp of `max(m - 1, 0)`."""
    extent: Extent = substitute(to_extent(size, names), terms.solved if terms else {})
    return extent if bounds(extent)[0] >= 0 else sympy.Max(maximum(extent, 0), 0)
