"""Runs a script in a world of its own, and notes all that the script can see after each of its statements."""

import ast
import itertools
import linecache
import random
import sys
import types
import warnings
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import DEVICE, significant_strides
from torch import nn
from torch.utils.checkpoint import checkpoint

_serial = itertools.count()


def data(seed, *shape, dtype=torch.float32, grad=False):
    """Small integers, whose sums and products are exact in any order."""
    rng = random.Random(seed)
    values = [rng.randint(-3, 3) for _ in range(torch.Size(shape).numel())]
    return torch.tensor(values, dtype=dtype, device=DEVICE).view(shape).clone().requires_grad_(grad)


def linear(seed):
    layer = nn.Linear(4, 4, device="meta")
    layer.weight, layer.bias = nn.Parameter(data(seed, 4, 4)), nn.Parameter(data(seed + 1, 4))
    return layer


def cell(function, name):
    return function.__closure__[function.__code__.co_freevars.index(name)]


def _with_gradients(tensors):
    roots = [x for x in tensors if x is not None and x.requires_grad]
    return roots, [data(n, *x.shape, dtype=x.dtype) for n, x in enumerate(roots)]


def backward(*tensors, **options):
    """From those of the tensors that require grad."""
    torch.autograd.backward(*_with_gradients(tensors), **options)


def gradient(result, source):
    roots, seeds = _with_gradients([result])
    if not roots or not source.requires_grad:
        return None
    (found,) = torch.autograd.grad(roots, source, seeds, retain_graph=True, allow_unused=True)
    return None if found is None else found.clone()


def autocast(enabled=True):
    return torch.autocast(DEVICE, torch.bfloat16, enabled)


@contextmanager
def _setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


def default_dtype(dtype):
    return _setting(torch.get_default_dtype, torch.set_default_dtype, dtype)


def _without_autocast():
    """Inside `torch.autocast`, even if it is off, eager would keep its casts of weights from one call to the next."""
    return _setting(lambda: False, partial(torch.set_autocast_enabled, DEVICE), False)


def deterministic():
    return _setting(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is torch.neg else result


_HELPERS = data, linear, cell, backward, gradient, autocast, default_dtype, deterministic, Doubling, checkpoint
NAMES = {"torch": torch, "nn": nn, "F": F, "DEVICE": DEVICE} | {helper.__name__: helper for helper in _HELPERS}


class Outcome(NamedTuple):
    """Of one statement: what could be seen after it, or its error."""

    statement: str
    seen: dict | None
    error: Exception | None = None


def run(source, wrap):
    """The outcome of each statement, up to the first that raises. The script compiles its program with `wrap`."""
    # Dynamo finds a function's globals by importing their module, and remembers it by its name.
    world = types.ModuleType(name := f"fuzzed_world_{next(_serial)}")
    vars(world).update(NAMES, wrap=wrap)
    lines, filename, outcomes = source.splitlines(keepends=True), f"<{name}>", []
    sys.modules[name], linecache.cache[filename] = world, (len(source), None, lines, filename)
    try:
        # Modes that a fault leaves switched must not reach the next script.
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), _without_autocast():
            for statement in ast.parse(source).body:
                text = "".join(lines[statement.lineno - 1 : statement.end_lineno]).strip()
                try:
                    exec(compile(ast.Module([statement], []), filename, "exec"), vars(world))
                    outcomes.append(Outcome(text, _observe(world)))  # It raises if a tracer's tensor was left there.
                except Exception as error:
                    return [*outcomes, Outcome(text, None, error)]
        return outcomes
    finally:
        del sys.modules[name], linecache.cache[filename]


def _observe(world):
    """Plain values, by the path to a thing and an aspect of it."""
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled(DEVICE), torch.get_default_dtype()
    seen, owners = {("torch", "modes"): modes}, {}
    own = {name: value for name, value in vars(world).items() if name not in (*NAMES, "wrap", "f")}
    for path, value in _leaves("", own):
        seen[path, "type"] = type(value).__name__
        if not isinstance(value, torch.Tensor):
            seen[path, "value"] = value
            continue
        seen |= {(path, aspect): getattr(value, aspect) for aspect in ("dtype", "shape", "requires_grad")}
        seen[path, "values"] = _values(value)
        if value.numel():
            owner, start = owners.setdefault(value.untyped_storage().data_ptr(), (path, value.storage_offset()))
            place = owner, value.storage_offset() - start, significant_strides(value)
            seen[path, "memory"] = "its own" if owner == path else place
        grad = value.grad if value.is_leaf or value.retains_grad else None
        seen[path, "has a gradient"] = grad is not None
        seen[path, "gradient"] = None if grad is None else (grad.dtype, _values(grad))
    return seen


def _values(tensor):
    """NaN must equal NaN."""
    return [value if value == value else "nan" for value in tensor.detach().flatten().tolist()]


def _leaves(path, value):
    if value is None or isinstance(value, torch.Tensor | int | float | str):
        yield path, value
        return
    if isinstance(value, list | tuple):
        items = {"length": len(value), **dict(enumerate(value))}
    elif isinstance(value, dict):
        items = value
    elif isinstance(value, types.FunctionType):
        items = {name: cell(value, name).cell_contents for name in value.__code__.co_freevars}
    elif isinstance(value, nn.Module):
        items = vars(value) | value._parameters | value._buffers | value._modules
    else:
        items = getattr(value, "__dict__", {})
    for key in sorted(items, key=str):
        if not str(key).startswith("_"):  # Dynamo leaves names of its own among the globals.
            yield from _leaves(f"{path}.{key}".lstrip("."), items[key])
