"""The README's and the manual's figures, from the recorded results.

What stands between `<!-- figures: NAME -->` and `<!-- end -->` is the table of the group NAME, or
the summary.
"""

import html
import re
import statistics
from pathlib import Path

from . import tables
from .cases import CASES
from .results import Results
from .tables import Line

ROOT = Path(__file__).resolve().parents[1]
MARKED = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADLINES = {
    "tuned": "MiniLM, BERT-base and ResNet-50 at batches 1 and 32, which we tuned for",
    "broad": "14 ordinary networks of pictures, text and sound, which guide our tuning",
    "held-out": "six networks of other families, which we never tune on",
    "float32": "BERT-base and ResNet-50 in float32, where ONNX Runtime rounds to TF32",
}
# Each of these rows is beside PyTorch alone.
HEADLINE_ROWS = {
    "serving/bert-base": "BERT-base on requests of any length, over PyTorch alone",
    "decoding/qwen3-0.6b-fp16": "Qwen3-0.6B decoding, over PyTorch alone",
}
PLOTTED = ("tuned", "broad", "held-out", "float32")


def summary(results: Results) -> str:
    rows: list[list[str]] = []
    lines: list[Line] = []
    for group, title in HEADLINES.items():
        if ratios := tables.ratios_of(group, results):
            mean = f"{statistics.geometric_mean(ratios):.2f}"
            rows.append([title, mean, f"{min(ratios):.2f} to {max(ratios):.2f}"])
            lines += tables.lines_of(group, results)
    for key, title in HEADLINE_ROWS.items():
        if key in results and (ratio := results[key].ratio()):
            rows.append([title, f"{ratio:.2f}", ""])
            lines.append(Line(CASES[key], results[key]))
    devices = " and ".join(dict.fromkeys(line.row.device for line in lines))
    header = [f"On {devices}, in fp16 unless said", "Our speed over the best peer's", "Range"]
    text = tables.markdown(header, rows)
    if any(own.get("is_earlier") for line in lines for own in line.row.sides.values()):
        text += "\n\nSome of the peers' times are from an earlier run on the same kind of card."
    return text


def plot(results: Results) -> str:
    """A bar for each network, as SVG."""
    bars = [
        (f"{line.case.title} ({group})", ratio)
        for group in PLOTTED
        for line in tables.lines_of(group, results)
        if (ratio := line.row.ratio())
    ]
    left, top, pitch, width = 340, 34, 20, 760
    unit = (width - left - 50) / max([1, *(ratio for _, ratio in bars)])
    bottom = top + pitch * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 10}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{left}" y="20" font-size="14">Our speed over the best peer\'s</text>',
        f'<path d="M{left + unit:.0f} {top - 4}V{bottom}" stroke="#aaa"/>',
    ]
    for index, (title, ratio) in enumerate(bars):
        y, length = top + pitch * index, round(unit * ratio)
        colour = "#2b7bba" if ratio >= 1 else "#c8553d"
        parts.append(
            f'<text x="{left - 6}" y="{y + 12}" text-anchor="end">{html.escape(title)}</text>'
            f'<rect x="{left}" y="{y}" width="{length}" height="15" fill="{colour}"/>'
            f'<text x="{left + length + 4}" y="{y + 12}">{ratio:.2f}</text>'
        )
    return "\n".join([*parts, "</svg>\n"])


def fill(text: str, results: Results) -> str:
    def figures(found: re.Match[str]) -> str:
        table = summary(results) if found[2] == "summary" else tables.render(found[2], results)
        return f"{found[1]}{table}\n{found[3]}"

    return MARKED.sub(figures, text)


def pages(results: Results) -> dict[Path, str]:
    """What each file that holds figures should read."""
    texts = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    filled = {path: fill(text, results) for path, text in texts.items() if MARKED.search(text)}
    return filled | {ROOT / "docs" / "speed.svg": plot(results)}
