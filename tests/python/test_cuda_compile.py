"""Generating, compiling and caching CUDA kernels. These need NVRTC, but no GPU."""

import ctypes
import json
import resource
import subprocess

import numpy as np
import onnx
import pytest
from harness import make_model
from onnx import helper

pytestmark = pytest.mark.usefixtures("nvrtc")

INPUTS = {"x": np.ones((4, 64), np.float32)}


def softmax(name="softmax"):
    return make_model([helper.make_node("Softmax", ["x"], ["y"], name=name)], INPUTS)


def plan(gx, model, *arguments, inputs=None, target="sm_90", **options):
    staged = gx.stage(model, INPUTS if inputs is None else inputs)
    placement = ["-b", "cuda", "--no-fallback", "--target", target]
    return gx.json("plan", *staged, *placement, *arguments, **options)


def compiled(gx, cache, **options):
    return plan(gx, softmax(), "--cache", cache, **options)["kernels_compiled"]


def sources(gx, model, folder, *arguments, **options):
    """What was generated for each distinct kernel, without the prelude."""
    plan(gx, model, *arguments, env={"GX_DUMP_KERNELS": str(folder)}, **options)
    return sorted(path.read_text().split("#define ENTRY_NAME")[1] for path in folder.iterdir())


def test_the_cache_serves_a_second_process(gx, tmp_path):
    assert compiled(gx, tmp_path) == 1
    assert compiled(gx, tmp_path) == 0
    assert compiled(gx, tmp_path, target="sm_80") == 1


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:100], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "truncated", "flipped"],
)
def test_a_damaged_entry_is_built_again(gx, tmp_path, damage):
    compiled(gx, tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiled(gx, tmp_path) == 1
    assert compiled(gx, tmp_path) == 0


def test_a_cache_that_cannot_be_written_costs_only_time(gx, tmp_path):
    (tmp_path / "file").touch()
    assert [compiled(gx, tmp_path / "file" / "cache") for _ in range(2)] == [1, 1]


def start_compiling(gx, cache, prepare=None):
    """A process that plans `softmax`, and calls `prepare` before it becomes gx."""
    command = [gx, "plan", *gx.stage(softmax(), INPUTS), "--target", "sm_90", "--cache", cache]
    return subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, preexec_fn=prepare)


def count_compiled(process):
    report = process.communicate()[0]
    assert process.returncode == 0
    return json.loads(report)["kernels_compiled"]


def test_processes_that_race_to_fill_a_cache_leave_one_sound_entry(gx, tmp_path):
    cache = tmp_path / "not" / "yet" / "made"
    processes = [start_compiling(gx, cache) for _ in range(4)]
    assert sum(map(count_compiled, processes)) >= 1
    assert len(list(cache.iterdir())) == 1
    assert compiled(gx, cache) == 0


def obey_mode_bits():
    """Root gives up its right to ignore them, for the program that it runs next."""
    drop_from_bounding_set, dac_override = 24, 1
    ctypes.CDLL(None).prctl(drop_from_bounding_set, dac_override, 0, 0, 0)


def test_a_read_only_cache_serves_what_it_has_and_takes_no_more(gx, tmp_path):
    tmp_path.chmod(0o555)
    probe = subprocess.run(["test", "-w", tmp_path], preexec_fn=obey_mode_bits)
    if probe.returncode == 0:
        pytest.skip("this user can write anywhere")
    assert count_compiled(start_compiling(gx, tmp_path, obey_mode_bits)) == 1
    assert not list(tmp_path.iterdir())
    tmp_path.chmod(0o755)
    compiled(gx, tmp_path)
    for path in [*tmp_path.iterdir(), tmp_path]:
        path.chmod(0o555)
    assert count_compiled(start_compiling(gx, tmp_path, obey_mode_bits)) == 0


@pytest.mark.parametrize("room", [0, 1000])
def test_a_full_disk_costs_only_time_and_leaves_no_draft(gx, tmp_path, room):
    if gx.counts_lines:
        pytest.skip("writing the line counts would pass the limit on files")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    assert count_compiled(start_compiling(gx, tmp_path, limit_files)) == 1
    assert not list(tmp_path.iterdir())


def test_the_environment_names_the_cache(gx, tmp_path, monkeypatch):
    monkeypatch.delenv("GX_CACHE_DIR", raising=False)
    plan(gx, softmax(), "--cache", "", env={"XDG_CACHE_HOME": str(tmp_path)})
    assert not list(tmp_path.iterdir())
    plan(gx, softmax(), env={"XDG_CACHE_HOME": str(tmp_path)})
    plan(gx, softmax(), env={"GX_CACHE_DIR": str(tmp_path / "named")})
    assert sorted(path.parent.name for path in tmp_path.glob("*/*")) == ["graphexec", "named"]


def test_names_stay_out_of_the_source(gx, tmp_path):
    hostile = sources(gx, softmax('*/ "\n#error %s%n \\'), tmp_path / "hostile")
    assert hostile == sources(gx, softmax(), tmp_path / "plain")


@pytest.mark.parametrize("target", ["sm_70", "sm_", "90", "sm_90;", "sm_99999999999"])
def test_a_bad_target_is_refused(gx, target):
    process = gx.run("plan", *gx.stage(softmax()), "-b", "cuda", "--target", target, status=2)
    assert target in process.stderr


def test_a_missing_compiler_is_named_with_its_cure(gx, tmp_path):
    arguments = ["plan", *gx.stage(softmax()), "-b", "cuda", "--target", "sm_90"]
    process = gx.run(*arguments, status=2, env={"GX_NVRTC": str(tmp_path / "absent.so")})
    assert "absent.so" in process.stderr
    assert "GX_NVRTC" in process.stderr


@pytest.mark.parametrize(("rows", "index_type"), [(4, "i32"), (1 << 26, "i64")])
def test_indices_widen_for_large_tensors(gx, tmp_path, rows, index_type):
    inputs = {"x": np.ones(64, np.int8)}
    expand = helper.make_node("Expand", ["x", "shape"], ["y"])
    model = make_model([expand], inputs, initializers={"shape": [rows, 64]})
    (source,) = sources(gx, model, tmp_path, inputs=inputs)
    assert f"using index_t = {index_type};" in source


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_norm_reads_each_tensor_once(gx, tmp_path, target):
    inputs = {"x": np.ones((128, 768), np.float16)}
    weights = {name: np.arange(768).astype(np.float16) for name in ("scale", "bias")}
    norm = helper.make_node("LayerNormalization", ["x", "scale", "bias"], ["y"])
    model = make_model([norm], inputs, initializers=weights)
    (source,) = sources(gx, model, tmp_path, inputs=inputs, target=target)
    assert source.count(" load<") == source.count(" load<8") == 3
    assert source.count(" store<") == source.count(" store<8") == 1


def test_a_transpose_is_read_in_bands(gx, tmp_path):
    inputs = {"x": np.ones((3, 128, 64), np.float32)}
    model = make_model([helper.make_node("Transpose", ["x"], ["y"], perm=[0, 2, 1])], inputs)
    (source,) = sources(gx, model, tmp_path, inputs=inputs)
    assert "BAND = 8;" in source


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_quantised_row_takes_one_read_of_each_tensor_for_a_store(gx, tmp_path, bits):
    inputs = {"at": np.zeros(512, np.int64)}
    weights = {
        "codes": np.ones((10, 1024 * bits // 8), np.uint8),
        "scales": np.arange(80).reshape(10, 8).astype(np.float16),
        "zeros": np.arange(10 * bits).reshape(10, bits).astype(np.uint8),
    }
    weights["codes"][0, 0] = 2
    gather = helper.make_node(
        "GatherBlockQuantized",
        ["codes", "at", "scales", "zeros"],
        ["y"],
        domain="com.microsoft",
        bits=bits,
        block_size=128,
    )
    model = make_model([gather], inputs, initializers=weights)
    (source,) = sources(gx, model, tmp_path, inputs=inputs)
    assert (source.count(" load<"), source.count("latch_fault")) == (4, 1)
    assert source.count(" store<") == source.count(" store<8") == 1


def test_a_newer_gpu_can_take_the_kernels_of_an_older(gx, tmp_path, monkeypatch):
    inputs = {"x": np.ones((256, 256), np.float16), "w": np.ones((256, 256), np.float16)}
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], inputs)
    assert "wgmma" in "".join(sources(gx, model, tmp_path / "own", inputs=inputs))
    monkeypatch.setenv("GX_CUDA_ARCH", "80")
    assert "wgmma" not in "".join(sources(gx, model, tmp_path / "older", inputs=inputs))
    assert all(path.name.endswith(".sm_90.cu") for path in (tmp_path / "older").iterdir())


def test_every_kind_of_kernel_compiles_with_wide_indices(gx, tmp_path):
    inputs = {"x": np.ones((1, 1, 16, 16), np.float16), "at": np.zeros((1, 1), np.int64)}
    weights = {"shape": [1 << 24, 1, 16, 16], "w": np.eye(16, dtype=np.float16)[None]}
    text = """
        big = Expand(x, shape)
        summed = CumSum(big, last)
        soft = Softmax(summed)
        product = MatMul(soft, w)
        attended = Attention(product, product, product)
        scattered = ScatterND(attended, at, x)
        sorted, places = TopK(scattered, all)
        steps = Reshape(sorted, sequence)
        y = RNN<hidden_size = 16>(steps, w, w)
    """
    weights |= {"last": -1, "all": [16], "sequence": [2, -1, 16]}
    nodes = onnx.parser.parse_graph(f"test () => () {{ {text} }}").node
    model = make_model(nodes, inputs, initializers=weights, opset=23)
    wide = [s for s in sources(gx, model, tmp_path, inputs=inputs) if "index_t = i64;" in s]
    kinds = ("map", "row", "scan", "matmul", "attention", "scatter", "sort", "recurrence")
    assert {source.split()[0] for source in wide} == {f"gx_{kind}" for kind in kinds}


def product(rng, rows, depth, columns):
    inputs = {"x": np.ones((rows, depth), np.float16)}
    weights = {"w": rng.standard_normal((depth, columns)).astype(np.float16)}
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    return make_model([node], inputs, initializers=weights), inputs


def config_of(gx, model, inputs, wish="", **options):
    (step,) = plan(gx, model, inputs=inputs, env={"GX_CUDA_CONFIG": wish}, **options)["steps"]
    return step["config"]


def test_configurations_can_be_listed_and_overridden(gx, rng):
    case = product(rng, 100, 256, 128)
    chosen, *listed = config_of(gx, *case, "?").splitlines()
    assert len(listed) > 5
    assert f"#0 {chosen} (" in listed[0]
    assert f"#2 {config_of(gx, *case, '#2')} (" in listed[2]
    assert " rows=128 columns=96 split_k=2 " in config_of(
        gx, *case, "split_k=2 columns=96 rows=128"
    )
    assert config_of(gx, *case, "rows=12") == chosen


@pytest.mark.parametrize(
    ("target", "depth", "form"),
    [
        ("sm_86", 4096, "gemv"),
        ("sm_86", 6144, "gemm"),
        ("sm_120", 6144, "gemm"),
        ("sm_80", 6144, "gemv"),
    ],
)
def test_a_gemv_is_used_only_where_it_fits_in_shared_memory(gx, rng, target, depth, form):
    assert config_of(gx, *product(rng, 8, depth, 64), target=target).split()[0] == form
