"""The ops that tfuse adds to PyTorch, so that tracing can carry them to the importer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tfuse.errors import ArgumentError
from tfuse.frontend.torch_private import pytree, suggest_memory_format
from tfuse.graph.pointwise import compute_dtype
from tfuse.runtime import support

Ints = Sequence[int]
Results = TypeVar("Results")
# The ops of `F.interpolate`, each with its filter.
MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"], "linear"),
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear-antialiased",
    "_upsample_bicubic2d_aa": "cubic-antialiased",
}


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


@torch.library.custom_op("tfuse::within", mutates_args=())
def _within(position: torch.Tensor, first: torch.Tensor, last: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The values of `x`, for a softmax whose weights are known to be 0 before the first and after the last."""
    return x.clone()


_within.register_fake(lambda *args: torch.empty_like(args[-1]))


@torch.library.custom_op("tfuse::random_bits", mutates_args=())
def random_bits(seed: torch.Tensor, size: Sequence[int], is_half: bool = False) -> torch.Tensor:
    """64 or 32 bits for each element: a pure function of the seed and its position, so backward can draw again."""
    raise NotImplementedError("only generated kernels compute tfuse::random_bits")


random_bits.register_fake(lambda seed, size, is_half=False: seed.new_empty(size))


@torch.library.custom_op("tfuse::checked", mutates_args=())
def checked(x: torch.Tensor, holds: torch.Tensor, complaint: str) -> torch.Tensor:
    """The values of `x`. It raises, or on a GPU trips an assertion, unless the condition holds for each."""
    torch.ops.aten._assert_async.msg(holds.all(), complaint)
    return x.clone()


checked.register_fake(lambda x, holds, complaint: torch.empty_like(x))


@torch.library.custom_op("tfuse::sort_positions", mutates_args=())
def _sort_positions(x: torch.Tensor, bound: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The stable sort of a vector of positions, which lie from 0 to below `bound`."""
    values, order = x.sort(stable=True)
    return values, order


_sort_positions.register_fake(lambda x, bound: (x.new_empty(x.shape), x.new_empty(x.shape)))


@torch.library.custom_op("tfuse::selected", mutates_args=())
def _selected(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True) -> tuple[torch.Tensor, torch.Tensor]:
    """A `topk` that takes one element after another."""
    values, order = x.topk(k, dim, largest)
    return values, order


@torch.library.custom_op("tfuse::sum_in_blocks", mutates_args=())
def _sum_in_blocks(x: torch.Tensor, dim: int, block: int, dtype: torch.dtype) -> torch.Tensor:
    """A `cumsum` along a negative `dim`, whose blocks are summed side by side."""
    return x.cumsum(dim, dtype=dtype)


_sum_in_blocks.register_fake(lambda x, dim, block, dtype: x.cumsum(dim, dtype=dtype))


@torch.library.custom_op("tfuse::sliding", mutates_args=())
def _sliding(x: torch.Tensor, dim: int, count: int, size: int, step: int, before: int, dilation: int) -> torch.Tensor:
    """For each of `size` taps, along a new first dimension, what `count` windows along `dim` hold there, or 0."""
    raise NotImplementedError("it is only traced, inside a decomposition")


@_sliding.register_fake
def _slid(x: torch.Tensor, dim: int, count: int, size: int, *_: int) -> torch.Tensor:
    shape = list(x.shape)
    shape[dim] = count
    return x.new_empty(size, *shape)


def _depthwise(x: torch.Tensor, weight: torch.Tensor, step: Ints, padding: Ints, dilation: Ints) -> torch.Tensor:
    """Its result is not rounded, and neither are its gradients."""
    result = torch.convolution(x, weight, None, step, padding, dilation, False, [0] * len(step), x.shape[1])
    return result.to(compute_dtype(x.dtype))


def _depthwise_backward(
    gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, step: Ints, padding: Ints, dilation: Ints,
    of_weight: bool,
) -> torch.Tensor:  # fmt: skip
    settings = step, padding, dilation, False, [0] * len(step), x.shape[1], [not of_weight, of_weight, False]
    result: torch.Tensor = torch.ops.aten.convolution_backward(gradient, x, weight, None, *settings)[of_weight]
    return result.to(compute_dtype(x.dtype))


_selected.register_fake(lambda x, *args: tuple(x.topk(*args)))
for _op in (_depthwise, _depthwise_backward):
    torch.library.custom_op(f"tfuse::{_op.__name__[1:]}", _op, mutates_args=()).register_fake(_op)
_peeled_product = torch.library.custom_op("tfuse::peeled_product", support.peeled_product, mutates_args=())
_peeled_product.register_fake(lambda a, b, bias: a.new_empty(a.shape[0], b.shape[1]))
wide_product = torch.library.custom_op("tfuse::wide_product", support.wide_product, mutates_args=())
wide_product.register_fake(lambda a, b: a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32))


def _wide_product_backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = context.saved_tensors
    gradient = gradient.to(a.dtype)
    return gradient.bmm(b.mT), a.mT.bmm(gradient)


wide_product.register_autograd(
    _wide_product_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def _decomposed(op: Any, blank: Callable[..., Results], *args: Any) -> Results:
    """An op on real tensors, which is needed where tracing folds a constant or the op is left to PyTorch."""
    from tfuse.frontend.ops.lowering import DECOMPOSITIONS  # They are registered for the ops of this module.

    results: Results = pytree.tree_map(torch.Tensor.copy_, blank(*args), DECOMPOSITIONS[op.default](*args))
    return results


@torch.library.custom_op("tfuse::max_pool", mutates_args=())
def max_pool(
    x: torch.Tensor, rank: int, size: Ints, step: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each window's maximum, and its position in the plane less that of the window's corner."""
    return _decomposed(torch.ops.tfuse.max_pool, _pooled, x, rank, size, step, padding, dilation, ceil_mode)


def _pooled(
    x: torch.Tensor, rank: int, size: Ints, step: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    pool = torch.ops.aten.max_pool2d_with_indices if rank == 2 else torch.ops.aten.max_pool3d_with_indices
    best, _ = pool(x, size, step, padding, dilation, ceil_mode)
    reach = max(size) * max(dilation) * sum(math.prod(x.shape[x.dim() - n :]) for n in range(rank))
    short = isinstance(reach, int) and reach < 2**15
    return best, torch.empty_like(best, dtype=torch.int16 if short else torch.int32 if reach < 2**31 else torch.int64)


@torch.library.custom_op("tfuse::interpolate", mutates_args=())
def interpolate(x: torch.Tensor, sizes: Ints, factors: Sequence[float], mode: str, aligned: bool) -> torch.Tensor:
    """`F.interpolate`, with a backward that is one op too. A factor that is not given is 0."""
    return _resized(x, sizes).copy_(_eagers("", x, [sizes], factors, mode, aligned))


@torch.library.custom_op("tfuse::interpolate_backward", mutates_args=())
def _interpolate_backward(
    x: torch.Tensor, sizes: Ints, factors: Sequence[float], mode: str, aligned: bool
) -> torch.Tensor:
    return _resized(x, sizes).copy_(
        _eagers("_backward", x, [x.shape[2:], [*x.shape[:2], *sizes]], factors, mode, aligned)
    )


def _eagers(
    suffix: str, x: torch.Tensor, sizes: Sequence[Ints], factors: Sequence[float], mode: str, aligned: bool
) -> Any:
    """PyTorch's own kernel, for where tracing folds a constant or the op is left to PyTorch."""
    name = next(name for name, own in MODES.items() if own == mode and f"{x.dim() - 2}d" in name)
    corners = [] if mode.startswith("nearest") else [aligned]
    return getattr(torch.ops.aten, name + suffix).default(x, *sizes, *corners, *(f or None for f in factors))


def _resized(x: torch.Tensor, sizes: Ints, *_: Any) -> torch.Tensor:
    return torch.empty((*x.shape[:2], *sizes), dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


max_pool.register_fake(_pooled)
interpolate.register_fake(_resized)
_interpolate_backward.register_fake(_resized)
interpolate.register_autograd(
    lambda context, gradient: (_interpolate_backward(gradient, *context.settings), None, None, None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "settings", (inputs[0].shape[2:], *inputs[2:])),
)

# A seed is an ordinary `randint` over this range, so that tracing knows it for random.
SEED_RANGE = (-(2**63), 2**63 - 1)


def is_seed(op: object, args: Sequence[object]) -> bool:
    return op is torch.ops.aten.randint.low and args[2] == [] and tuple(args[:2]) == SEED_RANGE
