"""Tensors of PyTorch and CuPy, on the CPU and on CUDA."""

import importlib

import numpy as np
import pytest
from harness import assert_close, parse_model

pytestmark = pytest.mark.long

SQUARE = "g ({0}[n, n] x) => ({0}[n, n] y, int64[2] size) {{ y = MatMul(x, x)  size = Shape(x) }}"


def library(name, lacking):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return lacking(name, error)


@pytest.fixture
def torch(lacking):
    return library("torch", lacking)


@pytest.fixture(params=["cpu", "cuda"])
def place(request, require):
    return require(request.param)


@pytest.fixture
def square(graphexec, place):
    return graphexec.InferenceSession(parse_model(SQUARE.format("float")), providers=[place])


def small_integers(torch, size, place):
    """Their products are exact in every type, whatever the order of the sum."""
    return torch.randint(-2, 3, (size, size), device=place).float()


@pytest.mark.parametrize(("kind", "name"), [("float", "float32"), ("bfloat16", "bfloat16")])
def test_tensors_pass_both_ways_with_no_copy(graphexec, torch, place, kind, name):
    session = graphexec.InferenceSession(parse_model(SQUARE.format(kind)), providers=[place])
    x = small_integers(torch, 16, place).to(getattr(torch, name))
    assert graphexec.OrtValue.from_dlpack(x).data_ptr() == x.data_ptr()
    y, size = session.run_with_ort_values(None, {"x": x}, device=place)
    shared = torch.from_dlpack(y)
    assert (shared.data_ptr(), shared.device.type, y.device_name()) == (y.data_ptr(), place, place)
    session.run_with_ort_values(None, {"x": x + 1}, device=place)
    del session, y
    assert torch.equal(shared, x @ x)
    assert size.numpy().tolist() == [16, 16]


def test_host_and_device_inputs_alternate_with_any_strides(torch, place, square):
    x = small_integers(torch, 33, place)
    for given in (x.cpu().numpy(), x, x.T, x[1:, 1:], x.ravel()[1:1025].view(32, 32), x.cpu()):
        on_host = torch.as_tensor(given).cpu()
        assert_close(square.run(["y"], {"x": given})[0], (on_host @ on_host).numpy(), 0, 0)
    assert square.check({"x": x}).ok


def test_io_binding_reads_and_writes_the_callers_tensors(graphexec, torch, place, square):
    x = small_integers(torch, 8, place)
    y = torch.empty_like(x)
    binding = square.io_binding()
    binding.bind_input("x", place, 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", place, 0, np.float32, y.shape, y.data_ptr())
    for _ in range(4):
        x.add_(1)
        square.run_with_iobinding(binding)
        assert torch.equal(y, x @ x)

    start = np.eye(8, dtype=np.float32) * 2
    value = graphexec.OrtValue.ortvalue_from_numpy(start * 0, place)
    value.update_inplace(start)
    binding.bind_output("y", place)
    for _ in range(3):
        binding.bind_ortvalue_input("x", value)
        square.run_with_iobinding(binding)
        (value,) = binding.get_outputs()
    assert value.device_name() == place
    assert_close(binding.copy_outputs_to_cpu()[0], start * 128, 0, 0)


@pytest.mark.parametrize("stream", ["default", "side", "shared"])
def test_a_run_waits_for_the_work_that_makes_its_input(graphexec, torch, require, stream):
    require("cuda")
    side = torch.cuda.current_stream() if stream == "default" else torch.cuda.Stream()
    options = {"user_compute_stream": side.cuda_stream} if stream == "shared" else {}
    model = parse_model(SQUARE.format("float"))
    session = graphexec.InferenceSession(model, providers=[("CUDAExecutionProvider", options)])
    with torch.cuda.stream(side):
        x = torch.zeros(64, 64, device="cuda")
        for turn in range(1, 5):
            torch.cuda._sleep(20_000_000)
            x.fill_(turn)
            assert (session.run(["y"], {"x": x})[0] == 64 * turn * turn).all()


@pytest.mark.parametrize("nested", [False, True])
def test_four_bit_tensors_stay_where_they_are(graphexec, torch, place, nested):
    weights = torch.nn.Parameter(torch.randn(300, 257, dtype=torch.float16, device=place))
    packed = graphexec.quantize(weights, nested=nested)
    restored = graphexec.dequantize(packed)
    assert (packed.codes.device, restored.device) == (weights.device, weights.device)
    expected = graphexec.quantize(weights.detach().cpu().numpy(), nested=nested)
    assert_close(packed.codes.cpu().numpy(), expected.codes)
    assert_close(restored.cpu().numpy(), graphexec.dequantize(expected), 0, 0)
    assert (restored - weights).float().norm() < 0.1 * weights.float().norm()


def test_cupy_arrays_pass_both_ways(graphexec, require, lacking):
    require("cuda")
    cupy = library("cupy", lacking)
    session = graphexec.InferenceSession(parse_model(SQUARE.format("float")), providers=["cuda"])
    on_host = np.arange(64, dtype=np.float32).reshape(8, 8)
    x = cupy.asarray(on_host)
    for given, expected in ((x, on_host), (x.T, on_host.T)):
        (y,) = session.run_with_ort_values(["y"], {"x": given}, device="cuda")
        shared = cupy.from_dlpack(y)
        assert shared.data.ptr == y.data_ptr()
        assert_close(shared.get(), expected @ expected)
    expected = graphexec.dequantize(graphexec.quantize(on_host))
    assert_close(graphexec.dequantize(graphexec.quantize(x)).get(), expected, 0, 0)
