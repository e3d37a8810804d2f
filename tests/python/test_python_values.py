"""What goes into and out of the Python package: arrays, containers, DLPack and I/O binding."""

import gc
import pickle
import weakref

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from harness import assert_close, parse_model

CPU = ["CPUExecutionProvider"]
NEGATE = "g (float[n, m] x) => (float[n, m] y, int64[2] size) { y = Neg(x)  size = Shape(x) }"
X = np.arange(24, dtype=np.float32).reshape(4, 6)


class Foreign:
    """A tensor that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


@pytest.fixture
def open_session(graphexec):
    return lambda *text: graphexec.InferenceSession(parse_model(*text), providers=CPU)


@pytest.fixture
def negate(open_session):
    return open_session(NEGATE)


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "transposed": X.T,
    "reversed": X[::-1, ::-2],
    "sliced": X[1:3, 2:5],
    "broadcast": np.broadcast_to(X[0], (3, 6)),
    "big-endian": X.astype(">f4"),
    "unaligned": unaligned(X),
    "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(4, 6),
    "empty": X[:0],
    "list": X.tolist(),
    "memoryview": memoryview(X),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_goes_in(negate, layout):
    given = LAYOUTS[layout]
    assert_close(negate.run(["y"], {"x": given})[0], -np.array(given, np.float32))


NUMBERS = [name for name, number in onnx.TensorProto.DataType.items() if number not in (0, 8)]


@pytest.mark.parametrize("name", NUMBERS)
def test_every_numeric_type_passes_both_ways(graphexec, open_session, name):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name))
    kind = name.lower()
    session = open_session(f"g ({kind}[n, m] x) => ({kind}[m, n] y) {{ y = Transpose(x) }}")
    x = np.array([[1, 2, 1], [-2, 1, -1], [4, 1, 1]]).astype(np.float32 if "E8M0" in name else int)
    x = (np.abs(x) if "E8M0" in name else x).astype(dtype)
    value = graphexec.OrtValue.ortvalue_from_numpy(x)
    assert value.data_type() == session.get_inputs()[0].type == f"tensor({kind})"
    for y in (session.run(None, {"x": x})[0], session.run_with_ort_values(None, {"x": value})[0]):
        assert np.asarray(y).dtype == dtype
        assert np.asarray(y).tolist() == x.T.tolist()


def test_scalars_take_the_declared_type_only_if_they_fit(graphexec, open_session):
    session = open_session("g (int8 x) => (int8 y) { y = Neg(x) }")
    for given in (3, np.int8(3), np.array(3, np.int8)):
        assert_close(session.run(None, {"x": given})[0], np.array(-3, np.int8))
    for given in (300, 2.5, np.int64(3)):
        with pytest.raises(graphexec.InvalidArgument, match="input 'x'"):
            session.run(None, {"x": given})


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, list):
        for member, expected in zip(ours, theirs, strict=True):
            assert_same(member, expected)
    elif isinstance(ours, np.ndarray):
        assert_close(ours, theirs)
    else:
        assert ours == theirs


CONTAINERS = {
    "strings": (
        "(string[n] x) => (string[n] y) { y = StringConcat(x, x) }",
        np.array(["żółw", "", "a b"], object),
    ),
    "unicode": (
        "(string[n, 1] x) => (string[n, 1] y) { y = Identity(x) }",
        np.array([["é"], ["bc"]]),
    ),
    "sequence": ("(seq(float[]) x) => (seq(float[]) y) { y = SequenceErase(x) }", [X, X[1], X[:1]]),
    "map": (
        "(map(string, float) x) => (float[1, 3] y) "
        '{ y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b", "c"]> (x) }',
        {"c": 1.5, "a": 2},
    ),
    "maps": (
        "(float[n, 2] x) => (seq(map(int64, float)) y) "
        "{ y = ai.onnx.ml.ZipMap <classlabels_int64s = [7, 9]> (x) }",
        X[:, :2].copy(),
    ),
    "nothing": ("(optional(float[]) x) => (optional(float[]) y) { y = Identity(x) }", None),
    "something": ("(optional(float[]) x) => (bool y) { y = OptionalHasElement(x) }", X),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_text_and_containers_are_as_in_onnx_runtime(graphexec, kind):
    text, given = CONTAINERS[kind]
    model = parse_model(f"g {text}", "ai.onnx.ml", opset=21)
    ours = graphexec.InferenceSession(model, providers=CPU).run(None, {"x": given})
    assert_same(ours, onnxruntime.InferenceSession(model, providers=CPU).run(None, {"x": given}))


def test_dlpack_passes_memory_both_ways_with_no_copy(graphexec, negate):
    x = X.copy()
    value = graphexec.OrtValue.from_dlpack(Foreign(x))
    assert value.data_ptr() == x.ctypes.data
    assert_close(negate.run(["y"], {"x": Foreign(x)})[0], -X)
    (y,) = negate.run_with_ort_values(["y"], {"x": value})
    shared = np.from_dlpack(y)
    assert shared.ctypes.data == y.data_ptr()
    del y
    negate.run_with_ort_values(["y"], {"x": X * 2})
    assert_close(shared, -X)


def test_a_value_keeps_its_memory_alive_and_no_longer(graphexec):
    x = X.copy()
    watched = weakref.ref(x)
    shared = np.from_dlpack(graphexec.OrtValue.from_dlpack(Foreign(x)))
    del x
    gc.collect()
    assert watched() is not None
    del shared
    assert watched() is None


def test_a_strided_foreign_tensor_is_made_dense_or_refused(graphexec, negate):
    strided = Foreign(X.T)
    with pytest.raises(graphexec.InvalidArgument, match=r"input 'x': .*not dense"):
        negate.run(None, {"x": strided})
    strided.contiguous = lambda: Foreign(X.T.copy())
    assert_close(negate.run(["y"], {"x": strided})[0], -X.T)
    with pytest.raises(graphexec.InvalidArgument, match="not dense"):
        graphexec.OrtValue.from_dlpack(strided)


def test_bits_can_be_read_as_another_type(graphexec):
    halves = X.astype(ml_dtypes.bfloat16)
    convert = graphexec.OrtValue.ortvalue_from_numpy_with_onnx_type
    value = pickle.loads(pickle.dumps(convert(halves.view(np.uint16), onnx.TensorProto.BFLOAT16)))
    assert (value.data_type(), value.numpy().tolist()) == ("tensor(bfloat16)", X.tolist())
    with pytest.raises(graphexec.InvalidArgument, match="not as wide"):
        convert(halves, onnx.TensorProto.FLOAT)


def bind_and_run(ort):
    """The same lines serve both packages."""
    session = ort.InferenceSession(parse_model(NEGATE), providers=CPU)
    x, y, seen = X.copy(), np.zeros_like(X), []
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("size")
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    for _ in range(2):
        session.run_with_iobinding(binding)
        seen += [y.copy(), *binding.copy_outputs_to_cpu()]
        x += 1
    source = ort.OrtValue.ortvalue_from_numpy(X[:2].copy())
    target = ort.OrtValue.ortvalue_from_shape_and_type([2, 6], np.float32)
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", target)
    source.update_inplace(X[2:].copy())
    session.run_with_iobinding(binding)
    (result,) = binding.get_outputs()
    assert result.data_ptr() == target.data_ptr()
    facts = (result.shape(), result.device_name(), result.data_type(), result.element_type())
    return [*seen, target.numpy().copy(), facts]


def test_io_binding_is_as_in_onnx_runtime(graphexec):
    assert_same(bind_and_run(graphexec), bind_and_run(onnxruntime))


def test_a_binding_that_does_not_fit_writes_nothing(graphexec, negate):
    binding, small = negate.io_binding(), np.zeros((2, 6), np.float32)
    binding.bind_cpu_input("x", X)
    with pytest.raises(graphexec.InvalidArgument, match="no output is bound"):
        negate.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", graphexec.OrtValue.ortvalue_from_numpy(small))
    with pytest.raises(graphexec.InvalidArgument, match="output 'y'"):
        negate.run_with_iobinding(binding)
    assert not small.any()
    with pytest.raises(graphexec.InvalidArgument, match="the session does not use it"):
        binding.bind_output("y", "cuda")
    with pytest.raises(graphexec.InvalidArgument, match="read-only"):
        binding.bind_ortvalue_output("y", graphexec.OrtValue.from_dlpack(LAYOUTS["read-only"]))


def test_a_read_only_array_is_never_written(graphexec, tmp_path):
    np.save(tmp_path / "x.npy", X)
    value = graphexec.OrtValue.ortvalue_from_numpy(np.load(tmp_path / "x.npy", mmap_mode="r"))
    with pytest.raises(graphexec.InvalidArgument, match="read-only"):
        value.update_inplace(X + 1)


def test_a_number_that_overflows_its_type_is_refused(graphexec):
    model = parse_model("g (float16[2] x) => (float16[2] y) { y = Identity(x) }")
    session = graphexec.InferenceSession(model, providers=["cpu"])
    assert session.run(None, {"x": [1, np.inf]})[0].tolist() == [1, np.inf]
    with pytest.raises(graphexec.InvalidArgument, match="overflow the type float16"):
        session.run(None, {"x": [1, 1e6]})


def test_dlpack_keeps_a_tensor_read_only_both_ways(graphexec, negate):
    x = X.copy()
    x.flags.writeable = False
    np.testing.assert_array_equal(negate.run(["y"], {"x": Foreign(x)})[0], -X)
    for value in map(graphexec.OrtValue.from_dlpack, (x, Foreign(x))):
        shared = np.from_dlpack(value)
        assert shared.ctypes.data == x.ctypes.data
        assert not shared.flags.writeable and not value.numpy().flags.writeable
        assert np.from_dlpack(value, copy=True).flags.writeable
        with pytest.raises(BufferError, match="read-only"):
            value.__dlpack__()
        with pytest.raises(graphexec.InvalidArgument, match="read-only"):
            value.update_inplace(-X)
        with pytest.raises(graphexec.InvalidArgument, match="read-only"):
            negate.io_binding().bind_ortvalue_output("y", value)
    assert np.from_dlpack(graphexec.OrtValue.from_dlpack(Foreign(X.copy()))).flags.writeable


def test_dlpack_before_version_1_still_passes_both_ways(graphexec):
    class Old(Foreign):
        def __init__(self, source):
            super().__init__(source)
            self.__dlpack__ = lambda stream=None: source.__dlpack__()

    x = X.copy()
    shared = np.from_dlpack(Old(graphexec.OrtValue.from_dlpack(Old(x))))
    assert shared.ctypes.data == x.ctypes.data
    np.testing.assert_array_equal(shared, X)
