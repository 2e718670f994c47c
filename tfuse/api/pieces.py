"""Goes through the graphs that `torch.compile` makes of a call, for their plans. No generated kernel runs."""

from __future__ import annotations

import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from tfuse.api.arguments import Invocation
from tfuse.api.reference import same_random_state
from tfuse.errors import ArgumentError
from tfuse.frontend import torch_private
from tfuse.frontend.backend import Compiled, compile_graph, with_rare_collections
from tfuse.frontend.capture.torch_breaks import Break, SkipFrame
from tfuse.frontend.capture.torch_parts import in_parts
from tfuse.frontend.lines import describe, line_of
from tfuse.frontend.options import Options
from tfuse.frontend.patches.torch_table import When, meta_as_planned, patched
from tfuse.frontend.torch_private import pytree


class Pieces(NamedTuple):
    graphs: list[tuple[Compiled, int]]  # in the order of first use, each with how often it runs
    breaks: list[Break]


def pieces_of(fn: Callable[..., Any], args: tuple[Any, ...], options: Options) -> Pieces:
    """Its graphs are compiled for these very shapes."""
    made: list[Compiled] = []
    runs: Counter[int] = Counter()
    breaks: list[Break] = []
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def backend(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        remember_frame()
        line = next(filter(None, map(line_of, module.graph.nodes)), "")
        try:
            return in_parts(module, examples, options, partial(planned, line))
        except SkipFrame as skipped:
            breaks.append(Break(f"tfuse leaves the function to Python: {skipped}", line))
            raise

    def planned(line: str, module: fx.GraphModule, examples: Sequence[Any], options: Options) -> Callable[..., Any]:
        results = [node.meta.get("example_value") for node in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        eager, number = torch_private.forward_of(module), len(made)
        made.append(compiled := compile_graph(module, examples, options, {}, will_run=False))
        if compiled.refusal:
            breaks.append(Break(f"tfuse leaves the graph to PyTorch, because {compiled.refusal}", line))

        def run(*given: Any) -> Any:
            """Code after a graph break may need values, so each graph runs in eager, on copies of what it updates."""
            for n in range(len(given)) if compiled.written is None else compiled.written:
                if isinstance(given[n], Tensor):
                    copies.setdefault(id(given[n]), (given[n], given[n].clone()))
            inputs = [copies[id(x)][1] if id(x) in copies else x for x in given]
            runs[number] += 1
            has_data = not any(isinstance(x, Tensor) and x.is_meta for x in given)
            return eager(*inputs) if has_data else pytree.tree_map_only(Tensor, _on_meta, results)

        return run

    def root(*inputs: Any) -> Any:
        """Dynamo's own wrapper for torch's layers is shared, and is skipped for good once one cannot be traced."""
        return fn(*inputs)

    fn = getattr(fn, "_orig_mod", fn)
    call = Invocation(fn, args, {})
    with (
        torch_private.dynamo_sandbox(root) as remember_frame,
        with_rare_collections(),
        patched(When.FAKING),
        patched(When.EXPLAINING, breaks),
        same_random_state(),
        _same_attributes(call.modules),
        meta_as_planned(call.tensors),
        torch_private.own_errors(),
    ):
        try:
            torch.compile(root if isinstance(fn, nn.Module) else fn, backend=backend, dynamic=False)(*args)
        except (RuntimeError, NotImplementedError, TypeError) as error:
            if not (breaks and re.search("meta (tensor|device)", str(error), re.I)):
                raise
            line = describe("".join(traceback.format_tb(error.__traceback__)))
            raise ArgumentError(
                f"the function reads a tensor's values after a graph break, and meta tensors have none; "
                f"give it real ones\n  {line}"
            ) from error
    return Pieces([(made[number], count) for number, count in runs.items()], breaks)


@contextmanager
def _same_attributes(modules: Sequence[nn.Module]) -> Iterator[None]:
    """A module may assign itself a result, which is here a copy or has no data."""
    layers = [layer for module in modules for layer in module.modules()]
    tables: list[Any] = [table for own in layers for table in (vars(own), own._parameters, own._buffers)]
    before = list(map(dict, tables))
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


def _on_meta(fake: Tensor) -> Tensor:
    leaf = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
    return leaf.requires_grad_().clone() if fake.requires_grad else leaf
