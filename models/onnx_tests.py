"""Writes ONNX's own tests as folders for `gx test`. The onnx package holds its node tests as code.

usage: python -m models.onnx_tests -o FOLDER
"""

import argparse
import shutil
import warnings
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test import loader
from onnx.backend.test.case.test_case import TestCase

from models import layout

SUITES = ("node", "simple")


def _message_of(value: Any, port: onnx.ValueInfoProto) -> Any:
    if port.type.HasField("map_type"):
        return numpy_helper.from_dict(value, port.name)
    if port.type.HasField("sequence_type"):
        return numpy_helper.from_list(value, port.name)
    if port.type.HasField("optional_type"):
        return numpy_helper.from_optional(value, port.name)
    if isinstance(value, onnx.TensorProto):
        return value
    return numpy_helper.from_array(np.asarray(value), port.name)


def _write_case(case: TestCase, folder: Path) -> None:
    assert case.model and case.data_sets
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model, folder / layout.MODEL_FILE)
    graph = case.model.graph
    for number, (inputs, outputs) in enumerate(case.data_sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir(exist_ok=True)
        sides = (("input", inputs, graph.input), ("output", outputs, graph.output))
        for kind, values, ports in sides:
            for index, (value, port) in enumerate(zip(values, ports, strict=False)):
                message = _message_of(value, port)
                (data_set / f"{kind}_{index}.pb").write_bytes(message.SerializeToString())


def write(folder: Path) -> None:
    """Replaces the folder of each suite in `folder`."""
    with layout.replacing(folder / "simple") as draft:
        shutil.copytree(Path(loader.DATA_DIR) / "simple", draft, dirs_exist_ok=True)
    # Many cases overflow or divide by zero on purpose.
    with layout.replacing(folder / "node") as draft, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for case in loader.load_model_tests(kind="node"):
            _write_case(case, draft / case.name)


def cached(parent: Path) -> Path:
    """The installed onnx's tests in a folder of `parent`, which the first call writes.

    The expected values of casts to narrow integers depend on the release of ml_dtypes.
    """
    folder = parent / f"onnx-{onnx.__version__}-ml_dtypes-{ml_dtypes.__version__}-tests"
    if not all((folder / suite).exists() for suite in SUITES):
        write(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes ONNX's own tests as folders for gx test.")
    parser.add_argument("-o", dest="folder", type=Path, required=True)
    write(parser.parse_args().folder)


if __name__ == "__main__":
    main()
