"""The gate's figures, the file that keeps them, and which way each may move."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import UsageError
from ..records import decode

DEFAULT = Path(__file__).parent / "baseline.json"
SUITES = ["workloads", "products"]  # that it holds
FORMAT = 1
# These shift a little with any change to the cost model.
SLACK = {"bytes": 0.02, "predicted_us": 0.02, "peak_bytes": 0.02}
HIGHER_IS_BETTER = ("load_width",)


@dataclass(frozen=True)
class Figures:
    launches: int  # of generated kernels, forward and backward together
    fallbacks: int  # calls left to PyTorch, library calls aside
    bytes: int
    predicted_us: float
    spills: int  # bytes a thread, in the worst kernel
    load_width: int  # bytes: each heavy segment's widest load, and of those the narrowest
    peak_bytes: int | None = None  # of the pass that holds the most. A baseline need not have it.


@dataclass(frozen=True)
class Baseline:
    format: int
    torch: str
    triton: str
    workloads: dict[str, Figures]


@dataclass(frozen=True)
class Change:
    figure: str
    before: float
    after: float
    worse: bool


def changes(before: Figures, after: Figures) -> list[Change]:
    old, new = asdict(before), asdict(after)
    return [
        Change(name, old[name], new[name], (new[name] > old[name]) != (name in HIGHER_IS_BETTER))
        for name in old
        if old[name] is not None and abs(new[name] - old[name]) > SLACK.get(name, 0) * old[name]
    ]


def read(path: Path) -> Baseline:
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.get("format") != FORMAT:
            raise ValueError(f"it is in format {fields.get('format')}, and this version of perf reads {FORMAT}")
        return decode(Baseline, fields)
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read ({error}); the gate's --update writes it anew") from None


def write(path: Path, baseline: Baseline) -> None:
    """A line for each workload, so that a diff shows which ones moved."""
    fields = asdict(baseline)
    lines = [f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in fields.pop("workloads").items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields)[:-1] + ', "workloads": {\n' + ",\n".join(lines) + "\n}}\n", encoding="utf-8")
