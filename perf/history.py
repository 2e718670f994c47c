"""Reads and writes the history: a folder of JSON Lines files, each one part of a run."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from . import COMMAND, commits
from .errors import UsageError
from .records import FORMAT, Header, Planning, Result, decode, encode


def default_folder() -> Path:
    return commits.root() / "perf" / "history"


@dataclass
class Run:
    header: Header
    results: dict[tuple[str, str], Result] = field(default_factory=dict)  # by workload and backend
    plannings: list[Planning] = field(default_factory=list)

    def of(self, backend: str) -> dict[str, Result]:
        return {name: result for (name, which), result in self.results.items() if which == backend}


@dataclass
class History:
    runs: list[Run]  # oldest commit first
    problems: list[str]  # each names a file, or a line, that was left out
    planned: list[Run] = field(default_factory=list)  # the parts that measured planning, oldest first

    def series(self) -> dict[str, list[Run]]:
        """The runs of each environment."""
        series: dict[str, list[Run]] = {}
        for run in self.runs:
            series.setdefault(run.header.environment, []).append(run)
        return series

    def find(self, name: str) -> Run:
        """The run called `latest`, `previous`, `COMMIT` or `COMMIT+LABEL`. A commit may be cut short."""
        if not self.runs:
            raise UsageError(f"there is no run {name!r}: the history is empty, and `{COMMAND} run` records one")
        if name == "latest":
            return self.runs[-1]
        commit, _, label = name.partition("+")
        if name == "previous":
            found = self.series()[self.runs[-1].header.environment][-2:-1]
        else:
            found = [run for run in self.runs if commit and _same_commit(run.header.commit, commit)]
            found = [run for run in found if run.header.label == label] or ([] if label else found)
        if not found:
            known = ", ".join(run.header.name for run in self.runs[-10:])
            raise UsageError(f"{name!r} is neither a path nor a run; the latest runs are {known}")
        if len(found) > 1:
            choices = "; ".join(f"{run.header.name} on {run.header.environment}" for run in found)
            raise UsageError(f"{name!r} fits several runs ({choices}); give its label, or --environment")
        return found[0]


def _same_commit(a: str, b: str) -> bool:
    return a.startswith(b) or (len(a) >= 7 and b.startswith(a))


def same_run(a: Header, b: Header) -> bool:
    commits = _same_commit(a.commit, b.commit) and _same_commit(b.commit, a.commit)
    return commits and (a.label, a.environment) == (b.label, b.environment)


def files(paths: Iterable[Path]) -> list[Path]:
    return [file for path in paths for file in (sorted(path.rglob("*.jsonl")) if path.is_dir() else [path])]


def load(paths: Iterable[Path], environment: str = "") -> History:
    """Load files and folders, keeping the environments that contain the given text.

    Where parts of a run measure the same thing, the later one counts.
    """
    problems: list[str] = []
    parts = [part for file in files(paths) if (part := read(file, problems))]
    parts.sort(key=lambda part: _seconds(part.header.started))
    runs: list[Run] = []
    for part in parts:
        if not part.results or environment.lower() not in part.header.environment.lower():
            continue
        run = next((run for run in runs if same_run(run.header, part.header)), None)
        if run is None:
            runs.append(part)
            continue
        run.results |= part.results
        if not run.header.committed:
            run.header = replace(part.header, started=run.header.started)
    runs.sort(key=lambda run: _seconds(run.header.committed or run.header.started))
    return History(runs, problems, [part for part in parts if part.plannings])


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def read(file: Path, problems: list[str]) -> Run | None:
    """One part. A damaged line costs only that line, unless it is the header."""
    try:
        first, *lines = file.read_bytes().splitlines() or [b""]
        fields = json.loads(first)
        version = fields.get("format") if isinstance(fields, dict) else None
        if type(version) is not int:
            raise ValueError("its first line gives no format version")
        if version > FORMAT:
            problems.append(f"{file} is in format {version}, and this version of perf reads up to {FORMAT}; skipped")
            return None
        run = Run(decode(Header, fields))
    except (OSError, ValueError) as error:
        problems.append(f"{file} cannot be read ({error}); skipped")
        return None
    for number, line in enumerate(lines, start=2):
        try:
            fields = json.loads(line) if line.strip() else None
            if isinstance(fields, dict) and "graph" in fields:
                run.plannings.append(decode(Planning, fields))
            elif line.strip():
                result = decode(Result, fields)
                run.results[result.workload, result.backend] = result
        except ValueError as error:
            problems.append(f"{file}:{number} is damaged ({error}); line skipped")
    return run


def resolve(name: str, history: History, environment: str = "") -> Run:
    """A run of the history by name, or the one run in a file or folder. Problems join the history's."""
    if not Path(name).exists():
        return history.find(name)
    found = load([Path(name)], environment)
    history.problems += [problem for problem in found.problems if problem not in history.problems]
    if len(found.runs) != 1:
        raise UsageError(" ".join([f"{name} must hold one run, and holds {len(found.runs)}.", *found.problems]))
    return found.runs[0]


def file_name(header: Header, suffix: str) -> str:
    device = header.device.removeprefix("NVIDIA ")
    moment = datetime.fromisoformat(header.started).strftime("%Y%m%dT%H%M%S")
    return re.sub(r"[^A-Za-z0-9._-]+", "-", f"{moment}_{header.name}_{device}_{suffix}.jsonl")


class Writer:
    """Starts a new part. Each result is in the file when `add` returns, so a killed run keeps it."""

    def __init__(self, folder: Path, header: Header) -> None:
        self.path = folder / file_name(header, uuid.uuid4().hex[:4])
        folder.mkdir(parents=True, exist_ok=True)
        with self.path.open("x", encoding="utf-8") as file:
            file.write(encode(header))

    def add(self, result: Result | Planning) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(encode(result))


def add(sources: Sequence[Path], folder: Path, problems: list[str]) -> list[Path]:
    """Copy parts that were measured elsewhere into the history, with their commit's date and subject from git."""
    parts = {file: part for file in files(sources) if (part := read(file, problems))}
    if not parts:
        raise UsageError(" ".join([f"there is no part of a run in {', '.join(map(str, sources))}.", *problems]))
    contents = {}
    for file, part in parts.items():
        known = None if part.header.committed else commits.look_up(part.header.commit)
        header = replace(part.header, commit=known.sha, committed=known.date, subject=known.subject) if known else None
        first, _, results = file.read_bytes().partition(b"\n")
        contents[folder / file.name] = (encode(header).encode() if header else first + b"\n") + results
    for target, content in contents.items():
        if target.exists() and not content.partition(b"\n")[2].startswith(target.read_bytes().partition(b"\n")[2]):
            raise UsageError(f"{target} exists and holds other results; rename the new file")
    folder.mkdir(parents=True, exist_ok=True)
    for target, content in contents.items():
        target.write_bytes(content)
    return list(contents)
