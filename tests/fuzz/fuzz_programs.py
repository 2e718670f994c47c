"""Random programs whose every value is exact in any order of evaluation, so that they must give eager's very numbers.

Data are small multiples of 1/64, NaN and infinities. What an op has to round is snapped back to that grid, and a
program is drawn again if a value lies too near a step of the grid for that to be certain.
"""

import math
import warnings
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from fuzz_lines import DTYPES, GROUPS, UPDATING, random_line
from harness import DEVICE

import tfuse
from tfuse.frontend.torch_shapes import may_overlap

GRID = 64
SIZES = [0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 8, 11, 12, 13, 16, 17, 24, 37, 48, 67]


class Limits(NamedTuple):
    data: int  # the largest of an input
    largest: int
    elements: int
    narrow_gradient: tuple  # its grid and its largest; the partial sums over a value's readers must fit too


# A sum of this many such numbers still fits float32's 24 bits.
SMALL = Limits(3, 128, 300, (4, 16))
# Tiles of products take more elements, and their long sums stay exact in bfloat16 only if the terms are small.
TILED = Limits(1, 256, 12_000, (1, 64))


class Unfit(Exception):
    """Eager refuses the program, or its result would depend on rounding."""


class Tensor(NamedTuple):
    dims: str  # a letter for each dimension's size, or a digit
    dtype: str = "float32"
    order: tuple = ()  # of the dimensions in memory
    gap: int = 0  # elements between rows, or if negative between neighbours too
    offset: int = 0
    grad: bool = False

    def layout(self, sizes):
        """Its shape, its strides, and the length of its storage."""
        shape = [int(letter) if letter.isdigit() else sizes["ijk".index(letter)] for letter in self.dims]
        strides, span = [0] * len(shape), 1 + (self.gap < 0)
        for dim in reversed(self.order or range(len(shape))):
            strides[dim], span = span, span * max(shape[dim], 1) + max(self.gap, 0)
        return shape, strides, span + self.offset


class Program(NamedTuple):
    inputs: tuple  # called x0, x1, ...
    lines: tuple  # each is `name = expression`
    outputs: tuple
    sizes: tuple  # of i, j and k, for each call
    seed: int = 0  # of the data
    special: bool = False  # whether the data have NaN and infinities
    tiled: bool = False

    @property
    def limits(self):
        return TILED if self.tiled else SMALL

    def function(self):
        header = f"def program({', '.join(f'x{n}' for n in range(len(self.inputs)))}):"
        namespace = {**NAMES, "snap": snap, "position": position, "__name__": __name__}
        exec("\n    ".join([header, *self.lines, f"return [{', '.join(self.outputs)}]"]), namespace)
        return namespace["program"]

    def arguments(self, sizes, device=DEVICE):
        """The tensors, and the storage of each."""
        generator, tensors, storages = torch.Generator().manual_seed(self.seed), [], []
        for spec in self.inputs:
            shape, strides, length = spec.layout(sizes)
            most = 127 if self.tiled and spec.dtype == "uint8" else self.limits.data  # so that both nibbles vary
            with torch.device("meta" if device == "meta" else "cpu"):
                data = torch.randint(-most, most + 1, (length,), generator=generator).to(getattr(torch, spec.dtype))
            if self.special and not data.is_meta and data.is_floating_point():
                where = torch.randint(len(data), (3,), generator=generator)
                data[where] = data.new_tensor([math.nan, math.inf, -math.inf])[where % 3]
            storages.append(data.to(device))
            tensors.append(storages[-1].as_strided(shape, strides, spec.offset).detach().requires_grad_(spec.grad))
        return tensors, storages


@torch.library.custom_op("tests::double_and_add", mutates_args=["total"])
def _double_and_add(total: torch.Tensor, x: torch.Tensor) -> None:
    total.mul_(2).add_(x)


def double_and_add(total, x):
    if total.requires_grad or x.requires_grad:
        raise RuntimeError("it has no derivative")
    _double_and_add(total, x)
    return total


def _operands_for_cuda(a, b, dtype, multiple):
    """The CPU takes any sizes and layouts, but a program must run on a GPU too."""
    if a.dim() != 2 or b.dim() != 2 or a.shape[0] <= 16 or any(n == 0 or n % multiple for n in b.shape):
        raise RuntimeError("CUDA refuses these sizes")
    a, b = (x.detach().nan_to_num(1, 2, 3) if x.is_floating_point() else x for x in (a, b))
    return a.to(dtype).contiguous(), b.mT.to(dtype).contiguous().mT


def int_mm(a, b):
    return torch._int_mm(*_operands_for_cuda(a, b, torch.int8, 8))


def scaled_mm(a, b):
    scales = (torch.full((), scale, device=a.device) for scale in (0.5, 2.0))
    return torch._scaled_mm(*_operands_for_cuda(a, b, torch.float8_e4m3fn, 16), *scales, out_dtype=torch.float32)


NAMES = {"torch": torch, "F": F, "tfuse": tfuse} | {own.__name__: own for own in (double_and_add, int_mm, scaled_mm)}


def position(x, extent):
    return (x.detach().nan_to_num(1, 2, 3) if x.is_floating_point() else x).long() % extent


def _snapped(x):
    return (x * GRID + 0.31).floor() / GRID


class _Snap(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, x: _snapped(x))


def snap(x):
    return _Snap.apply(x if x.dtype == torch.float64 else x.float())


def _require(condition):
    if not condition:
        raise Unfit


def _clear_of_steps(x):
    scaled = x.detach().double().nan_to_num(0, 0, 0) * GRID + 0.31
    _require(((scaled - scaled.round()).abs() > 3e-3 + 2e-6 * scaled.abs()).all())


def _sure_snap(x):
    _clear_of_steps(x)
    result = snap(x)
    if result.requires_grad:
        result.register_hook(lambda gradient: gradient if gradient is None else _clear_of_steps(gradient))
    return result


def _on_the_grid(x, grid, largest):
    if x.is_floating_point():
        finite = x.detach().double().nan_to_num(0, 0, 0)
        _require(torch.equal((finite * grid).round().clamp(-largest * grid, largest * grid) / grid, finite))


def _exact_gradient(limits, gradient):
    if gradient is not None:
        _on_the_grid(gradient, *(limits.narrow_gradient if gradient.element_size() == 2 else (GRID, limits.largest)))


def _run_line(line, values, limits):
    name, expression = line.split(" = ", 1)
    code = compile(expression, "<line>", "eval")
    used = {key: values[key] for key in code.co_names if key in values}
    helpers = {**NAMES, "snap": _sure_snap, "position": position}
    wide = {
        key: x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True) for key, x in used.items()
    }
    result = values[name] = eval(code, helpers | used)
    _require(result.numel() <= limits.elements and result.dim() <= 5)
    _on_the_grid(result, GRID, limits.largest)
    if any(x.is_floating_point() for x in used.values()) and (".to(" in line or "copy_" in line):
        _require(result.is_floating_point() or all(x.isfinite().all() for x in wide.values()))
    if any(x.element_size() == 2 and x.is_floating_point() for x in used.values()):
        exact = eval(code, helpers | wide)
        _require(torch.equal(*(x.detach().double().nan_to_num(0.1) for x in (result, exact))))


def _run(program, sizes, checked_from=0):
    """Every tensor by name, after eager has run the lines on the CPU. Raises `Unfit`."""
    values = {f"x{n}": x for n, x in enumerate(program.arguments(sizes, "cpu")[0])}
    try:
        with warnings.catch_warnings(action="error"):
            exec("\n".join(program.lines[:checked_from]), {**NAMES, "snap": _sure_snap, "position": position}, values)
            for line in program.lines[checked_from:]:
                _run_line(line, values, program.limits)
    except (RuntimeError, IndexError, TypeError, ValueError, NameError, Warning) as error:
        raise Unfit from error
    return values


def gradients(outputs, inputs):
    roots, leaves = ([x for x in tensors if x.requires_grad] for tensors in (outputs, inputs))
    leaves = [x for x in leaves if x.is_leaf]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randint(-2, 3, root.shape, generator=generator).to(root) for root in roots]
    return torch.autograd.grad(roots, leaves, seeds, materialize_grads=True) if roots else ()


def _is_detached_and_learning(output, x):
    """Such a result is refused."""
    is_a_view = output is x or output._base is x
    return output.requires_grad and output.untyped_storage() is x.untyped_storage() and not is_a_view


def is_fit(program, sizes):
    try:
        values = _run(program, sizes)
        for x in values.values():
            # A view of an updated tensor renews its `grad_fn` when asked. Torch crashes if `register_hook` asks first.
            if x.grad_fn or x.requires_grad:
                x.register_hook(partial(_exact_gradient, program.limits))
        inputs = [values[f"x{n}"] for n in range(len(program.inputs))]
        outputs = [eval(output, values.copy()) for output in program.outputs]
        _require(not any(_is_detached_and_learning(output, x) for output in outputs for x in inputs))
        gradients(outputs, inputs)
    except (Unfit, RuntimeError, NameError):
        return False
    return True


def _random_sizes(rng):
    sizes = [rng.choice(SIZES) for _ in "ijk"]
    sizes[1] = sizes[0] if rng.random() < 0.25 else sizes[1]
    return tuple(sizes)


def _random_tensor(rng, like, grad):
    dims = rng.choice([like, like, like, like[1:], like[::-1], "".join(rng.choice([c, "1"]) for c in like)])
    order = tuple(rng.sample(range(len(dims)), len(dims))) if rng.random() < 0.3 else ()
    dtype, gap, offset = rng.choice(DTYPES), rng.choice([0, 0, 0, 0, 1, 3, -1]), rng.choice([0, 0, 1, 5])
    return Tensor(dims, dtype, order, gap, offset, grad and "float" in dtype and rng.random() < 0.8)


def _may_update(line, values):
    """Eager does not define what elements that share memory become, unless they all become one number."""
    return not may_overlap(values[line.split(" = ")[0]]) or ".fill_(" in line or ".zero_(" in line


class Draft:
    """A program that grows a line at a time. `values` has each tensor so far by name."""

    def __init__(self, rng, inputs, sizes, tiled=False):
        self.rng, self.sizes = rng, sizes
        self.program = Program(inputs, (), (), (sizes,), rng.randrange(1000), rng.random() < 0.25, tiled)
        self.values = _run(self.program, sizes)

    def add(self, expression, updates=False):
        """Returns the name of its value, or None if the line is unfit."""
        lines = self.program.lines
        name = f"v{len(lines)}"
        longer = self.program._replace(lines=(*lines, f"{name} = {expression}"))
        with suppress(Unfit):
            values = _run(longer, self.sizes, len(lines))
            _require(not updates or _may_update(longer.lines[-1], values))
            self.program, self.values = longer, values
            return name
        return None

    def add_one_of(self, templates):
        ranks = {name: x.dim() for name, x in self.values.items()}
        return self.add(random_line(self.rng, templates, ranks), templates is UPDATING)

    def finished(self, calls):
        """None if it is unfit. With several `calls`, later ones have other sizes."""
        rng, program, sizes = self.rng, self.program, self.sizes
        names, read = list(self.values)[len(program.inputs) :], " ".join(line.split(" = ")[1] for line in program.lines)
        program = program._replace(outputs=tuple(n for n in names if n not in read or rng.random() < 0.15))
        if not is_fit(program, sizes):
            return None
        step = 16 if program.tiled else 4
        others = (tuple(n and rng.choice([n, 2 * n, n + 1, n + step, 0]) for n in sizes) for _ in range(calls - 1))
        return program._replace(sizes=(sizes, *(other for other in others if is_fit(program, other))))


def random_program(rng, calls=1, grad=False):
    while True:
        like, sizes = rng.choice(["ij", "ij", "ij", "ijk", "ijk", "i", "ii", ""]), _random_sizes(rng)
        while math.prod(sizes["ijk".index(letter)] for letter in like) > SMALL.elements // 2:
            sizes = tuple(n // 2 if n == max(sizes) else n for n in sizes)
        draft = Draft(rng, tuple(_random_tensor(rng, like, grad) for _ in range(rng.randint(1, 3))), sizes)
        groups = GROUPS + [UPDATING] * rng.choice([0, 0, 1, 4])
        for _ in range(rng.randint(2, 9)):
            draft.add_one_of(rng.choice(groups))
        if len(draft.program.lines) > 1 and (program := draft.finished(calls)):
            return program
