"""Makes a custom op of an exported file's plans, with its backward. The file gets a copy of what it uses."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tfuse.runtime.expecting import _unserved
from tfuse.runtime.overlap import overlapping
from tfuse.runtime.support import conform


class _Pass(NamedTuple):
    """Both take tensors, numbers and sizes. `blank` gives results that have a layout and no values."""

    run: Callable[..., Any]
    blank: Callable[..., Any]


class _Plan(NamedTuple):
    sizes: Callable[..., Any]  # of a call's tensors and numbers, or else the condition that they break
    forward: _Pass


def _plan_for(plans: Sequence[_Plan], tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> tuple[int, Any]:
    conditions = []
    for number, plan in enumerate(plans):
        sizes = plan.sizes(tensors, numbers)
        if not isinstance(sizes, str):
            return number, sizes
        conditions.append(sizes)
    raise _unserved(", or with ".join(dict.fromkeys(conditions)))


def _define(name: str, parameters: list[str], results: str, run: Callable[..., Any], draws: bool = False) -> Any:
    """The name holds a hash of this file, so no other file's op, and nothing that was cached for one, is mistaken."""
    name += "_" + hashlib.sha256(Path(__file__).read_text("utf-8").encode()).hexdigest()[:10]
    while hasattr(torch.ops.tfuse_exported, name):  # The file has been loaded before.
        name += "_"
    updated = {n: own.split()[-1] for n, own in enumerate(parameters) if "!" in own}
    op: Any = torch.library.custom_op(
        f"tfuse_exported::{name}",
        lambda *args: run(False, args),
        mutates_args=list(updated.values()),
        schema=f"({', '.join(parameters)}) -> {results}",
        tags=[torch.Tag.nondeterministic_seeded] * draws,
    )
    op.register_fake(lambda *args: run(True, args))
    op.register_vmap(partial(_entry_by_entry, op, updated, draws))
    return op


def _entry_by_entry(op: Any, updated: Container[int], draws: bool, info: Any, dims: Any, *args: Any) -> Any:
    if draws and info.randomness == "same":
        raise RuntimeError("under vmap, this file's random numbers need randomness='different'")

    def entries(x: Any, dim: Any, is_updated: bool) -> list[Any]:
        if isinstance(x, list) and x and isinstance(dim, list):
            return list(map(list, zip(*map(entries, x, dim, [is_updated] * len(x)), strict=True)))
        if isinstance(dim, int):
            is_outermost = is_updated or all(x.stride(dim) >= stride for stride in x.stride())
            return [own if is_outermost else own.clone() for own in x.unbind(dim)]
        if is_updated:
            raise RuntimeError("under vmap, a tensor that is updated in place must be batched")
        return [x] * int(info.batch_size)

    columns = [entries(x, dims[n], n in updated) for n, x in enumerate(args)]
    results = [op(*own) for own in zip(*columns, strict=True)]
    kind = type(results[0])
    return kind(map(torch.stack, zip(*results, strict=True))), kind([0] * len(results[0]))


class _Signature(NamedTuple):
    """The op takes tensors, then a random `ticket` that keeps compilers from merging equal calls, then the `plan` that
    its caller relies on, and numbers. An op has at most 64 parameters, so many tensors come in lists.
    """

    parameters: list[str]
    positions: list[Any]  # for each parameter with tensors, the position or positions of those in the call

    def parts(self, args: Sequence[Any]) -> tuple[Sequence[Any], int | None, Sequence[Any]]:
        tensors = list(args[: (width := len(self.positions))])
        if width and isinstance(tensors[0], list):
            found = {n: x for own in zip(self.positions, tensors, strict=True) for n, x in zip(*own, strict=True)}
            tensors = [found[n] for n in range(len(found))]
        return tensors, args[width + 1], args[width + 2 :]


def _forward_op(name: str, signature: _Signature, outputs: int, plans: Sequence[_Plan], draws: bool) -> Any:
    """The op picks the plan, so that a program that `torch.export` made for some sizes also serves the others."""

    def run(is_fake: bool, args: Sequence[Any]) -> Any:
        tensors, wanted, numbers = signature.parts(args)
        number, sizes = _plan_for(plans, tensors, numbers)
        if wanted is not None and wanted != number:
            raise ValueError("these sizes take another plan than those that were traced; trace the call again")
        return plans[number].forward[is_fake](tensors, numbers, sizes)

    return _define(name, signature.parameters, f"({', '.join(['Tensor'] * outputs)})", run, draws)


class _Gradients(NamedTuple):
    """The backward of one plan. A set of its results is a number with a bit for each."""

    saved: list[int]  # positions among the op's tensors, followed by its outputs
    differentiated: list[int]  # positions among the outputs
    # For each set of results with a gradient: the pass, and each tensor's position among those and the pass's outputs.
    cases: dict[int, tuple[_Pass, list[int | None]]]
    is_linear: bool  # whether the gradient for a set is the sum of those for its members


def _add_backward(
    op: Any,
    name: str,
    signature: _Signature,
    plans: Sequence[_Plan],
    backwards: Sequence[_Gradients],
    fixed: dict[int, str],
) -> None:
    """`fixed` has the names of the tensors that get no gradient."""

    def run(is_fake: bool, args: Sequence[Any]) -> Any:
        tensors, number, case, sizes, *numbers = args
        return backwards[number].cases[case][0][is_fake](tensors, numbers, sizes)

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        tensors, _, ctx.numbers = signature.parts(inputs)
        for label in (label for n, label in fixed.items() if tensors[n].requires_grad):
            raise _unserved(f"no gradient for {label}, and torch.no_grad() is off")
        ctx.number, ctx.sizes = _plan_for(plans, tensors, ctx.numbers)
        own, known = backwards[ctx.number], [*tensors, *output]
        ctx.count = len(tensors)
        ctx.save_for_backward(*[known[n] for n in own.saved])
        ctx.mark_non_differentiable(*[x for n, x in enumerate(output) if n not in own.differentiated])
        ctx.set_materialize_grads(False)  # Zeros for an unused result would turn an infinite derivative into NaN.

    def backward(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("this file has no second derivative, so it refuses create_graph=True")
        own, saved, totals = backwards[ctx.number], ctx.saved_tensors, [None] * ctx.count
        arrived = {1 << bit: gradients[n] for bit, n in enumerate(own.differentiated) if gradients[n] is not None}
        if arrived and sum(arrived) not in own.cases and not own.is_linear:
            raise RuntimeError("this file's backward needs a gradient for just one of its results, or for all")
        for case in [sum(arrived)] if sum(arrived) in own.cases else arrived:
            given = [x for bit, x in arrived.items() if bit & case]
            known = [*given, *backward_op([*saved, *given], ctx.number, case, ctx.sizes, *ctx.numbers)]
            found = (None if n is None else known[n] for n in own.cases[case][1])
            totals = [a if b is None else b if a is None else a + b for a, b in zip(totals, found, strict=True)]
        grouped = ([totals[n] for n in own] if isinstance(own, list) else totals[own] for own in signature.positions)
        return *grouped, None, None, *[None] * len(ctx.numbers)

    parameters = ["Tensor[] tensors", "int plan", "int case", "SymInt[] sizes"]
    parameters += signature.parameters[len(signature.positions) + 2 :]
    backward_op = _define(f"{name}_backward", parameters, "Tensor[]", run)
    op.register_autograd(backward, setup_context=save)


def _as_promised(tensor: torch.Tensor, strides: tuple[int, ...], is_shared: bool = False) -> Any:
    """Compilers take an op's outputs to be laid out as its fake says, each from the start of a memory of its own."""
    is_odd = is_shared or tensor.storage_offset() or tensor.is_conj() or tensor.is_neg()
    return conform(tensor.clone() if is_odd else tensor, strides)


def _expect_apart(tensors: Sequence[torch.Tensor], names: Sequence[str], written: Sequence[int]) -> None:
    if pair := overlapping(tensors, written):
        raise ValueError(f"{names[pair[0]]} and {names[pair[1]]} overlap in memory, and one is updated in place")


def _expect_fakes_apart(tensors: Sequence[torch.Tensor], names: Sequence[str], written: Sequence[int]) -> None:
    """A compiler may pass a copy of what is updated, so that the op itself would no longer see an overlap."""
    for a, b in ((a, b) for a in written for b in range(len(tensors)) if a != b):
        is_shared = tensors[a].untyped_storage() is tensors[b].untyped_storage()
        if is_shared and overlapping([tensors[a], tensors[b]], [0], lambda x: x.storage_offset() * x.element_size()):
            raise ValueError(f"{names[a]} and {names[b]} overlap in memory, and one is updated in place")
