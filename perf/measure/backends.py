"""Compiles a workload with one backend, as if for the first time. It adapts Dynamo's and Inductor's private caches."""

from __future__ import annotations

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch._inductor.utils import clear_caches

import tfuse

from ..records import FORMS
from ..workload import Function, Workload

COMPILERS: dict[str, dict[str, Any]] = {
    "tfuse": {"backend": "tfuse"},
    **{name: {"backend": "tfuse", "options": {"products": form}} for name, form in FORMS.items()},
    "tfuse-tuned": {"backend": "tfuse", "mode": "max-autotune-no-cudagraphs"},
    "inductor": {},
    "inductor-tuned": {"mode": "max-autotune-no-cudagraphs"},
}
# These choose among kernels by timing them, which goes wrong while other processes use the GPU.
SELF_TUNING = ("tfuse-tuned", "inductor", "inductor-tuned")
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TFUSE_CACHE_DIR")

_serial = itertools.count()


def use_caches(binaries: Path, graphs: Path) -> None:
    """Point the compilers at folders: one for Triton's binaries, and one for graphs and tuning results."""
    graphs.mkdir(parents=True, exist_ok=True)
    os.environ.update(zip(CACHE_VARIABLES, map(str, (binaries, graphs, graphs)), strict=True))
    clear_caches()


@contextmanager
def keeping_caches() -> Iterator[None]:
    """Afterwards the compilers use the folders that they used before, and hold nothing from any others."""
    before = {name: os.environ.get(name) for name in CACHE_VARIABLES}
    try:
        yield
    finally:
        for name in CACHE_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update({name: folder for name, folder in before.items() if folder is not None})
        forget_compiled_functions()
        clear_caches()


def copy_kernels(source: Path, target: Path) -> None:
    """tfuse keeps its binaries beside its graphs and tuning results, and not in Triton's cache."""
    if (source / "kernels").exists():
        shutil.copytree(source / "kernels", target / "kernels", dirs_exist_ok=True)


def compile_with_threads(count: int) -> None:
    torch._inductor.config.compile_threads = count


def forget_compiled_functions() -> None:
    torch._dynamo.reset()


def compiled(workload: Workload, backend: str) -> Function:
    """A function that compiles on its first call, whatever this process has compiled before."""
    fn = workload.fn
    if backend not in COMPILERS:
        return fn
    settings = COMPILERS[backend]
    if workload.standalone and settings.get("backend") == "tfuse":
        tuning = {"autotune": True} if "mode" in settings else {}
        fused: Function = tfuse.fuse(fn, **{**workload.options, **tuning, **settings.get("options", {})})
        return fused
    if workload.cudagraphs and "options" in settings:  # `torch.compile` takes a mode or options, but not both.
        settings = settings | {"options": settings["options"] | {"cudagraphs": True}}
    elif workload.cudagraphs:
        settings = settings | {"mode": "max-autotune" if "mode" in settings else "reduce-overhead"}

    def call(*args: Any) -> Any:
        return fn(*args)

    # Dynamo caches by code object. A new one starts afresh and leaves other compiled functions alive.
    call.__code__ = call.__code__.replace(co_name=f"call_{next(_serial)}")
    is_whole = not (workload.model or workload.breaks)
    result: Function = torch.compile(call, fullgraph=is_whole, dynamic=workload.dynamic, **settings)
    return result
