"""Fits the cost model's constants. It alone in `perf` reaches into the compiler, whose insides it measures."""
