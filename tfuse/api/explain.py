"""`tfuse.explain`: the plans that a call would run, without running them."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from tfuse.api import picture
from tfuse.api.arguments import Call
from tfuse.api.fuse import Fused, as_fused
from tfuse.api.reference import same_random_state
from tfuse.errors import ArgumentError, ExportError
from tfuse.frontend import torch_private
from tfuse.frontend.attention import simplify_masks
from tfuse.frontend.options import Options
from tfuse.runtime.plan import Plan
from tfuse.runtime.segment import Segment, microseconds

# Graphviz takes seconds for more, which a notebook should not spend unasked.
MAX_SEGMENTS_SHOWN = 100


@dataclass(frozen=True)
class Explanation:
    """Print it, or let a notebook show it."""

    _graphs: tuple[tuple[Plan, ...], ...]
    _inputs: Sequence[str] = ()  # what the user calls the tensors of a fused function
    _measured: Mapping[Segment, float | None] = field(default_factory=dict)

    @property
    def plans(self) -> list[Plan]:
        """For each graph its forward, and then its backward if it has one."""
        return [plan for graph in self._graphs for plan in graph]

    def measured(self) -> Explanation:
        """The same, with the time that each segment's kernels take on the GPU, on buffers of their own."""
        if not any(plan.device.type == "cuda" for plan in self.plans):
            raise ArgumentError("only a GPU can time kernels, and these plans are for the CPU")
        return replace(self, _measured={own: own._measure() for plan in self.plans for own in plan.segments})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture, in the format of the path's suffix."""
        kind = Path(path).suffix.lower().removeprefix(".")
        if kind not in ("svg", "png", "pdf"):
            raise ArgumentError(f"cannot save a picture as {os.fspath(path)!r}; end the name in .svg, .png or .pdf")
        Path(path).write_bytes(self._picture(kind))

    def _titled(self) -> Iterator[tuple[str, Plan]]:
        for number, graph in enumerate(self._graphs):
            for role, plan in zip(("forward", "backward"), graph, strict=False):
                total = microseconds(sum(segment.predicted_seconds for segment in plan.segments))
                launches = f"{plan.launches} launch{'es' * (plan.launches != 1)}"
                yield f"graph {number}, {role} plan for {plan.device}: {launches}, {total} predicted", plan

    def _picture(self, kind: str) -> bytes:
        panels: list[picture.Panel] = []
        for title, plan in self._titled():
            figures = [own._figures(self._measured.get(own)) for own in plan.segments]
            panels.append(picture.Panel(title, plan, figures, () if panels else self._inputs))
        return picture.render(panels, kind)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """A notebook shows one form, so the HTML has both the picture and the text."""
        text = str(self)
        try:
            is_small = sum(len(plan.segments) for plan in self.plans) <= MAX_SEGMENTS_SHOWN
            svg = self._picture("svg").decode() if is_small else ""
        except ExportError as error:
            return {"text/plain": f"{text}\n\n({error})"}
        page = f"{svg[svg.find('<svg') :]}<pre>{html.escape(text)}</pre>"
        return {"text/plain": text} | ({"text/html": page, "image/svg+xml": svg} if svg else {})

    def __str__(self) -> str:
        def described(title: str, plan: Plan) -> str:
            texts = (own._described(self._measured.get(own)).replace("\n", "\n  ") for own in plan.segments)
            heading = f"{title}, fallbacks: {', '.join(plan.fallbacks) or 'none'}"
            return "\n".join([heading, *(f"{n:>3} {text}" for n, text in enumerate(texts))])

        plans = "\n\n".join(described(title, plan) for title, plan in self._titled())
        return plans or "nothing was traced: the function does no work on tensors"

    __repr__ = __str__


def explain(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Plan `fn(*args)` as `torch.compile` would for these very shapes, or a fused function as it would itself.

    Meta tensors will do. No generated kernel runs, and neither the arguments nor the random state change.
    """
    parsed = Options.parse(options)
    if fused := as_fused(fn):
        return Explanation((tuple(_plans_for(fused._with(options), args)),), Call(fused._fn, args, {}).labels)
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
                for plan in found.plans:
                    plan._export = None  # Its arguments are Dynamo's, and not the user's.
                graphs.append(tuple(found.plans))
                first_run.clear()
            for tensor in (call.tensors[n] for n in found.mutated if n < len(call.tensors)):
                copies.setdefault(id(tensor), (tensor, tensor.clone()))
            return module(*(copies[id(x)][1] if id(x) in copies else x for x in inputs))

        first_run = [True]
        return run

    def root(*given: Any) -> Any:
        """Dynamo's own wrapper for torch's layers is shared, and is skipped for good once one cannot be traced."""
        return fn(*given)

    fn = getattr(fn, "_orig_mod", fn)
    whole = Call(fn, args, {})
    with torch_private.dynamo_sandbox(root) as remember_frame, same_random_state(), whole.holding(whole.tensors):
        torch.compile(root if isinstance(fn, torch.nn.Module) else fn, backend=backend, dynamic=False)(*args)
    return Explanation(tuple(graphs))


def _plans_for(fused: Fused, args: tuple[Any, ...]) -> list[Plan]:
    """A plan shows the sizes that it was traced with, so other sizes need a trace of their own."""
    found = fused._planned(args, {})
    if args:
        call, hints = Call(fused._fn, args, {}), found.plans[0]._graph.hints
        sizes = found.sizes(call.tensors, fused._trace_for(call)[1])
        if any(sizes.get(symbol.name, size) != size for symbol, size in hints.items() if symbol in found.symbols):
            found = Fused(fused._fn, fused._inputs, fused._options)._planned(args, {})
    return found.plans
