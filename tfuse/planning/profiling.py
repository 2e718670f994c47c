"""The host program that runs while a profiler does. Each step is a range that is named after the user's line."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import Any

from tfuse.graph.node import Call
from tfuse.planning.plan import Plan
from tfuse.planning.program import Program
from tfuse.runtime import listing
from tfuse.triton_gen import launcher
from tfuse.triton_gen.host import main_line


def profiled(plan: Plan) -> Callable[[list[Any]], list[Any]]:
    """It lives among the plan's own names, since launchers replace themselves there."""
    namespace = plan._namespace
    if "__profiled__" not in namespace:
        made = listing.run(_with_ranges(plan._program))
        namespace["__profiled_listing__"] = made["__listing__"]
        namespace["__profiled__"] = type(made["call"])(made["call"].__code__, namespace)
    call: Callable[[list[Any]], list[Any]] = namespace["__profiled__"]
    return call


def _with_ranges(program: Program) -> str:
    rest, done = program.source[program.source.rindex("\ndef call(args):") :], []
    for step, text in zip(program.cut, program.texts, strict=True):
        before, lines, rest = rest.partition(textwrap.indent(text, "    "))
        if not step.call or step.call.attr_as(Call).kind != "no_op":
            label = " ".join(["tfuse", launcher.label(step), main_line(step)]).strip()
            lines = f"    with torch.profiler.record_function({label!r}):\n{textwrap.indent(lines, '    ')}"
        done += [before, lines]
    return "".join([*done, rest])
