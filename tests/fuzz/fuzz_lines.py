"""The lines that random programs are made of. A line that eager refuses, or cannot compute exactly, is drawn again."""

FLOATS = ["float32", "float32", "float32", "float64", "bfloat16", "float16"]
DTYPES = [*FLOATS, *FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool"]

# `a` and `b` are tensors, `d` and `e` dimensions of `a`, `at` skips to `d`, and `rows` and `each` are indices along it.
MAPS = """
{a} + {b} | {a} - {b} | {a} * {b} | {a} * {number} | {a} + {number} | -{a} | {a}.abs() | {a}.relu() | {a}.square()
torch.maximum({a}, {b}) | torch.minimum({a}, {b}) | {a}.clamp(-1, 2) | {a}.sign() | {a}.floor() | {a}.round()
{a} {relation} {b} | {a} {relation} {number} | torch.where({a} > {b}, {a}, {b}) | {a}.masked_fill({b} > 0, {fill})
{a} // ({b}.abs() + 1) | {a} % -({b}.abs() + 2) | {a}.fmod(3) | {a}.div(-2, rounding_mode='trunc') | {a}.isnan()
{a} & {b} | {a} ^ {b} | ~{a} | {a} * 1 << ({b} & 3) | {a} * 1 >> ({b} & 3) | {a}.logical_or({b}) | {a} * 37 * {a}
{a}.to(torch.{dtype}) | {a}.to(torch.{dtype}) | tfuse.cut({a}.detach().float().to(torch.float8_{eight})).float()
{a} + torch.arange({a}.shape[-1], device={a}.device) | {a} * {a}.shape[{d}] | torch.full_like({a}, {number})
{a}.tril({small} - 1) | {a}.clone() | {a}.contiguous() | {a}.detach()
(r := torch.randint(9, {a}.shape, device={a}.device)).flip({d}) - tfuse.cut(r).flip({d}) + {a}
"""
VIEWS = """
{a}.permute({order}) | {a}.transpose({d}, {e}) | {a}.flip({d}) | {a}[{at}{window}] | {a}[{at}{window}] | {a}[{at}-1]
{a}.unflatten({d}, (-1, {factor})) | {a}.unflatten({d}, ({factor}, -1)) | {a}.flatten({d}, {e}) | {a}.reshape(-1)
{a}.reshape({a}.shape[::-1]) | {a}.unsqueeze({d}) | {a}.unsqueeze({d}).expand({stretched}) | {a}.roll({small} - 1, {d})
{a}.diagonal({small} - 1, {d}, {e}) | {a}.unfold({d}, {factor}, {step}) | {a}.repeat_interleave({factor}, {d})
{a}.chunk({factor}, {d})[-1] | {a}.repeat({repeats})
"""
JOINS = """
F.pad({a}.transpose({d}, -1), ({small} - 1, {step} - 1), value={fill}) | F.pad({a}, (1, 0, 0, {small}))
torch.cat([{a}, {b}], {d}) | torch.cat([{a}, {a}[{at}{window}] * 2, {a}], {d}) | torch.stack([{a}, {a} + 1], {d})
torch.cat({a}.chunk({factor}, {d})[::-1], {d}) | {a}.select_scatter({a}[{at}0] * 2, {d}, -1)
{a}.slice_scatter({a}[{at}{start}::{step}] + 1, {d}, {start}, None, {step})
"""
FOLDS = """
{a}.sum({d}) | {a}.sum({dims}, keepdim={keep}) | {a} - {a}.sum({dims}, keepdim=True) | {a}.sum() | {a}.any({d})
{a}.all({dims}, keepdim={keep}) | {a}.detach().amax({dims}, keepdim={keep}) | {a} - {a}.detach().amin({dims}, True)
{a}.max({d}, {keep}).values | {a}.min({d}, {keep}).indices | {a}.argmax({d}, {keep}) | {a}.argmin()
({a}.detach().sign() * 2).prod({d}) | {a}.cumsum({d}) | {a}.flip({d}).cumsum({d}) | {a}.detach().sign().cumprod({d})
{a}.cummax({d}).values | {a}.cummin({d}).indices | ({a} * {a}.sum({d}, keepdim=True)).sum({e})
{a}.sum({d}, keepdim=True).cumsum({e}) + {a} | {a}[{at}:2].cumsum({e}).sum({d}, keepdim=True) + {a}
"""
INDEXING = """
{a}.gather({d}, {each}) | {a}.index_select({d}, {rows}.int()) | {a}[{at}{rows} - {a}.shape[{d}]] | {a}.take({rows})
{a}[{rows}.flatten() % {a}.shape[0], ..., {rows} % {a}.shape[-1]] | {a}.scatter_add({d}, {each}, {a})
{a}.index_add({d}, {rows}, {a}.index_select({d}, {rows})) | {a}.index_fill({d}, {rows}, {number})
{a}.index_copy({d}, {distinct}, {a} * 2) | {a}.scatter({d}, {each}.narrow({d}, 0, 1), {number})
{a}.detach().scatter_reduce({d}, {each}, {a}.detach(), '{reduce}', include_self={keep})
torch.zeros_like({a}).scatter({d}, {each}.narrow({d}, 0, 1), {a}.narrow({d}, 0, 1)).sum({d})
"""
BARRIERS = """
tfuse.cut({a}) | tfuse.cut({a}) | {a}.float() @ {a}.float().mT | {a}.sort(dim={d}, stable=True).values
{a}.detach().flatten()[{a}.flatten() > 0].sum()
"""
UPDATES = """
{a}.add_({b}.clone()) | {a}.mul_(2) | {a}.copy_({b}.clone()) | {a}[{at}{window}].add_({number}) | {a}.neg_()
{a}[{at}{window}].copy_({a}[{at}{window}].flip({e})) | {a}.sub_({a}.sum({d}, keepdim=True)) | {a}[{at}0].zero_()
{a}.transpose({d}, {e})[{window}].mul_(-1) | {a}.view(-1)[{window}].fill_({number}) | {a}.copy_({a}.cumsum({d}))
{a}.index_add_({d}, {rows}, {a}.index_select({d}, {rows})) | {a}.index_copy_({d}, {distinct}, {a} + 1)
{a}.scatter_add_({d}, {each}, {a}.clone()) | {a}.masked_fill_({b} > 0, {number}) | {a}.index_fill_({d}, {rows}, 1)
double_and_add({a}[{at}{window}], {a}[{at}{window}].flip({d})) | double_and_add({a}, {b}.clone())
"""
# These round, so `x` and `y` are wide floats, and results and gradients go through `snap`.
# On some CPUs eager's gelu of infinity is NaN.
INEXACT = """
{x}.softmax({d}) | {x}.log_softmax({d}) | {x}.logsumexp({dims}, {keep}) | {x}.logcumsumexp({d}) | {x}.mean({dims})
{x}.var({dims}, correction=0, keepdim={keep}) | {x} - {x}.mean({d}, True) | {x}.amax({dims}) | {x} / ({y}.abs() + 1)
F.layer_norm({x}, {x}.shape[-1:], eps=1.0) | {x} * ({x}.square().mean({d}, True) + 1).rsqrt() | {x}.{smooth}()
({x}.softmax({d}) * {y}).sum({d}) | (({x}.log_softmax({d})).exp() * ({x} - {y}.log_softmax({d}))).sum({d})
({x}.softmax({d}) * {y}.log_softmax({d})).sum({d}) | -((p := {x}.log_softmax({d})).exp() * p).sum({d})
F.cross_entropy({x}, {labels}, reduction='sum') | F.gelu({x}.clamp(max=99))
"""


def templates_in(text):
    return [line for row in text.strip().splitlines() for line in row.split(" | ")]


GROUPS = [templates_in(text) for text in (MAPS, MAPS, VIEWS, VIEWS, JOINS, FOLDS, FOLDS, INDEXING, BARRIERS)]
GROUPS.append([f"snap({line})" for line in templates_in(INEXACT)])
UPDATING = templates_in(UPDATES)


def random_line(rng, templates, ranks):
    """`ranks` has each tensor so far by name. Later ones are likelier, so that lines form chains."""
    a, b = rng.choice(list(ranks)[-rng.choice([1, 2, 9]) :]), rng.choice(list(ranks))
    rank = max(ranks[a], 1)
    d, e = rng.randrange(rank), rng.randrange(rank)
    start, step, extent = rng.randint(-3, 3), rng.choice([1, 1, 2, 3]), f"{a}.shape[{d}]"
    fields = {
        "a": a,
        "b": b,
        "d": d,
        "e": e,
        "at": ":, " * d,
        "dims": tuple({d, e}),
        "start": start,
        "step": step,
        "window": f"{start or ''}:{rng.choice(['', '', -1, 2, 5])}:{step}",
        "stretched": [*[-1] * d, 3, *[-1] * (ranks[a] - d)],
        "repeats": [1 + (dim == d) for dim in range(rank)],
        "rows": f"position({b}, {extent}).flatten()[:5]",
        "each": f"position({a}, {extent})",
        "labels": f"position({a}[:, 0], {a}.shape[1])",
        "distinct": f"torch.arange({extent}, device={a}.device).roll(1)",
        "x": f"snap({a})",
        "y": f"snap({b})",
    }
    choices = {
        "order": lambda: rng.sample(range(ranks[a]), ranks[a]),
        "small": lambda: rng.randrange(4),
        "factor": lambda: rng.choice([2, 2, 3, 4]),
        "keep": lambda: rng.random() < 0.5,
        "number": lambda: rng.choice([0, 1, 2, -1, 3, 0.5]),
        "fill": lambda: rng.choice([0, 2, -1, "-torch.inf"]),
        "dtype": lambda: rng.choice(DTYPES),
        "eight": lambda: rng.choice(["e4m3fn", "e5m2"]),
        "relation": lambda: rng.choice(["<", "<=", "==", "!=", ">"]),
        "reduce": lambda: rng.choice(["amax", "amin", "sum"]),
        "smooth": lambda: rng.choice(["tanh", "sigmoid", "sin", "atan", "erf"]),
    }
    template = rng.choice(templates)
    return template.format(**fields, **{name: draw() for name, draw in choices.items() if f"{{{name}}}" in template})
