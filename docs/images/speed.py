"""Draws the README's picture from the tables of performance.md. Run it when they change."""

import re
from html import escape
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).parent
# The bold rows of the page, which have tfuse's time and then Inductor's.
FAMILIES = {
    "attention": "Attention in plain code",
    "stencil": "Depthwise convolutions with their norms",
    "decode": "Decoding, also quantized",
    "reduced": "Losses and searches on a product",
    "all": "Norms, softmax and other memory-bound work",
    "layer": "Linear layers with their neighbours",
}
LEFT, UNIT, ROW = 330, 70, 30  # pixels


def speeds(page: str) -> dict[str, float]:
    def ratio(row: str) -> float:
        (found,) = re.findall(rf"^\| \*\*{row}\*\*.*\*\*([\d.]+)\*\* \| ([\d.]+)", page, re.MULTILINE)
        return float(found[1]) / float(found[0])

    table = page.partition("| Model | GPU time")[2].partition("\n\n")[0]
    steps = [float(theirs) / float(ours) for ours, theirs in re.findall(r"\n\|[^|]*\| ([\d.]+) / ([\d.]+)", table)]
    models = {f"Training steps of {len(steps)} unmodified models": geometric_mean(steps)}
    return {title: ratio(row) for row, title in FAMILIES.items()} | models


def picture() -> str:
    rows = sorted(speeds((HERE.parent / "performance.md").read_text()).items(), key=lambda row: -row[1])
    width, bottom = round(LEFT + UNIT * rows[0][1] + 60), ROW * (len(rows) + 1) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + ROW}" font-family="sans-serif"'
        ' font-size="14" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Speed over Inductor on an H100, geometric mean</text>',
    ]
    for number, (title, speed) in enumerate(rows, 1):
        top = ROW * number + 12
        parts += [
            f'<text x="{LEFT - 10}" y="{top + 15}" text-anchor="end">{escape(title)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{UNIT * speed:.0f}" height="20" fill="#2f6fde"/>',
            f'<text x="{LEFT + UNIT * speed + 6:.0f}" y="{top + 15}">{speed:.1f}&#215;</text>',
        ]
    parts.append(f'<path d="M{LEFT + UNIT} {ROW + 6}V{bottom}" stroke="#1f2328" stroke-dasharray="4 3"/>')
    parts.append(f'<text x="{LEFT + UNIT}" y="{bottom + 16}" text-anchor="middle">Inductor</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (HERE / "speed.svg").write_text(picture())
