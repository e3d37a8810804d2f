"""The graphs that onnxruntime-genai's builder writes at published shapes, in 4 bits for CUDA.

They are stored without weights, which are drawn when a folder is made. `--rebuild` runs the builder
again, on a model whose tensors have shapes but no contents.
"""

import argparse
import contextlib
import io
import json
import lzma
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import numpy as np
import onnx

from . import builder, layout
from .decoder_weights import CODE_DEVIATION, DATA_FILE, WeightFile

STORED = Path(__file__).resolve().parent / "published_graphs"
CONFIG_FILE = "genai_config.json"
SHORT = "-short"
# Tensors of one kind are windows of one random stretch of the file, so far apart.
SHIFT_BYTES = 4096


@dataclass(frozen=True)
class Published:
    family: str
    settings: dict[str, Any]
    layers: int
    few_layers: int
    """Enough to have one of each kind."""


PUBLISHED = {
    "gpt-oss-20b": Published("gptoss", {"num_local_experts": 32}, 24, 2),
    "gemma3-4b": Published(
        "gemma3",
        {
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "sliding_window": 1024,
            "max_position_embeddings": 131072,
        },
        34,
        6,
    ),
    "qwen3.5-9b": Published(
        "qwen35",
        builder.rope(rope_theta=1e7, mrope_section=[11, 11, 10], mrope_interleaved=True),
        32,
        4,
    ),
    "whisper-small": Published(
        "whisper",
        {
            "d_model": 768,
            "encoder_attention_heads": 12,
            "decoder_attention_heads": 12,
            "encoder_ffn_dim": 3072,
            "decoder_ffn_dim": 3072,
        },
        12,
        2,
    ),
}
NAMES = [name + ending for name in PUBLISHED for ending in ("", SHORT)]


# ---- Drawing the weights ----


def _distribution(tensor: onnx.TensorProto, depths: dict[str, int]) -> tuple[str, float]:
    """Keeps activations near 1, and logits sensitive to every layer."""
    name = tensor.name
    if tensor.data_type in (onnx.TensorProto.UINT8, onnx.TensorProto.INT4):
        return "codes", 1
    if name.endswith("scales"):
        return "signed", 1 / (CODE_DEVIATION * math.sqrt(depths[name]))
    if name.startswith(("cos_cache", "sin_cache")):
        return "signed", math.sqrt(0.5)
    if name.endswith("neg_exp_A"):
        return "positive", -0.1
    if "norm" in name and name.endswith("weight"):
        return "positive", 1
    if len(tensor.dims) == 1 or name.endswith("bias"):
        return "normal", 0.1
    if "embed" in name:
        return "normal", 1
    depth = tensor.dims[0] if len(tensor.dims) == 2 else math.prod(tensor.dims[1:])
    return "normal", 1 / math.sqrt(depth)


def byte_count(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.INT4:
        return math.prod(tensor.dims) // 2
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _draw(tensors: list[onnx.TensorProto], file: BinaryIO) -> None:
    """Engines still hold and read each tensor on its own, but the file is a tenth of the size."""
    depths = {tensor.name: 32 * tensor.dims[-1] for tensor in tensors}
    kinds: dict[tuple[str, float, Any], list[onnx.TensorProto]] = {}
    for tensor in tensors:
        kind, deviation = _distribution(tensor, depths)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        dtype = np.dtype(np.uint8) if kind == "codes" else dtype
        kinds.setdefault((kind, deviation, dtype), []).append(tensor)
    weights = WeightFile(file)
    for (kind, deviation, dtype), members in kinds.items():
        file.write(bytes(-file.tell() % SHIFT_BYTES))
        start = file.tell()
        size = max(map(byte_count, members)) + SHIFT_BYTES * len(members)
        weights.drawn(str(start), [size // dtype.itemsize], dtype, kind, deviation)
        for number, tensor in enumerate(members):
            place = {
                "location": DATA_FILE,
                "offset": start + SHIFT_BYTES * number,
                "length": byte_count(tensor),
            }
            del tensor.external_data[:]
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))


def make(name: str, root: Path) -> Path:
    """The model's folder under `root`, which is written unless it is there."""
    folder = root / name
    if folder.exists():
        return folder
    models = {
        path.stem: onnx.load_from_string(lzma.decompress(path.read_bytes()))
        for path in sorted((STORED / name).iterdir())
        if path.suffix == ".xz"
    }
    with layout.replacing(folder) as draft, open(draft / DATA_FILE, "wb") as file:
        tensors = [tensor for model in models.values() for tensor in model.graph.initializer]
        _draw([tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL], file)
        for file_name, model in models.items():
            (draft / file_name).write_bytes(model.SerializeToString())
        (draft / CONFIG_FILE).write_text((STORED / name / CONFIG_FILE).read_text())
    return folder


# ---- Running the builder ----


@contextlib.contextmanager
def _without_weights(model: Any, folder: Path) -> Iterator[None]:
    """Stands in for the steps of the builder that need a weight's contents."""
    import onnx_ir
    import torch
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantizer
    from onnxruntime_genai.models import builder as theirs

    class Absent(onnx_ir.ExternalTensor):
        def numpy(self) -> Any:
            return np.broadcast_to(np.zeros((), self.dtype.numpy()), self.shape.numpy())

    def make_initializer(self: Any, tensor: Any, name: str, to: Any = None, **_: Any) -> None:
        kind = to or onnx_ir.tensor_adapters.from_torch_dtype(tensor.dtype)
        value = self.make_value(name, kind, list(tensor.shape))
        value.const_value = Absent(DATA_FILE, 0, 0, kind, shape=value.shape, name=name)
        self.model.graph.register_initializer(value)

    def quantize(_: Any, weights: Any) -> tuple[Any, Any, None]:
        depth, columns = weights.shape
        blocks = (columns, depth // 32)
        return np.zeros((*blocks, 16), np.uint8), np.zeros(blocks, weights.dtype), None

    def quantize_expert(_: Any, weights: Any, bits: int) -> tuple[Any, Any]:
        columns, depth = weights.shape
        return weights.new_empty(depth, columns // 2), weights.new_empty(columns, depth // 32)

    def load_experts(_: Any, layer: int, decode: bool) -> tuple[Any, Any]:
        experts = model.model.layers[layer].mlp.experts
        return experts.gate_up_proj.mT, experts.down_proj.mT

    def save(graph: Any, path: str, **_: Any) -> None:
        for name, value in graph.graph.initializers.items():
            own = value.const_value
            value.const_value = Absent(DATA_FILE, 0, 0, own.dtype, shape=own.shape, name=name)
        data = onnx_ir.to_proto(graph).SerializeToString()
        (folder / f"{Path(path).name}.xz").write_bytes(lzma.compress(data))

    def read_tensor(proto: Any, read: Any = onnx_ir.from_proto) -> Any:
        if not isinstance(proto, onnx.TensorProto):
            return read(proto)
        kind, shape = onnx_ir.DataType(proto.data_type), onnx_ir.Shape(proto.dims)
        return Absent(DATA_FILE, 0, 0, kind, shape=shape, name=proto.name)

    def quantize_table(table: Any, *_: Any) -> tuple[Any, Any, None]:
        rows, width = table.shape
        return np.zeros(table.size // 2, np.uint8), np.zeros((rows, width // 32), table.dtype), None

    stand_ins = [
        (theirs.Model, "load_weights", lambda *_: model),
        (theirs.Model, "make_initializer", make_initializer),
        (theirs.Model, "_cutlass_prepacked_blockwise_quantize", quantize_expert),
        (theirs.GPTOSSModel, "load_mxfp4_experts", load_experts),
        (DefaultWeightOnlyQuantizer, "qbits_block_quant", quantize),
        (DefaultWeightOnlyQuantizer, "quantize_ndarray", staticmethod(quantize_table)),
        (onnx.numpy_helper, "to_array", lambda proto: read_tensor(proto).numpy()),
        (onnx_ir, "from_proto", read_tensor),
        (onnx_ir, "save", save),
        (torch, "count_nonzero", lambda _: 1),
    ]
    with contextlib.ExitStack() as stack, torch.device("meta"):
        for owner, name, stand_in in stand_ins:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def rebuild(name: str) -> None:
    import torch

    published = PUBLISHED[name.removesuffix(SHORT)]
    layers = published.few_layers if name.endswith(SHORT) else published.layers
    family = builder.FAMILIES[published.family]
    counts = [key for key in family.settings if key.endswith("_layers")] or ["num_hidden_layers"]
    family = replace(family, settings=published.settings | dict.fromkeys(counts, layers))
    with torch.device("meta"):
        model = builder.new_model(family, builder.SPECIAL_TOKENS)
    with (
        tempfile.TemporaryDirectory() as scratch,
        layout.replacing(STORED / name) as draft,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        source, built = Path(scratch) / "source", Path(scratch) / "built"
        model.config.architectures = [family.architecture]
        model.config.save_pretrained(source)
        builder.write_tokenizer(source)
        with _without_weights(model, draft):
            builder.run(family, source, built, "int4", "cuda")
        config = json.loads((built / CONFIG_FILE).read_text())
        (draft / CONFIG_FILE).write_text(json.dumps(config) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.skeletons", description=__doc__)
    parser.add_argument("names", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("-o", "--output", type=Path, metavar="DIR")
    action.add_argument("--rebuild", action="store_true", help="replace the stored graphs")
    options = parser.parse_args()
    for name in options.names:
        if options.rebuild:
            rebuild(name)
        else:
            print(make(name, options.output), flush=True)


if __name__ == "__main__":
    main()
