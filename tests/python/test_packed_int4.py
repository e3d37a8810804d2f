"""4-bit MatMulNBits in bfloat16, and in float32 under a lower precision."""

import ml_dtypes
import numpy as np
import pytest
from harness import make_model
from onnx import TensorProto, helper

BFLOAT16 = ml_dtypes.bfloat16
# The model's type, its --precision, and the type in which it then multiplies.
FORMS = {
    "bfloat16": (BFLOAT16, "model", BFLOAT16),
    "float32 as fp16": (np.float32, "fp16", np.float16),
    "float32 as bf16": (np.float32, "bf16", BFLOAT16),
}


def product(rng, dtype, x, columns, has_zeros):
    """A model from float32 to float32, and its exact [columns, depth] weights."""
    depth = x.shape[1]
    blocks = depth // 32
    codes = rng.integers(0, 16, (columns, blocks, 32), np.uint8)
    steps = (rng.uniform(0.1, 0.2, (columns, blocks)) / depth**0.5).astype(dtype)
    zeros = np.full((columns, blocks + blocks % 2), 8, np.uint8)
    tables = {"codes": codes[..., ::2] | codes[..., 1::2] << 4, "steps": steps}
    if has_zeros:
        zeros = rng.integers(0, 16, zeros.shape, np.uint8)
        tables["zeros"] = zeros[:, ::2] | zeros[:, 1::2] << 4
    sizes = {"K": depth, "N": columns, "bits": 4, "block_size": 32}
    nodes = [
        helper.make_node("Cast", ["x"], ["a"], to=helper.np_dtype_to_tensor_dtype(steps.dtype)),
        helper.make_node("MatMulNBits", ["a", *tables], ["b"], domain="com.microsoft", **sizes),
        helper.make_node("Cast", ["b"], ["y"], to=TensorProto.FLOAT),
    ]
    levels = codes.astype(np.float64) - zeros[:, :blocks, None]
    matrix = levels * steps.astype(np.float64)[..., None]
    return make_model(nodes, {"x": x}, initializers=tables), matrix.reshape(columns, depth)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("rows", "target"),
    [(1, "sm_90"), (40, "sm_90"), pytest.param(40, "sm_80", marks=pytest.mark.long)],
)
def test_cuda_decodes_whole_runs(gx, rng, tmp_path, form, rows, target):
    dtype, precision, _ = FORMS[form]
    x = np.zeros((rows, 256), np.float32)
    model, _ = product(rng, dtype, x, 48, has_zeros=rows > 1)
    options = ["-b", "cuda", "--no-fallback", "--target", target, "--precision", precision]
    gx.run("plan", *gx.stage(model, {"x": x}), *options, env={"GX_DUMP_KERNELS": tmp_path})
    (source,) = (path.read_text() for path in tmp_path.glob("gx_matmul*"))
    assert "#define DECODES_IN_PAIRS 1" in source
    assert ("HAS_WIDE_SCALES = 1" in source) == (dtype == np.float32)
    assert ("constexpr int RUN_CHUNKS = 4;" in source) == (rows == 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "has_zeros"), [(8, True), (96, False)])
def test_each_weight_is_within_one_rounding(gx, device, rng, form, rows, has_zeros):
    """Rows of the identity pick out weights, from every place in a word of codes."""
    dtype, precision, operand = FORMS[form]
    x = np.eye(96, dtype=np.float32)[:: 96 // rows + (rows < 96)]
    model, matrix = product(rng, dtype, x, 37, has_zeros)
    expected = [(x @ matrix.T).astype(np.float32)]
    limits = {"rtol": 0.51 * float(ml_dtypes.finfo(operand).eps), "atol": 1e-6}
    gx.matches(model, {"x": x}, device, "--precision", precision, expected=expected, **limits)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "has_zeros"), [(1, 4128, 50, False), (300, 1568, 200, True)]
)
def test_products(gx, gpu, rng, form, rows, depth, columns, has_zeros):
    dtype, precision, operand = FORMS[form]
    x = rng.standard_normal((rows, depth)).astype(operand).astype(np.float32)
    model, matrix = product(rng, dtype, x, columns, has_zeros)
    expected = [(x @ matrix.T).astype(np.float32)]
    step = float(ml_dtypes.finfo(operand).eps)
    limits = {"rtol": step, "atol": 2 * step}
    gx.matches(model, {"x": x}, gpu, "--precision", precision, expected=expected, **limits)
