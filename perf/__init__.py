"""tfuse's benchmark suite, regression gate and dashboard. `tfuse-perf --help` lists the commands.

The folder `perf` is installed as `tfuse_perf`. It runs under either name, so its imports are relative.
"""

COMMAND = "python -m perf" if __name__ == "perf" else "tfuse-perf"
