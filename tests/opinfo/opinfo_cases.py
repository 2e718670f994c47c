"""The cases of the differential suite, drawn from PyTorch's OpInfo database."""

import random
import zlib
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import torch
from harness import DEVICE
from torch.utils._pytree import tree_leaves, tree_map_only

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
LAYOUTS = ("dense", "gaps", "permuted")
SAMPLES = 3  # of each op in each dtype
# PyTorch does not say which of equal elements these put first, and its CPU and GPU kernels differ.
UNORDERED_TIES = ("topk", "sort", "argsort", "msort")
MAX_INTERPRETED = 50_000  # elements of a sample; larger ones take minutes with no GPU
MAX_INTERPRETED_SORT = 1000  # since ranking compares every pair


@cache
def database():
    """The ops by name. Importing them takes seconds, so it waits until a case runs."""
    # The import would otherwise freeze the flags of `torch.backends` for every other test in the process.
    with mock.patch.object(torch.backends, "disable_global_flags", create=True):
        from torch.testing._internal import common_methods_invocations as module

    # Random ops are wrapped in a function that reseeds, which would keep Dynamo from tracing them.
    module.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in module.op_db}


class Case(NamedTuple):
    op: str
    dtype: torch.dtype
    number: int
    seed: int = 0

    def __str__(self):
        return f"{self.op}-{str(self.dtype).removeprefix('torch.')}-{self.number}"

    @property
    def key(self):
        """The same for the cases of one op and dtype, in every process."""
        return zlib.crc32(f"{self.op} {self.dtype} {self.seed}".encode())

    @property
    def layout(self):
        layout = LAYOUTS[(self.key + self.number) % len(LAYOUTS)]
        # On CUDA, eager's gradient of an average in channels-last ignores the padding, so it is no reference.
        is_wrong = DEVICE == "cuda" and layout == "permuted" and self.op.endswith((".avg_pool1d", ".avg_pool2d"))
        return "dense" if is_wrong else layout

    @property
    def dynamic(self):
        return (self.key // len(LAYOUTS) + self.number) % SAMPLES == 0


def all_cases(seed=0):
    """Ordered so that a run which is cut short has still seen every op."""
    return [
        Case(name, dtype, number, seed)
        for number in range(SAMPLES)
        for dtype in DTYPES
        for name, op in database().items()
        if op.supports_dtype(dtype, DEVICE)
    ]


@cache
def shuffled_cases(seed):
    cases = all_cases(seed)
    return random.Random(seed).sample(cases, len(cases))


def calls(case):
    """The case's sample as a function and its arguments, then the op's other samples, in case eager rejects it."""
    op = database()[case.op]
    differentiable = op.supports_autograd and case.dtype in op.supported_backward_dtypes(DEVICE)
    torch.manual_seed(case.key)
    random.seed(case.key)
    # `op.sample_inputs` walks the stack for a running test, which takes as long as a case does.
    samples = list(op.sample_inputs_func(op, DEVICE, case.dtype, differentiable and case.dtype.is_floating_point))
    most = MAX_INTERPRETED_SORT if case.op in UNORDERED_TIES else MAX_INTERPRETED
    samples = [sample for sample in samples if DEVICE == "cuda" or _elements(sample) <= most] or samples
    random.Random(case.key).shuffle(samples)
    for position in range(len(samples)):
        sample = samples[(position + case.number) % len(samples)]
        if case.op in UNORDERED_TIES and case.dtype != torch.bool and not sample.kwargs.get("stable"):
            sample.input = _distinct(sample.input)
        yield (
            _sorted_topk if case.op == "topk" and sample.args[3:] == (False,) else op.op,
            map_leaves(torch.Tensor, partial(laid_out, case.layout), (sample.input, sample.args, sample.kwargs)),
        )


def _sorted_topk(x, k, dim, *settings):
    """With `sorted=False` any order is right."""
    values, positions = torch.topk(x, k, dim, *settings)
    positions, order = positions.sort(dim)
    return values.gather(dim, order), positions


def _distinct(x):
    """Up to 256 elements, the values differ in bfloat16 too."""
    values = torch.randperm(x.numel(), device=x.device).view(x.shape) - x.numel() // 2
    return values.to(x.dtype).requires_grad_(x.requires_grad)


def _elements(sample):
    return sum(leaf.numel() for leaf in tree_leaves((sample.input, sample.args)) if isinstance(leaf, torch.Tensor))


def map_leaves(kind, function, tree):
    return tree_map_only(kind, function, tree, is_leaf=lambda node: isinstance(node, torch.Size))


def laid_out(layout, tensor):
    """The same values, with a gap after each or with the second dimension innermost. Other layouts are kept."""
    if layout == "dense" or tensor.layout != torch.strided or not tensor.is_contiguous() or tensor.dim() == 0:
        return tensor
    values = tensor.detach()
    if layout == "gaps":
        moved = torch.stack([torch.ones_like(values), values], -1)[..., 1]
    else:
        inner = 1 if tensor.dim() > 2 else 0
        moved = values.movedim(inner, -1).contiguous().movedim(-1, inner)
    return moved.requires_grad_(tensor.requires_grad)
