import argparse
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import suites
from ..errors import UsageError
from ..measure.gpu import Cuda
from . import attention, fitting, timings


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}")
    commands = parser.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("measure", help="time candidate schedules of each workload's kernels, on a GPU")
    measure.add_argument("file", type=Path)
    measure.add_argument("pattern", nargs="?", default="")
    measure.add_argument("--suite", default="workloads,sweep")
    measure.add_argument("--candidates", type=int, default=14, help="for each kernel")
    measure.add_argument("--seed", type=int, default=0)
    fit = commands.add_parser("fit", help="print the constants that fit the timings best")
    fit.add_argument("files", type=Path, nargs="+")
    fit.add_argument("--steps", type=int, default=8, help="0 only judges the present constants")
    attend = commands.add_parser("attention", help="print the rates of attention that fit runs of the suite sdpa best")
    attend.add_argument("runs", type=Path, nargs="+")
    attend.add_argument("--steps", type=int, default=50, help="0 only judges the present rates")
    options = parser.parse_args()
    try:
        if options.command == "attention":
            attention.print_fit(attention.timed_calls(options.runs), options.steps)
            return
        if options.command == "measure":
            entries = suites.select(options.suite.split(","), options.pattern)
            timings.measure(entries, options.candidates, options.seed, options.file, Cuda())
            return
        measured = timings.load(options.files)
    except (UsageError, OSError) as error:
        parser.error(str(error))
    print_fit(measured, options.steps)


def print_fit(measured: timings.Measured, steps: int) -> None:
    kernels = [fitting.priceable(kernel) for kernel in measured.kernels]
    calls = [(matmul, us) for product, us in measured.products.items() if (matmul := product.matmul())]

    def having(dots: bool) -> list[list[fitting.Point]]:
        return [own for points in kernels if (own := [p for p in points if bool(p.profile.dots) == dots])]

    def fitted(what: str, data: Any, start: Any, judge: Callable[..., str], fit: Callable[..., Any]) -> Any:
        if data:
            print(f"{len(data)} {what}\n  present constants: {judge(data, start)}")
        if not (data and steps):
            return start
        constants = fit(data, start, steps)
        print(f"  fitted constants:  {judge(data, constants)}")
        return constants

    plain = fitted("kernels without dots", having(False), fitting.CONSTANTS, fitting.judge, fitting.fit)
    dotted = fitted("kernels with dots", having(True), fitting.DOT_CONSTANTS, fitting.judge, fitting.fit)
    library = fitted("library products", calls, fitting.LIBRARY_CONSTANTS, fitting.judge_library, fitting.fit_library)
    for constants in (plain, dotted, library):
        if constants not in (fitting.CONSTANTS, fitting.DOT_CONSTANTS, fitting.LIBRARY_CONSTANTS):
            print(f"class {type(constants).__name__}:")
            print(*(f"    {name}: float = {value:.3g}" for name, value in asdict(constants).items()), sep="\n")


if __name__ == "__main__":
    main()
