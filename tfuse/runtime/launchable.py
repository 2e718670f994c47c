"""A generated kernel, from its source to its launch: compiled in the background, cached on disk, or interpreted."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from tfuse.runtime import cache as disk
from tfuse.runtime import progress, torch_cuda, triton_compiler, workers
from tfuse.runtime.cuda_driver import Launch, Matrices, loaded
from tfuse.runtime.triton_compiler import Assembled, Binary, Job, KernelReport
from tfuse.runtime.triton_interpreter import LOCK, interpret
from tfuse.runtime.triton_standalone import on_aligned_copies
from tfuse.triton_gen import prelude

Aligned = tuple[bool, ...] | None  # for each pointer, whether it is a multiple of 16; None if all are

# A worker takes about as long to start as two kernels take to compile.
LEAST_FOR_WORKERS = 6

_compiling: WeakSet[Future[Binary]] = WeakSet()  # those that were started since the compilers were last idle
os.register_at_fork(after_in_child=_compiling.clear)


@cache
def _compilers(process: int) -> ThreadPoolExecutor:
    """Each thread compiles, or waits for a worker. A forked process needs threads of its own."""
    threads = ThreadPoolExecutor(workers.cores(), "tfuse")

    def drop_the_queue() -> None:
        """Python would work through it before it exits. A thread that outlives the main one may still need it."""
        others = (own for own in threading.enumerate() if own is not threading.main_thread() and not own.daemon)
        if process == os.getpid() and all(own.name.startswith("tfuse") for own in others):
            threads.shutdown(wait=False, cancel_futures=True)

    threading._register_atexit(drop_the_queue)  # type: ignore[attr-defined]  # `atexit` comes too late.
    return threads


@dataclass(eq=False)
class Launchable:
    """`kernel(programs, *tensors, *scalars)` runs a Triton function on the tensors' device."""

    name: str
    text: str  # the function's definition
    types: Sequence[str]
    options: dict[str, Any]  # of Triton's compiler
    matrices: Matrices | None = None
    _binaries: dict[tuple[int, Aligned], Future[Binary]] = field(default_factory=dict, init=False)
    _loaded: dict[tuple[int, Aligned], Launch] = field(default_factory=dict, init=False)

    @cached_property
    def function(self) -> Any:
        return triton_compiler.define(self._source)

    @property
    def _source(self) -> str:
        return "\n".join([*prelude.definitions(self.text), f"@triton.jit\n{self.text}"])

    @cached_property
    def _pointers(self) -> int:
        return sum(kind.startswith("*") for kind in self.types)

    @cached_property
    def _usual(self) -> Launch:
        """Once it is loaded, the launch for aligned pointers."""
        return self._launch

    __call__ = property(attrgetter("_usual"))  # A method would cost a twentieth of a small kernel's host time.

    def _launch(self, programs: int, *args: Any) -> None:
        if programs <= 0:
            return
        index = args[0].get_device()
        if index < 0:
            with LOCK:
                wait([binary for binary in _compiling if not binary.done()])
                return interpret(self.function, self.types, self.matrices, programs, args)
        aligned = tuple(not tensor.data_ptr() & 15 for tensor in args[: self._pointers])
        with torch.cuda.device(index):
            if (index, aligned) not in self._loaded:
                self._loaded[index, aligned] = self._load(index, aligned)
                self._usual = self._loaded[index, aligned] if all(aligned) else self._usual
            self._loaded[index, aligned](programs, *args)

    def _load(self, index: int, aligned: tuple[bool, ...]) -> Launch:
        if all(aligned) or not self.matrices:  # The copy engine takes no matrix off a 16-byte boundary.
            binary = _awaited(self.binary(torch_cuda.architecture(index), None if all(aligned) else aligned))
            if all(aligned) or binary.shared <= torch_cuda.describe(torch.device("cuda", index)).shared_bytes:
                return loaded(binary, self.types, self.matrices, aligned, index, self._launch)
        return partial(on_aligned_copies, self._launch, self.function.arg_names)

    def binary(self, arch: int, aligned: Aligned = None) -> Future[Binary]:
        """Start compiling, unless that has been done."""
        return binaries([self], arch, aligned)[0]

    def _job(self, arch: int, aligned: Aligned) -> Job:
        return Job(self.types, aligned or [True] * self._pointers, self.options, arch)

    def _build(self, job: Job, settings: str, key: str | None) -> Binary:
        compiled = None if triton_compiler.is_watched() else workers.compiled(self._source, job, settings)
        binary = triton_compiler.binary(compiled or triton_compiler.compile_kernel(self.function, job))
        if key and triton_compiler.settings(job.arch) == settings:  # The user's thread may have set a knob meanwhile.
            disk.write("kernels", key, binary)
        return binary

    def compile(self, arch: int) -> Assembled:
        with LOCK:
            return triton_compiler.compile_kernel(self.function, self._job(arch, None), with_tritons_cache=True)

    def report(self, target: str) -> KernelReport:
        return triton_compiler.report(self.compile(triton_compiler.capability(target)))


def binaries(kernels: Sequence[Launchable], arch: int, aligned: Aligned = None) -> list[Future[Binary]]:
    """Each kernel from the cache, or else compiled in the background: in workers, if there are many."""
    with LOCK:
        new = dict.fromkeys(kernel for kernel in kernels if (arch, aligned) not in kernel._binaries)
        settings, missing = triton_compiler.settings(arch) if new else "", {}
        for kernel in new:
            key = (
                None if triton_compiler.must_compile() else disk.key(kernel.name, kernel._job(arch, aligned), settings)
            )
            if binary := key and disk.read("kernels", key):
                kernel._binaries[arch, aligned] = found = Future[Binary]()
                found.set_result(binary)
            else:
                missing[kernel] = partial(kernel._build, kernel._job(arch, aligned), settings, key)
        if len(missing) >= LEAST_FOR_WORKERS:
            workers.start(len(missing))
        if missing and all(binary.done() for binary in _compiling):
            _compiling.clear()
        for kernel, build in missing.items():
            kernel._binaries[arch, aligned] = _compilers(os.getpid()).submit(build)
            _compiling.add(kernel._binaries[arch, aligned])
        return [kernel._binaries[arch, aligned] for kernel in kernels]


def _awaited(binary: Future[Binary]) -> Binary:
    if binary.done():
        return binary.result()
    with LOCK:
        batch = list(_compiling)
    with progress.stage(lambda: f"compiling kernels, {sum(own.done() for own in batch)} of {len(batch)}"):
        return binary.result()


def shared_bytes(kernels: Sequence[Launchable], arch: int) -> int:
    """The most shared memory that any of the kernels takes, once compiled for aligned pointers."""
    return max((_awaited(binary).shared for binary in binaries(kernels, arch)), default=0)


# A kernel's name holds a hash of its source, so plans with equal kernels share what is compiled.
_kernels: WeakValueDictionary[str, Launchable] = WeakValueDictionary()


def launchable(types: str, matrices: Matrices | None = None, **options: Any) -> Callable[[Any], Launchable]:
    """Decorates a Triton function, or the text that defines one."""

    def shared(function: Any) -> Launchable:
        text = function if isinstance(function, str) else function.src
        name = text[len("def ") : text.index("(")]
        return _kernels.setdefault(name, Launchable(name, text, types.split(), options, matrices))

    return shared
