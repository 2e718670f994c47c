"""Checks many random programs, or one shard of them. A second run resumes the first, and retries its failures."""

import random
import sys
import time
from collections import Counter

from fuzz_check import check, random_case, shrunk
from fuzz_large import check_kernels, random_large_case
from fuzz_shards import common_options, prepare
from verifiers import verifying

FINE = ("passed", "untraceable")


def outcome(case, also_compile):
    """Its status, and its error."""
    try:
        plans = check_kernels(case) if case.large else check(case, also_compile)
        return "untraceable" if plans is None else "passed", None
    except Exception as error:
        return "failed", error


def brief(value):
    """As Python, less the fields that have their defaults."""
    if not hasattr(value, "_fields"):
        return f"({''.join(f'{brief(item)}, ' for item in value)})" if isinstance(value, tuple) else repr(value)
    defaults = value._field_defaults
    fields = [(name, item) for name, item in value._asdict().items() if name not in defaults or item != defaults[name]]
    return (
        f"{type(value).__name__}({', '.join(f'{name}=' * (name in defaults) + brief(item) for name, item in fields)})"
    )


def summary(records):
    counts, entries = (Counter(record[field] for record in records) for field in ("status", "entry"))
    mean = sum(record["seconds"] for record in records) / max(len(records), 1)
    return (
        f"{len(records)} programs: {counts['passed']} passed, {counts['failed']} failed, {counts['crashed']} crashed, "
        f"{counts['untraceable']} that PyTorch cannot trace; "
        f"{dict(entries)}; {sum(record['grad'] for record in records)} with gradients; {mean:.3f} CPU-seconds each"
    )


def main():
    parser = common_options(__doc__, programs=20000)
    parser.add_argument("--compile", type=int, default=100, help="with no GPU, compile one in this many for sm_90 too")
    parser.add_argument("--large", action="store_true", help="run nothing, and compile for the sizes of real models")
    options, shard = prepare(parser, FINE)
    with shard.recording() as write, verifying():
        for seed in shard.pending():
            start, also_compile = time.process_time(), seed % options.compile == 0
            case = (random_large_case if options.large else random_case)(random.Random(seed))
            record = {"seed": seed, "entry": case.entry, "grad": any(spec.grad for spec in case.program.inputs)}
            write(record, status="crashed", seconds=0)
            status, error = outcome(case, also_compile)
            write(record, status=status, seconds=time.process_time() - start)
            if error:
                small = shrunk(case, lambda smaller: type(outcome(smaller, also_compile)[1]) is type(error))  # noqa: B023
                print(f"seed {seed}: {outcome(small, also_compile)[1]!r:.400}\n    {brief(small)},", flush=True)
    print(summary(shard.records().values()))
    return shard.has_failures()


if __name__ == "__main__":
    sys.exit(main())
