"""Random programs that resemble attention. Each has one line from every part of a grammar."""

import re
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import DEVICE
from torch.utils.checkpoint import checkpoint

# The first choice of each part is the plainest, and a failure shrinks towards it.
GRAMMAR = {
    "layout": [
        "",
        "q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))",
        "k, v = (x[:, ::2].repeat_interleave(2, 1)[:, :H] for x in (k, v))",
        "k, v = (x[:, :1, None].expand(-1, -1, H, -1, -1).flatten(1, 2) for x in (k, v))",
        "k, v = k[:, :1], v[:, :1]",
        "q = q[:1, :1].expand_as(q)",
        "v = k",
        "q, k = (x * x.float().square().mean(-1, keepdim=True).add(1).rsqrt().to(x.dtype) for x in (q, k))",
        "k, v = (torch.cat([x[:, :, N // 2 :], x[:, :, : N // 2]], 2) for x in (k, v))",
    ],
    "scores": [
        "s = q @ k.mT",
        "s = q @ k.mT * q.size(-1) ** -0.5",
        "s = (q * 0.25) @ k.mT",
        "s = torch.einsum('bhmd,bhnd->bhmn', q, k) / 4",
        "s = (q @ k.mT).float() * -0.3",
        "s = (k @ q.mT).mT / 3",
        "s = 5 * torch.tanh(q @ k.mT / 20)",
        "s = (q @ k.mT + q2 @ k2.mT) / 5",
        "s = (q @ k.mT) * (q2 @ k2.mT).sigmoid() / 4",
        "s = q @ k.mT * slope",
        "s = (2 * q @ k.mT - k.square().sum(-1)[:, :, None]) / 8",
    ],
    "bias": [
        "",
        "s = s - (slope * (i - j).abs() / 8).to(s.dtype)",
        "s = s + bias",
        "s = s + table[:, (i - j).clamp(-8, 8) + 8]",
        "s = s + key_bias",
        "s = s + gate",
        "s = s + F.logsigmoid(key_bias).cumsum(-1)",
    ],
    "mask": [
        "keep = i >= j",
        "keep = j <= i + (N - M)",
        "keep = i - j > {offset}",
        "keep = j >= i + {offset}",
        "keep = (i >= j) & (i - j < {width})",
        "keep = (i - j).abs() <= {width}",
        "keep = (j <= i) | (j < {width})",
        "keep = ~((j > i) | (j < i - {width}))",
        "keep = (j >= {width}) & (i >= 0)",
        "keep = i // {width} >= j // {width}",
        "keep = 2 * j - i <= {offset}",
        "keep = (i == j + {offset}) | (j == 0)",
        "keep = torch.ones(M, N, dtype=torch.bool, device=q.device).tril({offset})",
        "keep = ~torch.ones(M, N, dtype=torch.bool, device=q.device).triu({offset})",
        "keep = q.new_ones(M, N).tril({width}).triu({offset}) != 0",
        "keep = j < length",
        "keep = (j >= length) & (i >= j)",
        "keep = (j < length) & (i < length)",
        "keep = (j <= i) | (j < length)",
        "keep = j <= i + length - 20",
        "keep = q_document[:, None] == k_document",
        "keep = (q_document[:, None] == k_document) & (i >= j)",
        "keep = padding",
        "keep = padding & (i >= j)",
        "keep = dense",
        "keep = dense & (j <= i + {offset})",
        "keep = s > -1",
    ],
    "masking": [
        "",
        "s = s.masked_fill(~keep, -INF)",
        "s.masked_fill_(keep == 0, -INF)",
        "s = torch.where(keep, s, -INF)",
        "s = s + torch.where(keep, 0, -INF).to(s.dtype)",
        "s = s - torch.where(keep, 0, INF).to(s.dtype)",
        "s = s + keep.to(s.dtype).log()",
        "s = s.masked_fill(~keep, -INF) * 0.5",
        "s = s.masked_fill(~keep, LOWEST)",
        "s = s + (1 - keep.to(s.dtype)) * LOWEST",
        "s = s * keep",
        "s = s.tril({offset})",
        "s = s + s.new_full((M, N), -INF).triu({offset})",
        "s = s.masked_fill(~keep, -INF).masked_fill(j > i + {width}, -INF)",
    ],
    "normalizer": [
        "p = s.softmax(-1)",
        "p = s.softmax(-1, dtype=torch.float32)",
        "p = s.float().softmax(-1)",
        "e = (s - s.amax(-1, keepdim=True)).exp(); p = e / e.sum(-1, keepdim=True)",
        "e = (s.float() - s.detach().max(-1, keepdim=True)[0]).exp(); p = e * e.sum(-1, keepdim=True).reciprocal()",
        "e = (s - s.amax(-1, keepdim=True).clamp(min=0)).exp(); p = e / (e.sum(-1, keepdim=True) + 1)",
        "p = (s.float() - s.float().logsumexp(-1, keepdim=True)).exp()",
        "p = s.log_softmax(-1).exp()",
        "p = torch.cat([s, slope.to(s.dtype).expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]",
        "z = torch.cat([gate.to(s.dtype), s], -1); p = (z - z.max(-1, keepdim=True).values).softmax(-1)[..., 1:]",
        "e = torch.exp(s - s.max(dim=-1, keepdim=True)[0]).float(); p = e / e.sum(-1, keepdim=True).detach()",
        "p = s.softmax(-2)",
        "p = (s - 2).sigmoid()",
        "p = (s / 64).relu().square()",
        "p = s.clamp(min=-4) / 64",
    ],
    "edit": [
        "",
        "p = p * keep",
        "p = p.masked_fill(~keep, 0)",
        "p = p.tril({offset})",
        "p = p.nan_to_num()",
        "p = torch.where(keep.any(-1, keepdim=True), p, 0)",
        "p = p * dense / 0.7",
        "p = p * key_bias",
        "p = p * gate.sigmoid()",
        "p = p - 0.5 * (q2 @ k2.mT / 4).softmax(-1)",
        "p = (1.2 * p - 0.01).clamp(0, 1)",
        "p = p * p",
        "p = p + 0.01",
        "p = p * keep; p = p / (p.sum(-1, keepdim=True) + 0.01)",
    ],
    "values": [
        "o = p.to(v.dtype) @ v",
        "o = (p.to(v.dtype) @ v).transpose(1, 2).flatten(2)",
        "o = torch.einsum('bhmn,bhnd->bmhd', p.to(v.dtype), v)",
        "o = (v.mT @ p.to(v.dtype).mT).mT",
        "o = (p.to(v.dtype) @ v) * gate.sigmoid() + 1",
        "o = torch.cat([p.to(v.dtype) @ v, p.to(v.dtype) @ k2], -1)",
        "o = (p.to(v.dtype) @ v) / (p.sum(-1, keepdim=True) + 1)",
        "o = F.scaled_dot_product_attention(q, k, v, keep.expand(*s.shape[:2], M, N))",
        "o = F.scaled_dot_product_attention(q, k, v, torch.where(keep, bias[None], -INF), scale=0.3)",
        "o = F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)",
    ],
    "result": ["return o", "return o, s.float().logsumexp(-1)", "return o, p", "return o, p.sum(-2)"],
    "wrapper": [
        "result = attend(*args)",
        "result = checkpoint(attend, *args, use_reentrant=False)",
        "with torch.autocast(args[0].device.type, DTYPE): result = attend(*args)",
    ],
}
# How often each part is left plain. Few programs that vary every part are one sweep, or skip a tile.
PLAIN = {"scores": 0.1, "mask": 0.1, "masking": 0.05, "normalizer": 0.3, "layout": 0.6, "bias": 0.65, "edit": 0.7}
PLAIN |= {"values": 0.65, "result": 0.8, "wrapper": 0.75}
SKIPPING = {"masking": 6, "normalizer": 6, "edit": 4, "result": 2}  # so many first choices let a loop skip tiles
SHAPES = {
    "q": "BHMD",
    "k": "BHND",
    "v": "BHNE",
    "q2": "BHMD",
    "k2": "BHND",
    "bias": "HMN",
    "key_bias": "B11N",
    "gate": "BHM1",
    "slope": "H11",
    "table": "HT",
    "length": "B111",
    "q_document": "M",
    "k_document": "N",
    "padding": "B11N",
    "dense": "MN",
}


class Attention(NamedTuple):
    lines: dict  # by part, where it is not the plainest
    lengths: tuple = ((64, 64),)  # of the queries and the keys, in each call
    widths: tuple = (16, 16)  # of the keys and the values
    heads: tuple = (1, 1)  # after the batch
    dtype: torch.dtype = torch.bfloat16
    scale: int = 1  # of q and of k
    learned: tuple = ()
    transposed: bool = False  # whether heads lie inside positions in memory
    seed: int = 0

    def _line(self, part):
        return self.lines.get(part, GRAMMAR[part][0])

    def _body(self):
        return [self._line(part) for part in GRAMMAR if part != "wrapper" and self._line(part)]

    def names(self):
        return [name for name in SHAPES if re.search(rf"\b{name}\b", " ".join(self._body()))]

    def source(self):
        sizes = "H, M, N = q.size(1), q.size(2), k.size(2)"
        positions = "i, j = torch.arange(M, device=q.device)[:, None], torch.arange(N, device=q.device)"
        functions = [
            [f"def attend({', '.join(self.names())}):", sizes, positions, *self._body()],
            ["def program(*args):", self._line("wrapper"), "return result"],
        ]
        return "\n".join("\n    ".join(lines) for lines in functions)

    def function(self):
        scope = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
        lowest = -3e4 if self.dtype == torch.float16 else torch.finfo(self.dtype).min  # Or eager's sums overflow.
        scope |= {"INF": torch.inf, "LOWEST": lowest, "DTYPE": self.dtype}
        exec(self.source(), scope)
        return scope["program"]

    def arguments(self, lengths):
        sizes = dict(zip("BHMNDET1", (*self.heads, *lengths, *self.widths, 17, 1), strict=True))
        return [self._argument(name, [sizes[letter] for letter in SHAPES[name]], sizes["N"]) for name in self.names()]

    def _argument(self, name, shape, keys):
        generator = torch.Generator().manual_seed(self.seed * len(SHAPES) + list(SHAPES).index(name))
        uniform = torch.rand(shape, generator=generator)
        if name == "length":
            return (uniform * (keys + 20) - 5).long().to(DEVICE)
        if name.endswith("document"):
            return (uniform < 0.03).cumsum(0).remainder(3).to(DEVICE)
        if name in ("padding", "dense"):
            return (uniform < 0.7 if name == "dense" else (uniform < 0.03).cumsum(-1) % 2 == self.seed % 2).to(DEVICE)
        x = torch.randn(shape, generator=generator) * (self.scale if name in ("q", "k") else 1)
        x = x.to(DEVICE, self.dtype)  # Also for autocast, since the reference in float64 would not round it.
        x = x.float() if "autocast" in self._line("wrapper") else x
        if self.transposed and len(shape) == 4:
            x = x.transpose(1, 2).contiguous().transpose(1, 2)
        return x.requires_grad_(name in self.learned)


def _random_lengths(rng):
    queries, keys = (rng.choice([64, 96, 128]) if rng.random() < 0.3 else rng.randint(60, 140) for _ in "qk")
    few = rng.choice([0, 1, 1, 2, 5, 17])
    choices = [(queries, keys), (keys, keys), (few, keys), (queries, few), (few, 9 * keys)]
    return rng.choices(choices, [50, 35, 5, 5, 5])[0]


def _eager_accepts(program):
    try:
        for lengths in program.lengths:
            program.function()(*program.arguments(lengths))
    except (RuntimeError, IndexError):
        return False
    return True


def random_attention(rng, calls=1):
    while True:
        numbers = {"offset": rng.choice([0, 1, -1, 15, 16, -16, 17, -33, 40]), "width": rng.choice([1, 7, 16, 17, 40])}
        varied = [part for part in GRAMMAR if rng.random() >= PLAIN[part]]
        ends = SKIPPING if rng.random() < 0.5 else {}
        program = Attention(
            lines={part: rng.choice(GRAMMAR[part][1 : ends.get(part)]).format(**numbers) for part in varied},
            lengths=tuple(_random_lengths(rng) for _ in range(calls)),
            widths=tuple(rng.choice([8, 8, 12, 16, 16, 16, 17, 24]) for _ in "kv"),
            heads=rng.choice([(1, 1), (1, 2), (1, 2), (2, 1), (2, 2), (1, 3)]),
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            scale=rng.choice([1, 1, 1, 1, 3, 30]),
            transposed=rng.random() < 0.3,
            seed=rng.randrange(1000),
        )
        if rng.random() < 0.4:
            program = program._replace(learned=tuple(name for name in program.names() if rng.random() < 0.85))
        if _eager_accepts(program):
            return program


def simpler_attentions(program):
    simpler = [program._replace(lengths=(lengths,)) for lengths in program.lengths]
    simpler += [program._replace(**{field: value}) for field, value in Attention._field_defaults.items()]
    for part in program.lines:
        simpler.append(program._replace(lines={own: line for own, line in program.lines.items() if own != part}))
    return (own for own in simpler if own != program and _eager_accepts(own))
