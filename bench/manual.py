"""The README's and the manual's figures, from the recorded results.

What stands between `<!-- figures: NAME -->` and `<!-- end -->` is the table of the group NAME, or
the summary; for PREFIX*, the means of those groups.
"""

import html
import re
import statistics
from pathlib import Path

from . import tables
from .case import OURS
from .cases import CASES, GROUPS
from .results import Results, Row

ROOT = Path(__file__).resolve().parents[1]
MARKED = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADLINES = {
    "tuned": "MiniLM, BERT-base and ResNet-50 at batches 1 and 32, which we tuned for",
    "broad": "14 ordinary networks of pictures, text and sound, which guide our tuning",
    "held-out": "six networks of other families, which we never tune on",
    "float32": "BERT-base and ResNet-50 in float32, where ONNX Runtime rounds to TF32",
    "serving": "BERT-base on requests of any length",
    "decoding/qwen3-0.6b-fp16": "Qwen3-0.6B decoding",
}
PLOTTED = ("tuned", "broad", "held-out", "float32")


def summary(results: Results) -> str:
    """A headline is a group or one row, and is left out until all of it has been measured."""
    rows: list[list[str]] = []
    shown: list[Row] = []
    for name, title in HEADLINES.items():
        keys = [key for key in CASES if name in (key, key.partition("/")[0])]
        ratios = [results[key].ratio() or 0 for key in keys if key in results]
        if len(ratios) < len(keys) or not all(ratios):
            continue
        shown += [results[key] for key in keys]
        peers = set.intersection(*(set(results[key].sides) for key in keys)) - {OURS}
        alone = f", beside {tables.NAMES[peers.pop()]} alone" if len(peers) == 1 else ""
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" * (len(ratios) > 1)
        rows.append([title + alone, f"{statistics.geometric_mean(ratios):.2f}", spread])
    devices = " and ".join(dict.fromkeys(row.device for row in shown))
    header = [f"On {devices}, in fp16 unless said", "Our speed over the best peer's", "Range"]
    text = tables.markdown(header, rows)
    if any(own.get("is_earlier") for row in shown for own in row.sides.values()):
        text += "\n\nSome of the peers' times are from an earlier run on the same kind of card."
    return text


def means(prefix: str, results: Results) -> str:
    """A line for each whole group whose name starts so, and the row that fares worst in it."""
    rows: list[list[str]] = []
    shown: list[tables.Line] = []
    for group in GROUPS:
        if group.startswith(prefix) and (ratios := tables.ratios_of(group, results)):
            lines = tables.lines_of(group, results)
            least = f"{min(ratios):.2f}: {lines[ratios.index(min(ratios))].case.title}"
            losses = str(sum(ratio < 1 for ratio in ratios))
            rows.append(
                [f"`{group}`", f"**{statistics.geometric_mean(ratios):.2f}**", losses, least]
            )
            shown += lines
    if not rows:
        return "These have not been measured."
    header = ["", "Geometric mean of the ratios", "Rows under 1", "The least"]
    return f"{tables.markdown(header, rows)}\n\n{tables.caption(shown)}"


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
        if found[2].endswith("*"):
            return f"{found[1]}{means(found[2][:-1], results)}\n{found[3]}"
        table = summary(results) if found[2] == "summary" else tables.render(found[2], results)
        return f"{found[1]}{table}\n{found[3]}"

    return MARKED.sub(figures, text)


def pages(results: Results) -> dict[Path, str]:
    """What each file that holds figures should read."""
    texts = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    filled = {path: fill(text, results) for path, text in texts.items() if MARKED.search(text)}
    return filled | {ROOT / "docs" / "speed.svg": plot(results)}
