"""Running gx from the scripts here."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import layout
from .layout import Array

DEFAULT_PATH = Path(__file__).resolve().parents[1] / "build" / "gx"


class Failure(Exception):
    """A run that did not finish well; the text is the end of what it printed."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser, timeout: float = 900) -> None:
    parser.add_argument(
        "--gx",
        type=shlex.split,
        default=[os.environ.get("GX", str(DEFAULT_PATH))],
        metavar="COMMAND",
        help="the program, perhaps behind a wrapper (default: $GX, else build/gx)",
    )
    parser.add_argument(
        "--timeout", type=float, default=timeout, help="seconds allowed for each run"
    )


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    timeout: float

    def run(self, *arguments: str | Path, statuses: Sequence[int] = (0,)) -> str:
        """Returns what gx wrote to stdout, or raises Failure."""
        try:
            process = subprocess.run(
                [*self.command, *arguments],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Failure(str(error)) from error
        if process.returncode not in statuses:
            lines = process.stdout.splitlines()[:12] + process.stderr.splitlines()[-12:]
            text = "\n    ".join(line[:400] for line in lines)
            raise Failure(f"exit status {process.returncode}: {text}")
        return process.stdout

    def json(self, *arguments: str | Path, statuses: Sequence[int] = (0,)) -> Any:
        text = self.run(*arguments, "--json", statuses=statuses)
        try:
            return json.loads(text)
        except ValueError as error:
            raise Failure(f"gx printed no JSON object: {text[:2000]}") from error

    def device(self, backend: str) -> str:
        """The name of the device behind `backend`. Raises Failure if there is none."""
        entries = {entry["name"]: entry for entry in self.json("devices")["backends"]}
        entry = entries.get(backend, {})
        if not entry.get("available"):
            raise Failure(f"{backend} is not available: {entry.get('detail', 'see gx devices')}")
        return str(entry["detail"])

    def outputs(self, *arguments: str | Path) -> list[Array]:
        with tempfile.TemporaryDirectory(prefix="gx-outputs-") as folder:
            self.run("exec", *arguments, "-o", folder)
            return layout.read_outputs(Path(folder))


def device_or_exit(options: argparse.Namespace) -> str:
    """The name of the device behind a command's `--backend`. Exits with 2 if there is none."""
    try:
        return Program(options.gx, options.timeout).device(options.backend)
    except Failure as failure:
        print(failure, file=sys.stderr)
        sys.exit(2)


def model_arguments(data_set: Path) -> list[str]:
    """The arguments that name the model and the inputs of `data_set`."""
    return [str(data_set.parent / layout.MODEL_FILE), *layout.input_arguments(data_set)]
