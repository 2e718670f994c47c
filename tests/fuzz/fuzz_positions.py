"""Random integer arithmetic on positions, as masks and biases have it. Compilers reason about such runs of numbers."""

import dataclasses
from unittest import mock

import torch
from harness import DEVICE, compare, ids

import tfuse
from tfuse.runtime import torch_cuda
from tfuse.sched.device import H100

# Small tensors take the tiles of large ones there, in which a thread holds a run of neighbours.
NARROW = dataclasses.replace(H100, processors=1, bandwidth=H100.bandwidth / H100.processors, launch_seconds=1e-8)
NUMBERS = 1, 2, 3, 4, 7, 8, 9, 16, 32, 48, 64, 100
ROWS, COLUMNS = (3, 16, 33, 64), (32, 100, 128, 256, 1024)
DTYPES = "int64", "int64", "int32", "int32", "int16", "int8", "uint8"
OPS = (
    "{a} + {n}", "{a} - {n}", "{a} - {n}", "{n} - {a}", "{a} * {n}", "{a} * -{n}", "-{a}", "{a}.abs()", "~{a}",
    "{a} // {n}", "{a} // {n}", "{a} // -{n}", "{a} % {n}", "{a} % -{n}", "{a}.fmod({n})",
    "{a}.div({n}, rounding_mode='trunc')", "{a} >> {n} % 5", "{a} << {n} % 5", "{a} & {n}", "{a} | {n}", "{a} ^ {n}",
    "{a}.clamp(min={n})", "{a}.clamp(max={n})", "{a}.sign()", "{a}.to(torch.{dtype})", "{a}.flip(-1)",
    "{a}.roll({n}, -1)", "{a} + {b}", "{a} - {b}", "{a} - {b}", "{a} * {b}", "{a} ^ {b}", "{a}.maximum({b})",
    "{a}.minimum({b})", "torch.where({test}, {a}, {b})", "torch.where({test}, {a}, {n})", "{a} * {test}",
)  # fmt: skip
USES = (
    "x + {a}", "x + {a}", "x.masked_fill({test}, 0)", "x.masked_fill({test}, 0).sum(-1)", "(x * {test}).sum(0)",
    "(x + {a}).amax(-1)", "{a}.expand_as(x).amin(-1)", "(x + {a}).argmax(-1)", "(x * {test}).cumsum(-1)",
    "x + table[{a}.long() % 256]", "x + table[{a}.long().fmod(256)]", "x + table[{a}.long().clamp(0, 255)]",
    "x.gather(1, ({a}.long() % x.size(1)).expand_as(x))", "(x + {a}).T.contiguous()", "x.float() + {a}.to(torch.int16)",
)  # fmt: skip


def random_positions(rng):
    """The source of `program(x, table)`, and the shape of `x`."""
    dtype, names = rng.choice(DTYPES[:4]), ["i", "j", "offset"]
    lines = [
        f"i = torch.arange(x.size(0), dtype=torch.{dtype}, device=x.device)[:, None]",
        f"j = torch.arange(x.size(1), dtype=torch.{dtype}, device=x.device)",
        f"offset = {rng.choice(['j - {n}', 'j - i * {n}', 'i * {n} - j', 'j - i']).format(n=rng.choice(NUMBERS))}",
    ]

    def filled(template):
        a, b, n = rng.choice([*names[-2:], "offset"]), rng.choice(names), rng.choice(NUMBERS)
        test = f"({rng.choice(names[-3:])} {rng.choice(['<', '<=', '>', '>=', '=='])} {rng.choice([b, 0, n])})"
        return template.format(a=a, b=b, n=n, test=test, dtype=rng.choice(DTYPES))

    for number in range(rng.randint(1, 12)):
        lines.append(f"v{number} = {filled(rng.choice(OPS))}")
        names.append(f"v{number}")
    results = [filled(rng.choice(USES)) for _ in range(rng.randint(1, 2))]
    lines.append(f"return {', '.join(results)}, x + {' + '.join(f'{name}.long()' for name in names)}")
    return "def program(x, table):\n    " + "\n    ".join(lines), (rng.choice(ROWS), rng.choice(COLUMNS))


def check_positions(source, shape):
    exec(source, names := {"torch": torch})
    x, table = ids(50, *shape, low=-50).to(torch.int32), torch.arange(256, device=DEVICE, dtype=torch.int32) * 3
    with mock.patch.object(torch_cuda, "describe", return_value=NARROW):
        compare(tfuse.fuse(names["program"]), names["program"], x, table)
