"""ONNX's test layout: model.onnx beside test_data_set_N/{input,output}_K.pb."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

Array = NDArray[Any]
Feed = dict[str, Array]

MODEL_FILE = "model.onnx"
# Not part of ONNX's layout: a relative L2 error that replaces the usual limit.
TOLERANCE_FILE = "tolerance.txt"


def find_folders(roots: Iterable[Path], marker: str = MODEL_FILE) -> list[Path]:
    """The folders at or under `roots` that hold a file named `marker`."""
    folders: list[Path] = []
    for root in roots:
        found = sorted(path.parent for path in root.rglob(marker))
        if not found:
            raise SystemExit(f"no {marker} at or under {root}")
        folders += found
    return folders


def _numbered(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: int(path.stem.rpartition("_")[2]))


def data_sets(folder: Path) -> list[Path]:
    return _numbered(folder, "test_data_set_*")


def tensor_files(data_set: Path, kind: str) -> list[Path]:
    """The files of `kind`, "input" or "output", in the graph's order."""
    return _numbered(data_set, f"{kind}_*")


def read_outputs(folder: Path) -> list[Array]:
    """The outputs in a data set, or in a folder that `gx exec -o` wrote."""
    return [
        np.load(path) if path.suffix == ".npy" else numpy_helper.to_array(onnx.load_tensor(path))
        for path in tensor_files(folder, "output")
    ]


def input_arguments(data_set: Path) -> list[str]:
    """The options that give gx the inputs of `data_set`."""
    paths = tensor_files(data_set, "input")
    return [word for path in paths for word in ("-i", f"{onnx.load_tensor(path).name}={path}")]


def read_feed(data_set: Path) -> Feed:
    tensors = map(onnx.load_tensor, tensor_files(data_set, "input"))
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def write_tensors(data_set: Path, kind: str, tensors: Mapping[str, Array]) -> None:
    data_set.mkdir(parents=True, exist_ok=True)
    for index, (name, array) in enumerate(tensors.items()):
        onnx.save_tensor(numpy_helper.from_array(array, name), data_set / f"{kind}_{index}.pb")


def read_tolerance(folder: Path) -> float | None:
    path = folder / TOLERANCE_FILE
    return float(path.read_text()) if path.exists() else None


def write_tolerance(folder: Path, tolerance: float | None) -> None:
    if tolerance is not None:
        (folder / TOLERANCE_FILE).write_text(f"{tolerance}\n")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `folder` once it is complete."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
