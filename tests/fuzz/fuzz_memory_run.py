"""Checks the numbers and the memory of many programs around a large product. A second run resumes the first."""

import random
import sys
import time
from collections import Counter

from fuzz_memory import check_memory, random_memory_case
from fuzz_shards import common_options, prepare
from verifiers import verifying


def main():
    _, shard = prepare(common_options(__doc__, programs=1000), ("passed",))
    with shard.recording() as write, verifying():
        for seed in shard.pending():
            start, case = time.process_time(), random_memory_case(random.Random(seed))
            write({"seed": seed}, status="crashed")
            try:
                write({"seed": seed}, status="passed", uses=check_memory(case), seconds=time.process_time() - start)
            except Exception as error:
                write({"seed": seed}, status="failed")
                print(f"seed {seed}: {error!r:.400}\n    {case},", flush=True)
    records = shard.records().values()
    print(dict(Counter(name for record in records for name in (record["status"], *record.get("uses", ())))))
    return shard.has_failures()


if __name__ == "__main__":
    sys.exit(main())
