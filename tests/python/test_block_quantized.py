"""GatherBlockQuantized and MatMulNBits."""

import numpy as np
import pytest
from harness import make_model
from layers import check, codes, message, normal
from onnx import TensorProto, helper

INT4 = helper.tensor_dtype_to_np_dtype(TensorProto.INT4)
UINT4 = helper.tensor_dtype_to_np_dtype(TensorProto.UINT4)
ROWS = 11


def gather(tables, source="ids", result="y", **attributes):
    inputs = ["data", source, "scales"] + (["zeros"] if "zeros" in tables else [])
    return helper.make_node(
        "GatherBlockQuantized", inputs, [result], "lookup", domain="com.microsoft", **attributes
    )


def byte_tables(bits, block, columns, dtype=np.float32, has_zeros=True):
    blocks = -(-columns // block)
    tables = {
        "data": codes(ROWS, columns * bits // 8),
        "scales": normal(ROWS, blocks).astype(dtype),
    }
    if has_zeros:
        tables["zeros"] = codes(ROWS, -(-blocks * bits // 8), seed=1)
    return tables


def nibble_tables(shape, quantize_axis, dtype, has_zeros):
    blocks = list(shape)
    blocks[quantize_axis] = -(-shape[quantize_axis] // 16)
    lowest = -8 if dtype == INT4 else 0
    tables = {
        "data": (codes(*shape) % 16 + np.int8(lowest)).astype(dtype),
        "scales": normal(*blocks),
    }
    if has_zeros:
        tables["zeros"] = (codes(*blocks, seed=1) % 16 + np.int8(lowest)).astype(dtype)
    return tables


def gather_model(tables, inputs, **attributes):
    kind = helper.np_dtype_to_tensor_dtype(tables["scales"].dtype)
    result = helper.make_tensor_value_info("y", kind, None)
    return make_model([gather(tables, **attributes)], inputs, [result], tables)


@pytest.mark.parametrize(
    ("bits", "block", "columns", "dtype", "has_zeros"),
    [
        (8, 128, 256, np.float32, True),
        (8, 128, 256, np.float32, False),
        (8, 64, 256, np.float16, True),
        (4, 128, 256, np.float16, True),
        (4, 32, 256, np.float32, False),
        (2, 16, 256, np.float32, True),
        (2, 16, 64, np.float32, False),
        pytest.param(4, 32, 96, np.float32, True, id="three blocks a row"),
        pytest.param(2, 16, 80, np.float16, True, id="five blocks a row"),
        pytest.param(4, 32, 70, np.float32, True, id="a short last block"),
        pytest.param(8, 16, 21, np.float32, True, id="an odd row"),
    ],
)
def test_rows_of_bytes(gx, backend, bits, block, columns, dtype, has_zeros):
    tables = byte_tables(bits, block, columns, dtype, has_zeros)
    inputs = {"ids": np.array([[0, 10, -1], [3, -11, 3]])}
    gx.matches(gather_model(tables, inputs, bits=bits, block_size=block), inputs, backend)


@pytest.mark.parametrize("ids", [np.int32(-2), np.int32([4, -3]), np.zeros((2, 0), np.int64)])
def test_indices_of_any_rank_and_width(gx, backend, ids):
    inputs = {"ids": np.asarray(ids)}
    gx.matches(gather_model(byte_tables(4, 128, 256), inputs), inputs, backend)


@pytest.mark.parametrize("quantize_axis", [0, 1, -1])
@pytest.mark.parametrize(("dtype", "has_zeros"), [(INT4, False), (INT4, True), (UINT4, False)])
def test_nibbles_in_blocks_along_any_axis(gx, backend, dtype, has_zeros, quantize_axis):
    tables = nibble_tables((19, 35, 17), quantize_axis, dtype, has_zeros)
    inputs = {"ids": np.array([18, 0, -2])}
    model = gather_model(tables, inputs, block_size=16, quantize_axis=quantize_axis)
    gx.matches(model, inputs, backend)


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(1, 1), (1, 2), (-1, 0)])
def test_the_oracle_gathers_along_any_axis(gx, gather_axis, quantize_axis):
    tables = nibble_tables((19, 35, 17), quantize_axis, UINT4, True)
    inputs = {"ids": np.array([[16, 0], [-2, 5]])}
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    gx.matches(gather_model(tables, inputs, block_size=16, **axes), inputs, "cpu_ref")


def sandwich(gather_axis):
    """The gather between a node that makes its indices and one that uses its result."""
    tables = nibble_tables((ROWS, 32), 1, INT4, False)
    nodes = [
        helper.make_node("Neg", ["ids"], ["negated"], "before"),
        gather(tables, "negated", "rows", block_size=16, gather_axis=gather_axis),
        helper.make_node("Relu", ["rows"], ["y"], "after"),
    ]
    inputs = {"ids": np.arange(-50, 50) % ROWS}
    return make_model(nodes, inputs, initializers=tables), inputs


def assert_only_the_gather_falls_back(plan, backend):
    assert [node["backend"] for node in plan["nodes"]] == [backend, "cpu_ref", backend]
    (declined,) = plan["nodes"][1]["declined"]
    assert declined["backend"] == backend
    assert "gather_axis is 1" in declined["reason"]


@pytest.mark.usefixtures("nvrtc")
def test_cuda_declines_another_gather_axis_and_captures_the_rest(gx):
    target = ("-b", "cuda", "--target", "sm_90")
    plan = gx.plan(*sandwich(1), *target)
    assert_only_the_gather_falls_back(plan, "cuda")
    assert [step["captured"] for step in plan["steps"]] == [True, False, True]
    assert gx.plan(*sandwich(0), *target)["fallback_count"] == 0


def test_the_fallback_between_two_device_nodes(gx, device):
    model, inputs = sandwich(1)
    plan = gx.plan(model, inputs, "-b", device, "--mode", "capture")
    assert_only_the_gather_falls_back(plan, device)
    assert [step["captured"] for step in plan["steps"]] == [True, False, True]
    for mode in ("eager", "capture"):
        gx.matches(model, inputs, device, "--mode", mode, fallback=True)
    refusal = gx.run("exec", *gx.stage(model, inputs), "-b", device, "--no-fallback", status=2)
    assert "gather_axis is 1" in refusal.stderr


@pytest.mark.parametrize("index", [ROWS, -ROWS - 1, 2**40])
def test_an_index_out_of_range_is_the_same_fault_everywhere(gx, backend, index, tmp_path):
    inputs = {"ids": np.array([1, index, 2])}
    staged = gx.stage(gather_model(byte_tables(4, 128, 256), inputs), inputs)
    for mode in ["eager"] if backend == "cpu_ref" else ["eager", "capture"]:
        options = ("-b", backend, "--no-fallback", "--mode", mode, "-o", tmp_path)
        said = gx.run("exec", *staged, *options, status=1).stderr
        assert "node 'lookup' (GatherBlockQuantized)" in said
        assert f"index {index} is out of range for an axis of size {ROWS}" in said
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("attributes", "changes", "complaint"),
    [
        ({"block_size": 0}, {}, "block_size is 0"),
        ({"block_size": 48}, {}, "block_size is 48"),
        ({"bits": 3}, {}, "bits is 3"),
        ({"quantize_axis": 2}, {}, "axis"),
        ({}, {"scales": normal(ROWS * 3)}, "[11, 3]"),
        ({}, {"zeros": codes(17)}, "[11, 2]"),
        ({}, {"data": codes(ROWS, 192, dtype=np.int8)}, "int8"),
    ],
)
def test_malformed_tables_are_refused(gx, attributes, changes, complaint):
    inputs = {"ids": np.array([0])}
    model = gather_model(byte_tables(4, 128, 384) | changes, inputs, **attributes)
    assert complaint in gx.run("exec", *gx.stage(model, inputs), status=2).stderr


def packed_matmul(bits, depth, operands):
    attributes = f"K = {depth}, N = 24, bits = {bits}, block_size = 32"
    blocks = -(-depth // 32)
    tables = {"b": codes(24, blocks, 4 * bits), "s": normal(24, blocks, scale=2.0**-bits)}
    return f"y = com.microsoft.MatMulNBits<{attributes}>(x, b, s{operands})", tables


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_with_packed_zero_points_and_a_short_block(gx, backend, bits):
    text, tables = packed_matmul(bits, 80, ', z, "", bias')
    zeros = codes(24, -(-3 * bits // 8))
    check(gx, backend, text, [{"x": (2, 5, 80)}, {"x": (1, 1, 80)}], z=zeros, bias=(24,), **tables)


def test_matmul_with_default_and_float_zero_points(gx, backend):
    feeds = [{"x": (3, 64)}]
    text, tables = packed_matmul(4, 64, "")
    check(gx, backend, text, feeds, **tables)
    text, tables = packed_matmul(4, 64, ", z")
    check(gx, backend, text, feeds, z=normal(48) + 8, **tables)


def test_matmul_checks_the_block_that_each_row_names(gx, backend):
    text, tables = packed_matmul(4, 64, ', "", g')
    groups = np.arange(64, dtype=np.int32) % 2
    check(gx, backend, text, [{"x": (3, 64)}], g=groups, **tables)
    groups[5] = 2
    said = message(gx, backend, text, {"x": (3, 64)}, 1, g=groups, **tables)
    assert "index 2 is out of range for an axis of size 2" in said
