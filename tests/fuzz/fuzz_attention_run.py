"""Checks many programs that resemble attention, or one shard of them. A second run resumes the first."""

import random
import signal
import sys
import time
from collections import Counter
from functools import partial

from fuzz_attention_check import check_attention, random_attention_case, shrunk_attention
from fuzz_run import brief
from fuzz_shards import common_options, prepare
from verifiers import verifying


class _OutOfTime(BaseException):
    """No handler of errors on its way takes it for one."""


def _stop(*_):
    raise _OutOfTime


def outcome(case, also_compile, seconds):
    """The fields of its record, and its error."""
    signal.signal(signal.SIGPROF, _stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        return {"status": "passed", "uses": check_attention(case, also_compile)}, None
    except Exception as error:
        return {"status": "failed"}, error
    except _OutOfTime:
        return {"status": "slow"}, None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def summary(records):
    counts = Counter(record["status"] for record in records)
    used = Counter(name for record in records for name in record.get("uses", ()))
    mean = sum(record["seconds"] for record in records) / max(len(records), 1)
    return (
        f"{len(records)} programs: {counts['passed']} passed, {counts['failed']} failed, {counts['crashed']} crashed, "
        f"{counts['slow']} given up; {sum(record['grad'] for record in records)} with gradients. Of those that passed, "
        f"{used['dot']} had a dot, {used['descriptor']} a descriptor, {used['bounded']} a bounded loop and "
        f"{used['recomputed']} a backward that recomputes, and {used['compiled']} were compiled for sm_90; "
        f"{mean:.1f} CPU-seconds each"
    )


def _shrunk(case, error, run):
    least = shrunk_attention(case, lambda own: type(run(own)[1]) is type(error))
    return least, run(least)[1] or error


def main():
    parser = common_options(__doc__, programs=1000)
    parser.add_argument("--compile", type=int, default=10, help="with no GPU, compile one in this many for sm_90 too")
    parser.add_argument("--no-shrink", action="store_true", help="print each failure as it was drawn")
    parser.add_argument("--seconds", type=int, default=120, help="of CPU time, after which a program is given up")
    options, shard = prepare(parser, ("passed", "slow"))
    with shard.recording() as write, verifying():
        for seed in shard.pending():
            start, case = time.process_time(), random_attention_case(random.Random(seed))
            run = partial(outcome, also_compile=seed % options.compile == 0, seconds=options.seconds)
            record = {"seed": seed, "grad": bool(case.program.learned)}
            write(record, status="crashed", seconds=0)
            fields, error = run(case)
            write(record, **fields, seconds=time.process_time() - start)
            if error and not options.no_shrink:
                case, error = _shrunk(case, error, run)
            if error:
                print(f"seed {seed}: {error!r:.400}\n    {brief(case)},", flush=True)
    print(summary(shard.records().values()))
    return shard.has_failures()


if __name__ == "__main__":
    sys.exit(main())
