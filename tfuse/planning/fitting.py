"""Holds kernels to the GPU's shared memory. The cost model estimates what they need, and only the compiler knows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tfuse.errors import ScheduleError
from tfuse.graph.extents import product
from tfuse.runtime import triton_compiler
from tfuse.runtime.launchable import Launchable, shared_bytes
from tfuse.runtime.support import execute
from tfuse.sched.device import WARP, Device
from tfuse.sched.search import Stage
from tfuse.triton_gen import launcher
from tfuse.triton_gen.kernel import kernel

log = logging.getLogger(__name__)

WIDEST_ELEMENT = 8  # bytes


class Loaded(NamedTuple):
    """A step's launcher, and the kernels that it launches."""

    function: Callable[..., Any]
    kernels: Sequence[Launchable]


def fitted(first: Loaded, plan_for: Callable[[Device], Loaded], device: Device, arch: int) -> Callable[..., Any]:
    """The first launcher if its kernels fit, or else one that is planned for a device with less room.

    All of them are checked before any runs, since one may overwrite its inputs.
    """
    candidate, smaller = first, _ever_smaller(device)
    while complaint := _complaint(candidate.kernels, device, arch):
        log.info("%s is planned again: it %s", first.function.__name__, complaint)
        if (pretended := next(smaller, None)) is None:
            raise ScheduleError(f"no schedule of {first.function.__name__} fits: the least {complaint}")
        candidate = plan_for(pretended)
    return candidate.function


def _ever_smaller(device: Device) -> Iterator[Device]:
    """Tiles shrink too, because the model may see no need of shared memory where the compiler does."""
    yield replace(device, shared_bytes=device.shared_bytes * 7 // 8)  # One stage less is often enough.
    while device.max_tile > WARP:
        device = replace(device, shared_bytes=device.shared_bytes // 2, max_tile=device.max_tile // 2)
        yield device


def require_room(stage: Stage, device: Device, contract: bool) -> None:
    """Raises `ScheduleError` for a user's schedule that does not fit. One that may not is compiled to find out."""
    tile = product(lane.extent for lane in stage.nest.lanes)
    if stage.cost.shared + tile * WIDEST_ELEMENT <= device.shared_bytes or not triton_compiler.can_compile():
        return
    made = kernel([stage], "sized", lambda _, buffer: buffer, contract)
    own = execute(launcher.module([made]))[made.name]
    if complaint := _complaint([own], device, device.architecture):
        staged = [leaf.axis.name for leaf in stage.nest.schedule.leaves if leaf.stages > 1 and not leaf.explicit]
        culprit = f"the pipeline along {staged[0]!r}" if staged else f"its tile of {tile} elements"
        advice = "fewer stages or fewer lanes" if staged else "fewer lanes"
        raise ScheduleError(f"{culprit} {complaint}; use {advice}")


def _complaint(kernels: Sequence[Launchable], device: Device, arch: int) -> str | None:
    """Triton's pipeliner gives up on some loops, which it compiles with one stage."""
    try:
        needed = shared_bytes(kernels, arch)
    except RuntimeError as error:
        if not triton_compiler.is_of_a_pass(error):
            raise
        return "makes a pass of Triton's compiler fail"
    excess = f"overfills shared memory: it needs {needed} bytes, and a program on this GPU has {device.shared_bytes}"
    return excess if needed > device.shared_bytes else None
