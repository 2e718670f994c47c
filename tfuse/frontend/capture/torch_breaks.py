"""Adapts Dynamo's report of a graph break."""

from __future__ import annotations

import re
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from torch._dynamo.exc import SkipFrame

from tfuse.frontend import lines

__all__ = ["Break", "SkipFrame", "noted"]


class Break(NamedTuple):
    """A place where Python runs between two graphs, or in the place of one."""

    reason: str
    line: str
    hint: str = ""


def noted(breaks: list[Break], usual: Any, tracer: Any, code_options: Any, reason: str, exc: Any) -> None:
    """Dynamo reports a break once for each frame that it is inside of. The first report has the innermost line."""
    if not exc.logged:
        text = str(getattr(exc, "msg", exc)).strip()
        explanation, hint = (re.search(rf"{label}: (.*)", text) for label in ("Explanation", "Hint"))
        said = text.partition("\n")[0].rstrip(".") + (f": {explanation[1]}" if explanation else "")
        line = lines.describe("".join(traceback.format_list(getattr(exc, "real_stack", None) or [])))
        breaks.append(Break(said, line, hint[1] if hint else ""))
    if "Skipping the function" in reason:
        code, where = tracer.f_code, "in a loop" if "break in loop" in reason else "at that place"
        said = f"Dynamo cannot resume after a break {where}, so this function's own ops run in eager"
        breaks.append(Break(said, f"{Path(code.co_filename).name}:{code.co_firstlineno}   def {code.co_name}"))
    usual(tracer, code_options, reason, exc)
