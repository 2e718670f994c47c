"""Adapts Triton's compiler, whose entry points below `kernel[grid]` are private. Workers import this without torch."""

from __future__ import annotations

import logging
import re
import subprocess
import tempfile
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.runtime.cache import triton_key

from tfuse.errors import OptionError
from tfuse.runtime import listing
from tfuse.runtime.triton_integers import correct_integers
from tfuse.runtime.triton_target import OPTIONS
from tfuse.runtime.triton_wgmma import correct_wgmma
from tfuse.sched.device import VECTOR_BYTES, WARP

log = logging.getLogger(__name__)
_hashing = threading.Lock()

HARMLESS_SPILL_BYTES = 16

_IMPORTS = """\
import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tfuse.runtime.triton_target import compiles_for

"""


class Job(NamedTuple):
    """How to compile a function."""

    types: Sequence[str]
    aligned: Sequence[bool]  # for each pointer, whether it is a multiple of 16
    options: Mapping[str, Any]
    arch: int


class BoxFormat(NamedTuple):
    """How a kernel expects the copy engine to lay a box out in shared memory."""

    element_bytes: int
    swizzle: int
    rows: int
    columns: int


class Binary(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared: int  # bytes
    parameters: int  # with the pointers to scratch memory that Triton appends
    boxes: tuple[BoxFormat, ...]  # for each descriptor


class Assembled(NamedTuple):
    metadata: dict[str, Any]
    ptx: str
    cubin: bytes


@dataclass(frozen=True)
class KernelReport:
    """What the assembler made of one kernel."""

    name: str
    registers: int  # a thread
    spills: int  # bytes of a thread's stack
    load_widths: tuple[int, ...]  # the distinct sizes of its global loads, in bytes
    store_widths: tuple[int, ...]
    shared: int  # bytes of a program's shared memory


def define(source: str) -> Any:
    """The last of the source's Triton functions."""
    module = listing.run(_IMPORTS + source)
    # Newer releases of Triton keep every jitted function for good, and with it the module that defines it.
    registry = getattr(triton.runtime.jit, "_triton_jit_function_registry", {})
    for name in module:
        registry.pop(f"{module['__name__']}:{name}", None)
    return [*module.values()][-1]


def capability(target: str) -> int:
    if not isinstance(target, str) or not (match := re.fullmatch(r"sm_(\d{2,3})", target)):
        raise OptionError(f"{target!r} is not a target; name one such as 'sm_90'")
    return int(match[1])


def settings(arch: int) -> str:
    """What shapes a binary besides the kernel and its options: Triton's knobs, its environment, libdevice and ptxas."""
    knobs = triton.knobs
    # Each tool's knob starts a process, and only the assembler's matters.
    chosen = {
        name: getattr(group, name)
        for group in (knobs.compilation, knobs.language, knobs.nvidia)
        for name, knob in group.knob_descriptors.items()
        if not isinstance(knob, knobs.env_nvidia_tool)
    }
    defaults = make_backend(GPUTarget("cuda", arch, WARP)).parse_options(dict(OPTIONS)).hash()
    environment = sorted(get_cache_invalidating_env_vars().items())
    versions = triton.__version__, _version(get_ptxas(arch).path)
    return repr((chosen, knobs.compilation.instrumentation_mode, defaults, environment, versions))


@cache
def _version(tool: str) -> str:
    return subprocess.check_output([tool, "--version"], text=True)


def must_compile() -> bool:
    """Whether the user has asked Triton to see, repeat or alter each compilation, which no cache may then spare."""
    asked = triton.knobs.compilation
    return bool(
        asked.always_compile or asked.dump_ir or asked.override or triton.knobs.runtime.add_stages_inspection_hook
    )


def is_watched() -> bool:
    """Whether the user has a part in each compilation, which must then be Triton's own and in this process."""
    knobs = triton.knobs
    return bool(
        must_compile() or knobs.compilation.listener or knobs.compilation.use_ir_loc or knobs.cache.manager_class
    )


def can_compile() -> bool:
    """Under TRITON_INTERPRET, Triton's own functions are made for its interpreter alone."""
    return not triton.knobs.runtime.interpret


def is_of_a_pass(error: Exception) -> bool:
    return "PassManager::run failed" in str(error)


def compile_kernel(function: Any, job: Job, with_tritons_cache: bool = False) -> Assembled:
    """That cache first hashes all of Triton, and writes out each stage, so it is not for what tfuse's own will keep."""
    if not can_compile():
        raise OptionError("Triton compiles no kernel for a GPU while TRITON_INTERPRET is set; unset it")
    correct_integers()
    correct_wgmma()
    attrs = {(n,): [["tt.divisibility", 16]] for n, is_aligned in enumerate(job.aligned) if is_aligned}
    source = ASTSource(function, dict(zip(function.arg_names, job.types, strict=True)), {}, attrs)
    assemble = _with_tritons_cache if with_tritons_cache or is_watched() else _without_tritons_cache
    target, options = GPUTarget("cuda", job.arch, WARP), {**OPTIONS, **job.options}
    try:
        compiled = assemble(source, target, options)
    except (SystemError, CompilationError) as error:
        # In early releases of Python 3.11 and 3.12, `ast.parse` can fail if another thread parses meanwhile.
        if "AST constructor recursion depth" not in "".join(traceback.format_exception(error)):
            raise
        compiled = assemble(source, target, options)
    # The allowance of registers comes from an estimate, and spilling costs more than occupancy gains.
    if "maxnreg" in options and report(compiled).spills > HARMLESS_SPILL_BYTES:
        return assemble(source, target, options | {"maxnreg": None})
    return compiled


def _with_tritons_cache(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> Assembled:
    """`triton.compile` raises if its cache is unwritable, full or damaged. A fault of the kernel then raises again."""
    with _hashing:  # Or each thread's first kernel would hash the whole of Triton, for over a second.
        triton_key()
    try:
        compiled = triton.compile(source, target=target, options=options)
        if compiled.asm["ptx"] and compiled.asm["cubin"]:
            return Assembled(compiled.metadata._asdict(), compiled.asm["ptx"], compiled.asm["cubin"])
    except (OSError, ValueError, KeyError) as error:
        log.info("compiling without Triton's cache: %r", error)
    return _without_tritons_cache(source, target, options)


def _without_tritons_cache(source: ASTSource, target: GPUTarget, given: dict[str, Any]) -> Assembled:
    backend, context = make_backend(target), ir.context()
    options, stages, outputs = backend.parse_options(given), dict[str, Any](), {}
    backend.add_stages(stages, options, source.language)
    for dialects in (ir, backend):
        dialects.load_dialects(context)
    code = source.make_ir(
        target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    metadata = {"target": target, **vars(options)}
    for name, stage in stages.items():
        code = outputs[name] = stage(code, metadata)
    return Assembled(metadata, outputs["ptx"], outputs["cubin"])


def binary(compiled: Assembled) -> Binary:
    metadata, ptx, cubin = compiled
    parameters = ptx.partition(".entry ")[2].partition(")")[0].count(".param")
    return Binary(
        metadata["name"],
        cubin,
        metadata["num_warps"] * WARP,
        metadata["shared"],
        parameters,
        tuple(
            BoxFormat(own["elem_size"], own["swizzle"], *own["block_size"]) for own in metadata["tensordesc_meta"] or ()
        ),
    )


def report(compiled: Assembled) -> KernelReport:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.findall(rf"{field}:(\d+)", usage)[0]) for field in ("REG", "STACK"))
    ptx = compiled.ptx

    def widths(instruction: str) -> set[int]:
        found = re.findall(rf"\b{instruction}\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
        return {int(count or 1) * int(bits) // 8 for count, bits in found}

    copies = {int(size, 0) for size in re.findall(r"cp\.async\.c[ag]\.shared\.global[^,]*,[^,]*, (\w+)", ptx)}
    # The copy engine moves whole boxes, which count as the widest access.
    fetched, stored = (
        {VECTOR_BYTES} if f"cp.async.bulk.tensor.2d.{to}" in ptx else set() for to in ("shared", "global")
    )
    loads, stores = tuple(sorted(widths("ld") | copies | fetched)), tuple(sorted(widths("st") | stored))
    return KernelReport(compiled.metadata["name"], registers, stack, loads, stores, compiled.metadata["shared"])
