"""When random operators repeat their numbers, and when they must not."""

import os

import numpy as np
import pytest
from sweep import text_model

FEED = {"x": np.full((1, 64), 0.5, np.float32)}
OPERATORS = [
    "RandomUniform<shape = [64]{seed}>()",
    "RandomNormal<shape = [64]{seed}>()",
    "RandomUniformLike<low = 0.0{seed}>(x)",
    "RandomNormalLike<mean = 0.0{seed}>(x)",
    "Bernoulli<dtype = 1{seed}>(x)",
    "Multinomial<sample_size = 64{seed}>(x)",
]
SEEDED = [text.format(seed=", seed = 7.0") for text in OPERATORS]
SEEDED.append("Dropout<seed = 7>(x, half, yes)")
UNSEEDED = [*(text.format(seed="") for text in OPERATORS), "Dropout(x, half, yes)"]


def model_of(text):
    constants = {"half": np.float32(0.5), "yes": np.array(True), "five": np.array(5)}
    return text_model(text, FEED, **constants)


def draws_of(operators):
    return model_of("\n".join(f"y{index} = {text}" for index, text in enumerate(operators)))


def session_of(graphexec, model, backend="cpu"):
    return graphexec.InferenceSession(model.SerializeToString(), providers=[backend])


def tolerance(backend):
    """A GPU computes from the same draws in float32."""
    return 0 if backend.startswith("cpu") else 1e-5


def assert_all_differ(*runs):
    for draws in zip(*runs, strict=True):
        assert len({draw.tobytes() for draw in draws}) == len(draws)


def test_nodes_with_no_seed_differ_between_processes(gx, backend):
    assert_all_differ(*(gx.exec(draws_of(UNSEEDED), FEED, "-b", backend) for _ in range(2)))


def test_a_forked_child_draws_other_numbers(graphexec):
    session = session_of(graphexec, draws_of(UNSEEDED[:1]))
    session.run(None, FEED)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, session.run(None, FEED)[0].tobytes())
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        theirs = np.frombuffer(pipe.read(), np.float32)
    assert theirs.size == 64
    assert_all_differ([theirs], session.run(None, FEED))


def test_a_seed_gives_one_series_that_advances_with_each_run(graphexec, backend):
    plain = session_of(graphexec, draws_of(SEEDED), "cpu_ref")
    series = [plain.run(None, FEED) for _ in range(4)]
    assert_all_differ(*series)

    session = session_of(graphexec, draws_of(SEEDED), backend)
    for expected in series:
        session.plan(FEED)
        session.trim()
        for ours, plain in zip(session.run(None, FEED), expected, strict=True):
            np.testing.assert_allclose(ours, plain, rtol=0, atol=tolerance(backend))


def test_draws_are_threefry_of_their_position(gx, backend):
    """The block is Random123's known answer for a key and a counter of 0."""
    (draws,) = gx.exec(draws_of([OPERATORS[0].format(seed=", seed = 0.0")]), FEED, "-b", backend)
    np.testing.assert_allclose(draws[0], 0x6B20015999BA4EFE / 2**64, rtol=1e-7)


def test_a_device_draws_for_itself_what_the_oracle_does(gx, rng, device):
    text = """
        normal = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        uniform = RandomUniform<low = -1.0, dtype = 10, shape = [701]>()
        coins = Bernoulli<dtype = 9>(x)
        logits = Log(x)
        classes = Multinomial<sample_size = 90>(logits)
        kept, mask = Dropout(x, half, yes)
    """
    feed = {"x": rng.random((7, 101), np.float32) * (rng.random((7, 101)) < 0.6)}
    model = text_model(text, feed, half=np.float32(0.5), yes=np.array(True))
    assert gx.plan(model, feed, "-b", device, "--no-fallback")["fallbacks"] == []
    report = gx.json("check", *gx.stage(model, feed), "-b", device)
    assert report["ok"]
    assert report["output_error"] < 1e-3


@pytest.mark.parametrize("draw", [SEEDED[0], UNSEEDED[0]])
def test_each_turn_of_a_loop_draws_anew(gx, backend, draw):
    text = f"""y = Loop(five, "") <body = turn (int64 i, bool c) => (bool d, float[64] r) {{
        d = Identity(c) r = {draw} }}>"""
    (turns,) = gx.exec(model_of(text), FEED, "-b", backend)
    assert len(np.unique(turns, axis=0)) == 5
    assert abs(np.corrcoef(turns) - np.eye(5)).max() < 0.7


@pytest.mark.parametrize("seed", ["", ", seed = 3.0"])
def test_a_check_follows_a_loop_of_random_length(gx, backend, seed):
    text = f"""
        turns = Loop("", yes) <body = turn (int64 i, bool c) => (bool d, float r) {{
            draw = RandomUniform<shape = [1], high = 20.0{seed}>()
            r = Squeeze(draw)
            d = Greater(r, half)
        }}>
        length = Shape(turns)
        total = ReduceSum(turns)
        y = Mul(x, total)
    """
    report = gx.json("check", *gx.stage(model_of(text), FEED), "-b", backend)
    assert report["ok"]
    assert report["output_error"] < 1e-5
