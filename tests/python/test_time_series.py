"""Recurrent layers and Fourier transforms."""

import numpy as np
import pytest
from harness import ort_outputs
from layers import check, codes, filled, images, layer_model, message, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(operator, directions):
    rows = GATES[operator] * 5
    shapes = {"w": (rows, 3), "r": (rows, 5), "b": (2 * rows,), "p": (15,)}
    return {name: normal(directions, *shape, scale=0.5) for name, shape in shapes.items()}


def layer(operator, attributes, lengths='""', outputs="y, last"):
    if operator == "LSTM":
        operands = f"x, w, r, b, {lengths}, h, c, p"
        return f"{outputs}, cells = LSTM<hidden_size = 5, {attributes}>({operands})"
    return f"{outputs} = {operator}<hidden_size = 5, {attributes}>(x, w, r, b, {lengths}, h)"


def sequence(length, batch, directions):
    return {"x": (length, batch, 3), "h": (directions, batch, 5), "c": (directions, batch, 5)}


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_each_direction_with_and_without_lengths(gx, backend, operator, direction):
    count = 2 if direction == "bidirectional" else 1
    attributes = f'direction = "{direction}"'
    feeds = [sequence(4, 3, count), sequence(7, 2, count), sequence(1, 1, count)]
    check(gx, backend, layer(operator, attributes), feeds, **weights(operator, count))
    feeds = [feeds[0] | {"n": np.int32([2, 4, 0])}, feeds[1] | {"n": np.int32([7, 1])}]
    check(gx, backend, layer(operator, attributes, "n"), feeds, **weights(operator, count))


@pytest.mark.parametrize("operator", GATES)
def test_a_layer_with_every_input_fits_eight_bindings(gx, require, monkeypatch, operator):
    monkeypatch.setenv("GX_WEBGPU_LIMITS", "default")
    text = layer(operator, 'direction = "bidirectional"', "n")
    feed = sequence(4, 3, 2) | {"n": np.int32([2, 4, 0])}
    check(gx, require("webgpu"), text, [feed], **weights(operator, 2))


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("GRU", "linear_before_reset = 1"),
        ("GRU", "clip = 0.5"),
        ("LSTM", "input_forget = 1, clip = 0.8"),
        ("RNN", 'activations = ["Relu", "Softsign"]'),
        (
            "RNN",
            'activations = ["Affine", "Softplus"],'
            "activation_alpha = [0.5], activation_beta = [0.1]",
        ),
        (
            "GRU",
            'activations = ["HardSigmoid", "Tanh", "Sigmoid", "LeakyRelu"],'
            "activation_alpha = [0.3, 0.2], activation_beta = [0.4]",
        ),
    ],
)
def test_the_options_of_cells(gx, backend, operator, attributes):
    text = layer(operator, f'direction = "bidirectional", {attributes}', outputs='"", last')
    check(gx, backend, text, [sequence(4, 2, 2)], **weights(operator, 2))


@pytest.mark.parametrize("length", [-1, 5])
def test_a_length_past_the_sequence_is_a_fault(gx, backend, length):
    feed = sequence(4, 2, 1) | {"n": np.int32([1, length])}
    text = layer("GRU", 'direction = "reverse"', "n")
    said = message(gx, backend, text, feed, 1, **weights("GRU", 1))
    assert f"length {length} does not fit a sequence of length 4" in said


def test_weights_of_the_wrong_shape_are_refused(gx):
    text = layer("LSTM", 'direction = "forward"')
    assert "[1, 20, 3]" in message(gx, "cpu_ref", text, sequence(4, 2, 1), 2, **weights("GRU", 1))


def as_complex(signal):
    return signal[..., 0] + (1j * signal[..., 1] if signal.shape[-1] == 2 else 0)


def as_pairs(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)


@pytest.mark.parametrize("length", [5, 12, 13])
def test_transforms_cut_or_pad_the_signal(gx, backend, length):
    def expected(x):
        signal = as_complex(x.astype(np.float64))
        real = np.fft.irfft(signal, length, 1)[..., None].astype(np.float32)
        forward, inverse = np.fft.fft(signal, length, 1), np.fft.ifft(signal, length, 1)
        return [as_pairs(forward), as_pairs(inverse), real]

    text = """
        forward = DFT(x, n, axis)
        inverse = DFT<inverse = 1>(x, n, axis)
        real = DFT<inverse = 1, onesided = 1>(x, n, axis)
    """
    feeds = images((2, 9, 3, 2), (1, 4, 2, 2))
    check(gx, backend, text, feeds, expected=expected, n=length, axis=1)


def test_short_time_transform_with_a_window(gx, backend):
    text = "window = HannWindow(n) y = STFT(x, hop, window, n)"
    check(gx, backend, text, images((2, 80, 1), (1, 97, 1), (1, 64, 1)), n=64, hop=5)
    feeds = images((2, 40, 1), (1, 57, 1), (1, 16, 1))
    check(gx, backend, text, feeds, fallback=backend == "webgpu", n=16, hop=5)


def test_a_faint_bin_of_a_short_frame_is_not_zero(gx, backend):
    """Kokoro divides by it. A constant reaches the last bin only by the window's rounding."""
    window = np.float32(np.hanning(21)[:20])
    feed = {"x": np.linspace(-0.2, -0.1, 200, dtype=np.float32).repeat(20).reshape(1, -1, 1)}
    model = layer_model("y = STFT(x, hop, window)", feed, 21, hop=20, window=window)
    (spectrum,) = gx.exec(model, feed, "-b", backend)
    exact = np.fft.rfft(np.float64(feed["x"].reshape(200, 20)) * window)
    np.testing.assert_allclose(spectrum[0, :, 10, 0], exact[:, 10].real, rtol=1e-5)


@pytest.mark.parametrize("scales", [(2,), (2, 20)])
def test_an_lstm_with_quantised_weights(gx, backend, scales):
    """It equals the LSTM of the decoded weights; ONNX Runtime also rounds the activations."""
    floats = weights("LSTM", 2)
    quantised = {"b": floats["b"], "p": floats["p"]}
    for name, depth in (("w", 3), ("r", 5)):
        scale = 0.002 + np.abs(normal(*scales, seed=depth, scale=0.002))
        zero = np.full(scales, 120 + depth, np.uint8)
        quantised |= {name: codes(2, depth, 20), f"{name}_scale": scale, f"{name}_zero": zero}
        levels = quantised[name].transpose(0, 2, 1).astype(np.float32) - zero.reshape(2, -1, 1)
        floats[name] = levels * scale.reshape(2, -1, 1)
    feed = filled(sequence(6, 3, 2))
    plain = layer("LSTM", 'direction = "bidirectional"')
    text = plain.replace("LSTM", "com.microsoft.DynamicQuantizeLSTM")
    text = text.replace("p)", "p, w_scale, w_zero, r_scale, r_zero)")
    model = layer_model(text, feed, **quantised)
    expected = ort_outputs(layer_model(plain, feed, **floats), feed)
    actual = gx.matches(model, feed, backend, expected=expected)
    for ours, theirs in zip(actual, ort_outputs(model, feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=0.05)


@pytest.mark.parametrize("length", [65, 67, 400, 514, 1009, 4096, 33000])
def test_fast_transforms_of_any_length(gx, backend, length):
    """514 and 1,009 have large prime factors. The limit is a few roundings of the whole."""
    text = """
        forward = DFT(x, n, axis)
        inverse = DFT<inverse = 1>(x, n, axis)
        real = DFT<inverse = 1, onesided = 1>(x, n, axis)
        half = DFT<onesided = 1>(r, n, axis)
    """
    feed = {"x": normal(2, length - 3, 2, 2), "r": normal(1, length + 2, 1, 1)}
    signal, real = as_complex(np.float64(feed["x"])), np.float64(feed["r"][..., 0])
    expected = [
        as_pairs(np.fft.fft(signal, length, 1)),
        as_pairs(np.fft.ifft(signal, length, 1)),
        np.fft.irfft(signal, length, 1)[..., None],
        as_pairs(np.fft.rfft(real, length, 1)),
    ]
    model = layer_model(text, feed, 21, n=length, axis=1)
    results = gx.exec(model, feed, "-b", backend, "--no-fallback")
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.shape == wanted.shape
        assert np.linalg.norm(actual - wanted) < 3e-6 * np.linalg.norm(wanted)
