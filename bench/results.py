"""Measured rows, the file that holds them, and how a run is held against the recorded one."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .case import OURS, Case, Figures

RECORDED = Path(__file__).with_name("results.json")
# Cards of one kind differ by up to 8%. Beyond this, a peer was disturbed and would flatter us.
SLOW_PEER = 1.15
TOOK_TURNS = "Both sides took turns in one process."


@dataclass
class Row:
    backend: str
    device: str
    sides: dict[str, Figures] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    # A sentence on how the row was measured, where that was not as the runner does it.
    method: str = ""

    @property
    def ours(self) -> Figures:
        return self.sides.get(OURS, {})

    @property
    def is_right(self) -> bool:
        return bool(self.ours) and not self.ours.get("is_wrong")

    def ratio(self, figure: str = "ms") -> float | None:
        """The best peer's figure over ours."""
        peers = [own[figure] for name, own in self.sides.items() if name != OURS and figure in own]
        if not (peers and self.is_right and figure in self.ours):
            return None
        return float(min(peers) / self.ours[figure])


Results = dict[str, Row]


def read(path: Path) -> Results:
    return {key: Row(**row) for key, row in json.loads(path.read_text()).items()}


def write(path: Path, results: Mapping[str, Row]) -> None:
    """One line for each row. A reader never sees half a file."""
    lines = []
    for key, row in sorted(results.items()):
        text = json.dumps({name: value for name, value in asdict(row).items() if value})
        rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
        lines.append(f"{json.dumps(key)}: {json.dumps(rounded)}")
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draft.replace(path)


def hold_against(row: Row, recorded: Row | None) -> None:
    """On the same kind of device, a recorded peer stands in for one that is missing or too slow."""
    if row.method == TOOK_TURNS:
        return  # what disturbed one disturbed the other
    if not recorded or (recorded.backend, recorded.device) != (row.backend, row.device):
        return
    for name, usual in recorded.sides.items():
        if name == OURS:
            continue
        own = row.sides.get(name)
        if own and own["ms"] <= SLOW_PEER * usual["ms"]:
            continue
        if own:
            times = f"took {own['ms']:.4g} ms, where {usual['ms']:.4g} is recorded"
            row.problems.append(f"{name}: {times}; the recorded time is used")
        row.sides[name] = usual | {"is_earlier": True}


def merge(recorded: Results, run: Results, cases: Mapping[str, Case]) -> list[str]:
    """Puts the rows of `run` into `recorded`, and returns why any were left out."""
    refusals = []
    for key, row in run.items():
        if key not in cases or row.backend != cases[key].backend:
            refusals.append(f"{key} on {row.backend} is not a row of the benchmark")
        elif not row.is_right:
            refusals.append(f"{key} failed or was wrong")
        else:
            row.ours.pop("profile", None)
            recorded[key] = Row(row.backend, row.device, row.sides, method=row.method)
    return refusals
