"""tfuse's benchmark suite, regression gate and dashboard. `python -m perf --help` lists the commands."""
