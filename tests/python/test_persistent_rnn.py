"""Each way in which CUDA's blocks share a recurrent layer, forced on small ragged sizes."""

import numpy as np
import pytest
from harness import ort_outputs
from sweep import text_model

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LIMITS = {np.float32: 2e-5, np.float16: 4e-3}
STEPS, FEATURES = 9, 6


def layer(rng, operator, attributes, dtype, batch, units):
    """Returns a model and its feed as a function of their type, with the values of `dtype`."""
    rows = GATES[operator] * units
    shapes = {"w": (2, rows, FEATURES), "r": (2, rows, units), "b": (2, 2 * rows)}
    weights = {name: rng.uniform(-1, 1, shape) / units**0.5 for name, shape in shapes.items()}
    inputs = {"x": rng.normal(size=(STEPS, batch, FEATURES)), "h": rng.random((2, batch, units))}
    lengths = np.int32([STEPS, *rng.integers(1, STEPS, batch - 1)])
    settings = f'hidden_size = {units}, direction = "bidirectional"{attributes}'
    outputs = "y, last" + ", cells" * (operator == "LSTM")

    def of_type(wanted):
        feed, constants = (
            {name: array.astype(dtype).astype(wanted) for name, array in arrays.items()}
            for arrays in (inputs, weights)
        )
        feed["n"] = lengths
        text = f"{outputs} = {operator}<{settings}>(x, w, r, b, n, h)"
        return text_model(text, feed, **constants), feed

    return of_type


@pytest.mark.parametrize("runs", [True, False], ids=["cuda", "compiles"])
@pytest.mark.parametrize(
    ("wish", "operator", "attributes", "dtype", "batch", "units"),
    [
        ("blocks=1", "LSTM", "", np.float16, 11, 37),
        ("blocks=4 cluster=1", "LSTM", "", np.float32, 3, 100),
        ("blocks=4 cluster=1", "GRU", ", linear_before_reset = 1", np.float16, 70, 120),
        ("blocks=16 cluster=0", "GRU", "", np.float32, 150, 250),
        ("blocks=8 cluster=0", "RNN", "", np.float16, 5, 250),
        ("blocks=2 cluster=0", "LSTM", "", np.float32, 2, 200),  # not all in registers
    ],
)
def test_a_team_of_blocks(
    request, gx, rng, monkeypatch, runs, wish, operator, attributes, dtype, batch, units
):
    request.getfixturevalue("require")("cuda") if runs else request.getfixturevalue("nvrtc")
    monkeypatch.setenv("GX_CUDA_CONFIG", f"persistent_rnn {wish}")
    of_type = layer(rng, operator, attributes, dtype, batch, units)
    arguments = [*of_type(dtype), "-b", "cuda", "--no-fallback"]
    if not runs:
        steps = gx.plan(*arguments, "--target", "sm_90")["steps"]
        assert any(set(wish.split()) <= set(step["config"].split()) for step in steps)
        return
    expected = ort_outputs(*of_type(np.float32))
    for ours, theirs in zip(gx.exec(*arguments, "--poison"), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=LIMITS[dtype], atol=LIMITS[dtype])
