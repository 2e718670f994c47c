"""Loads a program. A launcher is planned on first use for each new class of sizes, and again if it does not fit."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from tfuse.errors import Error, InternalError
from tfuse.planning.fitting import Loaded, fitted
from tfuse.planning.planner import VariantKey
from tfuse.planning.program import Entry, Program
from tfuse.runtime import torch_cuda
from tfuse.runtime.launchable import Launchable, binaries
from tfuse.runtime.support import execute
from tfuse.sched.device import Device
from tfuse.triton_gen import launcher


def load(program: Program) -> dict[str, Any]:
    """The names of its module, of which `call` is the host program. On a GPU, its kernels start to compile."""
    namespace = _execute(program, program.source)
    for entry in program.entries if _architecture(program) else ():
        place: dict[Any, Any] = namespace[entry.name] if entry.key else namespace
        name = entry.key or entry.name
        first = Loaded(place[name], [namespace[kernel] for kernel in entry.kernels])
        place[name] = partial(_first_call, program, place, name, entry, first)
    return namespace


def _architecture(program: Program) -> int | None:
    """What its kernels are compiled for, unless they are interpreted."""
    device = program.planner.device
    return torch_cuda.architecture(device.index or 0) if device.type == "cuda" else None


def _execute(program: Program, source: str) -> dict[str, Any]:
    namespace = execute(source, constants=program.constants, variants=partial(_Variants, program))
    if arch := _architecture(program):
        binaries([value for value in namespace.values() if isinstance(value, Launchable)], arch)
    return namespace


def _first_call(
    program: Program, place: dict[Any, Any], name: Hashable, entry: Entry, first: Loaded | None, *arguments: Any
) -> Any:
    """Stands in `place[name]` until it has put there a launcher for the entry's key whose kernels fit the GPU."""
    planner, step = program.planner, entry.step
    sizes = dict(zip(launcher.symbols(step), arguments[len(launcher.parameters(step)) :], strict=True))

    def plan_for(device: Device) -> Loaded:
        try:
            made = planner.launcher(entry.name, step, entry.key, sizes, device)
        except (Error, Warning):
            raise
        except Exception as error:
            raise InternalError(f"a fault in tfuse ({error!r}), in planning {entry.name} for sizes {sizes}") from error
        namespace = _execute(program, launcher.module(made.kernels, made.source))
        return Loaded(namespace[entry.name], [namespace[kernel.name] for kernel in made.kernels])

    first, arch = first or plan_for(planner.price.device), _architecture(program)
    place[name] = fitted(first, plan_for, torch_cuda.describe(planner.device), arch) if arch else first.function
    return place[name](*arguments)


class _Variants(dict[VariantKey, Callable[..., Any]]):
    """A step's launchers by the classes of its symbols."""

    def __init__(self, program: Program, number: int, first: dict[VariantKey, Callable[..., Any]]) -> None:
        super().__init__(first)
        self._program, self._entry = program, program.entries[number]

    def __missing__(self, key: VariantKey) -> Callable[..., Any]:
        return partial(_first_call, self._program, self, key, self._entry._replace(key=key), None)
