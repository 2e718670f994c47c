"""`tfuse.check`: one call against eager and float64, and on a mismatch the first segment that diverges."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tfuse.api.arguments import Invocation, options_among
from tfuse.api.divergence import first_divergence
from tfuse.api.fuse import parts
from tfuse.api.reference import Draws, Widening, copied, gradient_for, mismatch, same_random_state
from tfuse.api.traces import Traces
from tfuse.errors import ArgumentError, MismatchError
from tfuse.frontend.backend import Compiled
from tfuse.frontend.torch_private import pytree


def check(fn: Callable[..., Any], /, *args: Any, **options: Any) -> None:
    """Raise `MismatchError` unless the results, the updated tensors and the gradients of `fn(*args)` match eager.

    It runs on copies, and leaves the random state as it is. A plain function is fused for these very shapes.
    """
    parsed = options_among(options)
    if not callable(fn):
        raise ArgumentError(f"tfuse.check takes a function or a module, not {type(fn).__name__}")
    fn, traces = parts(fn)
    traces = traces or Traces(None, parsed, static=True)
    traces = traces.having(options | {"cudagraphs": False})  # A replay owns its results.
    return _check(traces, Invocation(fn, args, {}))


def _check(traces: Traces, call: Invocation) -> None:
    found = traces.trace_for(call)
    if not found.has_data:
        raise ArgumentError("meta tensors have no data to compute with; .plan() and tfuse.explain take them")
    if found.eager is None:
        return None
    paths = pytree.tree_flatten_with_path(found.interface.result)[0]
    results = {code: f"result{pytree.keystr(path)}" for path, code in paths if isinstance(code, str)}
    inputs = found.captured.inputs(**call.scope)
    comparison = _Comparison(found.eager, inputs, found.compiled.written, found.interface.labels, results)
    if comparison.draws and not traces.options.eager_random:  # tfuse's own numbers are not eager's.
        return _check(traces.having({"eager_random": True}), call)
    return comparison.hold(found.compiled)


class _Comparison:
    """What a graph gives in eager and in float64."""

    def __init__(
        self,
        eager: Callable[..., Any],
        inputs: Sequence[Any],
        written: Sequence[int] | None,
        labels: Sequence[str],
        results: Mapping[str, str],
    ) -> None:
        self._inputs, self._results = inputs, results
        self._labels = [f"{label} (input {n})" if labels.count(label) > 1 else label for n, label in enumerate(labels)]
        self._written = {self._labels[n] for n in (range(len(inputs)) if written is None else written)}
        self._eager = self._observe(eager, draws := Draws())
        self.draws = bool(draws.drawn)
        try:
            self._exact = self._observe(eager, Widening(draws))
        except (RuntimeError, TypeError) as error:
            raise ArgumentError(f"the function does not run in float64, so it has no reference: {error}") from error

    def hold(self, compiled: Compiled) -> None:
        actual, eager = self._observe(compiled.run), self._eager
        faults = [
            f"  {name} {fault}"
            for name in eager | actual
            if (fault := mismatch(actual.get(name, "missing"), eager.get(name, "missing"), self._exact.get(name)))
        ]
        if faults:
            raise MismatchError(
                "\n".join(["tfuse does not match eager:", *faults, first_divergence(compiled, self._inputs)])
            )

    def _observe(self, run: Callable[..., Any], mode: Any = None) -> dict[str, Any]:
        tensors = {
            n: copied(x, isinstance(mode, Widening)) for n, x in enumerate(self._inputs) if isinstance(x, Tensor)
        }
        with same_random_state(), mode or nullcontext():
            outputs = run(*(tensors[n][1] if n in tensors else x for n, x in enumerate(self._inputs)))
            seen = {self._results.get(f"outputs[{n}]", f"output {n}"): value for n, value in enumerate(outputs)}
            named = [(self._labels[n], *pair) for n, pair in tensors.items()]
            seen |= {f"{label} after the call": copy for label, _, copy in named if label in self._written}
            roots = [value for value in seen.values() if isinstance(value, Tensor) and value.requires_grad]
            learning = [(label, leaf, copy) for label, leaf, copy in named if leaf.requires_grad]
            if roots and learning:
                leaves, seeds = [leaf for _, leaf, _ in learning], list(map(gradient_for, roots))
                gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
                for (label, _, copy), flat in zip(learning, gradients, strict=True):
                    layout = copy.shape, copy.stride(), copy.storage_offset()
                    seen[f"the gradient of {label}"] = flat.contiguous().as_strided(*layout)
        return seen
