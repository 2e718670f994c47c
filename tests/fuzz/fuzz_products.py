"""Random programs around matrix products, with the lines of any other program as prologues and epilogues."""

import torch
from fuzz_lines import GROUPS, UPDATING, templates_in
from fuzz_programs import Draft, Tensor

ALIGNED = [8, 16, 16, 24, 32, 32, 40, 48, 48, 64]  # The copy engine needs rows of 16 bytes.
SIZES = [*ALIGNED, 0, 1, 1, 2, 3, 5, 7, 12, 15, 17, 17, 18, 20, 23, 31, 33, 33, 36, 37, 45, 50, 67]

# `a` is [..., m, k], `w` and `u` are [..., n, k], and `c` broadcasts to the result.
PRODUCTS = templates_in("""
{a} @ {w}.mT | {a} @ {w}.mT | {a} @ {w}.mT | {w} @ {a}.mT | F.linear({a}, {w}) | F.linear({a}, {w}, {w}[:, 0])
torch.addmm({c}, {a}, {w}.mT{factors}) | torch.addmm({c}, {a}, {w}.mT) | torch.baddbmm({c}, {a3}, {w3}.mT{factors})
torch.bmm({a3}, {w3}.mT) | torch.addbmm({c}, {a3}, {w3}.mT{factors}) | torch.einsum('...mk,...nk->n...m', {a}, {w})
torch.einsum('bmk,bnk->mn', {a3}, {w3}) | torch.einsum('amk,bnk->abmn', {a3}, {w3})
({a}[..., None, :] * {w}[..., None, :, :]).sum(-1) | ({a}[..., None] * {w}.mT[..., None, :, :]).sum(-2)
({a} @ {w}.mT).relu() * ({a} @ {u}.mT) | {a} @ {w}.mT - {a}.flip(-2) @ {u}.mT
{a} @ {w}.mT + {a}[..., 1:] @ {u}[..., 1:].mT | {a}[..., 1:, :] @ {w}[..., ::2, :].mT
({a} @ {w}.mT).clamp(-1, 1) @ {u} | ({a} @ {w}.mT).tril().sign() @ {w} | {a} @ torch.cat([{w}, {u}], -2).mT
{a} @ {w}.mT * {a}.sum(-1, keepdim=True).sign() | {a}[..., 8:] @ {w}[..., :-8].mT
{a}[..., position({w}.flatten()[:21], {a}.shape[-2]), :] @ {w}.mT | {a}.copy_({a} @ ({w}.mT @ {u}).sign())
int_mm({a}, {w}.mT) | int_mm({a}, {q}.mT) | int_mm({a}, {w}.mT) * {c} | scaled_mm({a}, {w}.mT) | scaled_mm({a}, {w}.mT)
{a} @ {w}[0] | torch.addmv({a}[:, 0], {a}, {w}[-1]{factors}) | torch.dot({a}[0], {w}[0]) + {a} @ {w}.mT
""")
# `q` holds bytes, and `s` floats of the same shape.
CODES = templates_in("""
{q}.to({dtype}) | {q}.to({dtype}) | ({q} >> 6).to({dtype}) | {s}.flatten()[:16][({q} & 15).long()]
torch.stack([{half} & 15, {half} >> 4], -1).flatten(-2).to({dtype}) - 8
torch.cat([{half} & 3, {half} >> 6], -1).to({dtype})
""")
SCALED = templates_in("""
{codes} | ({codes}) * {s}[..., :1] | ({codes}) * {s}[..., :1, :] | (({codes}) - {s}[..., 1:2]) * {s}[..., :1]
(({codes}).unflatten(-1, (-1, {group})) * {s}[..., ::{group}, None]).flatten(-2)
(({codes}).unflatten(-1, (-1, {group})) * {s}[..., ::{group}, None]).flatten(-2)
({codes}) * {s}[..., ::{group}].repeat_interleave({group}, -1)[..., : {s}.shape[-1]]
""")
# The first row turns a masked lane's 0 into something else.
AROUND = templates_in("""
{a} + 1 | 1 - {a}.abs() | ({a} == 0).to({a}.dtype) | ({a}.abs() * 2 - 1).reciprocal() | {a}.relu()
{a} * {b} | {a} + {b} | snap(snap({a}).logsumexp(-1)) | (snap(snap({a}).softmax(-1)) * 4).floor()
{a}.sum({d}) | {a}.detach().amax({d}) | {a}.argmax(-1) | {a} - {a}.detach().amax(-1, True)
torch.cat([-{a}.chunk(2, -1)[1], {a}.chunk(2, -1)[0]], -1) + {a} | {a}[..., ::2] * {a}[..., 1::2].relu()
torch.stack([-{a}[..., 1::2], {a}[..., ::2]], -1).flatten(-2) - {a} | {a}.chunk(2, -1)[0].sign() * {a}.chunk(2, -1)[1]
{a}.unflatten(-1, (-1, 8)).transpose(0, -2).contiguous() | {a}.unflatten({d}, (-1, 4)).detach().abs().amax({d} + 1)
""")


def _random_tensor(rng, dims, dtype, is_aligned, grad):
    order = tuple(rng.sample(range(len(dims)), len(dims))) if rng.random() < 0.35 else ()
    gaps, offsets = ([8, 16], [16, 32]) if is_aligned and rng.random() < 0.85 else ([1, 3, 8, -1], [1, 5, 8])
    gap, offset = (rng.choice(own) * (rng.random() < 0.25) for own in (gaps, offsets))
    return Tensor(dims, dtype, order, gap, offset, grad and "float" in dtype and rng.random() < 0.7)


def _recent(rng, names):
    return rng.choice(names[-rng.choice([1, 1, 2, 9]) :])


def _add_product(rng, draft, dtype):
    """Returns the name of its result, or None."""
    matrices = {name: x for name, x in draft.values.items() if x.dim() > 1}
    a = _recent(rng, list(matrices)) if draft.program.lines else "x0"
    if matrices[a].dtype != dtype and not (a := draft.add(f"{a}.to({dtype})")):
        return None
    a, left = (f"{a}.mT", draft.values[a].mT) if rng.random() < 0.15 else (a, draft.values[a])
    matrices |= {f"{name}.mT": x.mT for name, x in matrices.items()}
    fitting = [name for name, x in matrices.items() if x.shape[-1] == left.shape[-1]]
    w = rng.choice([name for name in fitting if name != a and matrices[name].is_floating_point()] or fitting)
    right = matrices[w]
    alike = [name for name in fitting if matrices[name].shape == right.shape]
    codes = [name for name in alike if matrices[name].dtype in (torch.int8, torch.uint8)]
    result = left.shape[-2], right.shape[-2]
    addends = [name for name, x in draft.values.items() if x.shape in (result, result[1:])]

    def cast(name):
        return name if (draft.values | matrices)[name].dtype == dtype else f"{name}.to({a}.dtype)"

    w, u, q = cast(w), cast(rng.choice(alike)), rng.choice(codes or alike)
    if codes and rng.random() < 0.7:
        fields = {"q": q, "s": w, "half": f"{q}[..., : {q}.shape[-1] // 2]", "dtype": dtype}
        fields |= {"codes": rng.choice(CODES).format(**fields), "group": rng.choice([16, 16, 32])}
        w = draft.add(rng.choice(SCALED).format(**fields)) or w
    a3, w3 = (name if x.dim() > 2 else f"{name}.expand(2, -1, -1)" for name, x in ((a, left), (w, right)))
    c = rng.choice([*map(cast, addends), f"{a}.flatten(0, -2)[: {a}.shape[-2], :1]"])
    factors = f", beta={rng.choice([0, 1, -1, 2])}, alpha={rng.choice([1, -1, 2, 0.5])}"
    for template in rng.sample(PRODUCTS, 4):
        line = template.format(a=a, w=w, u=u, q=q, c=c, a3=a3, w3=w3, factors=factors)
        if name := draft.add(line, updates=".copy_(" in line):
            return name
    return None


def random_product_program(rng, calls=1, grad=False):
    while True:
        is_aligned, dtype = rng.random() < 0.6, rng.choices(["bfloat16", "float16", "float32"], [12, 7, 1])[0]
        sizes, batch = (
            tuple(rng.choices(ALIGNED if is_aligned else SIZES, k=3)),
            rng.choice(["", "", "", "", "", "2", "3"]),
        )
        weight = rng.choice(["", batch]) + "jk"
        dims = [batch + "ik", weight, weight, rng.choice(["j", "ij", "ij", "i1", "kj", "ik"])]
        dtypes = [dtype, dtype, rng.choice([dtype, dtype, "int8", "uint8"]), rng.choice([dtype, dtype, "float32"])]
        inputs = tuple(_random_tensor(rng, *own, is_aligned, grad) for own in zip(dims, dtypes, strict=True))
        draft = Draft(rng, inputs, sizes, tiled=True)
        groups = GROUPS + [AROUND] * 6 + [UPDATING] * rng.choice([0, 0, 1, 6])
        for _ in range(rng.choice([0, 0, 1, 2, 3])):
            draft.add_one_of(rng.choice(groups))
        if not _add_product(rng, draft, getattr(torch, dtype)):
            continue
        for _ in range(rng.randint(0, 5)):
            if rng.random() < 0.15:
                _add_product(rng, draft, getattr(torch, dtype))
            else:
                draft.add_one_of(rng.choice(groups))
        if program := draft.finished(calls):
            return program
