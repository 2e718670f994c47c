"""`tfuse.explain`: the plans that a call would run, without running them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tfuse.errors import ArgumentError
from tfuse.frontend import torch_private
from tfuse.frontend.arguments import Call
from tfuse.frontend.attention import simplify_masks
from tfuse.frontend.fuse import Fused
from tfuse.frontend.options import Options
from tfuse.runtime.plan import Plan


@dataclass(frozen=True)
class Explanation:
    _graphs: tuple[tuple[Plan, ...], ...]

    @property
    def plans(self) -> list[Plan]:
        """For each graph its forward, and then its backward if it has one."""
        return [plan for graph in self._graphs for plan in graph]

    def __str__(self) -> str:
        titled = (
            f"graph {number}, {role} {plan}"
            for number, graph in enumerate(self._graphs)
            for role, plan in zip(("forward", "backward"), graph, strict=False)
        )
        return "\n\n".join(titled) or "nothing was traced: the function does no work on tensors"

    __repr__ = __str__


def explain(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Plan `fn(*args)` as `torch.compile` would for these very shapes, or a fused function as it would itself.

    Meta tensors will do. No generated kernel runs, and neither the arguments nor the random state change.
    """
    parsed = Options.parse(options)
    if isinstance(fn, Fused):
        inputs = fn._declared.inputs if fn._declared else None
        fused = Fused(fn._fn, inputs, replace(fn._options, **options)) if options else fn
        return Explanation((tuple(fused._planned(args, {}).plans),))
    if not callable(fn):
        raise ArgumentError(f"tfuse.explain takes a function or a module, not {type(fn).__name__}")
    graphs: list[tuple[Plan, ...]] = []
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        remember_frame()
        simplify_masks(module, parsed)

        def run(*inputs: Any) -> Any:
            # The code after a graph break may need values, so each graph runs in eager, on copies of what it updates.
            interpret = torch.fx.Interpreter(module).run
            call = Call(interpret, inputs, {})
            found = Fused(interpret, None, parsed, static=True)._trace_for(call)[0]
            if first_run:
                graphs.append(tuple(found.plans))
                first_run.clear()
            for tensor in (call.tensors[n] for n in found.mutated if n < len(call.tensors)):
                copies.setdefault(id(tensor), (tensor, tensor.clone()))
            return module(*(copies[id(x)][1] if id(x) in copies else x for x in inputs))

        first_run = [True]
        return run

    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch_private.dynamo_sandbox() as remember_frame, torch.random.fork_rng(devices):
        torch.compile(getattr(fn, "_orig_mod", fn), backend=backend, dynamic=False)(*args)
    return Explanation(tuple(graphs))
