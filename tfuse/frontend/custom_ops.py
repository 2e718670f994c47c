"""The ops that tfuse adds to PyTorch, so that tracing can carry them to the importer."""

from collections.abc import Sequence

import torch

from tfuse.errors import ArgumentError


@torch.library.custom_op("tfuse::cut", mutates_args=())
def _cut(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


_cut.register_fake(lambda x: torch.empty_like(x))
_cut.register_autograd(lambda context, gradient: _cut(gradient))


def cut(x: torch.Tensor) -> torch.Tensor:
    """The values of `x`, in a new tensor. No kernel computes across it, forward or backward."""
    if not isinstance(x, torch.Tensor):
        raise ArgumentError(f"tfuse.cut takes a tensor, not {type(x).__name__}")
    result: torch.Tensor = _cut(x)
    return result


@torch.library.custom_op("tfuse::exponentials", mutates_args=())
def exponentials(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A shift for each slice along `dim`, and the sum of `exp(x - shift)`. One fold gives both."""
    shift = x.amax(dim, keepdim=True).clamp(min=torch.finfo(x.dtype).min)
    return shift, (x - shift).exp().sum(dim, keepdim=True)


exponentials.register_fake(lambda x, dim: (x.sum(dim, keepdim=True), x.sum(dim, keepdim=True)))


@torch.library.custom_op("tfuse::fast_exp", mutates_args=())
def fast_exp(x: torch.Tensor) -> torch.Tensor:
    """`exp` for results that matter only next to 1, as a softmax's do."""
    return x.exp()


fast_exp.register_fake(lambda x: x.exp())


@torch.library.custom_op("tfuse::random_bits", mutates_args=())
def random_bits(seed: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """64 bits for each element: a pure function of the seed and its position, so backward can draw them again."""
    raise NotImplementedError("only generated kernels compute tfuse::random_bits")


random_bits.register_fake(lambda seed, size: seed.new_empty(size))

# A seed is an ordinary `randint` over this range, so that tracing knows it for random.
SEED_RANGE = (-(2**63), 2**63 - 1)


def is_seed(op: object, args: Sequence[object]) -> bool:
    return op is torch.ops.aten.randint.low and args[2] == [] and tuple(args[:2]) == SEED_RANGE
