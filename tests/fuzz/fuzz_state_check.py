"""Runs a script in two worlds, in eager and compiled. After each statement, all that it can see must be equal."""

import re
from functools import partial
from typing import NamedTuple

import torch
from fuzz_state_scripts import CALL, draw_script, smaller_scripts
from fuzz_state_world import run
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tfuse

ENTRIES = {
    "fuse": tfuse.fuse,
    "compile": partial(torch.compile, backend="tfuse"),
    # These two hold nothing of tfuse's.
    "dynamo": partial(torch.compile, backend="eager"),
    "identity": lambda program: program,
}
# Integers below these are exact. Float32 leaves room for the partial sums of another order.
EXACT_BELOW = {torch.bfloat16: 2**8, torch.float32: 2**20, torch.float64: 2**20}


class Verdict(NamedTuple):
    """`status` is "passed", "refused", "failed", or "inherited" if Dynamo differs so with no backend at all."""

    status: str
    kind: str = ""  # equal for verdicts that probably have one cause
    detail: str = ""


class _Exactness(TorchDispatchMode):
    """Notes whether an op has rounded, or has read memory that it was overwriting."""

    holds = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not isinstance(result, torch.Tensor) or result.is_meta or "empty" in op.name():
            return result
        if op._schema.is_mutable:
            read = (x for x in tree_leaves(args[1:]) if isinstance(x, torch.Tensor))
            self.holds &= all(x.untyped_storage().data_ptr() != result.untyped_storage().data_ptr() for x in read)
        if result.is_floating_point():
            finite = result.detach().nan_to_num(0, 0, 0)
            self.holds &= bool(((finite.abs() < EXACT_BELOW[result.dtype]) & (finite == finite.round())).all())
        return result


class _WithinLimits(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_resized = func == torch.Tensor.data.__set__ and args[0].shape != args[1].shape
        if is_resized and (args[0].requires_grad or args[0].grad is not None):
            raise ValueError("autograd still has the old shape")
        if func is torch.Tensor.register_hook and args[0]._is_view() and args[0]._version:
            raise ValueError("in torch 2.11, a hook on a view whose base was updated can crash eager")
        return func(*args, **kwargs or {})


def is_fit(script, may_raise=True):
    """Whether eager is exact on it, and raises nowhere but in a call of the program.

    Backward may not raise, since its errors depend on which tensors were saved, and a compiler saves others.
    """
    with _Exactness() as exactness, _WithinLimits():
        last = run(script.source(), ENTRIES["identity"])[-1]
    raises_in_a_call = CALL in last.statement and isinstance(last.error, RuntimeError | TypeError | IndexError)
    return exactness.holds and (last.error is None or (may_raise and raises_in_a_call))


def random_script(rng, entry):
    may_raise = rng.random() < 0.25
    while True:
        if is_fit(script := draw_script(rng, entry), may_raise):
            return script


def verdict(entry, source):
    found = _compare(entry, source)
    if entry == "compile" and found.status == "failed" and _compare("dynamo", source) == found:
        return found._replace(status="inherited")
    return found


def _compare(entry, source):
    torch._dynamo.reset()
    for expected, actual in zip(run(source, ENTRIES["identity"]), run(source, ENTRIES[entry]), strict=True):
        where = f"in `{' '.join(expected.statement.split())}`"
        if expected.error and actual.error:
            break
        if expected.error:
            detail = f"{where}: only eager raises: {expected.error}"
            return Verdict("failed", f"only eager raises {_kind(expected.error)}", detail)
        if actual.error:
            error = getattr(actual.error, "inner_exception", actual.error)
            detail = f"{where}: eager does not raise: {re.sub(r'fuzzed_world_[0-9]+', 'script', str(error)):.600}"
            return Verdict("refused" if _is_refusal(error) else "failed", _kind(error), detail)
        for path, aspect in expected.seen | actual.seen:
            theirs, ours = (outcome.seen.get((path, aspect), "nothing") for outcome in (expected, actual))
            if theirs != ours:
                kind = f"{aspect} of {'a result' if path.startswith('out') else 'an argument or of state'}"
                return Verdict("failed", kind, f"{where}: {aspect} of {path} is {ours}, and in eager {theirs}")
    return Verdict("passed")


def _is_refusal(error):
    if isinstance(error, tfuse.Error):
        return not isinstance(error, tfuse.InternalError)
    # A compiled backward saves other tensors than eager's, so PyTorch's errors about those fall elsewhere.
    said = "double backward|differentiate twice|through the graph a second time|modified by an inplace operation"
    return re.search(said, str(error)) is not None


def _kind(error):
    """The start of its message, less the numbers and the names that differ from script to script."""
    text = re.sub(r"\d+|`.*?`|'.*?'|\[.*?\]", "_", str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {text:.110}"


def shrunk(script, fails):
    """The script less whatever it still `fails` without."""
    tried = set()
    while True:
        for smaller in smaller_scripts(script):
            if smaller not in tried and is_fit(smaller) and fails(smaller):
                script = smaller
                break
            tried.add(smaller)
        else:
            return script


def reproduction(script, found):
    """A Python file that fails as the script did, and is as small as it can be made."""
    small = shrunk(script, lambda smaller: verdict(smaller.entry, smaller.source())[:2] == found[:2])
    detail = verdict(small.entry, small.source()).detail or f"It fails only now and then: {found.detail}"
    comment = "".join(f"# {line}\n" for line in [*detail.splitlines(), "Run with PYTHONPATH=tests:tests/fuzz."])
    return f'{comment}from fuzz_state_check import check\n\ncheck({small.entry!r}, """\n{small.source()}""")\n'


def check(entry, source):
    found = verdict(entry, source)
    assert found.status != "failed", found.detail
    return found
