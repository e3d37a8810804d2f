"""The tiny networks as ONNX Runtime's quantiser and optimisers rewrite them."""

import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from models import compare, graphs, layout, program, reference

BERT, RESNET = "bert-tiny-random-torchscript", "resnet-tiny-random-torchscript"
# An activation next to a tie may take either of two codes, so each kernel is checked as well.
QUANTISED_TOLERANCE = 5e-2


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, folder):
        self.feeds = map(layout.read_feed, layout.data_sets(folder)[:1])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture
def check(gx, backend, tmp_path):
    """check(source, operator) compares tmp_path/model.onnx, which must hold that operator."""

    def run(source, operator, tolerance=None):
        model = onnx.load(tmp_path / layout.MODEL_FILE)
        assert operator in graphs.operators(model)
        folder = tmp_path / "rewritten"
        reference.write_folder(folder, model, list(map(layout.read_feed, layout.data_sets(source))))
        layout.write_tolerance(folder, tolerance)
        setting = compare.Setting(backend, no_fallback=True)
        assert compare.compare(program.Program([str(gx)], 900), [folder], [setting], jobs=1)

    return run


STATIC_FORMS = {
    "qdq": ("QuantizeLinear", {"per_channel": True}),
    "qdq-16": ("QuantizeLinear", {"activation_type": QuantType.QUInt16}),
    "qdq-4": ("QuantizeLinear", {"weight_type": QuantType.QInt4}),
    "operators": (
        "QLinearAdd",
        # Weights of 7 bits: without VNNI, ONNX Runtime's sums of uint8 by int8 saturate.
        {
            "quant_format": QuantFormat.QOperator,
            "activation_type": QuantType.QUInt8,
            "reduce_range": True,
        },
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("form", STATIC_FORMS)
@pytest.mark.parametrize("name", [BERT, RESNET])
def test_static_quantisation(check, network, tmp_path, name, form):
    source = network(name)
    operator, options = STATIC_FORMS[form]
    files = [folder / layout.MODEL_FILE for folder in (source, tmp_path)]
    quantization.quantize_static(*files, Feeds(source), **options)
    check(source, operator, QUANTISED_TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize(("name", "operator"), [(BERT, "MatMulInteger"), (RESNET, "ConvInteger")])
def test_dynamic_quantisation(check, network, tmp_path, name, operator):
    files = [folder / layout.MODEL_FILE for folder in (network(name), tmp_path)]
    quantization.quantize_dynamic(*files, weight_type=QuantType.QUInt8)
    check(network(name), operator, QUANTISED_TOLERANCE)


@pytest.mark.parametrize(("name", "operator"), [(BERT, "BiasGelu"), (RESNET, "FusedConv")])
def test_a_file_that_a_session_saved(check, network, tmp_path, name, operator):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / layout.MODEL_FILE)
    onnxruntime.InferenceSession(network(name) / layout.MODEL_FILE, options)
    check(network(name), operator)


def test_a_quantised_file_that_a_session_saved_with_channels_last(check, network, tmp_path):
    source, file = network(RESNET), tmp_path / "quantised.onnx"
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
    quantization.quantize_static(source / layout.MODEL_FILE, file, Feeds(source), **types)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / layout.MODEL_FILE)
    onnxruntime.InferenceSession(file, options)
    check(source, "NhwcMaxPool", QUANTISED_TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("operator", ["Attention", "MultiHeadAttention", "QAttention"])
def test_the_transformer_optimiser(check, network, tmp_path, operator):
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = operator == "MultiHeadAttention"
    source, file = network("minilm"), tmp_path / layout.MODEL_FILE
    optimised = optimizer.optimize_model(
        str(source / layout.MODEL_FILE), opt_level=0, optimization_options=options
    )
    optimised.save_model_to_file(str(file))
    if operator == "QAttention":
        types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(file, file, weight_type=QuantType.QUInt8, extra_options=types)
    check(source, operator, QUANTISED_TOLERANCE if operator == "QAttention" else None)
