"""What a workload is, and one call of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

Function = Callable[..., Any]


@dataclass(frozen=True)
class Workload:
    """A function of plain PyTorch and the arguments to time it on."""

    name: str
    fn: Function
    inputs: Callable[[], Sequence[Any]]  # called with the default device set and the generator seeded
    _: KW_ONLY
    family: str = "user"
    train: bool = False  # a call is forward and backward
    linear: bool = False  # backward reads none of the inputs, so the copy leaves them out
    dynamic: bool = False  # compiled for symbolic shapes
    standalone: bool = False  # tfuse compiles it with `tfuse.fuse`
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for that call of `tfuse.fuse`
    breaks: bool = False  # its graph may break
    cudagraphs: bool = False  # compiled in the mode that replays CUDA graphs
    bytes: int | None = None  # the least traffic, where it is not every input and output once
    flops: int = 0  # of the matrix products that cannot be skipped, backward's too
    model: bool = False  # a whole model: its graph may break, and no copy stands beside it
    # For a random function: from a call's outputs and gradients, the function with that call's draws fixed.
    replay: Callable[[list[Tensor], list[Tensor]], Function] | None = None
    sweep: tuple[str, str, int] | None = None  # the curve that it is a point of, the size that varies, and its value

    def arguments(self, device: str) -> tuple[Any, ...]:
        """New arguments, with the same values each time."""
        if not callable(self.inputs):
            raise TypeError(f"the inputs of {self.name} must be a function that makes the arguments")
        torch.manual_seed(0)
        with torch.device(device):
            made = self.inputs()
        if not isinstance(made, tuple | list):
            raise TypeError(f"the inputs of {self.name} must be a tuple of arguments, not {type(made).__name__}")
        return tuple(made)


def tensors(tree: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts. A module stands for its parameters."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, torch.nn.Module):
        return list(tree.parameters())
    children = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple | list) else ()
    return [tensor for child in children for tensor in tensors(child)]


class Step:
    """Calling it runs `fn(*args)`, and the backward pass if `train`. It returns the outputs and the gradients."""

    def __init__(self, fn: Function, args: Sequence[Any], train: bool) -> None:
        self.fn, self.args, self.train = fn, args, train
        self.cotangents: list[Tensor] | None = None
        self._leaves = [tensor for tensor in tensors(args) if tensor.requires_grad]

    def __call__(self) -> tuple[list[Tensor], list[Tensor]]:
        outputs = tensors(self.fn(*self.args))
        if not self.train:
            return outputs, []
        roots = [output for output in outputs if output.requires_grad]
        if not roots:
            raise ValueError("train=True, but no output depends on an input that requires a gradient")
        if self.cotangents is None:
            self.cotangents = [_cotangent(root, seed) for seed, root in enumerate(roots, start=1)]
        gradients = torch.autograd.grad(roots, self._leaves, self.cotangents, materialize_grads=True)
        return outputs, list(gradients)


def _cotangent(output: Tensor, seed: int) -> Tensor:
    """Laid out as the output is. The values depend on neither its strides nor its dtype: bfloat16 fits any."""
    generator = torch.Generator(output.device).manual_seed(seed)
    values = torch.randn(output.shape, generator=generator, device=output.device, dtype=torch.bfloat16)
    return torch.empty_like(output).copy_(values)


def least_bytes(workload: Workload, args: Sequence[Any], outputs: list[Tensor], gradients: list[Tensor]) -> int:
    """The traffic of a perfect compiler: each pass reads what it needs once and writes its results once."""
    if workload.bytes is not None:
        return workload.bytes
    read, written, returned = (sum(tensor.nbytes for tensor in tensors(tree)) for tree in (args, outputs, gradients))
    backward = written + returned + (0 if workload.linear else read)
    return read + written + (backward if workload.train else 0)
