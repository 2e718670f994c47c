"""From PyTorch programs to graphs of primitives, and the `torch.compile` backend."""
