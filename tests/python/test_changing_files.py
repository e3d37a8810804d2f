"""A model's files are replaced or cut short while it loads or lives."""

import os
import pickle
import resource
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from harness import assert_close, make_model
from onnx.helper import make_node

SIZE = 192
FEED = {"x": np.ones((2, SIZE), np.float32), "rows": np.array([0, SIZE - 1])}

# Each reads the weight in another way: packed, in place, on the host, and as it is.
USES = {
    "packed": (make_node("MatMul", ["x", "w"], ["y"]), lambda w: FEED["x"] @ w),
    "gathered": (make_node("Gather", ["w", "rows"], ["y"]), lambda w: w[FEED["rows"]]),
    "folded": (make_node("ReduceMax", ["w"], ["y"]), lambda w: w.max(keepdims=True)),
    "on the host": (make_node("Unique", ["w"], ["y"]), np.unique),
    "an output": (make_node("Identity", ["w"], ["y"]), lambda w: w),
}


def weight(seed):
    return np.random.default_rng(seed).integers(0, 99, (SIZE, SIZE)).astype(np.float32)


def save(folder, node, seed, external=True):
    folder.mkdir()
    model = make_model([node], FEED, initializers={"w": weight(seed)})
    onnx.save(model, folder / "m.onnx", save_as_external_data=external, location="m.data")
    return folder / "m.onnx"


def copy_keeping_times(new, old):
    before = old.stat()
    shutil.copyfile(new, old)
    os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


WRITES = {
    "cp": shutil.copyfile,
    "cp -p": copy_keeping_times,
    "truncate": lambda new, old: os.truncate(old, 100),
}
MOVES = {
    "mv": os.replace,
    "rm": lambda new, old: old.unlink(),
    "rename": lambda new, old: old.rename(old.with_suffix(".bak")),
    "chmod": lambda new, old: old.chmod(0o400),
}


@pytest.fixture(params=USES)
def deployed(request, graphexec, backend, tmp_path):
    """A session, a function that changes its data file, and the old result."""
    node, compute = USES[request.param]
    old, new = save(tmp_path / "old", node, 1), save(tmp_path / "new", node, 2)
    session = graphexec.InferenceSession(old, providers=[backend])

    def change(how):
        how(new.with_name("m.data"), old.with_name("m.data"))

    return session, change, compute(weight(1))


@pytest.mark.parametrize("how", WRITES)
def test_a_write_before_the_first_run_fails_it(graphexec, deployed, how):
    session, change, _ = deployed
    change(WRITES[how])
    for call in (lambda: session.run(None, FEED), lambda: session.check(FEED)):
        with pytest.raises(graphexec.Error, match=r"m\.data' has changed"):
            call()


@pytest.mark.parametrize("how", ["cp", "truncate"])
def test_a_write_after_the_first_run_leaves_the_old_model(deployed, how):
    session, change, expected = deployed
    session.run(None, FEED)
    change(WRITES[how])
    assert_close(session.run(None, FEED)[0], expected)


@pytest.mark.parametrize("how", MOVES)
def test_a_file_that_keeps_its_contents_still_serves(graphexec, tmp_path, how):
    node, compute = USES["packed"]
    old, new = save(tmp_path / "old", node, 1), save(tmp_path / "new", node, 2)
    session = graphexec.InferenceSession(old, providers=["cpu"])
    MOVES[how](new.with_name("m.data"), old.with_name("m.data"))
    assert_close(session.run(None, FEED)[0], compute(weight(1)))


def test_a_pickle_takes_a_copy_of_its_data_but_no_other(graphexec, tmp_path):
    node, compute = USES["packed"]
    old, same, new = (save(tmp_path / str(at), node, seed) for at, seed in enumerate((1, 1, 2)))
    pickled, late = (graphexec.InferenceSession(old, providers=["cpu"]) for _ in range(2))
    stored = pickle.dumps(pickled)
    shutil.copyfile(same.with_name("m.data"), old.with_name("m.data"))
    assert_close(pickle.loads(stored).run(None, FEED)[0], compute(weight(1)))
    shutil.copyfile(new.with_name("m.data"), old.with_name("m.data"))
    with pytest.raises(graphexec.FileError, match="differs from the data"):
        pickle.loads(stored)
    with pytest.raises(graphexec.FileError, match="has changed"):
        pickle.dumps(late)


def test_a_file_for_each_weight_needs_few_descriptors(graphexec, tmp_path, monkeypatch):
    weights = {f"w{index}": np.full(2**14, index, np.float32) for index in range(300)}
    feed = {"x": np.zeros(2**14, np.float32)}
    model = make_model([make_node("Sum", ["x", *weights], ["y"])], feed, initializers=weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        monkeypatch.chdir(tmp_path)
        session = graphexec.InferenceSession("m.onnx", providers=["cpu"])
        monkeypatch.chdir("/")
        assert (session.run(None, feed)[0] == sum(range(300))).all()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_damaged_file_loads_as_its_bytes_do(graphexec, tmp_path, rng):
    """Large weights are read from a file by another way than from memory."""
    feed = {"x": np.zeros(2**12, np.float32)}
    weights = {name: np.full(2**12, 1 + index, np.float32) for index, name in enumerate("ab")}
    inline = make_node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(weights["b"] * 2))
    model = make_model([inline, make_node("Sum", [*"xabc"], ["y"])], feed, ["y"], weights)
    sound = model.SerializeToString()
    floats = {value.tobytes() for value in np.float32([1, 2, 4])}
    structure = [
        at
        for at in range(len(sound))
        if not any(word in sound[max(at - 3, 0) : at + 4] for word in floats)
    ]

    def outcome(source):
        try:
            session = graphexec.InferenceSession(source, providers=["cpu_ref"])
            return [output.tobytes() for output in session.run(None, feed)]
        except graphexec.Error as error:
            return type(error)

    path = tmp_path / "m.onnx"
    path.write_bytes(sound)
    assert outcome(path) == [np.full(2**12, 7, np.float32).tobytes()]
    for at in structure:
        for damaged in (sound[:at], sound[:at] + rng.bytes(1) + sound[at + 1 :]):
            path.write_bytes(damaged)
            assert outcome(path) == outcome(damaged), at


def test_loading_during_copies_gives_a_whole_model_or_an_error(graphexec, tmp_path):
    paths = [tmp_path / f"{value}.onnx" for value in (1, 2)]
    feed = {"x": np.zeros(2**18, np.float32)}
    for value, path in enumerate(paths, 1):
        weights = {name: np.full(2**18, value, np.float32) for name in "abcd"}
        onnx.save(
            make_model([make_node("Sum", ["x", *weights], ["y"])], feed, ["y"], weights), path
        )
    live = shutil.copyfile(paths[0], tmp_path / "live.onnx")
    copying = """import shutil, sys, time
while True:
    for path in sys.argv[2:]:
        shutil.copyfile(path, sys.argv[1])
        time.sleep(0.003)"""
    copier = subprocess.Popen([sys.executable, "-c", copying, live, *paths])
    whole = refused = 0
    try:
        while (whole < 10 or refused < 10) and whole + refused < 20000:
            try:
                session = graphexec.InferenceSession(live, providers=["cpu"])
            except graphexec.Error:
                refused += 1
                continue
            assert np.unique(session.run(None, feed)[0]).tolist() in ([4], [8])
            whole += 1
    finally:
        copier.kill()
        copier.wait()
    assert refused > 0
