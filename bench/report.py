"""The benchmark's results, and the table of them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from models import table

from .serving import Result

# The PyTorch peer's usual medians on an H100 80GB HBM3 in fp16, by model, batch and length.
USUAL_H100_MS = {
    ("minilm", 1, 128): 0.28,
    ("minilm", 32, 128): 0.81,
    ("bert-base", 1, 128): 0.70,
    ("bert-base", 32, 128): 2.87,
    ("resnet50", 1, None): 0.46,
    ("resnet50", 32, None): 1.46,
}
# Two cards differ by up to 7%. Beyond this, the peer was disturbed and the ratio flatters gx.
SLOW_PEER = 1.15


@dataclass
class Row:
    group: str
    model: str
    batch: int
    length: int | None
    precision: str
    gx: dict[str, Any] = field(default_factory=dict)
    pytorch_ms: float | None = None
    pytorch_device: str | None = None
    onnxruntime_ms: float | None = None
    error_to_pytorch: float | None = None
    error_to_onnxruntime: float | None = None
    wrong: bool = False
    problems: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        median = self.gx.get("median_ms")
        return self.pytorch_ms / median if self.pytorch_ms and median and not self.wrong else None


def check_peer_speed(row: Row) -> None:
    usual = USUAL_H100_MS.get((row.model, row.batch, row.length))
    comparable = row.precision == "fp16" and "H100 80GB HBM3" in (row.pytorch_device or "")
    if comparable and usual and row.pytorch_ms and row.pytorch_ms > SLOW_PEER * usual:
        row.problems.append(f"PyTorch usually takes {usual} ms on this card: distrust this row")


def number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _cells(row: Row) -> dict[str, str]:
    return {
        "model": row.model,
        "batch": str(row.batch),
        "tokens": number(row.length, "d"),
        "precision": row.precision,
        "gx ms": number(row.gx.get("median_ms"), ".3f"),
        "p10": number(row.gx.get("p10_ms"), ".3f"),
        "p90": number(row.gx.get("p90_ms"), ".3f"),
        "PyTorch ms": number(row.pytorch_ms, ".3f"),
        "PyTorch / gx": "WRONG" if row.wrong else number(row.ratio, ".2f"),
        "ORT CPU ms": number(row.onnxruntime_ms, ".3f"),
        "error to PyTorch": number(row.error_to_pytorch, ".1e"),
        "error to ORT": number(row.error_to_onnxruntime, ".1e"),
    }


def render_filled(cells: Sequence[dict[str, str]]) -> str:
    """A table, less the columns that no row has."""
    header = [title for title in cells[0] if any(line[title] != "-" for line in cells)]
    return table.render(header, [[line[title] for title in header] for line in cells])


def render(rows: Sequence[Row]) -> str:
    """The table, then what went wrong."""
    lines = [render_filled([_cells(row) for row in rows])]
    for group in dict.fromkeys(row.group for row in rows):
        ratios = [row.ratio or 0 for row in rows if row.group == group]
        if len(ratios) > 1 and all(ratios):
            mean = statistics.geometric_mean(ratios)
            lines.append(f"{group}: geometric mean {mean:.2f}, least {min(ratios):.2f}")
    for row in rows:
        lines += [f"{row.model}, batch {row.batch}, {row.precision}: {x}" for x in row.problems]
    return "\n".join(lines)


def render_serving(result: Result) -> str:
    ours, theirs = result.gx_mean_ms, result.pytorch_mean_ms
    ratio = theirs / ours if ours and theirs else None
    lines = [
        f"requests of random lengths: gx {number(ours, '.3f')} ms each, "
        f"PyTorch {number(theirs, '.3f')} ms, PyTorch / gx {number(ratio, '.2f')}, "
        f"error {number(result.error_to_pytorch, '.1e')}",
        f"slowest over the median for its length: {number(result.worst_against_median, '.2f')}",
        f"load to first result: {number(result.cold_start_s, '.2f')} s with an empty cache, "
        f"{number(result.warm_start_s, '.2f')} s with a warm one",
    ]
    return "\n".join(lines + result.problems)
