"""From PyTorch programs to graphs of primitives: the backend, `fuse` and `explain`."""
