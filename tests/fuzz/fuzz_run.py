"""Checks many random programs, or one shard of them. A second run resumes the first, and retries its failures."""

import argparse
import gc
import json
import logging
import os
import random
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
from fuzz_check import check, random_case, shrunk
from fuzz_large import check_kernels, random_large_case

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


def read_results(folder):
    """The latest record of each seed. A kill may have cut a line short."""
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines() if line.endswith("}"))
    return {record["seed"]: record for record in sorted(map(json.loads, lines), key=lambda record: record["at"])}


def summary(records):
    counts, entries = (Counter(record[field] for record in records) for field in ("status", "entry"))
    mean = sum(record["seconds"] for record in records) / max(len(records), 1)
    return (
        f"{len(records)} programs: {counts['passed']} passed, {counts['failed']} failed, {counts['crashed']} crashed, "
        f"{counts['untraceable']} that PyTorch cannot trace; "
        f"{dict(entries)}; {sum(record['grad'] for record in records)} with gradients; {mean:.3f} CPU-seconds each"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder for the results, which shards may share")
    parser.add_argument("--programs", type=int, default=20000, help="in all shards together; 0 only prints the count")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--shard", default="1/1", help="2/8 is the second of eight")
    parser.add_argument("--compile", type=int, default=100, help="with no GPU, compile one in this many for sm_90 too")
    parser.add_argument("--large", action="store_true", help="run nothing, and compile for the sizes of real models")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    if not 1 <= shard <= shards:
        parser.error(f"there is no shard {options.shard}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "tfuse found no GPU")
    logging.disable(logging.ERROR)
    gc.freeze()
    gc.set_threshold(50_000)

    options.results.mkdir(parents=True, exist_ok=True)
    os.environ["TFUSE_CACHE_DIR"] = str(options.results / "cache")
    known = read_results(options.results)
    seeds = range(options.first, options.first + options.programs)[shard - 1 :: shards]
    # Failures come last, so that a program which kills the process cannot keep the others from running.
    pending = sorted((s for s in seeds if s not in known or known[s]["status"] not in FINE), key=known.__contains__)
    with (options.results / f"{shard}-of-{shards}.jsonl").open("a", buffering=1) as log:
        for seed in pending:
            start, also_compile = time.process_time(), seed % options.compile == 0
            case = (random_large_case if options.large else random_case)(random.Random(seed))
            record = {"seed": seed, "entry": case.entry, "grad": any(spec.grad for spec in case.program.inputs)}
            log.write("\n" + json.dumps(record | {"status": "crashed", "at": time.time(), "seconds": 0}) + "\n")
            status, error = outcome(case, also_compile)
            record |= {"status": status, "at": time.time(), "seconds": time.process_time() - start}
            log.write(json.dumps(record) + "\n")
            if error:
                small = shrunk(case, lambda smaller: type(outcome(smaller, also_compile)[1]) is type(error))  # noqa: B023
                print(f"seed {seed}: {outcome(small, also_compile)[1]!r:.400}\n    {brief(small)},", flush=True)
    records = list(read_results(options.results).values())
    print(summary(records))
    return any(record["status"] not in FINE for record in records if not seeds or record["seed"] in seeds)


if __name__ == "__main__":
    sys.exit(main())
