"""What "matches eager" means, and how to run the two references, eager and float64, with no side effects."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from tfuse.frontend.importing.torch_higher_order import is_higher_order
from tfuse.frontend.torch_private import OpOverload, TorchDispatchMode, is_mutable, pytree

aten = torch.ops.aten
ULPS = 8  # of a tensor's largest value; floats narrower than 32 bits get 1
_WIDENED = (torch.float16, torch.bfloat16, torch.float32)


def mismatch(actual: Any, eager: Any, exact: Any) -> str | None:
    """How `actual` breaks the rule: against float64, at most twice eager's error, and a few units in the last place."""
    if not (isinstance(actual, torch.Tensor) and isinstance(eager, torch.Tensor)):
        same = type(actual) is type(eager) and (repr(actual) == repr(eager) or actual == eager)
        return None if same else f"is {actual!r}, but {eager!r} in eager"
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        return f"is {actual.dtype} {tuple(actual.shape)}, but {eager.dtype} {tuple(eager.shape)} in eager"
    actual, eager = actual.detach(), eager.detach()
    exact = exact.detach() if isinstance(exact, torch.Tensor) and exact.shape == eager.shape else eager
    if not eager.numel():
        return None
    if eager.is_floating_point() or eager.is_complex():
        unit = torch.finfo(eager.dtype).eps * (ULPS if eager.dtype.itemsize > 2 else 1)
        actual, eager, exact = (x.cdouble() if x.is_complex() else x.double() for x in (actual, eager, exact))
        finite = eager.isfinite() & exact.isfinite()
        largest = [float(x.abs().where(finite, 0).max()) for x in (eager - exact, exact)]
        allowed = 2 * largest[0] + unit * largest[1]
        # Where eager overflows and float64 does not, either will do.
        odd = (
            (actual == eager)
            | (actual.isnan() & eager.isnan())
            | ((actual - exact).abs() <= unit * exact.abs().nan_to_num(posinf=0))
        )
        wrong = ~torch.where(finite, (actual - exact).abs() <= allowed, odd)
        limit = f"; an error of {allowed:.2g} is allowed"
    else:
        # A rounding may decide a comparison, and then eager and float64 disagree.
        wrong, limit = (actual != eager) & (actual != exact), ""
    if not wrong.any():
        return None
    at = tuple(int(n) for n in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    ours, theirs, true = (f"{x[at].item():.9g}" if limit else x[at].item() for x in (actual, eager, exact))
    count = f"{int(wrong.sum())} of {wrong.numel()} elements"
    return f"is wrong in {count}: {list(at)} is {ours}, but {theirs} in eager and {true} in float64{limit}"


def copied(tensor: torch.Tensor, wide: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """A leaf for the memory that the tensor spans, and a tensor with its layout and alignment that derives from it."""
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    lead = int(tensor.storage_offset()) % 16 if tensor.numel() else 0
    span = tensor.detach().as_strided([lead + reach if tensor.numel() else 0], [1], tensor.storage_offset() - lead)
    dtype = torch.float64 if wide and tensor.dtype in _WIDENED else tensor.dtype
    leaf = span.to(dtype, copy=True).requires_grad_(tensor.requires_grad)
    return leaf, (leaf.clone() if leaf.requires_grad else leaf).as_strided(tensor.shape, tensor.stride(), lead)


def gradient_for(result: torch.Tensor) -> torch.Tensor:
    """Values that every dtype holds, and that are the same for each run."""
    with torch.no_grad():
        position = torch.arange(result.numel(), device=result.device).view(result.shape)
        return (((position * position % 8191 * 31 + position + 5) % 17 - 8) / 4).to(result.dtype)


def same_random_state() -> AbstractContextManager[None]:
    return torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else [])


def _draws(op: Any) -> bool:
    """Attention is tagged so whether it drops anything or not."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and "attention" not in op.__name__


class _Mode(TorchDispatchMode):
    """It sees the ops inside branches and loops too."""

    supports_higher_order_operators = True

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        def inside(body: Callable[..., Any], *operands: Any) -> Any:
            with self:
                return body(*operands)

        if is_higher_order(op):
            args = [partial(inside, arg) if callable(arg) and not isinstance(arg, OpOverload) else arg for arg in args]
        return op(*args, **(kwargs or {}))


class Draws(_Mode):
    """Keeps what each random op gives, since the same seed gives other numbers in float64."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.drawn: dict[Any, deque[Any]] = defaultdict(deque)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.run(op, args, kwargs)
        if _draws(op):
            self.drawn[op].append(pytree.tree_map_only(torch.Tensor, torch.clone, result))
        return result


class Widening(_Mode):
    """Makes float64 of each float that is made or cast to, float8 aside, and repeats eager's random numbers."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = draws

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.dtype in _WIDENED:
                return value.double()
            return torch.float64 if isinstance(value, torch.dtype) and value in _WIDENED else value

        if not _draws(op):
            args, kwargs = (args, kwargs) if op is aten.view.dtype else pytree.tree_map(wide, (args, kwargs))
            return pytree.tree_map(wide, self.run(op, args, kwargs))
        if not self._draws.drawn.get(op):
            raise RuntimeError(f"{op} would draw other random numbers than eager's")
        drawn = pytree.tree_map(wide, self._draws.drawn[op].popleft())
        if op is aten.native_dropout.default and args[2] is not False:
            return args[0] * drawn[1] * (1 / (1 - args[1]) if args[1] < 1 else 0), drawn[1]
        return args[0].copy_(drawn) if is_mutable(op) else drawn
