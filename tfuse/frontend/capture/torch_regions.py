"""Adapts Dynamo's tracer, to mark in its graph the nodes of a fused function that has a recipe or a schedule.

A mark is only metadata, so other backends compile what they would without it.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch import fx
from torch._dynamo.comptime import comptime

from tfuse.frontend.options import Options

_options: WeakValueDictionary[str, Options] = WeakValueDictionary()
_starts: WeakKeyDictionary[Any, set[fx.Node]] = WeakKeyDictionary()  # for each frame of `marked`, the nodes before it
_numbers = itertools.count()


class Region(NamedTuple):
    """One call of such a function."""

    key: str
    call: int

    @property
    def name(self) -> str:
        return self.key.rpartition(" ")[0]

    @property
    def options(self) -> Options:
        return _options[self.key]

    def warn(self, reason: str) -> None:
        warnings.warn(f"{self.name} is compiled without its recipe and schedule, because {reason}", stacklevel=2)


def key_for(name: str, options: Options) -> str | None:
    """What `marked` takes, if the options call for it. Dynamo guards a string, so another recipe compiles again."""
    if not options.recipes and options.schedule is None:
        return None
    _options[key := f"{name} {next(_numbers)}"] = options
    return key


def region_of(node: fx.Node) -> Region | None:
    region: Region | None = node.meta.get("tfuse_region")
    return region


def marked(key: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For Dynamo to trace. Of nested calls, the outermost counts."""
    comptime(_begin)
    result = fn(*args, **kwargs)
    comptime(_end)
    del key  # After a graph break, Dynamo keeps only the locals that later code names.
    return result


def _begin(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    _starts[frame] = set(frame.output.graph.nodes)


def _end(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    region = Region(context.get_local("key").as_python_constant(), next(_numbers))
    if (before := _starts.pop(frame, None)) is None:
        return region.warn("the graph breaks inside it")
    for node in frame.output.graph.nodes:
        if node not in before and node.op != "placeholder":
            node.meta["tfuse_region"] = region
