"""Runs every case of the OpInfo suite, or one shard. A second run resumes the first, and retries its failures."""

import argparse
import gc
import json
import logging
import re
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from opinfo_cases import all_cases, database
from opinfo_check import Outcome, run

BAD = ("failed", "crashed")


def read_results(folder):
    """The latest record of each case."""
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    return {record["case"]: record for record in sorted(map(json.loads, lines), key=lambda record: record["at"])}


def summary(records):
    counts = Counter(record["status"] for record in records)
    listed = ", ".join(f"{counts[status]} {status}" for status in ("passed", "excused", "skipped", *BAD))
    return f"{len({record['op'] for record in records})} ops, {counts.total()} cases: {listed}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder for the results, which shards may share")
    parser.add_argument("--shard", default="1/1", help="2/8 is the second of eight")
    parser.add_argument("--only", default="", help="a regular expression for names such as 'add-float32-0'")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", action="store_true", help="with no GPU, also compile each kernel for sm_90")
    options = parser.parse_args()
    shard, shards = map(int, options.shard.split("/"))
    if not 1 <= shard <= shards:
        parser.error(f"there is no shard {options.shard}")
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    database()
    gc.freeze()  # The database is millions of objects, which each collection would walk.

    cases = [case for case in all_cases(options.seed) if re.search(options.only, str(case))][shard - 1 :: shards]
    options.results.mkdir(parents=True, exist_ok=True)
    known = read_results(options.results)
    # Failures come last, so that a case which kills the process cannot keep the others from running.
    pending = [case for case in cases if str(case) not in known]
    pending += [case for case in cases if known.get(str(case), {}).get("status") in BAD]
    with (options.results / f"{shard}-of-{shards}.jsonl").open("a", buffering=1) as log:

        def note(case, outcome):
            known[str(case)] = {"case": str(case), "op": case.op, "at": time.time(), **outcome._asdict()}
            log.write(json.dumps(known[str(case)]) + "\n")

        for case in pending:
            note(case, Outcome("crashed", "the process ended during this case"))
            note(case, outcome := run(case, options.compile))
            if outcome.status == "failed":
                print(outcome.detail, flush=True)
    records = [known[str(case)] for case in cases]
    print(summary(records))
    return any(record["status"] in BAD for record in records)


if __name__ == "__main__":
    sys.exit(main())
