"""Finds the first segment whose results differ from those of the ATen graph that it was made from."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tfuse.api.reference import Draws, Widening, copied, gradient_for, mismatch, same_random_state
from tfuse.frontend.backend import Compiled
from tfuse.graph.node import Node, Serial
from tfuse.planning.plan import Plan
from tfuse.sched.fragment import target
from tfuse.triton_gen import launcher


def first_divergence(compiled: Compiled, inputs: Sequence[Any]) -> str:
    """In words. Backward is compared on what our own forward saved, so that it answers for itself alone."""
    wiring = compiled.wiring
    for role, plan, aten in zip(("forward", "backward"), compiled.plans, compiled.atens, strict=False):
        with torch.no_grad(), torch.autocast(plan.device.type, enabled=False):
            outputs, fault = _compare(plan, aten, inputs)
        if fault:
            return f"The first segment that diverges is {role} {fault}"
        saved = sorted(outputs[wiring.saved :], key=lambda value: isinstance(value, torch.Tensor))
        taking = enumerate(wiring.differentiated if role == "forward" else ())
        arriving = compiled.passes[-1].flow.everything.arriving if wiring.differentiated and compiled.atens[1:] else 0
        inputs = [*saved, *(gradient_for(outputs[at]) * (arriving >> n & 1) for n, at in taking)]
    return (
        "Every segment agrees with the ATen graph, so it is likely that a small difference of large terms is rounded."
    )


def _copies(inputs: Sequence[Any], wide: bool = False) -> list[Any]:
    return [copied(x.detach(), wide)[1] if isinstance(x, torch.Tensor) else x for x in inputs]


class _Reference(fx.Interpreter):
    """Runs a plan's ATen graph, and keeps each value that the plan has a buffer for."""

    def __init__(self, plan: Plan, aten: fx.GraphModule, inputs: Sequence[Any], mode: Any) -> None:
        super().__init__(aten)
        roots = [root for step in plan._program.steps for root in step.roots]
        self.kept: dict[Serial, Any] = {root.serial: None for root in roots}
        copies = _copies(inputs, isinstance(mode, Widening))
        with same_random_state(), mode:
            self.run(*copies)
        last_updates = {root.storage: root for root in roots if root.storage.op == "input" and root.previous}
        self.kept |= {root.serial: copies[given.attr_as(int)] for given, root in last_updates.items()}

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if self.kept.get(serial := node.meta.get("tfuse_serial", -1), 0) is None:
            self.kept[serial] = value.clone()  # The graph may yet overwrite it.
        return value


def _compare(plan: Plan, aten: fx.GraphModule, inputs: Sequence[Any]) -> tuple[list[Any], str | None]:
    """The plan's outputs, and the first fault."""
    eager = _Reference(plan, aten, inputs, draws := Draws())
    exact = _Reference(plan, aten, inputs, Widening(draws))
    pending = (n for n, step in enumerate(plan._program.steps) if not step.call)
    faults: list[str] = []
    unseen: dict[Node, list[int]] = {}  # for a buffer that is no op's result, the segments that it depends on

    def watched(run: Callable[..., Any], *arguments: Any) -> Any:
        results, number = run(*arguments), next(pending)
        step = plan._program.steps[number]
        buffers = dict(zip(launcher.parameters(step), arguments, strict=False))
        buffers |= zip(launcher.results(step), results, strict=True)
        earlier = sorted({n for node in step.needs for n in unseen.get(node, ())})
        for root in step.roots if not faults else ():
            actual, wanted, true = buffers.get(target(root)), eager.kept[root.serial], exact.kept[root.serial]
            if actual is None or wanted is None or actual.shape != wanted.shape:
                unseen[root] = [*earlier, number]
            elif fault := mismatch(actual.to(wanted.dtype), wanted, true):
                others = f"\nThe fault may also be in the partial results that it reads, of segments {earlier}."
                faults.append(
                    f"{number}, whose {root.origin.op} {fault}\n  {plan.segments[number]}{others * bool(earlier)}"
                )
        return results

    class Watched:
        """In the place of a launcher, or of a table of them."""

        def __init__(self, inner: Any) -> None:
            self.inner = inner

        def __getitem__(self, key: Any) -> Watched:
            return Watched(self.inner[key])

        def __call__(self, *arguments: Any) -> Any:
            return watched(self.inner, *arguments)

    names = {name: Watched(value) if name.startswith("run_") else value for name, value in plan._namespace.items()}
    with same_random_state():
        outputs = types.FunctionType(plan._call.__code__, names)(_copies(inputs))
    return outputs, next(iter(faults), None)
