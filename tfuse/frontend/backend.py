"""The `torch.compile` backend, and the step from a traced module to plans that `fuse` shares."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch

from tfuse.errors import Error
from tfuse.frontend import torch_private
from tfuse.frontend.autograd import torch_aot, torch_aot_cache, torch_cudagraphs, torch_wiring
from tfuse.frontend.autograd.decompositions import early_decompositions, is_kept_whole
from tfuse.frontend.autograd.gradients import Flow
from tfuse.frontend.autograd.passes import Backward, Pass, planned
from tfuse.frontend.autograd.rewrites import rewrite_joint_graph
from tfuse.frontend.autograd.saving import choose_saved
from tfuse.frontend.autograd.separate import separate_gradients
from tfuse.frontend.autograd.thrift import Thrift, within_the_limit
from tfuse.frontend.autograd.torch_joins import Views, add_twins, unless_bypassed
from tfuse.frontend.autograd.torch_wiring import Wiring
from tfuse.frontend.capture import torch_streams
from tfuse.frontend.capture.attention import simplify_masks
from tfuse.frontend.capture.sharing import SHARED, in_eager, shares_memory, while_shared_alike
from tfuse.frontend.capture.stabilizers import detach_stabilizers
from tfuse.frontend.capture.torch_checkpoints import RepeatedUpdate, restore_checkpoints
from tfuse.frontend.capture.torch_frames import has_an_eager_backward, true_inputs
from tfuse.frontend.capture.torch_guards import complete_guards
from tfuse.frontend.capture.torch_misread import (
    leave_if_misread,
    leave_to_python,
    may_break_the_graph,
    watch_reads_of_backward,
)
from tfuse.frontend.capture.torch_parts import in_parts
from tfuse.frontend.capture.torch_returned import Finish, drop_repeats, order_hooks, restore_grad_mode, take_out_hooks
from tfuse.frontend.importing.importer import import_graph
from tfuse.frontend.importing.rehearsal import RefusedUpdate
from tfuse.frontend.labels import label_inputs, labels_of
from tfuse.frontend.lines import line_of
from tfuse.frontend.options import Options
from tfuse.frontend.patches.torch_table import When, patched
from tfuse.frontend.reproduce import internal_error
from tfuse.frontend.torch_shapes import hint_of
from tfuse.graph.node import Graph
from tfuse.planning.plan import Function, Plan
from tfuse.planning.program import Program
from tfuse.runtime import cache as disk
from tfuse.runtime import progress, torch_cuda
from tfuse.segment.memory import Saved
from tfuse.segment.reuse import saved_buffers


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    parsed = Options.parse(options or {}, mode)
    if has_an_eager_backward():  # It may restore the random state to draw the same numbers, as reversible layers do.
        parsed = replace(parsed, eager_random=True)
    return in_parts(module, example_inputs, parsed, lambda *part: compile_graph(*part).run)


class Compiled(NamedTuple):
    run: Callable[..., Any]  # differentiable
    passes: Sequence[Any]  # forward, and then backward if there is one
    wiring: Wiring
    written: Sequence[int] | None  # the inputs that it updates, unless tracing merged some that overlap
    atens: Sequence[torch.fx.GraphModule] = ()  # what each pass was imported from, unless it came from the cache
    refusal: str = ""  # why it runs in eager, if it does

    @property
    def plans(self) -> list[Plan]:
        return [own.plan for own in self.passes]

    @property
    def programs(self) -> list[Program]:
        """Of forward, and of backward for the cases that are planned so far."""
        return [program for own in self.passes for program in own.programs]

    def then(self, finish: Finish) -> Compiled:
        run = self.run
        return self._replace(run=lambda *args: finish(run(*args)))


@progress.stage("tracing")
def compile_graph(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    names: Mapping[sympy.Symbol, str] | None = None,
    will_run: bool = True,
    function: Function | None = None,
) -> Compiled:
    """Compile a graph that Dynamo has captured, from inside Dynamo.

    A graph that the user will look at has `names` for its symbols. It is always traced, and only the plans of a fused
    `function` are cached.
    With `will_run`, forward's kernels compile while backward is planned.
    """
    leave_if_misread(module, is_fused=function is not None)
    switch, hook, repeat = restore_grad_mode(module), take_out_hooks(module), drop_repeats(module)
    order_hooks(module)
    views = add_twins(module)
    has_data = not any(isinstance(x, torch.Tensor) and x.is_meta for x in inputs)
    is_kept = has_data and (will_run or function is not None)

    def attempt(thrift: Thrift) -> Compiled:
        compiler = _Compiler(options, names, will_run, function, views, is_kept, labels_of(module))
        return _compiled(module, true_inputs(module, inputs), compiler, thrift)

    compiled = within_the_limit(attempt, options, _sizes(module))
    hide = (lambda results: results[: -len(views.twins)]) if views.twins else None
    for finish in filter(None, (hide, watch_reads_of_backward(), repeat, hook, switch)):
        compiled = compiled.then(finish)
    return compiled._replace(wiring=compiled.wiring._replace(is_direct=False)) if hook or switch else compiled


def _compiled(module: torch.fx.GraphModule, inputs: Sequence[Any], compiler: _Compiler, thrift: Thrift) -> Compiled:
    options, names = compiler.options, compiler.names
    if torch_streams.uses_streams(module):
        run = torch_streams.run_in_order(module, needs_a_plan=names is not None)
        return nothing_to_compile(options)._replace(run=run, written=None)
    simplify_masks(module, options)
    detach_stabilizers(module, options)
    complete_guards(module)
    if not compiler.views.is_sound:
        return _left_to_eager(module, options, "one result is a view of another that is expanded or has another dtype")

    def choose(graph: torch.fx.Graph, forward: set[Any], backward: set[Any], budget: float) -> list[torch.fx.Node]:
        return choose_saved(graph, forward, backward, min(budget, thrift.budget), not options.has_a_recipe_in_format_1)

    has_backward = torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)
    rewrite = partial(rewrite_joint_graph, options=options, advance=thrift.advance)
    decompositions = early_decompositions(options, has_backward)
    key = _cache_key(module, inputs, options, thrift) if names is None else None
    try:
        with (
            patched(When.INTERPOLATING, partial(is_kept_whole, options)),
            patched(When.CHOOSING_FORMS, options),
            with_rare_collections(),
        ):
            run, passes, about = torch_aot.compile_with_autograd(
                module, inputs, compiler, decompositions, rewrite, choose, key, options.cudagraphs
            )
    except RepeatedUpdate as update:
        if names is not None or may_break_the_graph():
            leave_to_python(update.what)
        restore_checkpoints(module)
        return _left_to_eager(module, options, f"it has {update.what}")
    except RefusedUpdate as refusal:
        return _left_to_eager(module, options, str(refusal).partition("\n")[0])
    except (RuntimeError, AssertionError) as error:
        if isinstance(error, Error | torch_private.RestartAnalysis) or not shares_memory(inputs):
            raise
        return _left_to_eager(module, options)  # AOTAutograd refuses many updates of shared memory.
    if compiler.failures:  # AOTAutograd only logs a failure to compile backward.
        raise compiler.failures[0]
    written = torch_wiring.written_inputs(about, module, len(inputs))
    if not torch_wiring.updates_soundly(about, inputs, is_merged=written is None):
        return _left_to_eager(module, options)
    if written:
        run = unless_bypassed(run, module, written)
    if written != []:
        run = while_shared_alike(run, module, inputs, written)
    return Compiled(run, passes, torch_wiring.wiring(about), written, compiler.atens)


def _sizes(module: torch.fx.GraphModule) -> Iterator[Any]:
    for value in (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")):
        yield from value.shape if isinstance(value, torch.Tensor) else [value]


def _left_to_eager(module: torch.fx.GraphModule, options: Options, reason: str = SHARED) -> Compiled:
    return nothing_to_compile(options)._replace(run=in_eager(module, reason), written=None, refusal=reason)


def nothing_to_compile(options: Options, function: Function | None = None) -> Compiled:
    """For a function that does no work on tensors."""
    plan = Plan(planned(Graph((), (), (), {}, {}), options.settings(), is_kept=False), function)
    return Compiled(tuple, [Pass(plan, None)], Wiring(range(0), 0, [], True), [])


@dataclass
class _Compiler:
    """Plans the ATen graphs that AOTAutograd makes of one of Dynamo's."""

    options: Options
    names: Mapping[sympy.Symbol, str] | None
    will_run: bool
    function: Function | None
    views: Views
    is_kept: bool
    labels: Sequence[str]
    atens: list[torch.fx.GraphModule] = field(default_factory=list)
    failures: list[Exception] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # of forward. Backward's inputs have their names.
    saved: list[Saved] = field(default_factory=list)

    def __call__(self, aten: torch.fx.GraphModule, earlier: Sequence[Pass], is_inference: bool) -> Pass | Backward:
        self.atens.append(aten)
        label_inputs(aten, self.labels)
        try:
            return self._backward(aten, earlier[0]) if earlier else self._forward(aten, is_inference)
        except (Error, Warning, torch_private.RestartAnalysis) as error:
            self.failures.append(error)
            raise
        except Exception as error:
            self.failures.append(internal_error(aten, error))
            raise self.failures[-1] from error

    def _forward(self, aten: torch.fx.GraphModule, is_inference: bool) -> Pass:
        options, graph = self.options, import_graph(aten, self.options, self.names or {})
        program, capture = planned(graph, options.settings(), self.is_kept), None
        plan = Plan(program, self.function)
        if self.will_run:
            plan._start_compiling()
        self.outputs = torch_private.pytree.tree_leaves(aten.graph.output_node().args)
        self.saved = saved_buffers(program.graph)
        if options.cudagraphs and plan.device.type == "cuda":
            capture = torch_cudagraphs.plan_capture(aten, graph, torch_wiring.static_inputs(), None, is_inference)
        has_kernels = any(entry.kernels for entry in program.entries)
        return Pass(plan, capture, options.cpu is None and plan.device.type == "cpu" and has_kernels)

    def _backward(self, aten: torch.fx.GraphModule, forward: Pass) -> Backward:
        separate_gradients(aten)
        graph = import_graph(aten, self.options, self.names or {}, is_backward=True)
        flow = Flow(graph, aten.graph, *torch_wiring.gradients(aten.graph, self.views.twins))
        inputs = {node.name: n for n, node in enumerate(aten.graph.find_nodes(op="placeholder"))}
        saved = tuple(
            Saved(
                tuple(inputs[name] for n in own.positions if (name := self.outputs[n].name) in inputs),
                own.bytes,
                own.is_donated and not self.options.cudagraphs,  # A replay cannot tell whether the graph is retained.
            )
            for own in self.saved
        )
        capture = forward.capture and torch_cudagraphs.plan_capture(aten, graph, (), forward.capture, False)
        settings = self.options.settings(backward=True)
        backward = Backward(flow, self.views, settings, self.is_kept, saved, capture, self.function)
        first = backward[flow.likely if self.will_run else flow.everything].plan
        if self.will_run:
            first._start_compiling()
        return backward


@contextmanager
def with_rare_collections() -> Iterator[None]:
    """Tracing and planning make millions of objects, and each collection of the older generations walks them all.

    The young are still collected while they are in the processor's cache.
    """
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 2000), max(usual[1], 1000), *usual[2:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _cache_key(module: Any, inputs: Sequence[Any], options: Options, thrift: Thrift) -> torch_aot_cache.Key | None:
    """What a plan depends on besides the graph. A `schedule` function may do anything, and so is never cached."""
    assumed = torch_aot_cache.assumptions(module, inputs)
    recipes = [recipe._fingerprint for recipe in options.recipes]
    if assumed is None:
        return None
    if options.schedule is not None or None in recipes:
        disk.log.info("a graph is not cached, since its options hold a function")
        return None
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    gpus = (torch.device("cuda", index) for index in range(count))
    devices = [torch_cuda.describe(device) for device in (torch.device("cpu"), *gpus)]
    lines = [line_of(node) for node in module.graph.nodes]
    sizes = [] if options.memory_limit is None else list(map(hint_of, _sizes(module)))  # A limit is met at these.
    name = disk.key(replace(options, recipe=None), thrift, recipes, assumed, devices, lines, str(sizes))
    return torch_aot_cache.Key(name, options.recipes)
