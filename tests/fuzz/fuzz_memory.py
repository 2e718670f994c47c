"""Random programs around a large product, under each way to spare memory. Their numbers and their peaks are checked."""

import warnings
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from harness import DEVICE, compare, peak_bytes
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tfuse
from tfuse.planning import economy
from tfuse.segment import cuts, relief

# `h` is B x T x D, `w` and `u` are V x D, and `y` has a label for each row.
GRAMMAR = {
    "before": [
        "",
        "h = F.rms_norm(h, [D])",
        "h = h + torch.tanh(h @ w[:D])",
        "h = h.transpose(0, 1).contiguous().transpose(0, 1)",
        "w = w.T.contiguous().T",
        "h, y = h[:, :-1], y[:, 1:]",
        "w = w * bias[:, None].sigmoid()",
        "y = y.masked_fill(y % 3 == 0, 0)",
    ],
    "product": [
        "z = F.linear(h, w)",
        "z = F.linear(h, w, bias)",
        "z = torch.einsum('btd,vd->btv', h, w)",
        "z = (w @ h.flatten(0, 1).T).T.unflatten(0, y.shape)",
        "z = torch.baddbmm(bias, h, w.T.expand(B, -1, -1), alpha=0.5)",
        "z = F.silu(F.linear(h, w)) * F.linear(h, u)",
        "a, b = F.linear(h, torch.cat([w, u])).chunk(2, -1); z = F.gelu(a) * b",
        "z = sum(F.linear(h * n, w if n % 2 else u).tanh() for n in range(1, 6))",
        "z = checkpoint(lambda h, w: F.linear(h, w) * 0.5, h, w, use_reentrant=False)",
    ],
    "edit": [
        "",
        "z = z.float() if z.dtype.itemsize < 4 else z",
        "z = 3 * torch.tanh(z / 3)",
        "z = z * h.mean(-1, keepdim=True)",
        "z = z + h[:, :1, :1] + h[:1, :, :1]",
        "z = z - torch.arange(V, device=z.device).to(z.dtype) / V",
        "z = z + torch.arange(z.numel(), device=z.device).view(z.shape).remainder(3).to(z.dtype)",
        "z, y = z[:, 1:], y[:, 1:]",
        "z = F.pad(z[..., 1:], (0, 1))",
        "z = z.cumsum(-1) / V",
        "z = z - z.mean((0, 1))",
        "z = F.layer_norm(z, [V])",
    ],
    "after": [
        "r = F.cross_entropy(z.flatten(0, 1), y.flatten())",
        "r = F.cross_entropy(z.flatten(0, 1), y.flatten(), ignore_index=0, label_smoothing=0.1)",
        "r = F.cross_entropy(z.flatten(0, 1), y.flatten(), bias.detach().abs().to(z.dtype), reduction='sum')",
        "r = F.cross_entropy(z.mT, y, reduction='none')",
        "r = F.cross_entropy(z.flatten(0, 1), y.flatten()) + 0.1 * z.logsumexp(-1).square().mean()",
        "r = F.kl_div(z.log_softmax(-1), (z.detach().flip(-1) / 2).softmax(-1), reduction='batchmean')",
        "r = -F.logsigmoid(z.log_softmax(-1).gather(-1, y[..., None]).mean((1, 2)).diff(prepend=z.new_ones(1))).sum()",
        "r = sum(F.cross_entropy(a, b) for a, b in zip(z.flatten(0, 1).chunk(4), y.flatten().chunk(4)))",
        "r = z.square().mean()",
        "r = z.to(u.dtype).relu() @ u",
        "r = (z.softmax(-1).to(u.dtype) @ u).square().sum()",
        "r = z.sum((0, 1)), z.logsumexp(-1)",
        "r = z.detach().amax((0, 1)), z.detach().amin(-1), z.mean()",
        "r = z.flatten(0, 1).T.to(h.dtype) @ z[..., :D].flatten(0, 1).to(h.dtype)",
        "r = z.sin().mean(), z",
        "r = z.sin().mean(), h * 2",
    ],
}
SMALL = 20_000  # bytes that count as a large saving here
SLACK = 100_000  # beyond eager's peak: partial results, and what `relief` allows


class MemoryCase(NamedTuple):
    lines: tuple[str, ...]
    sizes: tuple[tuple[int, int, int, int], ...]  # B, T, D and V of each call
    dtype: str = "float32"
    learned: str = ""
    entry: str = "compile"
    limit: float | None = None  # as a share of eager's peak
    budget: float = 1.0
    chunks: int = 4  # where there is no limit

    @property
    def function(self):
        body = "\n    ".join(["(B, T, D), V = h.shape, len(w)", *filter(None, self.lines), "return r"])
        names = {"torch": torch, "F": F, "checkpoint": checkpoint}
        exec(f"def program(h, w, u, bias, y):\n    {body}", names)
        return names["program"]

    def arguments(self, b, t, d, v):
        shapes = {"h": (b, t, d), "w": (v, d), "u": (v, d), "b": (v,)}
        made = {name: torch.randn(shape, device=DEVICE) * d**-0.25 for name, shape in shapes.items()}
        floats = [x.to(getattr(torch, self.dtype)).requires_grad_(name in self.learned) for name, x in made.items()]
        return *floats, torch.randint(v, (b, t), device=DEVICE)


def random_memory_case(rng):
    entry = rng.choices(["compile", "fuse"], [4, 1])[0]
    d, v = rng.choice([4, 8, 12]), rng.choice([256, 500, 777])
    sizes = [(rng.choice([1, 2, 3, 4]), rng.choice([24, 32, 41]), d, v)]
    sizes += [(2, rng.choice([2, 3, 17]), d, v)] * (entry == "fuse")
    return MemoryCase(
        tuple(rng.choice([own[0], *own]) for own in GRAMMAR.values()),
        tuple(sizes),
        rng.choices(["float32", "bfloat16", "float16"], [5, 3, 1])[0],
        rng.choice(["", "hwub", "hwub", "hwub", "h", "wb"]),
        entry,
        rng.choice([0.4, 0.2, 0.1]) if rng.random() < 0.1 else None,
        rng.choice([1.0, 1.0, 1.0, 0.5, 0.0]),
        rng.choice([3, 4, 7]),
    )


def _step(fn, args):
    roots = [result for result in tree_leaves(fn(*args)) if result.requires_grad]
    if roots:
        torch.autograd.grad(
            roots, [x for x in args if x.requires_grad], list(map(torch.ones_like, roots)), allow_unused=True
        )


def _compiled(case, limit):
    options = {} if limit is None else {"memory_limit": limit}
    if case.entry == "fuse":
        return tfuse.fuse(case.function, **options)
    return torch.compile(case.function, backend="tfuse", fullgraph=True, dynamic=False, options=options)


def check_memory(case):
    """Returns the ways that it took. A limit that is refused must be met at the least that the error names."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    calls = [case.arguments(*sizes) for sizes in case.sizes]
    eagers = peak_bytes(lambda: _step(case.function, calls[0]))
    limit = None if case.limit is None else case.limit * eagers
    with ExitStack() as stack:
        for module, name in ((economy, "LARGE_BYTES"), (relief, "LARGE_BYTES"), (cuts, "WORTH_A_LAUNCH")):
            stack.enter_context(mock.patch.object(module, name, SMALL))
        stack.enter_context(mock.patch.object(economy, "PATIENCE", 100))
        stack.enter_context(mock.patch.object(economy, "USUAL_COUNTS", [case.chunks]))
        stack.enter_context(torch._functorch.config.patch(activation_memory_budget=case.budget))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        plans = stack.enter_context(tfuse.record())
        try:
            compare(compiled := _compiled(case, limit), case.function, *calls[0])
        except (tfuse.MemoryLimitError, torch._dynamo.exc.BackendCompilerFailed) as error:
            if not isinstance(cause := getattr(error, "inner_exception", error), tfuse.MemoryLimitError):
                raise
            limit = cause.least
            compare(compiled := _compiled(case, limit), case.function, *calls[0])
        planned = max(plan.peak_bytes for plan in plans)
        assert limit is None or planned <= limit
        if case.dtype == "float32" or DEVICE == "cuda":  # The CPU's library has a workspace for narrow floats.
            _check_peak(case, peak_bytes(lambda: _step(compiled, calls[0])), planned, eagers, calls[0])
        for args in calls[1:]:
            compare(compiled, case.function, *args)
    text = "".join(plan.source for plan in plans)
    return [name for name in ("addmm_", "mm.out", "tfuse_view(") if name in text] + ["chunks"] * any(
        "chunks" in segment.reason for plan in plans for segment in plan.segments
    )


def _check_peak(case, measured, planned, eagers, args):
    """During backward the caller holds the results and their gradients."""
    results = 2 * sum(result.nbytes for result in tree_leaves(case.function(*args)))
    assert measured <= 1.02 * eagers + SLACK, f"it holds {measured} bytes, and eager {eagers}"
    assert 0.95 * planned <= measured <= 1.05 * planned + results + 4096, f"it holds {measured}, and plans {planned}"
