"""Adapts Dynamo's guards, which by default leave out some of what a trace has assumed.

They miss a hook that is added to a module, which attention kernels are allowed, a changing float that turns infinite,
whether a tensor is a leaf, and two objects that become one. In torch 2.11 they also miss a class's new method, a
function's new defaults and a new variable in the environment, take -0.0 for 0.0, and skip a module's tensors while its
dicts are unchanged, so that a kernel would misread them after `double()`.
"""

from __future__ import annotations

import math
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._C._dynamo.guards import DictGuardManager, install_no_tensor_aliasing_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import ConstantVariable
from torch._guards import Guard, TracingContext
from torch.nn.modules import module as modules

from tfuse.frontend.capture.torch_misread import names_in
from tfuse.frontend.torch_private import nodes_in

_ATTENTION = [getattr(torch._C, f"_get_{kind}_sdp_enabled") for kind in ("flash", "mem_efficient", "cudnn", "math")]
_GLOBAL_HOOKS = [
    getattr(modules, f"_global_{way}{when}_hooks") for way in ("forward", "backward") for when in ("", "_pre")
]
_forward, _is_leaf, _defaults = map(operator.attrgetter, ("forward", "is_leaf", "__defaults__"))
_WRAPPED = staticmethod, classmethod
_OF_OBJECTS = "TYPE_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "CLOSURE_MATCH", "TENSOR_MATCH"
_NEVER_JOINED = torch.nn.Module, torch.Tensor, FunctionType, MethodType, ModuleType, type
_TORCHS_OWN = r"^G\['(__import_torch|pytree)|^L\['kwargs'\]$|(_modules|_parameters|_buffers|_hooks\w*|__dict__)('\])?$"


def attention_switches() -> Hashable:
    return *[is_on() for is_on in _ATTENTION], torch._C._get_math_sdp_allow_fp16_bf16_reduction()


def has_chosen_attention_kernels() -> bool:
    """As inside `sdpa_kernel`."""
    return not all(is_on() for is_on in _ATTENTION)


class _First(Guard):
    """Guards are built after the backend has returned. This one is built before the others, and so can mend them."""

    def sort_key(self) -> Any:
        return (False, -2)


def complete_guards(module: fx.GraphModule | None) -> None:
    """Call while Dynamo compiles a frame. `module` is its graph, if it has one."""
    if (context := TracingContext.try_get()) is not None:
        attends = module is not None and any("attention" in str(node.target) for node in nodes_in(module))
        context.guards_context.dynamo_guards.add(
            _First(GlobalStateSource(), partial(_complete, {*context.traced_code}, attends))
        )


def _complete(codes: set[CodeType], attends: bool, builder: Any, _: Guard) -> None:
    kinds: dict[type[torch.nn.Module], None] = {}
    builder.guard_manager.find_tag_safe_roots = lambda: None
    with torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False):
        for guard in builder.check_fn_manager.output_graph.guards:
            match guard.create_fn_name():
                case "TENSOR_MATCH":
                    builder.get_guard_manager(guard)  # It reads the setting as it is made.
                case "EMPTY_NN_MODULE_HOOKS_DICT":
                    builder.SEQUENCE_LENGTH(guard)
                case "NOT_PRESENT_IN_GENERIC_DICT" if isinstance(value := builder.get(guard), torch.nn.Module):
                    kinds[type(value)] = None
                case "CONSTANT_MATCH" | "EQUALS_MATCH" if type(value := builder.get(guard)) is float and not value:
                    require(builder.get_guard_manager(guard), _is_real, value, f"the sign of {guard.name}")
                case "TYPE_MATCH" if type(value := builder.get(guard)) is float:
                    require(builder.get_guard_manager(guard), _is_real, value, f"whether {guard.name} is a real number")
    root, output = builder.guard_manager.root, builder.check_fn_manager.output_graph
    names = names_in(codes)
    objects = {id(value := builder.get(g)): (value, g) for g in output.guards if g.create_fn_name() in _OF_OBJECTS}
    _hold_methods(root, {type(value) for value, _ in objects.values()}, codes)
    _hold_apart(builder, objects.values())
    for value, guard in objects.values():
        if isinstance(value, FunctionType) and value.__code__ in codes and _has_unguarded_defaults(value):
            require(builder.get_guard_manager(guard), _defaults, value, f"each default of {guard.name}")
        elif type(value) is torch.Tensor and value.requires_grad and not names.isdisjoint(("is_leaf", "grad_fn")):
            require(builder.get_guard_manager(guard), _is_leaf, value, f"whether {guard.name} is a leaf")
    if not names.isdisjoint(("environ", "getenv")):
        require(root, lambda _: set(vars(os.environ)["_data"]), None, "which variables are set")
    if kinds:
        require(root, lambda _: [*map(len, _GLOBAL_HOOKS), *map(_forward, kinds)], None, "what calling a module does")
    if attends:
        require(root, lambda _: attention_switches(), None, "the choice of attention kernels")


def _hold_methods(root: Any, kinds: Iterable[type], codes: Container[CodeType]) -> None:
    """Those that were followed. A module's `forward` is held with its hooks."""
    places: dict[tuple[Any, str], None] = {}
    for kind, base in ((own, base) for own in kinds for base in own.__mro__ if base is not torch.nn.Module):
        for name, found in vars(base).items():
            function = found.fget if type(found) is property else found.__func__ if type(found) in _WRAPPED else found
            if isinstance(function, FunctionType) and function.__code__ in codes:
                is_held = name == "forward" and issubclass(kind, torch.nn.Module) and kind.forward is function
                places |= {} if is_held else {(kind, name): None, (base, name): None}
                places |= {(function, "__defaults__"): None} if _has_unguarded_defaults(function) else {}
    if places:
        owners, names = zip(*places, strict=True)
        require(root, lambda _: [*map(getattr, owners, names)], None, "each method")


def _has_unguarded_defaults(function: FunctionType) -> bool:
    is_skipping = getattr(torch._dynamo.config, "skip_guards_on_constant_func_defaults", False)
    return is_skipping and bool(given := function.__defaults__ or ()) and all(map(ConstantVariable.is_literal, given))


def _hold_apart(builder: Any, objects: Iterable[tuple[Any, Guard]]) -> None:
    """Modules that become one share tensors, which Dynamo does notice."""
    groups: defaultdict[type, list[Guard]] = defaultdict(list)
    for value, guard in objects:
        is_mutable = isinstance(value, list | dict | set) or hasattr(value, "__dict__")
        if is_mutable and not isinstance(value, _NEVER_JOINED) and not re.search(_TORCHS_OWN, guard.name):
            groups[type(value)].append(guard)
    for group in (group for group in groups.values() if len(group) > 1):
        managers = {guard.name: builder.get_guard_manager(guard) for guard in group}
        native = {name: manager for name, manager in managers.items() if not isinstance(manager, DictGuardManager)}
        said = [f"{', '.join(managers)} are separate objects"]
        if len(native) > 1:
            install_no_tensor_aliasing_guard(list(native.values()), list(native), said, None)
        # A dict whose order is guarded takes no such guard. Python is slow to find an item by its position.
        if len(native) < len(managers) and len(named := [f"id({name})" for name in managers if "(" not in name]) > 1:
            builder.add_python_lambda_leaf_guard_to_root([f"len({{{', '.join(named)}}}) == {len(named)}"], said)


def _is_real(value: Any) -> bool:
    """Whether a symbol can stand for it. Sympy reasons that none is infinite, and has no -0.0."""
    return type(value) is float and (math.isfinite(value) if value else math.copysign(1, value) > 0)


def require(manager: Any, read: Callable[[Any], object], example: Any, what: str) -> None:
    """Adds a guard that `read` gives for the manager's value what it gives for the example."""
    traced = read(example)
    manager.add_lambda_guard(lambda value: read(value) == traced, [f"{what} is unchanged"], None)
