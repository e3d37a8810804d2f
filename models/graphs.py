"""Walking ONNX models, and moving them between float32 and float16."""

import warnings
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

# Attributes that hold an element type: Cast's, and those of EyeLike and the random operators.
TYPE_ATTRIBUTES = ("to", "dtype")


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_graphs(attribute.g)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in all_graphs(model.graph):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def all_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every initializer and tensor attribute, in an order that depends on the graph alone."""
    for graph in all_graphs(model.graph):
        yield from graph.initializer
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The graph's inputs that have no initializer."""
    initialized = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in initialized]


def operators(model: onnx.ModelProto) -> list[str]:
    return sorted({node.op_type for node in all_nodes(model)})


def is_fp16(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.FLOAT16)


def widen(model: onnx.ModelProto) -> None:
    """Turns every float16 of `model` into a float32 of the same value, in place."""
    for tensor in all_tensors(model):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.name in TYPE_ATTRIBUTES and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    for graph in all_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if is_fp16(value):
                value.type.tensor_type.elem_type = TensorProto.FLOAT


def convert_to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` as ONNX Runtime's converter writes it, which is where most fp16 files come from."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        converted: onnx.ModelProto = convert_float_to_float16(model)
    return converted
