"""Schedule a softmax by hand: each program walks along two rows, and loads one tile ahead."""

import torch

import tfuse

device = "cuda" if torch.cuda.is_available() else "cpu"
rows, width, tile = (4096, 32768, 2048) if device == "cuda" else (4, 64, 16)


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def walking(segment: tfuse.Segment) -> tfuse.Schedule | None:
    if segment.kind != "normalization" or segment.schedule is None:
        return None  # The automatic schedule stays.
    schedule = segment.schedule.reset()
    schedule = schedule.split("i", 2).parallelize("i.outer", "grid").parallelize("i.inner", "lane")
    schedule = schedule.split("j", tile).parallelize("j.inner", "lane")
    return schedule.pipeline("j.outer", explicit=True).warps(8)


x = torch.randn(rows, width, device=device)
for title, fused in (("Automatic", tfuse.fuse(softmax)), ("By hand", tfuse.fuse(softmax, schedule=walking))):
    tfuse.check(fused, x)
    explanation = tfuse.explain(fused, x)
    explanation = explanation.measured() if device == "cuda" else explanation
    print(f"{title}: {explanation.listing()}\n")
