"""What a row of the benchmark is made of. cases.py has the rows themselves."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from models import layout, reference
from models.layout import Array
from models.program import Program

OURS = "graphexec"
# Outputs of all zeros have an error of 1, so a limit must stay well below that.
LOOSEST_LIMIT = 0.5

# Measurements by name. Sides are compared by "ms".
Figures = dict[str, Any]
# Among ours, those of the peers that took turns with us in our own process, by name.
IN_TURNS = "in_turns"


@dataclass(frozen=True)
class Place:
    """Where a row runs. The folder is its own, and `shared` holds models that several rows use."""

    folder: Path
    shared: Path
    backend: str
    gx: Program
    profile: bool = False

    @property
    def model(self) -> Path:
        return self.folder / layout.MODEL_FILE

    @property
    def data_set(self) -> Path:
        return self.folder / "test_data_set_0"


@dataclass(frozen=True)
class Ready:
    """A side that has compiled and run once. Its outputs are None where there are none to check."""

    outputs: Sequence[Array] | None
    measure: Callable[[], Figures]
    version: str = ""


@dataclass(frozen=True)
class Side:
    """One engine in one configuration. Of several sides with one name, the fastest counts."""

    name: str
    open: Callable[[Place], Ready]
    # A side that reads none of the row's files starts while they are being written.
    needs_files: bool = True


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    # Writes the row's files, and returns the outputs that every side must give.
    prepare: Callable[[Place], Sequence[Array]]
    sides: Sequence[Side]
    backend: str = "cuda"
    # Of our relative L2 error. With None, outputs need only be finite and of the right shape.
    limit: float | None = reference.FLOAT16_TOLERANCE
    # The operations or bytes of one run, for tables of rates.
    work: float = 0

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit > LOOSEST_LIMIT:
            raise ValueError(f"{self.name}: a limit of {self.limit} would pass wrong outputs")


def _call(name: str, *arguments: Any, **options: Any) -> Any:
    return pkgutil.resolve_name(f"bench.{name}")(*arguments, **options)


def lazy(name: str, *arguments: Any, **options: Any) -> Callable[..., Any]:
    """partial() of "module:function", so that only the process that calls it imports PyTorch."""
    return partial(_call, name, *arguments, **options)
