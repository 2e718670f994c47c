"""Adapts torch's private tracing machinery: fake tensors, symbolic shapes, decompositions."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from typing import Any, NamedTuple

import sympy
import torch
import torch._decomp
import torch._dynamo
from torch._C._dynamo.eval_frame import reset_code
from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards
from torch._dispatch.python import enable_python_dispatcher as python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import ConstantSource
from torch._guards import TracingContext, tracing
from torch._inductor.inductor_prims import fma
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch._subclasses.fake_tensor import unset_fake_temporarily as real_tensors
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import functions

from tfuse.graph import extents
from tfuse.graph.extents import Extent

__all__ = [
    "FakeTensorMode",
    "RestartAnalysis",
    "TorchDispatchMode",
    "fma",
    "python_dispatcher",
    "pytree",
    "real_tensors",
    "suggest_memory_format",
]

OpOverload = torch._ops.OpOverload
DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_mode_of, _FAKE = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE
mode_count = torch._C._len_torch_dispatch_stack
_transforming = torch._C._are_functorch_transforms_active


def decompositions_of(*ops: Any) -> dict[Any, Callable[..., Any]]:
    return dict(torch._decomp.get_decompositions(ops))


@cache
def core_decompositions() -> dict[Any, Callable[..., Any]]:
    """Those down to Core ATen, and that of every pointwise op."""
    pointwise = {
        op: function
        for op, function in torch._decomp.decomposition_table.items()
        if isinstance(op, OpOverload) and torch.Tag.pointwise in op.tags
    }
    return {**pointwise, **torch._decomp._core_aten_decompositions_post_autograd()}


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def is_traced(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor | FunctionalTensor) or torch._is_functional_tensor(tensor)


def is_tracing() -> bool:
    """Whether this thread runs on fake tensors, or under a transform of `torch.func`."""
    return _mode_of(_FAKE) is not None or _transforming()


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tells whether as many distinct tensors have the same types, layouts, dispatch keys and `requires_grad`."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def state_guard() -> Callable[[], bool]:
    """Tells whether grad mode, autocast, determinism and the default dtype are as they are now."""
    return GlobalStateGuard().check


def tables_of(module: torch.nn.Module) -> tuple[Mapping[str, Any], ...]:
    return module._parameters, module._buffers, module._modules


class Wiring(NamedTuple):
    """How AOTAutograd joins a forward plan to the function and to backward, by positions among forward's outputs.

    Those are the inputs that are updated afterwards, the results, the bases of results, and what is saved.
    Backward takes the saved numbers, the saved tensors, and then the gradients.
    """

    results: range
    saved: int  # the first of them
    differentiated: list[int]
    is_direct: bool  # whether the results are the outputs as they are, and no input is updated afterwards


def wiring() -> Wiring:
    """Of the graph that was just compiled."""
    about: Any = TracingContext.get().fw_metadata
    updated = [about.input_info[n] for n in about.mutated_inp_runtime_indices]
    results = range(len(updated), len(updated) + len(about.output_info))
    saved = results.stop + about.num_intermediate_bases
    own = ("non_alias", "unsafe_view_alias", "custom_function_view")
    learning = [n for n, info in zip(results, about.output_info, strict=True) if info.requires_grad]
    whole = [n for n in learning if about.output_info[n - results.start].output_type.name in own]
    inputs = [n for n, info in enumerate(updated) if info.mutates_data and info.requires_grad]
    is_direct = not (updated or about.tokens) and whole == learning
    return Wiring(results, saved, [*inputs, *whole, *range(results.stop, saved)], is_direct)


@contextmanager
def faking(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Run ops on these fake tensors."""
    mode = tensors[0].fake_mode if tensors and isinstance(tensors[0], FakeTensor) else TracingContext.get().fake_mode
    assert mode is not None
    with mode, python_dispatcher(), torch.no_grad():
        yield


def outputs_that_alias_inputs() -> set[int]:
    """While a forward graph is being compiled: the outputs that AOTAutograd makes again, as views of the inputs."""
    about: Any = TracingContext.get().fw_metadata
    infos = enumerate(about.output_info, len(about.tokens) + about.num_mutated_inp_runtime_indices)
    return {position for position, info in infos if info.output_type.name in ("is_input", "alias_of_input")}


def overwritten_inputs(joint: torch.fx.Graph) -> set[torch.fx.Node]:
    """Those that the graph updates, and those that AOTAutograd updates after forward since they need a gradient."""
    later = [getattr(_whole(role), "mutated_input", None) for role in joint.output_node().meta.get("desc", ())]
    inputs = (node for node in joint.find_nodes(op="placeholder") if "desc" in node.meta)
    copies = joint.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {node for node in inputs if _whole(node.meta["desc"]) in later} | {node.args[0] for node in copies}


def _whole(role: Any) -> Any:
    """For a tensor inside a subclass, the role of the subclass."""
    return _whole(role.base) if type(role).__name__.startswith("SubclassGetAttr") else role


@contextmanager
def reparametrized(modules: Sequence[tuple[torch.nn.Module, dict[str, torch.Tensor]]]) -> Iterator[None]:
    """Put other tensors in the place of the modules' parameters and buffers, tied ones too."""
    with ExitStack() as stack:
        for module, state in modules:
            stack.enter_context(_reparametrize_module(module, state, tie_weights=True))
        yield


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def uncompiled() -> Iterator[None]:
    """Whatever is under `torch.compile` runs as it was written."""
    nesting = torch._dynamo.config.patch(error_on_nested_fx_trace=False)
    with torch.compiler.set_stance("force_eager"), nesting, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks")
        yield


@contextmanager
def dynamo_sandbox() -> Iterator[Callable[[], None]]:
    """Leaves nothing in Dynamo's caches for the frames in which the yielded function was called."""
    codes: list[Any] = []
    limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
    try:
        with torch._dynamo.config.patch(limits):
            yield lambda: codes.append(TracingContext.get().traced_code[0])
    finally:
        for code in codes:
            reset_code(code)


class Shapes:
    """A fake mode whose sizes are symbols of our making. Equal sizes are not assumed to stay equal."""

    def __init__(self) -> None:
        self.env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        self.names: dict[sympy.Symbol, str] = {}

    def size(self, name: str, hint: int) -> torch.SymInt:
        source = ConstantSource(f"size_{len(self.names)}")
        symbol = self.env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self.names[symbol] = name
        size: Any = self.env.create_symintnode(symbol, hint=hint, source=source)
        return size  # type: ignore[no-any-return]

    def number(self, name: str, value: float) -> Any:
        """An int or a float of any sign."""
        source, hint = ConstantSource(f"number_{len(self.names)}"), value if math.isfinite(value) else 0.75
        symbol = self.env.create_unspecified_symbol(hint, source, DimDynamic.DYNAMIC)
        self.names[symbol] = name
        create: Any = self.env.create_symintnode if isinstance(value, int) else self.env.create_symfloatnode
        return create(symbol, hint=hint, source=source)

    def expression(self, value: Any) -> Any:
        return to_extent(value, self.names)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Run on fake tensors, with no graph being recorded."""
        with self.mode, python_dispatcher(), self.env.ignore_fresh_unbacked_symbols():
            yield

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with tracing(TracingContext(self.mode)):
            yield

    @property
    def guards(self) -> list[sympy.Basic]:
        """What tracing has assumed, in the order that it did."""
        return [to_sympy(guard.expr, self.names) for guard in self.env.guards]


def hint_of(value: Any) -> Any:
    """A number's value in the traced call, or None if it depends on data."""
    return value.node.hint if isinstance(value, SYMBOLIC) else value


def likely(value: Any) -> Any:
    """The hint, or a guess where there is none."""
    return extents.DEFAULT_HINT if hint_of(value) is None else hint_of(value)


def hints_of(value: Any, names: Mapping[sympy.Symbol, str]) -> dict[sympy.Symbol, int]:
    """The values in the traced call of the symbols in a number."""
    if not isinstance(value, torch.SymInt):
        return {}
    known = value.node.shape_env.backed_var_to_val
    return {to_sympy(s, names): int(known[s]) for s in value.node.expr.free_symbols if s in known and s.is_integer}


def rounded_floats(value: Any) -> list[sympy.Expr]:
    """The parts of a size, or of a tensor's sizes, that round a traced float, as `int(n * scale)` does.

    Of a float that is computed from others, the whole. Backward is given either, but not the floats in it.
    """
    if isinstance(value, torch.SymFloat):
        return [value.node.expr] if value.node.expr.args else []
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    kinds = functions.TruncToInt, functions.FloorToInt, functions.CeilToInt, functions.RoundToInt
    parts = (part for size in sizes if isinstance(size, torch.SymInt) for part in size.node.expr.atoms(*kinds))
    return sorted((part for part in parts if not all(s.is_integer for s in part.free_symbols)), key=str)


def to_extent(value: Any, names: Mapping[sympy.Symbol, str]) -> Any:
    """A traced number as an int, a float, a bool or a sympy expression over our symbols."""
    if not isinstance(value, SYMBOLIC):
        return value
    converted = to_sympy(value.node.expr, names)
    if isinstance(converted, sympy.logic.boolalg.BooleanAtom):
        return bool(converted)
    return float(converted) if isinstance(converted, sympy.Float) else converted


def _modulo(a: Extent, b: Extent) -> Extent:
    return extents.canonical(a - b * extents.floor_divide(a, b))


_OWN_FORMS: list[tuple[Any, Callable[..., Extent]]] = [
    (functions.FloorDiv, extents.floor_divide),
    ((functions.Mod, functions.PythonMod, sympy.Mod), _modulo),
    ((functions.Max, sympy.Max), lambda *args: reduce(extents.maximum, args)),
    ((functions.Min, sympy.Min), lambda *args: reduce(extents.minimum, args)),
    (functions.Identity, lambda arg: arg),
    (sympy.Add, lambda *args: extents.canonical(reduce(operator.add, args))),
    (sympy.Mul, lambda *args: extents.canonical(math.prod(args))),
]


def to_sympy(expr: sympy.Basic, names: Mapping[sympy.Symbol, str]) -> Any:
    """Torch's symbols are positive and its functions private. Ours may be zero, and use sympy's functions."""
    if isinstance(expr, sympy.Symbol):
        name = names.get(expr, expr.name)
        if not expr.is_integer:
            return sympy.Symbol(name, real=True)
        return extents.symbol(name) if expr.is_nonnegative else sympy.Symbol(name, integer=True)
    if expr in names:
        return extents.symbol(names[expr]) if expr.is_integer else sympy.Symbol(names[expr], real=True)
    if not expr.args:
        return int(expr) if expr.is_Integer else expr
    args = [to_sympy(arg, names) for arg in expr.args]
    for kinds, form in _OWN_FORMS:
        if isinstance(expr, kinds) and expr.is_integer:
            return form(*args)
    return expr.func(*map(sympy.sympify, args))
