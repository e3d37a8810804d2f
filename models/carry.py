"""Shrinks test folders for a machine with no network, and restores them there.

narrow   keeps the large float32 tensors, rounded to float16 and compressed
strip    keeps only the mean and deviation of each large tensor
restore  rebuilds the model, with its own graph and types, and recomputes the expected outputs
"""

import argparse
import json
import lzma
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from . import graphs, layout, reference, workers
from .layout import Array, Feed
from .program import positive

SKELETON_FILE = "skeleton.onnx.xz"
NARROWED_FILE = "weights.npz"
STATISTICS_FILE = "statistics.json"

# Biases, norms and shape constants lie below this, and are kept as they are.
LARGE = 8192
STRIPPED_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8)


class Contents:
    """A folder's model and inputs. A tensor goes by its position, as a constant has no name."""

    def __init__(self, folder: Path, model: onnx.ModelProto) -> None:
        self.model = model
        self.inputs = {
            path.relative_to(folder): onnx.load_tensor(path)
            for data_set in layout.data_sets(folder)
            for path in layout.tensor_files(data_set, "input")
        }
        self.tensors = [*graphs.all_tensors(model), *self.inputs.values()]

    def large(self, above: int) -> Iterator[tuple[str, Array]]:
        for position, tensor in enumerate(self.tensors):
            if tensor.data_type in STRIPPED_TYPES and np.prod(tensor.dims) > above:
                yield str(position), numpy_helper.to_array(tensor)

    def set_bytes(self, position: str, data: bytes) -> None:
        tensor = self.tensors[int(position)]
        tensor.ClearField("float_data")
        tensor.ClearField("int32_data")
        tensor.raw_data = data

    def feeds(self) -> list[Feed]:
        feeds: dict[Path, Feed] = {}
        for path, tensor in self.inputs.items():
            feeds.setdefault(path.parent, {})[tensor.name] = numpy_helper.to_array(tensor)
        return list(feeds.values())


def _narrow(contents: Contents, above: int, folder: Path) -> None:
    planes = {}
    for position, values in contents.large(above):
        if values.dtype == np.float32 and np.abs(values).max() <= np.finfo(np.float16).max:
            # Kept apart from the low bytes, which are noise, the high bytes compress by a third.
            planes[position] = values.astype("<f2").ravel().view(np.uint8).reshape(-1, 2).T.copy()
            contents.set_bytes(position, b"")
    np.savez_compressed(folder / NARROWED_FILE, allow_pickle=False, **planes)


def _is_table(values: Array) -> bool:
    """Masks and the like: noise would destroy their meaning, and they compress to nothing."""
    extremes = (values == values.min()) | (values == values.max())
    return bool(extremes.all() or not np.isfinite(values).all())


def _strip(contents: Contents, above: int, folder: Path) -> None:
    statistics = {}
    for position, values in contents.large(above):
        if not _is_table(values):
            statistics[position] = [values.mean(dtype=np.float64), values.std(dtype=np.float64)]
            contents.set_bytes(position, b"")
    (folder / STATISTICS_FILE).write_text(json.dumps(statistics) + "\n")


def _drop_remarks(model: onnx.ModelProto) -> None:
    """Exporters attach stack traces, which are bulky and name the files of the author's machine."""
    for graph in graphs.all_graphs(model.graph):
        for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
            part.ClearField("doc_string")
            part.ClearField("metadata_props")


def shrink(source: Path, target: Path, action: str, above: int = LARGE) -> None:
    contents = Contents(source, onnx.load(source / layout.MODEL_FILE))
    _drop_remarks(contents.model)
    with layout.replacing(target) as draft:
        (_narrow if action == "narrow" else _strip)(contents, above, draft)
        (draft / SKELETON_FILE).write_bytes(lzma.compress(contents.model.SerializeToString()))
        layout.write_tolerance(draft, layout.read_tolerance(source))
        for path, tensor in contents.inputs.items():
            (draft / path.parent).mkdir(exist_ok=True)
            onnx.save_tensor(tensor, draft / path)


def _refill(tensor: TensorProto, mean: float, deviation: float, seed: int) -> Array:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    noise = np.random.default_rng(seed).standard_normal(tuple(tensor.dims), np.float32)
    values: Array = noise * deviation + mean
    if dtype.kind != "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def _restored(source: Path) -> Contents:
    skeleton = lzma.decompress((source / SKELETON_FILE).read_bytes())
    contents = Contents(source, onnx.load_from_string(skeleton))
    if (source / NARROWED_FILE).exists():
        with np.load(source / NARROWED_FILE) as planes:
            for position in planes:
                values = planes[position].T.copy().view("<f2").astype("<f4")
                contents.set_bytes(position, values.tobytes())
        return contents
    for position, (mean, deviation) in json.loads((source / STATISTICS_FILE).read_text()).items():
        values = _refill(contents.tensors[int(position)], mean, deviation, seed=int(position))
        contents.set_bytes(position, values.tobytes())
    return contents


def restore(source: Path, target: Path, fp16: bool = False) -> None:
    """Writes `target` and, with `fp16`, a converted copy beside it."""
    contents = _restored(source)
    reference.write_folder(target, contents.model, contents.feeds())
    layout.write_tolerance(target, layout.read_tolerance(source))
    if fp16:
        converted = graphs.convert_to_fp16(contents.model)
        reference.write_folder(target.with_name(f"{target.name}-fp16"), converted, contents.feeds())


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m models.carry",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("action", choices=("narrow", "strip", "restore"))
    add("folders", nargs="+", type=Path, metavar="DIR", help="searched recursively")
    add("-o", "--output", type=Path, required=True, metavar="DIR")
    add("--fp16", action="store_true", help="with restore: also write each converted to fp16")
    add("--above", type=positive, default=LARGE, metavar="N", help="elements of a large tensor")
    add("--keep", action="store_true", help="leave folders that exist as they are")
    add("-j", "--jobs", type=positive, default=1, metavar="N", help="folders at once")
    options = parser.parse_args()
    restoring = options.action == "restore"
    sources = layout.find_folders(
        options.folders, SKELETON_FILE if restoring else layout.MODEL_FILE
    )
    targets = {source: options.output / source.resolve().name for source in sources}
    if any(source.resolve() == target.resolve() for source, target in targets.items()):
        parser.error("the output would replace the input: choose another folder for -o")
    work = (
        partial(restore, fp16=options.fp16)
        if restoring
        else partial(shrink, action=options.action, above=options.above)
    )
    jobs = {
        str(target): partial(work, source, target)
        for source, target in targets.items()
        if not (options.keep and target.exists())
    }
    return 0 if workers.run_all(jobs, options.jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
