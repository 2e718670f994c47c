"""Checks many random programs, or one shard of them. A second run resumes the first, and retries its failures."""

import random
import sys
import time
from collections import Counter

from fuzz_check import check, random_case, random_product_case, shrunk, uses
from fuzz_large import check_kernels, random_large_case, random_large_product_case
from fuzz_shards import common_options, prepare
from verifiers import verifying

FINE = ("passed", "untraceable")


def outcome(case, also_compile):
    """The fields of its record, and its error."""
    try:
        plans = check_kernels(case) if case.large else check(case, also_compile)
        return {"status": "untraceable" if plans is None else "passed", "uses": uses(plans or ())}, None
    except Exception as error:
        return {"status": "failed"}, error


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
    used = Counter(name for record in records for name in record.get("uses", ()))
    mean = sum(record["seconds"] for record in records) / max(len(records), 1)
    return (
        f"{len(records)} programs: {counts['passed']} passed, {counts['failed']} failed, {counts['crashed']} crashed, "
        f"{counts['untraceable']} that PyTorch cannot trace; "
        f"{dict(entries)}; {sum(record['grad'] for record in records)} with gradients; "
        f"{used['dot']} with a dot, {used['descriptor']} with a descriptor; {mean:.3f} CPU-seconds each"
    )


def main():
    parser = common_options(__doc__, programs=20000)
    parser.add_argument("--compile", type=int, default=100, help="with no GPU, compile one in this many for sm_90 too")
    parser.add_argument("--large", action="store_true", help="run nothing, and compile for the sizes of real models")
    parser.add_argument("--products", action="store_true", help="draw programs around generated matrix products")
    options, shard = prepare(parser, FINE)
    small, large = (
        (random_product_case, random_large_product_case) if options.products else (random_case, random_large_case)
    )
    draw = large if options.large else small
    with shard.recording() as write, verifying():
        for seed in shard.pending():
            start, also_compile = time.process_time(), seed % options.compile == 0
            case = draw(random.Random(seed))
            record = {"seed": seed, "entry": case.entry, "grad": any(spec.grad for spec in case.program.inputs)}
            write(record, status="crashed", seconds=0)
            fields, error = outcome(case, also_compile)
            write(record, **fields, seconds=time.process_time() - start)
            if error:
                least = shrunk(case, lambda smaller: type(outcome(smaller, also_compile)[1]) is type(error))  # noqa: B023
                print(f"seed {seed}: {outcome(least, also_compile)[1]!r:.400}\n    {brief(least)},", flush=True)
    print(summary(shard.records().values()))
    return shard.has_failures()


if __name__ == "__main__":
    sys.exit(main())
