"""The tools that judge gx must themselves tell right from wrong."""

import math

import numpy as np
import onnx
import pytest
from harness import make_model
from onnx import helper, numpy_helper

from models import carry, compare, graphs, layout, program, reference


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture
def folder(tmp_path, rng):
    """A matmul with a large weight and a small bias."""
    inputs = {"x": rng.standard_normal((2, 128), np.float32)}
    weights = {
        "weight": rng.normal(0.5, 2, (128, 128)).astype(np.float32),
        "bias": rng.standard_normal(128, np.float32),
    }
    node = helper.make_node("Gemm", ["x", "weight", "bias"], ["y"])
    reference.write_folder(tmp_path / "gemm", make_model([node], inputs, ["y"], weights), [inputs])
    return tmp_path / "gemm"


def weights_of(folder):
    initializers = onnx.load(folder / layout.MODEL_FILE).graph.initializer
    return [numpy_helper.to_array(tensor) for tensor in initializers]


def assert_outputs_follow_weights(folder):
    (data_set,) = layout.data_sets(folder)
    weight, bias = weights_of(folder)
    wanted = layout.read_feed(data_set)["x"].astype(np.float64) @ weight + bias
    (stored,) = layout.read_outputs(data_set)
    limit = 1e-3 if stored.dtype == np.float16 else 1e-5
    assert reference.relative_error(stored.astype(np.float64), wanted) < limit


def carried(folder, action, **options):
    carry.shrink(folder, folder.with_name("small"), action)
    carry.restore(folder.with_name("small"), folder.with_name("restored"), **options)
    return folder.with_name("restored")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (floats(3, 4.5), floats(3, 4), 0.1),
        (floats(0.5), floats(0), 0.5),
        (floats(math.nan, -math.inf, 1), floats(math.nan, -math.inf, 1), 0),
        (floats(math.nan, 4), floats(3, 4), math.inf),
        (floats(3, 4), floats(math.inf, 4), math.inf),
        (floats(3, 4)[None], floats(3, 4), math.inf),
        (floats(3, 4).astype(np.float16), floats(3, 4), math.inf),
        (np.array([10**6 + 1]), np.array([10**6]), math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert reference.relative_error(actual, expected) == pytest.approx(error)


def test_a_limit_of_infinity_still_wants_the_shape_and_finite_values():
    assert not compare.judge([floats(9, 9)], [floats(1, 2)], math.inf).complaint
    assert compare.judge([floats(1)], [floats(1, 2)], math.inf).complaint
    assert compare.judge([floats(1, math.nan)], [floats(1, 2)], math.inf).complaint


def test_compare_fails_on_an_output_that_is_slightly_off(gx, folder):
    def passes():
        runner = program.Program([str(gx)], timeout=60)
        return compare.compare(runner, [folder], [compare.Setting("cpu_ref")], jobs=1)

    assert passes()
    (data_set,) = layout.data_sets(folder)
    layout.write_tensors(data_set, "output", {"y": layout.read_outputs(data_set)[0] * 1.0002})
    assert not passes()


def test_narrowing_rounds_only_large_weights(folder):
    weight, bias = weights_of(folder)
    restored = carried(folder, "narrow")
    np.testing.assert_array_equal(weights_of(restored)[0], weight.astype(np.float16))
    np.testing.assert_array_equal(weights_of(restored)[1], bias)
    assert_outputs_follow_weights(restored)


def test_stripping_keeps_mean_and_deviation(folder):
    restored = carried(folder, "strip")
    weight, bias = weights_of(restored)
    assert (weight.mean(), weight.std()) == pytest.approx((0.5, 2), abs=0.08)
    np.testing.assert_array_equal(bias, weights_of(folder)[1])
    assert_outputs_follow_weights(restored)


def test_fp16_copy_has_the_outputs_of_its_own_weights(folder):
    converted = carried(folder, "narrow", fp16=True).with_name("restored-fp16")
    assert graphs.is_fp16(onnx.load(converted / layout.MODEL_FILE).graph.output[0])
    assert_outputs_follow_weights(converted)


def test_a_run_that_needs_its_folders_own_limit_must_pass_gx_check(gx, folder):
    checked = []

    class FindsAWrongKernel(program.Program):
        def run(self, *arguments, **options):
            if arguments[0] == "check":
                checked.append(arguments)
                raise program.Failure("a kernel is wrong")
            return super().run(*arguments, **options)

    def passes(kind):
        return compare.compare(kind([str(gx)], 60), [folder], [compare.Setting("cpu")], jobs=1)

    layout.write_tolerance(folder, 1e-2)
    assert passes(FindsAWrongKernel) and not checked
    (data_set,) = layout.data_sets(folder)
    layout.write_tensors(data_set, "output", {"y": layout.read_outputs(data_set)[0] * 1.001})
    assert passes(program.Program)
    assert not passes(FindsAWrongKernel) and checked
