"""The `torch.compile` backend, and the step from a traced module to plans that `fuse` shares."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import sympy
import torch

from tfuse.errors import Error, OptionError
from tfuse.frontend import torch_private
from tfuse.frontend.decompositions import early_decompositions
from tfuse.frontend.importer import import_graph
from tfuse.frontend.options import Options
from tfuse.frontend.reproduce import internal_error
from tfuse.frontend.saving import choose_saved
from tfuse.runtime.plan import Plan


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise OptionError(f"mode {mode!r} is not supported; the only mode is 'default'")
    return compile_module(module, example_inputs, Options.parse(options or {}), {})[0]


def compile_module(
    module: torch.nn.Module, inputs: Sequence[Any], options: Options, names: Mapping[sympy.Symbol, str]
) -> tuple[Callable[..., Any], list[Plan]]:
    """The differentiable callable, and the plans of its forward and, if it has one, its backward."""
    plans: list[Plan] = []
    failures: list[Exception] = []

    def compiler(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        try:
            imported = import_graph(graph, options, names)
            # Backward is compiled second, and hooks on saved tensors may hand it copies in another layout.
            imported.inputs_may_move = bool(plans)
            with torch_private.real_tensors():
                plan = Plan(imported, options.schedule)
        except (Error, torch_private.RestartAnalysis) as error:
            failures.append(error)
            raise
        except Exception as error:
            failures.append(internal_error(graph, error))
            raise failures[-1] from error
        plans.append(plan)
        warns = options.cpu is None and plan.device.type == "cpu" and plan.launches > 0

        def run(args: list[Any]) -> Any:
            if warns:
                _warn_of_the_interpreter()
            return plan._run(args)

        return run

    compiled = torch_private.compile_with_autograd(
        module, inputs, compiler, early_decompositions(options), choose_saved
    )
    if failures:  # AOTAutograd only logs a failure to compile backward.
        raise failures[0]
    return compiled, plans


@cache
def _warn_of_the_interpreter() -> None:
    warnings.warn(
        "tfuse found no GPU, so CPU tensors run its kernels in Triton's interpreter. "
        "That is for checking and not for speed; the option cpu='eager' leaves them to PyTorch.",
        stacklevel=2,
    )
