"""InferenceSession.submit."""

import numpy as np
import pytest
from harness import parse_model

LOOKUP = """g (float[n, 512] table, int64[m] at) => (float[m, 512] y, float z) {
    y = Gather(table, at)  z = ReduceMax <keepdims = 0> (y) }"""


@pytest.fixture(params=["cpu", "cuda"])
def session(graphexec, require, request):
    model = parse_model(LOOKUP, opset=21)
    return graphexec.InferenceSession(model, providers=[require(request.param)])


def test_each_run_keeps_its_own_inputs_outputs_and_fault(graphexec, session, rng):
    table, runs = np.empty((1500, 512), np.float32), []
    for turn in range(9):
        table[:] = rng.random(table.shape)
        at = rng.integers(0, len(table), 1 + 100 * turn)
        runs.append((session.submit(None, {"table": table, "at": at}), table[at]))
        with pytest.raises(graphexec.Error, match="1500"):
            session.submit(None, {"table": table, "at": np.array([1500])}).result()
    for run, expected in reversed(runs):
        y, z = run.result()
        assert run.done()
        np.testing.assert_array_equal(y, expected)
        assert z == expected.max()


def test_outputs_go_to_the_callers_arrays(graphexec, session, rng):
    feed = {"table": rng.random((4, 512), np.float32), "at": np.array([3, 0])}
    y = np.zeros((2, 512), np.float32)
    assert session.submit(["y"], feed, {"y": y}).result()[0] is y
    np.testing.assert_array_equal(y, feed["table"][[3, 0]])
    for wrong in (np.zeros((2, 1024), np.float32)[:, ::2], np.zeros((3, 512), np.float32), [0]):
        with pytest.raises(graphexec.Error):
            session.submit(["y"], feed, {"y": wrong})
    with pytest.raises(graphexec.InvalidArgument, match="not asked for"):
        session.submit(["z"], feed, {"y": y})


def test_tensors_on_cuda_keep_the_order_of_the_stream(graphexec, require):
    providers, torch = [require("cuda")], pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    session = graphexec.InferenceSession(parse_model(LOOKUP, opset=21), providers=providers)
    table, at = torch.zeros(20000, 512, device="cuda"), torch.arange(20000, device="cuda")
    y, total, runs = torch.empty_like(table), torch.zeros_like(table), []
    for _ in range(8):
        table += 1
        runs.append(session.submit(["y"], {"table": table, "at": at}, {"y": y}))
        total += y
    assert (total == 36).all()
    assert all(run.result()[0] is y for run in runs)
