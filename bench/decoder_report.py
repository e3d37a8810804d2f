"""The decoding benchmark's results, and the tables of them."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from models import table

from .report import SLOW_PEER, number, render_filled

# The PyTorch peer's usual step on an H100 80GB HBM3, by architecture and context.
USUAL_H100_MS = {("qwen3-0.6b", 512): 1.44}


@dataclass
class Row:
    model: str
    batch: int
    context: int
    prefill_error: float | None = None
    step_error: float | None = None
    is_wrong: bool = False
    tokens_per_s: float | None = None
    prefill_ms: float | None = None
    launches: int | None = None
    bandwidth_share: float | None = None
    device_bytes: int | None = None
    memory_ratio: float | None = None
    pytorch_step_ms: float | None = None
    pytorch_prefill_ms: float | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def architecture(self) -> str:
        return self.model.rsplit("-", 1)[0]

    @property
    def title(self) -> str:
        return f"{self.model}, batch {self.batch}"


def check_peer_speed(row: Row, device: str) -> None:
    usual = USUAL_H100_MS.get((row.architecture, row.context))
    if "H100 80GB HBM3" in device and usual and (row.pytorch_step_ms or 0) > SLOW_PEER * usual:
        row.problems.append(f"PyTorch usually takes {usual} ms on this card: distrust this row")


def _cells(row: Row) -> dict[str, str]:
    def ratio(theirs: float | None, ours: float | None) -> str:
        if row.is_wrong:
            return "WRONG"
        return number(theirs / ours if theirs and ours else None, ".2f")

    step_ms = 1e3 * row.batch / row.tokens_per_s if row.tokens_per_s else None
    return {
        "model": row.model,
        "batch": str(row.batch),
        "tokens/s": number(row.tokens_per_s, ".0f"),
        "step ms": number(step_ms, ".3f"),
        "PyTorch step": number(row.pytorch_step_ms, ".3f"),
        "step ratio": ratio(row.pytorch_step_ms, step_ms),
        "prefill ms": number(row.prefill_ms, ".2f"),
        "PyTorch prefill": number(row.pytorch_prefill_ms, ".2f"),
        "prefill ratio": ratio(row.pytorch_prefill_ms, row.prefill_ms),
        "launches": number(row.launches, "d"),
        "of copy bandwidth": number(row.bandwidth_share, ".0%"),
        "device MB": number(row.device_bytes / 1e6 if row.device_bytes else None, ".0f"),
        "of weights and cache": number(row.memory_ratio, ".2f"),
        "prefill error": number(row.prefill_error, ".1e"),
        "step error": number(row.step_error, ".1e"),
    }


def render_line(row: Row) -> str:
    cells = list(_cells(row).items())[2:]
    figures = [f"{title} {text}" for title, text in cells if text != "-"]
    return f"{row.title}: {', '.join(figures + row.problems)}"


def render(rows: Sequence[Row]) -> str:
    problems = [f"{row.title}: {text}" for row in rows for text in row.problems]
    return "\n".join([render_filled([_cells(row) for row in rows]), *problems])


def render_profile(steps: Sequence[Mapping[str, Any]]) -> str:
    """A plan's launches, with the same launch of all layers on one line."""
    times: dict[tuple[str, str], list[float]] = {}
    for step in steps:
        last = re.sub(r"\.\d+/", ".N/", step["nodes"][-1]) if step["nodes"] else ""
        times.setdefault((step["kind"], last), []).append(step.get("microseconds", 0))
    lines = [
        [*launch, str(len(own)), f"{statistics.median(own):.2f}", f"{sum(own):.1f}"]
        for launch, own in times.items()
    ]
    return table.render(["kind", "last node", "count", "median us", "all us"], lines)
