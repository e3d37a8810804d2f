"""Draws the speeds in a file that `python -m bench --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any


def _bars(results: dict[str, Any]) -> dict[str, float]:
    bars = {}
    for row in results["rows"]:
        if row["gx"] and row["pytorch_ms"] and not row["wrong"]:
            label = f"{row['model']}, batch {row['batch']}, {row['precision']}"
            bars[label] = row["pytorch_ms"] / row["gx"]["median_ms"]
    serving = results["serving"]
    if serving and serving["pytorch_mean_ms"]:
        bars["bert-base, any length, fp16"] = serving["pytorch_mean_ms"] / serving["gx_mean_ms"]
    return bars


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    bars = _bars(results)
    figure = Figure(figsize=(7.5, 1 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b7bba" if ratio >= 1 else "#c8553d" for ratio in bars.values()]
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=" %.2f")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed over torch.compile in a CUDA graph")
    axes.set_title(f"graphexec on {results['device']}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "graphexec"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="such as speed.svg")
    options = parser.parse_args()
    draw(json.loads(options.results.read_text()), options.picture)
