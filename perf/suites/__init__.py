"""The built-in suites, users' own files, and the choice of workloads among them."""

from __future__ import annotations

import importlib
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from .. import COMMAND
from ..errors import UsageError, summary

if TYPE_CHECKING:
    from ..workload import Workload

SUITES = (
    "workloads",
    "models",
    "sweep",
    "controls",
    "products",
    "attention",
    "shapes",
    "sdpa",
    "decoder",
    "cliffs",
    "stencils",
    "convolutions",
)
DRAWN = "shapes", "sdpa"  # at random. `shapes:1` is another draw.


@dataclass(frozen=True)
class Entry:
    """A workload by name, which another process can load for itself."""

    source: str  # a suite, or the path of a file
    name: str

    def load(self) -> Workload:
        return load(self.source)[self.name]


_loaded: dict[str, dict[str, Workload]] = {}


def load(source: str) -> dict[str, Workload]:
    """The workloads of a suite or of a file, by name."""
    if source not in _loaded:
        listed = _listed(source)
        names = [workload.name for workload in listed]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"{source} has more than one workload named {repeated[0]!r}")
        _loaded[source] = dict(zip(names, listed, strict=True))
    return _loaded[source]


def _listed(source: str) -> list[Workload]:
    name, has_a_seed, seed = source.partition(":")
    if has_a_seed and name in DRAWN:
        suite = importlib.import_module(f"{__name__}.{name}")
        if seed not in map(str, range(suite.SEEDS)):
            raise UsageError(f"the seed in {source!r} must be from 0 to {suite.SEEDS - 1}")
        return list(suite.drawn(int(seed)))
    return importlib.import_module(f"{__name__}.{source}").WORKLOADS if source in SUITES else _read(source)


def _read(path: str) -> list[Workload]:
    if not Path(path).is_file():
        raise UsageError(f"{path} is neither a file nor one of the suites {', '.join(SUITES)}")
    # The file may import the user's own modules, from beside it or from the working directory.
    sys.path += [folder for folder in (str(Path(path).resolve().parent), str(Path.cwd())) if folder not in sys.path]
    # Dynamo finds a function's globals by importing its module, so the module must stay registered.
    module = ModuleType(f"perf_workload_file_{len(_loaded)}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UsageError(f"{path} cannot be loaded: {summary(error)}") from error
    listed = getattr(module, "WORKLOADS", None)
    if not isinstance(listed, list | tuple) or not all(map(_is_workload, listed)):
        raise UsageError(f"{path} must define WORKLOADS, a list of tfuse_perf.workload.Workload")
    return list(listed)


def _is_workload(value: object) -> bool:
    """In a checkout this package can be imported under two names, each with a class of its own."""
    return any(kind.__name__ == "Workload" for kind in type(value).__mro__)


def select(sources: list[str], pattern: str = "") -> list[Entry]:
    """The workloads whose name matches. One from a later source replaces an earlier one of the same name."""
    try:
        matches = re.compile(pattern).search
    except re.error as error:
        raise UsageError(f"{pattern!r} is not a regular expression: {error}") from None
    entries = {name: Entry(source, name) for source in sources for name in load(source) if matches(name)}
    if not entries:
        raise UsageError(f"no workload in {', '.join(sources)} matches {pattern!r}; `{COMMAND} list` names them")
    return list(entries.values())
