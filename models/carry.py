"""Shrinks test folders for a machine with no network, and restores them there.

narrow   keeps the large float32 weights, rounded to float16 and compressed
strip    keeps only the mean and deviation of each large weight
restore  rebuilds the model, with its own graph and types, and recomputes the expected outputs
"""

import argparse
import json
import lzma
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from . import graphs, layout, reference, workers
from .layout import Array

SKELETON_FILE = "skeleton.onnx.xz"
NARROWED_FILE = "weights.npz"
STATISTICS_FILE = "statistics.json"

# Biases, norms and shape constants lie below this, and are kept as they are.
LARGE = 8192
STRIPPED_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT8, TensorProto.UINT8)


def _large_weights(model: onnx.ModelProto) -> Iterator[tuple[str, TensorProto, Array]]:
    """Each under its position among the model's tensors, since a constant may have no name."""
    for position, tensor in enumerate(graphs.all_tensors(model)):
        if tensor.data_type in STRIPPED_TYPES and np.prod(tensor.dims) > LARGE:
            yield str(position), tensor, numpy_helper.to_array(tensor)


def _set_bytes(tensor: TensorProto, data: bytes) -> None:
    tensor.ClearField("float_data")
    tensor.ClearField("int32_data")
    tensor.raw_data = data


def _narrow(model: onnx.ModelProto, folder: Path) -> None:
    planes = {}
    for key, tensor, values in _large_weights(model):
        if values.dtype == np.float32 and np.abs(values).max() <= np.finfo(np.float16).max:
            # Apart from the low bytes, which are noise, the high bytes compress by a third.
            planes[key] = values.astype("<f2").ravel().view(np.uint8).reshape(-1, 2).T.copy()
            _set_bytes(tensor, b"")
    np.savez_compressed(folder / NARROWED_FILE, allow_pickle=False, **planes)


def _is_table(values: Array) -> bool:
    """Masks and the like: noise would destroy their meaning, and they compress to nothing."""
    extremes = (values == values.min()) | (values == values.max())
    return bool(extremes.all() or not np.isfinite(values).all())


def _strip(model: onnx.ModelProto, folder: Path) -> None:
    statistics = {}
    for key, tensor, values in _large_weights(model):
        if not _is_table(values):
            statistics[key] = [values.mean(dtype=np.float64), values.std(dtype=np.float64)]
            _set_bytes(tensor, b"")
    (folder / STATISTICS_FILE).write_text(json.dumps(statistics))


def shrink(source: Path, target: Path, action: str) -> None:
    model = onnx.load(source / layout.MODEL_FILE)
    with layout.replacing(target) as draft:
        (_narrow if action == "narrow" else _strip)(model, draft)
        (draft / SKELETON_FILE).write_bytes(lzma.compress(model.SerializeToString(), preset=1))
        for data_set in layout.data_sets(source):
            layout.write_tensors(draft / data_set.name, "input", layout.read_feed(data_set))


def _refill(tensor: TensorProto, mean: float, deviation: float, seed: int) -> Array:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    noise = np.random.default_rng(seed).standard_normal(tuple(tensor.dims), np.float32)
    values: Array = noise * deviation + mean
    if dtype.kind != "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def _restored_model(source: Path) -> onnx.ModelProto:
    model = onnx.load_from_string(lzma.decompress((source / SKELETON_FILE).read_bytes()))
    tensors = list(graphs.all_tensors(model))
    if (source / NARROWED_FILE).exists():
        with np.load(source / NARROWED_FILE) as planes:
            for key in planes:
                values = planes[key].T.copy().view("<f2").astype("<f4")
                _set_bytes(tensors[int(key)], values.tobytes())
    else:
        for key, (mean, deviation) in json.loads((source / STATISTICS_FILE).read_text()).items():
            tensor = tensors[int(key)]
            _set_bytes(tensor, _refill(tensor, mean, deviation, int(key)).tobytes())
    return model


def restore(source: Path, target: Path, fp16: bool = False) -> None:
    """Writes `target` and, with `fp16`, a converted copy beside it."""
    model = _restored_model(source)
    feeds = [layout.read_feed(data_set) for data_set in layout.data_sets(source)]
    reference.write_folder(target, model, feeds)
    if fp16:
        converted = graphs.convert_to_fp16(model)
        reference.write_folder(target.with_name(f"{target.name}-fp16"), converted, feeds)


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
    add("-j", "--jobs", type=int, default=1, metavar="N", help="folders at once")
    options = parser.parse_args()
    restoring = options.action == "restore"
    sources = layout.find_folders(
        options.folders, SKELETON_FILE if restoring else layout.MODEL_FILE
    )
    targets = {source: options.output / source.resolve().name for source in sources}
    if any(source.resolve() == target.resolve() for source, target in targets.items()):
        parser.error("the output would replace the input: choose another folder for -o")
    with workers.pool(min(options.jobs, len(sources))) as pool:
        jobs = {
            str(target): pool.submit(restore, source, target, options.fp16)
            if restoring
            else pool.submit(shrink, source, target, options.action)
            for source, target in targets.items()
        }
        return 0 if workers.report(jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
