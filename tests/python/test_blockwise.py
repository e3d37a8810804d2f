"""NF4 and FP4 on the host, against what bitsandbytes 0.50 made of the same values on a GPU."""

import ctypes

import numpy as np
import pytest
from harness import ROOT

from bench.quantizer import BOOKS, HOST, TYPES, Blockwise, Quantizer

RECORDED = np.load(ROOT / "tests" / "data" / "bitsandbytes.npz")
CASES = sorted({key.rsplit("/", 1)[0] for key in RECORDED.files if key.endswith("4/packed")})


@pytest.fixture(scope="module")
def quantizer(gx):
    if gx.sanitized:
        pytest.skip("Python cannot load a sanitized library")
    with Quantizer(gx.path.parent / "libgraphexec.so", HOST) as opened:
        yield opened


def stored(values, type_name):
    if type_name == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16 if type_name == "f16" else np.float32)


def describe(book, count, block, **arrays):
    addresses = {name: array.ctypes.data for name, array in arrays.items()}
    nested = "nested_offset" in arrays
    return Blockwise(
        ctypes.sizeof(Blockwise), BOOKS[book], count, block, is_nested=nested, **addresses
    )


def nibbles(packed, count):
    return np.stack([packed >> 4, packed & 15], axis=1).ravel()[:count]


@pytest.mark.parametrize("case", CASES)
def test_its_bytes_decode_to_its_values(quantizer, case):
    type_name, block, book = case.split("/")
    codes, absmax = RECORDED[f"{case}/packed"], RECORDED[f"{case}/absmax"]
    expected = stored(RECORDED[f"{case}/decoded"], type_name)
    actual = np.empty_like(expected)
    packed = describe(book, expected.size, int(block), codes=codes, absmax=absmax)
    quantizer.dequantize(packed, TYPES[type_name], actual.ctypes.data)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("case", CASES)
def test_our_codes_are_its_codes_but_for_zero_blocks_and_thresholds(quantizer, case):
    type_name, block, book = case.split("/")
    values = stored(RECORDED[f"{type_name}/{block}/input"], type_name)
    its_codes, its_absmax = RECORDED[f"{case}/packed"], RECORDED[f"{case}/absmax"]
    codes, absmax = np.empty_like(its_codes), np.empty_like(its_absmax)
    packed = describe(book, values.size, int(block), codes=codes, absmax=absmax)
    quantizer.quantize(TYPES[type_name], values.ctypes.data, packed)

    np.testing.assert_array_equal(absmax, its_absmax)
    is_zero = np.repeat(absmax == 0, int(block))[: values.size]
    ours, its = nibbles(codes, values.size), nibbles(its_codes, values.size)
    assert (ours[is_zero] == {"nf4": 7, "fp4": 0}[book]).all()
    assert np.mean(ours[~is_zero] != its[~is_zero]) < 2e-4


def recorded_nested():
    keys = {"codes": "packed", "absmax_codes": "absmax", "nested_absmax": "nested_absmax"}
    arrays = {name: RECORDED[f"nested/{key}"] for name, key in keys.items()}
    return {**arrays, "nested_offset": RECORDED["nested/offset"]}


def test_its_nested_statistics_decode_to_its_values(quantizer):
    expected, arrays = stored(RECORDED["nested/decoded"], "f16"), recorded_nested()
    actual = np.empty_like(expected)
    packed = describe("nf4", expected.size, 64, **arrays)
    quantizer.dequantize(packed, TYPES["f16"], actual.ctypes.data)
    np.testing.assert_array_equal(actual, expected)


def test_every_nested_code_has_its_value(quantizer):
    arrays = {
        "codes": np.full(256 * 16, 0xFF, np.uint8),
        "absmax_codes": np.arange(256, dtype=np.uint8),
        "nested_absmax": np.ones(1, np.float32),
        "nested_offset": np.zeros(1, np.float32),
    }
    actual = np.empty((256, 32), np.float32)
    packed = describe("nf4", actual.size, 32, **arrays)
    quantizer.dequantize(packed, TYPES["f32"], actual.ctypes.data)
    np.testing.assert_array_equal(actual[:, 0], RECORDED["nested/nested_quant_map"])


def test_our_nested_statistics_are_its_own_to_the_rounding_of_the_offset(quantizer):
    values, its = RECORDED["nested/input"], recorded_nested()
    ours = {name: np.empty_like(array) for name, array in its.items()}
    scratch = np.empty(its["absmax_codes"].size, np.float32)
    packed = describe("nf4", values.size, 64, absmax=scratch, **ours)
    quantizer.quantize(TYPES["f32"], values.ctypes.data, packed)
    np.testing.assert_array_equal(ours["absmax_codes"], its["absmax_codes"])
    for name in ("nested_offset", "nested_absmax"):
        np.testing.assert_allclose(ours[name], its[name], rtol=1e-6)


@pytest.mark.parametrize("book", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_nan_is_not_lost(graphexec, book, nested):
    values = np.ones(192, np.float32)
    values[70] = np.nan
    restored = graphexec.dequantize(graphexec.quantize(values, book, block_size=64, nested=nested))
    assert np.isnan(restored[64:128]).all()
    assert nested or (np.delete(restored, np.s_[64:128]) == 1).all()
