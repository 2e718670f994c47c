"""`tfuse.explain`: the plans that a call would run, without running them."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfuse.api import picture
from tfuse.api.arguments import options_among
from tfuse.api.fuse import parts
from tfuse.api.pieces import pieces_of
from tfuse.api.summary import Pass, Summary
from tfuse.api.tracer import Trace
from tfuse.api.traces import Traces
from tfuse.errors import ArgumentError, ExportError
from tfuse.frontend.capture.torch_breaks import Break
from tfuse.frontend.capture.torch_failures import NotWhole
from tfuse.frontend.options import Options
from tfuse.planning.footprint import footprint
from tfuse.planning.plan import Plan
from tfuse.planning.segment import Segment
from tfuse.segment.pricing import microseconds

# Graphviz takes seconds for more, which a notebook should not spend unasked.
MAX_SEGMENTS_SHOWN = 100


@dataclass(frozen=True)
class Explanation:
    """Print it, or let a notebook show it."""

    _graphs: tuple[tuple[Plan, ...], ...]
    _runs: Sequence[int]  # of each graph, in one call
    _options: Options
    _breaks: Sequence[Break] = ()
    _inputs: Sequence[str] = ()  # what the user calls the inputs of a fused function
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
        passes = [
            Pass(role, plan, runs)
            for graph, runs in zip(self._graphs, self._runs, strict=True)
            for role, plan in zip(("forward", "backward"), graph, strict=False)
            if plan.segments
        ]
        return str(Summary(passes, self._breaks, self._options, self._measured))

    __repr__ = __str__

    def listing(self) -> str:
        """Every segment with its ops, bytes, time, share of the roofline, source lines, reason and schedules."""

        def described(title: str, plan: Plan) -> str:
            texts = (own._described(self._measured.get(own)).replace("\n", "\n  ") for own in plan.segments)
            heading = f"{title}, fallbacks: {', '.join(plan.fallbacks) or 'none'}"
            return "\n".join([heading, *(f"{n:>3} {text}" for n, text in enumerate(texts)), *footprint(plan._program)])

        plans = [described(title, plan) for title, plan in self._titled()]
        breaks = [f"graph break: {own.reason}\n    {own.line}" for own in dict.fromkeys(self._breaks)]
        return "\n\n".join([*plans, *breaks]) or "nothing was traced: the function does no work on tensors"


def explain(fn: Callable[..., Any], /, *args: Any, **options: Any) -> Explanation:
    """Plan `fn(*args)` as `torch.compile` would for these very shapes, or a fused function as it would itself.

    Meta tensors will do. No generated kernel runs, and neither the arguments nor the random state change.
    """
    parsed = options_among(options)
    if not callable(fn):
        raise ArgumentError(f"tfuse.explain takes a function or a module, not {type(fn).__name__}")
    fn, traces = parts(fn)
    if traces is not None:
        traces = traces.having(options)
        with suppress(NotWhole):
            found = _trace_at_these_sizes(traces, fn, args)
            breaks = [Break(f"tfuse leaves the graph to PyTorch, because {found.compiled.refusal}", "")]
            breaks *= bool(found.compiled.refusal)
            return Explanation((tuple(found.compiled.plans),), [1], traces.options, breaks, found.interface.labels)
        parsed = replace(traces.options, eager_random=True)
    graphs, breaks = pieces_of(fn, args, parsed)
    return Explanation(tuple(tuple(own.plans) for own, _ in graphs), [runs for _, runs in graphs], parsed, breaks)


def _trace_at_these_sizes(traces: Traces, fn: Callable[..., Any], args: tuple[Any, ...]) -> Trace:
    """A plan shows the sizes that it was traced with, so other sizes need a trace of their own."""
    found, call = traces.planned(fn, args, {})
    sizes, hints = found.interface.sizes(call), found.compiled.plans[0]._program.graph.hints
    if any(sizes.get(symbol.name, size) != size for symbol, size in hints.items()):
        return Traces(traces.inputs, traces.options).planned(fn, args, {})[0]
    return found
