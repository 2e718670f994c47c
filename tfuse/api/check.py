"""`tfuse.check`: one call against eager and float64, and on a mismatch the first segment that diverges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from tfuse.api.arguments import Call
from tfuse.api.divergence import first_divergence
from tfuse.api.fuse import Fused, as_fused
from tfuse.api.reference import Copies, Draws, Widening, copied, gradient_for, mismatch, same_random_state
from tfuse.errors import ArgumentError, MismatchError
from tfuse.frontend.options import Options
from tfuse.frontend.torch_private import pytree, uncompiled


def check(fn: Callable[..., Any], /, *args: Any, **options: Any) -> None:
    """Raise `MismatchError` unless the results, the updated tensors and the gradients of `fn(*args)` match eager.

    It runs on copies, and leaves the random state as it is. A plain function is fused for these very shapes.
    """
    parsed = Options.parse(options)
    if not callable(fn):
        raise ArgumentError(f"tfuse.check takes a function or a module, not {type(fn).__name__}")
    fused = as_fused(fn)
    fused = Fused(fn, None, parsed, static=True) if fused is None else fused._with(options)
    call = Call(fused._fn, args, {})
    found, tensors, operands = fused._prepare(call)
    labels = [*call.labels, *(f"the captured tensor of shape {tuple(t.shape)}" for t in found.captured)]

    def plainly(copies: Sequence[torch.Tensor]) -> Any:
        with Copies(found.captured, copies[len(call.tensors) :]) as swapping, uncompiled():
            return pytree.tree_map(swapping.swap, call.on(copies[: len(call.tensors)], call.numbers))

    def observe(run: Callable[[Sequence[torch.Tensor]], Any], mode: Any = None) -> dict[str, Any]:
        leaves, copies = (
            zip(*(copied(t, isinstance(mode, Widening)) for t in tensors), strict=True) if tensors else ((), ())
        )
        with same_random_state(), mode or nullcontext():
            results = pytree.tree_flatten_with_path(run(copies))[0]
            seen = {f"result{pytree.keystr(path)}": value for path, value in results}
            seen |= {f"{labels[n]} after the call": copies[n] for n in found.mutated}
            roots = [value for value in seen.values() if isinstance(value, torch.Tensor) and value.requires_grad]
            learning = [n for n, leaf in enumerate(leaves) if leaf.requires_grad]
            if roots and learning:
                seeds = list(map(gradient_for, roots))
                gradients = torch.autograd.grad(roots, [leaves[n] for n in learning], seeds, materialize_grads=True)
                for n, flat in zip(learning, gradients, strict=True):
                    layout = copies[n].shape, copies[n].stride(), copies[n].storage_offset()
                    seen[f"the gradient of {labels[n]}"] = flat.contiguous().as_strided(*layout)
        return seen

    eager = observe(plainly, draws := Draws())
    try:
        exact = observe(plainly, Widening(draws))
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"the function does not run in float64, so it has no reference: {error}") from error
    if draws.drawn or fused._options.cudagraphs:  # tfuse's own numbers are not eager's, and a replay owns its results.
        changes = {"eager_random": bool(draws.drawn) or fused._options.eager_random, "cudagraphs": False}
        found, _, operands = fused._with(changes)._prepare(call)
    actual = observe(lambda copies: found.rebuild(found.run(*copies, *operands)))
    faults = [
        f"{name} {fault}"
        for name in eager | actual
        if (fault := mismatch(actual.get(name, "missing"), eager.get(name, "missing"), exact.get(name)))
    ]
    if faults:
        where = first_divergence(found, tensors, operands)
        raise MismatchError("\n".join(["tfuse does not match eager:", *(f"  {fault}" for fault in faults), where]))
