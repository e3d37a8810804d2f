"""Random NF4, FP4 and Q4_K weights, with the matrices that they stand for."""

import numpy as np
from onnx import TensorProto, helper

from models import reference


def bnb4_node(book, depth, columns, block, source="x", result="y", tables=("codes", "absmax")):
    sizes = {"K": depth, "N": columns, "block_size": block, "quant_type": int(book == "nf4")}
    return helper.make_node(
        "MatMulBnb4", [source, *tables], [result], domain="com.microsoft", **sizes
    )


def book_values(book):
    """The value of each code, as ONNX Runtime has it."""
    ports = {"x": TensorProto.FLOAT, "codes": TensorProto.UINT8, "absmax": TensorProto.FLOAT}
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in ports.items()]
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([bnb4_node(book, 1, 16, 16)], "book", inputs, [result])
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    feed = {
        "x": np.ones((1, 1), np.float32),
        "codes": np.frombuffer(bytes.fromhex("0123456789abcdef"), np.uint8),
        "absmax": np.ones(1, np.float32),
    }
    return reference.open_session(model.SerializeToString()).run(None, feed)[0][0]


def decode_q4_k(rows):
    blocks = rows.reshape(-1, 144)
    units = blocks[:, :4].copy().view(np.float16).astype(np.float32)
    early = blocks[:, 4:12].reshape(-1, 2, 4)
    late = np.stack([blocks[:, 12:16] & 15, blocks[:, 12:16] >> 4], axis=1) | early >> 6 << 4
    terms = units[..., None] * np.concatenate([early & 63, late], axis=2)
    pairs = blocks[:, 16:].reshape(-1, 4, 1, 32)
    codes = np.concatenate([pairs & 15, pairs >> 4], axis=2).reshape(-1, 8, 32)
    return (terms[:, 0, :, None] * codes - terms[:, 1, :, None]).reshape(len(rows), -1)


def random_product(rng, form, depth, columns, dtype, source="x", result="y", block=64):
    """The node, its constants, and the [columns, depth] matrix, whose rows have a norm near 1."""
    if form == "int4":
        codes = rng.integers(0, 16, (columns, depth // 32, 32), np.uint8)
        steps = (rng.uniform(0.1, 0.2, codes.shape[:2]) / depth**0.5).astype(dtype)
        tables = {
            f"{result}_codes": codes[..., ::2] | codes[..., 1::2] << 4,
            f"{result}_steps": steps,
        }
        sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32}
        node = helper.make_node(
            "MatMulNBits", [source, *tables], [result], domain="com.microsoft", **sizes
        )
        return node, tables, ((codes - 8.0) * steps[..., None]).reshape(columns, depth)
    if form == "q4_k":
        blocks = rng.integers(0, 256, (columns, -(-depth // 256), 144), np.uint8)
        units = rng.uniform(0.5, 1, (*blocks.shape[:2], 2)) * [0.005, 0.04] / depth**0.5
        blocks[..., :4] = units.astype(np.float16).view(np.uint8)
        rows = blocks.reshape(columns, -1)
        name = f"{result}_blocks"
        node = helper.make_node("MatMulQ4K", [source, name], [result], domain="graphexec")
        return node, {name: rows}, decode_q4_k(rows)[:, :depth]
    count = depth * columns
    packed = rng.integers(0, 256, -(-count // 2), np.uint8)
    absmax = (rng.uniform(1, 2, -(-count // block)) / depth**0.5).astype(dtype)
    codes = np.stack([packed >> 4, packed & 15], axis=1).ravel()[:count]
    matrix = book_values(form)[codes] * np.repeat(absmax, block)[:count]
    tables = {f"{result}_codes": packed, f"{result}_absmax": absmax}
    node = bnb4_node(form, depth, columns, block, source, result, tables)
    return node, tables, matrix.reshape(columns, depth)
