"""Models in 8 bits for a GPU: networks that ONNX Runtime has quantised, and chains of matmuls."""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from models import layout, reference
from models.layout import Array, Feed

from . import pytorch
from .case import Place

INT8, FLOAT8 = np.dtype(np.int8), helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
WEIGHT_SPREAD = 30


class _OneFeed(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feed: Feed) -> None:
        self.feeds = iter([feed])

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def write_network(build: pytorch.Build, settings: dict[str, Any], place: Place) -> list[Array]:
    """`settings` are quantize_static's. The expected outputs are those of the unfused nodes."""
    pytorch.write(build, "float32", place)
    feed = layout.read_feed(place.data_set)
    quantized = place.folder / "quantized.onnx"
    quantization.quantize_static(place.model, quantized, _OneFeed(feed), **settings)
    quantized.replace(place.model)
    return list(reference.open_session(place.model).run(None, feed))


def _encode(values: Array, kind: np.dtype[Any]) -> Array:
    whole = np.rint(values).clip(-128, 127) if kind == INT8 else values.clip(-448, 448)
    return whole.astype(kind)


def write_matmuls(is_float8: bool, count: int, rows: int, size: int, place: Place) -> list[Array]:
    """Each quantises the float32 before it. PyTorch gives the expected output, in float64."""
    kind, scale = (FLOAT8, np.float32(0.01)) if is_float8 else (INT8, np.float32(0.035))
    weight_scale = np.float32(size**-0.5 / WEIGHT_SPREAD)
    constants: dict[str, Any] = {"s": scale, "t": weight_scale, "z": np.zeros((), kind)}
    random, device = np.random.default_rng(0), pytorch.device_for(place)
    feed = {"y0": random.standard_normal((rows, size), np.float32)}
    values, lines = feed["y0"], []
    for k in range(count):
        weights = _encode(WEIGHT_SPREAD * random.standard_normal((size, size), np.float32), kind)
        constants[f"w{k}"] = weights
        lines.append(
            f"q{k} = QuantizeLinear(y{k}, s, z)  a{k} = DequantizeLinear(q{k}, s, z) "
            f"b{k} = DequantizeLinear(w{k}, t, z)  y{k + 1} = MatMul(a{k}, b{k})"
        )
        left, right = (
            torch.from_numpy(codes.astype(np.float32)).to(device).double()
            for codes in (_encode(values / scale, kind), weights)
        )
        values = (left @ right * float(scale) * float(weight_scale)).float().cpu().numpy()
    ports = f"(float[{rows}, {size}] y0) => (float[{rows}, {size}] y{count})"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> matmuls {ports} {{ {" ".join(lines)} }}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    onnx.save(model, place.model)
    layout.write_tensors(place.data_set, "input", feed)
    return [values]
