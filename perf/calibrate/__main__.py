import argparse
import dataclasses
from pathlib import Path

from perf import suites
from perf.calibrate import fitting, timings
from perf.errors import UsageError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.calibrate")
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
    options = parser.parse_args()
    try:
        if options.command == "measure":
            entries = suites.select(options.suite.split(","), options.pattern)
            timings.measure(entries, options.candidates, options.seed, options.file)
            return
        kernels = [fitting.priceable(kernel) for file in options.files for kernel in timings.load(file)]
    except (UsageError, OSError) as error:
        parser.error(str(error))
    print(f"present constants: {fitting.judge(kernels, fitting.CONSTANTS)}")
    if options.steps:
        fitted = fitting.fit(kernels, options.steps)
        print(f"fitted constants:  {fitting.judge(kernels, fitted)}")
        print(*(f"    {name}: float = {value:.3g}" for name, value in dataclasses.asdict(fitted).items()), sep="\n")


if __name__ == "__main__":
    main()
