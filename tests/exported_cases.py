"""Functions to export, and what their files must do. As a script it runs the files, where tfuse cannot be imported."""

import importlib.util
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rand(*shape, grad=False):
    return torch.randn(shape, device=DEVICE, requires_grad=grad)


def gradients(fn, *args):
    result = fn(*args)
    inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    seed = (
        torch.linspace(-1, 1, result.numel(), device=DEVICE)
        .to(result.dtype)
        .view(result.shape[::-1])
        .permute(*range(result.dim())[::-1])
    )
    return result, torch.autograd.grad(result, inputs, seed)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def norm(x, weight, scale):
    h = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight
    return h * (scale / 2) if scale > 0 else h


def norm_runs(exported):
    for rows, columns, scale in ((5, 24, 1.5), (3, 16, 0.25)):
        args = rand(rows, columns, grad=True), rand(columns, grad=True), scale
        close(gradients(exported, *args), gradients(norm, *args))
    for rows, columns in ((19, 24), (2, 7)):
        args = rand(rows, columns), rand(columns), 3.0
        close(exported(*args), norm(*args))
    x, weight = rand(5, 25)[:, 1:].contiguous(), rand(25)[1:]
    close(exported(x, weight=weight, scale=1.0), norm(x, weight, 1.0))
    refusals = [
        ((x.double(), weight, 1.0), TypeError, "x must be a dense torch.float32 tensor, not torch.float64"),
        ((x, 3, 1.0), TypeError, "weight must be a dense tensor, not int"),
        ((x.to("meta"), weight, 1.0), TypeError, "x is on meta, but must be on the"),
        ((x[0], weight, 1.0), ValueError, r"x must have 2 dimensions, but has shape \(24,\)"),
        ((x[:1], weight, 1.0), ValueError, r"exported for calls with x.size\(0\) >= 2"),
        ((x, weight[:20], 1.0), ValueError, r"x.size\(1\) == weight.size\(0\)|weight.size\(0\) == x.size\(1\)"),
        ((x.t().contiguous().t(), weight, 1.0), ValueError, r"x of shape .* and strides \(x.size\(1\), 1\)"),
        ((x, weight, -1.0), ValueError, "exported for calls with scale > 0"),
        ((x, weight, 1), ValueError, r"type\(scale\) is float"),
    ]
    for args, error, message in refusals:
        with pytest.raises(error, match=message):
            exported(*args)


def nested(pair, table, *, mode):
    table["total"].add_(pair[0].sum(0))
    scores = (pair[0] @ pair[1].t()).masked_fill(pair[0][:, :1] > 9, -torch.inf).softmax(1)
    shifted = pair[1].cumsum(1)[:, :2] + torch.tensor([1.0, -torch.inf], device=DEVICE)
    return {"scores": scores.t(), "rest": [shifted, pair[0].argmax(1), None, mode, pair[0].shape[0] + 1]}


def nested_runs(exported):
    for rows in (3, 6):
        pair, total = [rand(rows, 4), rand(2, 4)], rand(4)
        twin, version = total.clone(), total._version
        with torch.autocast(DEVICE, torch.bfloat16):
            result = exported(pair, {"total": total}, mode="a")
        expected = nested(pair, {"total": twin}, mode="a")
        close([result["scores"], *result["rest"][:2], total], [expected["scores"], *expected["rest"][:2], twin])
        assert (result["rest"][2:], total._version > version) == (expected["rest"][2:], True)
    for args, mode, message in [
        ((pair, {"total": total}), "b", "mode = 'a'"),
        (([*pair, total], {"total": total}), "a", "2 items in pair"),
        ((pair, {"sum": total}), "a", r"the keys of table = \['total'\]"),
        ((pair, {"total": pair[1][0]}), "a", r"pair\[1\] and table\['total'\] overlap"),
        ((pair, {"total": rand(4, grad=True)}), "a", r"no gradient for table\['total'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            exported(*args, mode=mode)


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.Dropout(0.5)).to(DEVICE)


def layers_runs(exported):
    module, x = layers(), rand(6, 4)
    result = exported(module, x)
    expected = module[:2](x) * (result != 0) * 2
    assert 8 < result.count_nonzero() < 40
    close(*([y, *torch.autograd.grad(y.sum(), list(module.parameters()))] for y in (result, expected)))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(exported(module, x).sum(), module[0].bias, create_graph=True)
    module[2].eval()
    with pytest.raises(ValueError, match="module that has layers in training mode: itself, 0, 1, 2"):
        exported(module, x)
    with pytest.raises(ValueError, match=r"module that has tensors: 0\.weight, 0\.bias"):
        exported(layers().append(torch.nn.PReLU()), x)
    module[0].bias = torch.nn.Parameter(rand(3))
    with pytest.raises(ValueError, match=r"0.bias of shape \(8,\)"):
        exported(module.train(), x)


def shifted(a, b):
    return F.pad(a[1:] + b, (0, 1))


def shifted_runs(exported):
    a, b = rand(5, 10), rand(4, 10)
    close(exported(a, b), shifted(a, b))
    with pytest.raises(ValueError, match=r"calls with b.size\(0\) == .*a.size\(0\)"):
        exported(a, b[:3])


def rows(x):
    return x.sum(1)


def rows_runs(exported):
    for x in (rand(70, 8), rand(3, 9)):  # The second is beyond the schedule that was written.
        close(exported(x), rows(x))


def narrow(x):
    return (x + 1).cumsum(0), torch.special.i0(x.float()).to(torch.float8_e5m2).float()


def narrow_runs(exported):
    x = torch.tensor([0.5, -2, 3, 1.25], device=DEVICE).bfloat16()
    close(exported(x), narrow(x))


def logits(x, w):
    return (x @ w).logsumexp(1)


def logits_runs(exported):
    args = rand(4, 8, grad=True), rand(8, 256, grad=True)
    total, expected = exported(*args).sum(), torch.autograd.grad(logits(*args).sum(), args)
    for retain in (True, False):
        close(torch.autograd.grad(total, args, retain_graph=retain), expected)


def product(a, b):
    return (a @ b).relu()


def product_runs(exported):
    """The second operand starts off a 16-byte boundary, which the copy engine does not take."""
    a, b = rand(24, 32).round().bfloat16(), rand(513).round().bfloat16()[1:].view(32, 16)
    close(exported(a, b), product(a, b))
    close(exported(a, b.clone()), product(a, b))


def integers(a, b):
    return torch.gcd(a, b) << a % 3


def integers_runs(exported):
    args = torch.arange(9, device=DEVICE), torch.arange(9, device=DEVICE) + 6
    close(exported(*args), integers(*args))


RUNS = {
    "integers": integers_runs,
    "logits": logits_runs,
    "product": product_runs,
    "narrow": narrow_runs,
    "norm": norm_runs,
    "nested": nested_runs,
    "fused": layers_runs,
    "shifted": shifted_runs,
    "rows": rows_runs,
}


def instructions(ptx):
    """Less the file and the lines that it came from."""
    lines = ptx.partition("\t.file")[0].splitlines()
    return [line.partition("//")[0].strip() for line in lines if not line.strip().startswith((".loc", "//"))]


def load(path):
    specification = importlib.util.spec_from_file_location(f"exported_{path.stem}", path)
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


if __name__ == "__main__":
    sys.modules["tfuse"] = None
    torch.manual_seed(0)
    failures = {}
    for name, runs in RUNS.items():
        try:
            failures[name] = runs(getattr(load(Path(sys.argv[1], f"{name}.py")), name))
        except BaseException:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))
