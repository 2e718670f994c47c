"""Turns the history into the page's data, and writes the page."""

from __future__ import annotations

import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from .. import COMMAND, changes
from ..figures import FIGURES
from ..history import History, Run
from ..records import APART, Result

HERE = Path(__file__).parent
SCRIPTS = (
    "dom.js",
    "address.js",
    "table.js",
    "data.js",
    "cells.js",
    "charts.js",
    "models.js",
    "products.js",
    "summary.js",
    "sweeps.js",
    "cost.js",
    "compare.js",
    "history.js",
    "workload.js",
    "main.js",
)


def write(history: History, path: Path) -> None:
    template = jinja2.Template((HERE / "page.html").read_text("utf-8"), undefined=jinja2.StrictUndefined)
    scripts = [get_plotlyjs(), *((HERE / name).read_text("utf-8") for name in SCRIPTS)]
    page = template.render(data=data(history), style=(HERE / "page.css").read_text("utf-8"), scripts=scripts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, encoding="utf-8")


def data(history: History) -> dict[str, Any]:
    """Noise bands and change points are worked out here. Kernels that many runs share are stored once."""
    sources: dict[str, int] = {}
    numbers = {id(run.header): number for number, run in enumerate(history.runs)}
    runs = [_run(run, sources) for run in history.runs]
    shifts = [
        {
            "workload": shift.workload,
            "figure": shift.figure.name,
            "last": numbers[id(shift.last)],
            "first": numbers[id(shift.first)],
            "before": shift.before,
            "after": shift.after,
            "commits": shift.commits,
        }
        for series in history.series().values()
        for shift in changes.shifts(series)
    ]
    planning = [{"name": run.header.name, "rows": list(map(asdict, run.plannings))} for run in history.planned[-1:]]
    return {
        "command": COMMAND,
        "apart": APART,
        "figures": [{name: value for name, value in vars(each).items() if name != "band"} for each in FIGURES],
        "runs": runs,
        "shifts": shifts,
        "planning": planning,
        "sources": list(sources),
        "problems": history.problems,
    }


def _run(run: Run, sources: dict[str, int]) -> dict[str, Any]:
    header = run.header
    return {
        "name": header.name,
        "commit": header.commit,
        "subject": header.subject,
        "date": (header.committed or header.started)[:10],
        "device": header.device,
        "environment": header.environment,
        "results": [_result(result, sources) for result in run.results.values()],
    }


def _result(result: Result, sources: dict[str, int]) -> dict[str, Any]:
    fields = asdict(result)
    del fields["gpu_us"]
    for segment in fields["segments"]:
        segment["source"] = sources.setdefault(segment["source"], len(sources))
    fields["bands"] = {figure.name: asdict(band) for figure in FIGURES if (band := figure.of(result))}
    if result.gpu_us:
        fields["median"] = result.median_us
        fields["floor"] = round(result.floor_us, 3)
        fields["launches"] = result.launches if result.kernels else None
    if result.segments:
        fields["predicted"] = result.predicted_us
    if result.backend == "tfuse":
        fields["command"] = reproduction(result)
    return {name: value for name, value in fields.items() if value is not None}


def reproduction(result: Result) -> str:
    suite = [] if result.suite == "workloads" else ["--suite", result.suite]
    return shlex.join([*COMMAND.split(), "run", f"^{re.escape(result.workload)}$", *suite, "--out", "build/results"])
