"""`tfuse-perf run`: compiles workloads in parallel processes, which then take turns on the GPU."""
