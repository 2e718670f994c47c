"""Random programs at the sizes of real models, which the interpreter is too slow for. Nothing runs.

Such sizes take other tiles, layouts and offsets than small ones, and Triton must accept every kernel.
"""

import math

from fuzz_check import Case
from fuzz_products import random_product_program
from fuzz_programs import random_program

import tfuse
from tfuse.runtime import triton_compiler
from tfuse.runtime.launchable import Launchable
from tfuse.runtime.support import execute
from tfuse.sched.device import H100

SIZES = [1, 2, 3, 4, 8, 12, 16, 24, 49, 64, 96, 128, 197, 256, 768, 1000, 1024, 4096, 4099, 12288, 50257, 2**17, 2**22]
PRODUCT_SIZES = [1, 8, 16, 64, 128, 197, 512, 768, 1000, 1024, 2048, 4096, 4096, 4099, 11008, 32768, 50257, 2**17]
FEWEST_ELEMENTS, MOST_ELEMENTS = 2**12, 2**33


def _arguments(case):
    return case.program.arguments(case.large, "meta")[0]


def _eager_accepts(case):
    try:
        outputs = case.program.function()(*_arguments(case))
    except (RuntimeError, IndexError, ValueError):
        return False
    return all(output.numel() <= MOST_ELEMENTS for output in outputs)


def _enlarged(rng, case, choices):
    for _ in range(10):
        sizes = rng.choices(choices, k=3)
        sizes[1] = sizes[0] if rng.random() < 0.25 else sizes[1]
        case = case._replace(large=tuple(sizes))
        elements = max(math.prod(spec.layout(sizes)[0]) for spec in case.program.inputs)
        if FEWEST_ELEMENTS <= elements <= MOST_ELEMENTS and _eager_accepts(case):
            return case
    return None


def random_large_case(rng):
    while True:
        program, entry = random_program(rng, grad=rng.random() < 0.3), rng.choices(["compile", "fuse"], [3, 1])[0]
        options = rng.choices([(), ("batch_invariant",), ("eager_rounding",)], [18, 1, 1])[0]
        if case := _enlarged(rng, Case(program, entry, options=options), SIZES):
            return case


def random_large_product_case(rng):
    while True:
        program, entry = (
            random_product_program(rng, grad=rng.random() < 0.2),
            rng.choices(["compile", "fuse"], [3, 1])[0],
        )
        if case := _enlarged(rng, Case(program, entry, products=rng.choice(["generated", "auto"])), PRODUCT_SIZES):
            return case


def check_kernels(case):
    """Returns the plans, or None for a program that eager refuses at these sizes."""
    if not _eager_accepts(case):
        return None
    function = case.program.function()
    function = tfuse.fuse(function) if case.entry == "fuse" else function
    plans = tfuse.explain(function, *_arguments(case), **case.keywords).plans
    for segment in (segment for plan in plans for segment in plan.segments if segment.launches):
        for kernel in execute(segment.source).values():
            if isinstance(kernel, Launchable):
                shared = triton_compiler.binary(kernel.compile(90)).shared
                assert shared <= H100.shared_bytes, f"a kernel needs {shared} bytes of shared memory"
    return plans
