"""A long run of a fuzzer: its seeds are dealt to shards, which keep their records in one folder and can resume."""

import argparse
import gc
import json
import logging
import os
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from ptx.run import simulating


class Shard:
    """`fine` holds the statuses that need no second try. With an `arch`, kernels run as the PTX for it."""

    def __init__(self, folder, seeds, number, count, fine, arch):
        self.folder, self.seeds, self.fine, self.arch = folder, seeds[number - 1 :: count], fine, arch
        self._log = folder / f"{number}-of-{count}.jsonl"

    def records(self):
        """The latest record of each seed, from every shard. A kill may have cut a line short."""
        lines = (line for path in self.folder.glob("*.jsonl") for line in path.read_text().splitlines())
        records = (json.loads(line) for line in lines if line.endswith("}"))
        return {record["seed"]: record for record in sorted(records, key=lambda record: record["at"])}

    def pending(self):
        """Failures come last, so that a program which kills the process cannot keep the others from running."""
        known = self.records()
        seeds = (seed for seed in self.seeds if seed not in known or known[seed]["status"] not in self.fine)
        return sorted(seeds, key=known.__contains__)

    def has_failures(self):
        """A shard with no seeds answers for the whole folder."""
        own = (record for seed, record in self.records().items() if not self.seeds or seed in self.seeds)
        return any(record["status"] not in self.fine for record in own)

    @contextmanager
    def recording(self):
        """Gives a function that writes a record. It starts on a new line, in case the last one was cut short."""
        with self._log.open("a", buffering=1) as log, simulating(self.arch) if self.arch else nullcontext() as launches:
            log.write("\n")
            yield lambda record, **fields: log.write(json.dumps(record | fields | {"at": time.time()}) + "\n")
        if launches:
            print(f"Launches: {dict(launches)}")


def common_options(description, programs):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("results", type=Path, help="the folder for the results, which shards may share")
    parser.add_argument("--programs", type=int, default=programs, help="in all shards; 0 only prints the count")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--shard", default="1/1", help="2/8 is the second of eight")
    parser.add_argument("--simulate", type=int, metavar="ARCH", help="with no GPU, run the PTX for sm_80 or sm_90")
    return parser


def prepare(parser, fine):
    """Set the process up for a long run. Returns the options, and the shard that they name."""
    options = parser.parse_args()
    number, count = map(int, options.shard.split("/"))
    if not 1 <= number <= count:
        parser.error(f"there is no shard {options.shard}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "tfuse found no GPU")
    logging.disable(logging.ERROR)
    gc.freeze()
    gc.set_threshold(50_000)
    options.results.mkdir(parents=True, exist_ok=True)
    os.environ["TFUSE_CACHE_DIR"] = str(options.results / "cache")
    seeds = range(options.first, options.first + options.programs)
    return options, Shard(options.results, seeds, number, count, fine, options.simulate)
