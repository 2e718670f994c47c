"""Runs one case in eager, in float64 and under tfuse, and judges it as docs/numerics.md says."""

import traceback
import warnings
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple

import torch
from harness import DEVICE, assert_matches, compile_for_the_gpu, duplicate, significant_strides
from opinfo_cases import LAYOUTS, calls, laid_out, map_leaves
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves

import tfuse

UNINITIALIZED = ("empty", "new_empty", "resize_")


class Outcome(NamedTuple):
    """`excused` means that `aot_eager` fails the case too, and `skipped` that eager rejects every sample."""

    status: str
    detail: str = ""
    launches: int = 0
    library: bool = False
    left: tuple = ()  # of (ATen op, reason)
    broken: bool = False  # whether Dynamo ran some of it outside a graph


def run(case, compile_kernels=False, options=None):
    # Dynamo would otherwise break the graph at each op whose sizes or scalars depend on data.
    capturing = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
    with warnings.catch_warnings(), capturing, torch.compiler.config.patch(force_disable_caches=True):
        warnings.simplefilter("ignore")
        for op, arguments in calls(case):
            # Some samples have no derivative in eager, and some do not suit the layout.
            for attempt in (arguments, map_leaves(torch.Tensor, torch.Tensor.detach, arguments)):
                state = _generator_state()
                try:
                    eager = _observe(op, attempt)
                except Exception:
                    continue
                values = torch.equal(state, _generator_state()) and not case.op.startswith(UNINITIALIZED)
                return _judge(case, op, attempt, eager, values, compile_kernels, options)
    return Outcome("skipped")


def _judge(case, op, arguments, eager, values, compile_kernels, options):
    """Without `values`, only dtypes, shapes and strides are compared."""
    exact = _in_float64(op, arguments)

    @cache
    def in_other_layouts():
        dense = map_leaves(torch.Tensor, lambda x: x.detach().contiguous().requires_grad_(x.requires_grad), arguments)
        return [_observe(op, map_leaves(torch.Tensor, partial(laid_out, layout), dense)) for layout in LAYOUTS]

    def call(*args, **kwargs):
        return op(*args, **kwargs)

    def failure(backend, options=None):
        torch._dynamo.reset()
        counters.clear()
        try:
            actual = _observe(torch.compile(call, backend=backend, dynamic=case.dynamic, options=options), arguments)
            _compare(actual, eager, exact, values, in_other_layouts)
            compile_for_the_gpu(plans if compile_kernels and backend == "tfuse" else ())
        except Exception as error:
            return "".join(traceback.format_exception(error, limit=-6))
        return ""

    with tfuse.record() as plans:
        detail = failure("tfuse", options)
    broken = bool(counters["graph_break"] or counters["unimplemented"])
    status = "passed" if not detail else "excused" if failure("aot_eager") else "failed"
    if detail:
        shown = map_leaves(torch.Tensor, _summary, arguments)
        detail = f"{case} ({case.layout}, dynamic={case.dynamic}) on {shown}\n{detail}"
    segments = [segment for plan in plans for segment in plan.segments]
    left = {(str(s._step.call.attr.target), s.reason) for s in segments if s.kind == "fallback"}
    library = any(s.kind in ("library", "product") and "seeds" not in s.reason for s in segments)
    return Outcome(status, detail, sum(s.launches for s in segments), library, tuple(sorted(left)), broken)


def _summary(tensor):
    strides = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    return f"{tensor.dtype}{list(tensor.shape)} {strides}{' grad' * tensor.requires_grad}"


def _generator_state():
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])])


def _copy(tensor):
    if tensor.layout == torch.strided and not tensor.is_conj() and not tensor.is_neg():
        return duplicate(tensor)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _observe(op, arguments):
    """The outputs, the inputs afterwards, and the gradients."""
    first, args, kwargs = arguments = map_leaves(torch.Tensor, _copy, arguments)
    inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    outputs = tree_leaves(op(first, *args, **kwargs))
    roots = [output for output in outputs if isinstance(output, torch.Tensor) and output.requires_grad]
    leaves, gradients = [tensor for tensor in inputs if tensor.requires_grad], []
    if roots and leaves:
        generator = torch.Generator().manual_seed(1)
        seeds = [(torch.randint(-8, 9, root.shape, generator=generator) / 4).to(root) for root in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
    groups = {"output": outputs, "input": inputs, "gradient": gradients}
    return {f"{role} {n}": value for role, values in groups.items() for n, value in enumerate(values)}


@contextmanager
def _default_dtype(dtype):
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


def _in_float64(op, arguments):
    """Nothing, if the op has no such form. Eager's own result is then the reference, which is stricter."""

    def widened(leaf):
        if isinstance(leaf, torch.dtype):
            return torch.float64 if leaf.is_floating_point else leaf
        return duplicate(leaf, torch.float64) if leaf.is_floating_point() else leaf

    with suppress(Exception), _default_dtype(torch.float64):
        return _observe(op, map_leaves((torch.Tensor, torch.dtype), widened, arguments))
    return {}


def _plain(tensor):
    tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_eagers_own(got, name, in_other_layouts):
    """The layout decides in which order eager adds. The rule must not refuse bits that eager gives for these values."""
    with suppress(Exception):
        return any(torch.equal(got, seen[name]) for seen in in_other_layouts())
    return False


def _compare(actual, eager, exact, values, in_other_layouts):
    assert actual.keys() == eager.keys(), f"{list(actual)} against {list(eager)}"
    for name, expected in eager.items():
        got, reference = actual[name], exact.get(name)
        if not isinstance(expected, torch.Tensor):
            assert got == expected or (got != got and expected != expected), f"{name}: {got} against {expected}"
            continue
        described = [(t.shape, t.dtype, t.device, t.layout) for t in (got, expected)]
        assert described[0] == described[1], f"{name}: {described[0]} against {described[1]}"
        if values:
            comparable = isinstance(reference, torch.Tensor) and _plain(reference).shape == _plain(expected).shape
            try:
                assert_matches(_plain(got), _plain(expected), _plain(reference if comparable else expected), name)
            except AssertionError:
                if not _is_eagers_own(got, name, in_other_layouts):
                    raise
        if name.startswith("output") and expected.layout == torch.strided:
            same = significant_strides(got) == significant_strides(expected)
            assert same, f"strides of {name}: {got.stride()} against {expected.stride()}"
