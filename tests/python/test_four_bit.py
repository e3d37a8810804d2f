"""MatMulBnb4 and MatMulQ4K."""

import numpy as np
import pytest
from four_bit import bnb4_node, decode_q4_k, random_product
from harness import make_model
from layers import FLOAT_LIMITS, codes, normal
from onnx import helper
from sweep import assert_sweep


def product_model(nodes, x, tables, rows=None):
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    outputs = [helper.make_tensor_value_info(node.output[0], kind, None) for node in nodes]
    shapes = {"x": [rows, x.shape[-1]]} if rows else None
    return make_model(nodes, {"x": x}, outputs, tables, shapes=shapes)


@pytest.mark.parametrize(
    ("book", "depth", "columns", "block"),
    [
        ("nf4", 128, 24, 64),
        ("fp4", 64, 40, 16),
        pytest.param("nf4", 96, 7, 64, id="blocks across columns"),
        pytest.param("fp4", 37, 5, 32, id="bytes across columns"),
    ],
)
def test_books_agree_with_onnx_runtime(gx, backend, rng, book, depth, columns, block):
    node, tables, _ = random_product(rng, book, depth, columns, np.float32, block=block)
    feeds = [{"x": normal(rows, depth)} for rows in (1, 19)]
    model = product_model([node], feeds[0]["x"], tables, "rows")
    assert_sweep(gx, backend, model, feeds, options=FLOAT_LIMITS)


def test_q4_k_decodes_exactly_as_gguf_does(gx, backend, lacking):
    try:
        import gguf
    except ImportError:
        lacking("gguf", "pip install gguf")
    rows = codes(9, 2 * 144)
    rows[:, [1, 3, 145, 147]] &= 0xBF  # finite units of either sign, subnormal ones among them
    rows[0, [1, 3]] = [0x00, 0x83]
    expected = gguf.dequantize(rows, gguf.GGMLQuantizationType.Q4_K)
    np.testing.assert_array_equal(decode_q4_k(rows), expected)
    x = np.eye(512, dtype=np.float32)
    node = helper.make_node("MatMulQ4K", ["x", "rows"], ["y"], domain="graphexec")
    # CUDA multiplies float32 in three parts, which keep 21 bits.
    limits = {"rtol": 1e-6 if backend == "cuda" else 0, "atol": 0}
    model = product_model([node], x, {"rows": rows})
    gx.matches(model, {"x": x}, backend, expected=[expected.T], **limits)


@pytest.mark.parametrize(("shape", "columns"), [((300,), 9), ((2, 3, 37), 1)])
def test_q4_k_passes_over_the_padding_of_a_row(gx, backend, rng, shape, columns):
    node, tables, matrix = random_product(rng, "q4_k", shape[-1], columns, np.float32)
    x = normal(*shape)
    gx.matches(product_model([node], x, tables), {"x": x}, backend, expected=[x @ matrix.T])


def siblings(rng, form, rows, depth=256):
    """Two products of one float16 input, and their exact results."""
    x = normal(rows, depth).astype(np.float16)
    made = [
        random_product(rng, form, depth, columns, np.float16, result=f"y{columns}")
        for columns in (32, 16)
    ]
    model = product_model([node for node, _, _ in made], x, made[0][1] | made[1][1])
    return model, {"x": x}, [(x @ matrix.T).astype(np.float16) for _, _, matrix in made]


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("form", ["nf4", "q4_k"])
def test_products_of_one_input(gx, backend, rng, form, rows):
    model, inputs, expected = siblings(rng, form, rows)
    gx.matches(model, inputs, backend, expected=expected, rtol=2e-3, atol=4e-3)


@pytest.mark.usefixtures("nvrtc")
@pytest.mark.parametrize("form", ["fp4", "q4_k"])
def test_cuda_merges_them_and_decodes_runs_of_four_bit_codes(gx, rng, tmp_path, form):
    model, inputs, _ = siblings(rng, form, 1, depth=1024)
    arguments = ["plan", *gx.stage(model, inputs), "-b", "cuda", "--target", "sm_90"]
    plan = gx.json(*arguments, env={"GX_DUMP_KERNELS": str(tmp_path)})
    assert plan["launches"] == 1
    assert plan["weight_bytes"] * 8 < 5 * 48 * 1024
    sources = [path.read_text() for path in tmp_path.iterdir()]
    assert sum("#define CODE_BITS 4" in source for source in sources) == 1


@pytest.mark.parametrize(
    ("attributes", "changes", "complaint"),
    [
        ({"block_size": 0}, {}, "block_size is 0"),
        ({"quant_type": 2}, {}, "quant_type"),
        ({"transB": 0}, {}, "transB is 0"),
        ({}, {"codes": codes(127)}, "is 127, but must be 128"),
        ({}, {"absmax": normal(3)}, "is 3, but must be 4"),
    ],
)
def test_a_malformed_bnb4_node_is_refused(gx, attributes, changes, complaint):
    node = bnb4_node("nf4", 64, 4, 64)
    kept = [attribute for attribute in node.attribute if attribute.name not in attributes]
    del node.attribute[:]
    node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in attributes.items())])
    x = normal(1, 64)
    model = product_model([node], x, {"codes": codes(128), "absmax": normal(4)} | changes)
    assert complaint in gx.run("exec", *gx.stage(model, {"x": x}), status=2).stderr


def test_q4_k_rows_of_the_wrong_length_are_refused(gx):
    node = helper.make_node("MatMulQ4K", ["x", "rows"], ["y"], domain="graphexec")
    x = normal(1, 257)
    model = product_model([node], x, {"rows": codes(3, 144)})
    said = gx.run("exec", *gx.stage(model, {"x": x}), status=2).stderr
    assert "is 144, but must be 288" in said
