"""ONNX's own test suites, and tests/cases, on each backend."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import ROOT

from models import layout

NODE_TESTS = 2228
LEAST_SHARE = 0.98
LEAST_WITHOUT_FALLBACK = {"cpu": 2176, "cuda": 2140, "webgpu": 2009}
JOBS = int(os.environ.get("GX_JOBS", min(os.cpu_count(), 8)))

TRAINING = """
    adagrad adagrad_multiple adam adam_multiple momentum momentum_multiple nesterov_momentum
    gradient_of_add gradient_of_add_and_mul
"""
IMAGE_DECODER = """
    image_decoder_decode_bmp_rgb image_decoder_decode_jpeg2k_rgb image_decoder_decode_jpeg_bgr
    image_decoder_decode_jpeg_grayscale image_decoder_decode_jpeg_rgb image_decoder_decode_png_rgb
    image_decoder_decode_pnm_rgb image_decoder_decode_tiff_rgb image_decoder_decode_webp_rgb
"""
DRAWN_BY_NUMPY = """
    bernoulli bernoulli_double bernoulli_seed
    bernoulli_expanded bernoulli_double_expanded bernoulli_seed_expanded
"""
# These store 1.9e-7, the rounding of NumPy's float32 FFT, where the transform is exactly 0.
ROUNDED_BY_NUMPY = "dft_inverse dft_inverse_opset19"
# This counts the overhang of ceil_mode as padding, which ONNX Runtime does not.
OVERHANG_AS_PADDING = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
EXCEPTIONS = {
    f"test_{name}"
    for names in (TRAINING, IMAGE_DECODER, DRAWN_BY_NUMPY, ROUNDED_BY_NUMPY, OVERHANG_AS_PADDING)
    for name in names.split()
}
# These expect log(1 + 9e-5) of a sum that the graph makes float16. The oracle rounds each node's
# result as written, and gets 0. A fused kernel keeps the sum in float32.
ORACLE_EXCEPTIONS = {
    f"test_logsoftmax_small_log_probability_float16_axis_{axis}_expanded{version}"
    for axis in (-1, 0, 1)
    for version in ("", "_ver18")
}


@pytest.fixture
def folders_of(onnx_suites):
    return lambda *suites: layout.find_folders(onnx_suites / suite for suite in suites)


def run_folders(gx, folders, *arguments):
    """Asserts that exactly the exceptions fail, and returns the report."""
    names = [folder.name for folder in folders]
    is_oracle = "--oracle" in arguments or "cpu_ref" in arguments
    exceptions = EXCEPTIONS | ORACLE_EXCEPTIONS if is_oracle else EXCEPTIONS
    report = gx.json("test", *folders, *arguments, "-j", JOBS, "--timeout", 300, status=None)
    assert "failures" in report, report
    reasons = {Path(entry["name"]).name: entry["reason"] for entry in report["failures"]}
    print(f"{' '.join(arguments)}: {report['passed']} of {len(names)} pass,", end=" ")
    print(f"{report['passed_without_fallback']} without fallback")
    unexpected = [f"{name}: {why}" for name, why in reasons.items() if name not in exceptions]
    assert not unexpected, "\n".join(unexpected)
    lucky = {f"test_{name}" for name in DRAWN_BY_NUMPY.split()}  # a draw may match by chance
    assert set(reasons) - lucky == exceptions.intersection(names) - lucky
    assert report["passed"] == len(names) - len(reasons) > 0
    return report


@pytest.mark.parametrize("suite", ["node", "simple"])
@pytest.mark.parametrize("way", ["--oracle", "-b cpu_ref", "-b cpu"])
def test_suite_on_the_host(gx, folders_of, suite, way):
    report = run_folders(gx, folders_of(suite), *way.split())
    if (suite, way) == ("node", "-b cpu"):
        assert report["passed_without_fallback"] >= LEAST_WITHOUT_FALLBACK["cpu"]


def test_the_exceptions_are_few(folders_of):
    names = {folder.name for folder in folders_of("node")}
    assert len(names) == NODE_TESTS
    assert len(names - EXCEPTIONS - ORACLE_EXCEPTIONS) >= LEAST_SHARE * NODE_TESTS


def test_a_sample_of_the_suites_on_a_device(gx, folders_of, device):
    run_folders(gx, folders_of("node", "simple")[::7], "-b", device)


@pytest.mark.long
def test_whole_node_suite_on_a_device(gx, folders_of, device):
    report = run_folders(gx, folders_of("node"), "-b", device)
    assert report["passed_without_fallback"] >= LEAST_WITHOUT_FALLBACK[device]


@pytest.mark.long
def test_whole_simple_suite_on_a_device(gx, folders_of, device):
    run_folders(gx, folders_of("simple"), "-b", device)


@pytest.mark.parametrize("name", ROUNDED_BY_NUMPY.split())
def test_the_inverse_transforms_match_numpy_in_double_precision(gx, onnx_suites, backend, name):
    folder = onnx_suites / "node" / f"test_{name}"
    feed = layout.read_feed(layout.data_sets(folder)[0])
    signal = feed["x"].astype(np.float64) @ [1, 1j]
    exact = np.fft.ifft(signal, axis=1)
    expected = [np.stack([exact.real, exact.imag], -1).astype(np.float32)]
    gx.matches(folder / layout.MODEL_FILE, feed, backend, expected=expected, rtol=1e-3, atol=1e-7)


def test_the_overhanging_pool_matches_onnx_runtime(gx, onnx_suites, backend):
    folder = onnx_suites / "node" / f"test_{OVERHANG_AS_PADDING}"
    feed = layout.read_feed(layout.data_sets(folder)[0])
    gx.matches(onnx.load(folder / layout.MODEL_FILE), feed, backend)


def test_values_near_zero_need_no_absolute_tolerance(gx, folders_of, backend):
    pattern = re.compile(r"_small_(log_probability|loss|inputs)(?!.*expanded)")
    folders = [folder for folder in folders_of("node") if pattern.search(folder.name)]
    run_folders(gx, folders, "-b", backend, "--atol", "0")


def test_cases_that_other_runtimes_got_wrong(gx, backend):
    report = run_folders(gx, layout.find_folders([ROOT / "tests" / "cases"]), "-b", backend)
    declined = [] if backend == "cpu_ref" else ["gather_quantized_axis_one"]
    names = [Path(name).name for name in report["passed_with_fallback"]]
    assert [name for name in names if not name.startswith("tokenizer")] == declined
