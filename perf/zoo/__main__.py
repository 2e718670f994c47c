"""`python -m perf.zoo`: runs each model in a process of its own, so that one's failure does not stop the others."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from ..suites.zoo import MODELS

QUOTED_LINES = 25


def run(name: str, size: str, lock: Path, timeout: float) -> bool:
    command = [sys.executable, "-m", f"{__package__}.worker", name, size, str(lock)]
    root, environment = Path(__file__).parents[2], {"OMP_NUM_THREADS": "1", **os.environ}
    try:
        done = subprocess.run(command, cwd=root, env=environment, timeout=timeout, stderr=subprocess.PIPE, text=True)
    except subprocess.TimeoutExpired:
        print(f"{name:<33}FAILED it took over {timeout:g} s", flush=True)
        return False
    if done.returncode < 0:
        print(f"{name:<33}FAILED its process died of signal {-done.returncode}", flush=True)
    if done.returncode:
        print(
            "".join(f"{name}: {line}\n" for line in done.stderr.splitlines()[-QUOTED_LINES:]), end="", file=sys.stderr
        )
    return done.returncode == 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        f"python -m {__package__}",
        description="Check whole models against eager, in training and inference, and report what is left to PyTorch. "
        "On a GPU they run at real size in bfloat16, and otherwise at tiny size in float32.",
    )
    parser.add_argument("pattern", nargs="?", default="", help=f"a regular expression for some of {', '.join(MODELS)}")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="models at a time; by default one a core")
    parser.add_argument("--timeout", type=float, default=500, help="seconds that one model may take")
    args = parser.parse_args(argv)
    try:
        names = [name for name in MODELS if re.search(args.pattern, name)]
    except re.error as error:
        parser.error(f"{args.pattern!r} is not a regular expression: {error}")
    if not names or args.jobs < 1:
        parser.error("--jobs must be at least 1" if names else f"no model matches {args.pattern!r}")
    size = "real" if torch.cuda.is_available() else "tiny"
    print(f"{'model':<22}{'mode':<11}verdict plans  compile s  fallbacks", flush=True)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(lambda name: run(name, size, Path(folder) / "lock", args.timeout), names))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
