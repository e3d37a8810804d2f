"""gx compile, and running with its file and no NVRTC."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import pytest
from harness import DIGITS, assert_close, ort_outputs, parse_model
from recording_driver import Card
from test_caches import WINDOWED
from test_decoder_inputs import add_embedder, make_decoder
from test_encoder_decoders import T5
from test_generate import QWEN, QWEN_HALF

DENSE = "g (float16[rows, 64] x, float16[64, 4096] w) => (float16[rows, 4096] y) {y = MatMul(x, w)}"


def saved(tmp_path, graph):
    (tmp_path / "model.onnx").write_bytes(parse_model(graph, opset=21))
    return tmp_path / "model.onnx"


@pytest.fixture
def instant(gx):
    """An environment whose compiler takes no time. Its kernels must stay out of the cache."""
    return {"GX_NVRTC": str(gx.path.with_name("instant_nvrtc.so")), "GX_CACHE_DIR": ""}


@pytest.fixture
def no_nvrtc(tmp_path):
    return {"GX_NVRTC": str(tmp_path / "absent.so"), "GX_CACHE_DIR": ""}


@pytest.fixture
def compiled(gx, instant, tmp_path):
    def make(model, *arguments, target="sm_90", name="model.kernels"):
        gx.run("compile", model, "--target", target, "-o", tmp_path / name, *arguments, env=instant)
        return tmp_path / name

    return make


@pytest.fixture
def on_a_card(gx, graphexec, no_nvrtc):
    """Runs Python on a small sm_90 with no NVRTC. `options` has the kernel file."""

    def run(kernels, code, *arguments):
        start = f"""
            import itertools, sys
            import numpy as np
            import graphexec
            options = graphexec.SessionOptions(kernel_file={str(kernels)!r})
            CUDA = ["CUDAExecutionProvider"]
        """
        program = textwrap.dedent(start) + textwrap.dedent(code)
        card = Card(gx, 90, 114)
        command = [sys.executable, "-W", "error", "-c", program, *map(str, arguments)]
        environment = os.environ | card.environment | no_nvrtc
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        assert card.launches()

    return run


def test_a_card_loads_the_files_own_code_and_never_nvrtc(gx, nvrtc, tmp_path):
    kernels = tmp_path / "digits.kernels"
    made = gx.json("compile", DIGITS, "--target", "sm_80,sm_90", "--dim", "batch=1", "-o", kernels)
    assert (made["bytes"], made["depends_on_data"]) == (kernels.stat().st_size, False)
    hidden = {
        "GX_NVRTC": "",
        "LD_AUDIT": str(gx.path.with_name("hide_nvrtc.so")),
        "GX_TEST_VISIBLE": str(tmp_path),
        "GLIBC_TUNABLES": "glibc.rtld.optional_static_tls=16384",
    }
    assert (
        "was not found" in gx.run("plan", DIGITS, "--target", "sm_80", status=2, env=hidden).stderr
    )
    loaded = 0
    for arch, sm_count in ((80, 56), (90, 114)):
        card = Card(gx, arch, sm_count)
        report = gx.json("exec", DIGITS, "--kernels", kernels, env=card.environment | hidden)
        assert "cuda" in str(report)
        assert all(cubin in kernels.read_bytes() for cubin in card.modules().values())
        loaded += len(card.modules())
    assert loaded == made["kernels"]


def configs(gx, model, rows, *arguments, **options):
    report = gx.json("plan", model, "--dim", f"rows={rows}", "-b", "cuda", *arguments, **options)
    return [step["config"] for step in report["steps"]]


def test_a_card_follows_the_closest_target_of_its_architecture(gx, compiled, instant, tmp_path):
    model = saved(tmp_path, DENSE)
    own = {
        count: configs(gx, model, 256, "--target", f"sm_90:{count}", env=instant)
        for count in (16, 132)
    }
    assert own[16] != own[132]
    alone = compiled(model, "--dim", "rows=256", name="alone")
    both = compiled(model, "--dim", "rows=256", target="sm_80:16,sm_90:16,sm_90", name="both")
    for kernels, sm_count, followed in [(alone, 16, 132), (both, 60, 16), (both, 144, 132)]:
        environment = Card(gx, 90, sm_count).environment | {"GX_NVRTC": "absent"}
        assert configs(gx, model, 256, "--kernels", kernels, env=environment) == own[followed]


# A new session for each, since a plan that was made for one size may serve another by chance.
EVERY_SIZE = """
    model, sizes = sys.argv[1], eval(sys.argv[2])
    kinds = {"tensor(int64)": np.int64, "tensor(float16)": np.float16, "tensor(float)": np.float32}
    for chosen in itertools.product(*sizes.values()):
        named = dict(zip(sizes, chosen))
        session = graphexec.InferenceSession(model, options, CUDA)
        feed = {
            port.name: np.zeros([eval(str(size), named) for size in port.shape], kinds[port.type])
            for port in session.get_inputs()
        }
        session.plan(feed)
    session.run(None, feed)
"""
GRAPHS = {
    "transposed": (
        """g (float[h, w] x, float[h, 8] k) => (float[w, 8] y)
        { t = Transpose(x)  p = MatMul(t, k)  y = Softmax <axis = 0> (p) }""",
        {"h": range(20), "w": range(1, 20)},
    ),
    "siblings": (
        """g (float[h] a, float[w] b) => (float[h] y, float[w] z)
        { y = Sin(a)  z = Cos(b) }""",
        {"h": range(1, 12), "w": range(1, 12)},
    ),
    "pooled": (
        """g (float[n, 8, h, h] x) => (float[n, 8, ?, ?] y) <int64[4] to = {1, 8, 24, 24}>
        { p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)
          y = Resize(p, "", "", to) }""",
        {"n": range(1, 2), "h": range(1, 60)},
    ),
    "through floats": (
        """g (float[h] x) => (float[?] y) <float[1] eight = {8}, int64[1] zero = {0}>
        { s = Shape(x)  f = Cast <to = 1> (s)  r = Mod <fmod = 1> (f, eight)  m = Cast <to = 7> (r)
          pads = Concat <axis = 0> (zero, m)  y = Pad(x, pads) }""",
        {"h": range(10, 47, 3)},
    ),
    "a sum": (
        """g (float[past, 4] a, float[new, 4] b, float["past + new", 4] c) => (float[?, 4] y)
        { joined = Concat <axis = 0> (a, b)  y = Add(joined, c) }""",
        {"past": range(10), "new": range(1, 10)},
    ),
}


def dims(sizes):
    return [f"--dim={name}={each[0]}:{each[-1]}:{each.step}" for name, each in sizes.items()]


@pytest.mark.parametrize("name", GRAPHS)
def test_every_size_in_the_ranges_is_covered(compiled, on_a_card, tmp_path, name):
    graph, sizes = GRAPHS[name]
    model = saved(tmp_path, graph)
    on_a_card(compiled(model, *dims(sizes)), EVERY_SIZE, model, sizes)


def test_a_network_is_covered(compiled, on_a_card, network):
    model = network("bert-tiny-random-dynamo-fp16") / "model.onnx"
    batch, length = (
        size.dim_param for size in onnx.load(model).graph.input[0].type.tensor_type.shape.dim
    )
    kernels = compiled(model, *dims({batch: range(1, 101), length: range(1, 65)}))
    on_a_card(kernels, EVERY_SIZE, model, {batch: [1, 2, 3, 7, 33, 100], length: range(1, 65, 7)})


CONVERSATIONS = """
    opening, settings = eval(sys.argv[2]), eval(sys.argv[3])
    random = np.random.default_rng(0)
    for first in (n for n in (1, 2, 3, 9, 17, 33, 70) if 2 * n + 20 < opening["context"]):
        decoder = graphexec.Decoder(sys.argv[1], options, CUDA, **opening)
        rows = range(opening.get("batch", 1))
        for turn in range(3):
            for row in rows:
                if decoder.source_shape and turn == 0:
                    decoder.set_source([5] * min(first + row, 20), row)
                if turn == 2:
                    decoder.rewind(random.integers(3), row)
                decoder.append(random.integers(30, size=first + row * (first % 2)), row)
            decoder.generate(int(random.integers(1, 9)), ignore_end=True, **settings)
"""
SIZES = {"context": 200, "chunk": 32}
DECODERS = {
    "contiguous": (QWEN_HALF, SIZES, {}),
    "sampled": (QWEN_HALF, SIZES | {"batch": 3}, {"top_k": 5, "repetition_penalty": 1.2}),
    "paged": (QWEN_HALF, SIZES | {"batch": 2, "kv_cache": "paged", "kv_page": 16}, {}),
    "encoder": (T5, SIZES | {"batch": 2}, {}),
    "embeddings and states": (None, SIZES, {"logits": True}),
    "windows": (WINDOWED, SIZES, {}),
    "tiers": (QWEN, SIZES | {"kv_cache": "tiered-int8", "kv_hot": 8, "kv_page": 4}, {}),
    "basis": (QWEN, SIZES | {"kv_cache": "basis"}, {}),
    "long rope": (QWEN.with_name("long-rope"), {"context": 40, "chunk": 8}, {}),
    "linear attention": (QWEN.with_name("qwen35-int4-cuda"), SIZES | {"context": 128}, {}),
}
QUICK_DECODERS = list(DECODERS)[:5]


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK_DECODERS else pytest.mark.long) for n in DECODERS],
)
def test_a_decoders_context_is_covered(graphexec, on_a_card, instant, monkeypatch, tmp_path, name):
    folder, opening, settings = DECODERS[name]
    if not folder:
        folder = make_decoder(tmp_path, state=True, embeds=True)
        add_embedder(folder)
    sizes = {"source": (1, 20)} if folder == T5 else {}
    for variable, value in instant.items():
        monkeypatch.setenv(variable, value)
    kernels = tmp_path / "decoder.kernels"
    made = graphexec.compile_decoder(folder, kernels, ["sm_90"], sizes, **opening, **settings)
    assert made.bytes == kernels.stat().st_size
    on_a_card(kernels, CONVERSATIONS, folder, opening, settings)


def test_the_work_does_not_grow_with_the_square_of_the_context(gx, instant, tmp_path):
    """The host computes a size for top-k, but from no length."""
    options = ["--top-k", 5, "--batch", 2, "--target", "sm_90", "-o", tmp_path / "all.kernels"]
    assert not gx.json("compile", QWEN_HALF, *options, env=instant)["depends_on_data"]


def test_gx_generate_takes_the_file_of_a_folder(gx, compiled, no_nvrtc):
    options = ["--context", 24, "--chunk", 4, "--top-p", 0.9]
    kernels = compiled(QWEN_HALF, *options)
    arguments = ["generate", QWEN_HALF, "--tokens", "1,2,3,4,5,6", "-n", 4, "--kernels", kernels]
    environment = Card(gx, 90, 114).environment | no_nvrtc
    assert gx.json(*arguments, *options, env=environment)["kernels_compiled"] == 0
    assert "lacks a kernel" in gx.run(*arguments, "--batch", 9, status=2, env=environment).stderr


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


FAULTS = {
    "too narrow": ({"rows": 900}, "lacks a kernel"),
    "another model": ({"graph": DENSE.replace("4096", "40")}, "lacks a kernel"),
    "another GPU": ({"arch": 80}, "no kernels for this GPU"),
    "cut short": ({"damage": lambda data: data[:-9]}, "damaged"),
    "flipped": ({"damage": lambda data: flip(data, len(data) - 1)}, "damaged"),
    "miscounted": ({"damage": lambda data: flip(data, 12)}, "damaged"),
    "empty": ({"damage": lambda _: b""}, "not a kernel file"),
    "another format": ({"damage": lambda data: flip(data, 9)}, "another release"),
    "absent": ({"damage": None}, "No such file"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_file_that_falls_short_means_compiling_or_a_message(
    gx, compiled, instant, no_nvrtc, tmp_path, name
):
    fault, cause = FAULTS[name]
    kernels = compiled(saved(tmp_path, DENSE), "--dim", "rows=2:4")
    damage = fault.get("damage", bytes)
    kernels.write_bytes(damage(kernels.read_bytes())) if damage else kernels.unlink()
    model, arch = saved(tmp_path, fault.get("graph", DENSE)), fault.get("arch", 90)
    arguments = ["plan", model, "--dim", f"rows={fault.get('rows', 3)}", "--kernels", kernels]
    card = Card(gx, arch, 100).environment
    assert gx.json(*arguments, env=card | instant)["kernels_compiled"] > 0
    process = gx.run(*arguments, status=None, env=card | no_nvrtc)
    assert process.returncode != 0, "it went to the CPU without a word"
    for part in (cause, str(kernels), f"gx compile --target sm_{arch}", "NVRTC"):
        assert part in process.stderr


def test_code_that_is_too_new_for_the_driver_is_not_loaded(gx, no_nvrtc, tmp_path):
    kernels = tmp_path / "new.kernels"
    made = gx.run("compile", DIGITS, "--target=sm_80", "--dim=batch=1", "-o", kernels, status=None)
    record = 32 + 32  # after the header and the target: a key, and then the compiler's version
    if made.returncode != 0 or kernels.read_bytes()[record + 16] < 13:
        pytest.skip("it takes NVRTC 13")
    environment = Card(gx, 80, 108, driver=12040).environment | no_nvrtc
    process = gx.run("exec", DIGITS, "--kernels", kernels, status=1, env=environment)
    assert "the driver takes only 12" in process.stderr


def test_files_add_up(gx, compiled, no_nvrtc, tmp_path):
    model = saved(tmp_path, GRAPHS["siblings"][0].replace("Cos(b)", "Cos(a)").replace("[w]", "[h]"))
    kernels = compiled(model, "--dim", "h=5", "--want", "y")
    arguments = ["plan", model, "--dim", "h=5", "--kernels", kernels, "--target"]
    gx.run(*arguments, "sm_90", status=2, env=no_nvrtc)
    compiled(model, "--dim", "h=5", "--kernels", kernels)
    compiled(model, "--dim", "h=5", "--kernels", kernels, target="sm_89")
    for target in ("sm_89", "sm_90"):
        assert gx.json(*arguments, target, env=no_nvrtc)["kernels_loaded"] > 0


def test_python_compiles_for_some_outputs_and_given_inputs(
    graphexec, on_a_card, instant, monkeypatch, tmp_path
):
    graph = """g (float[n] x, int64[2] to) => (float[?, ?] y, float[n] z)
        { e = Expand(x, to)  y = Sin(e)  z = Cos(x) }"""
    model, kernels = saved(tmp_path, graph), tmp_path / "model.kernels"
    for variable, value in instant.items():
        monkeypatch.setenv(variable, value)
    given = {"input_feed": {"to": np.array([3, 1])}, "output_names": ["y"]}
    assert graphexec.compile_model(
        model, kernels, "sm_90", {"n": range(2, 9)}, **given
    ).depends_on_data
    code = """
        session = graphexec.InferenceSession(sys.argv[1], options)
        feed = {"x": np.ones(8, np.float32), "to": np.array([3, 1])}
        assert session.run(["y"], feed)[0].shape == (3, 8)
        try:
            session.run(None, feed)
        except graphexec.Unavailable as error:
            sys.exit("gx compile" not in str(error))
        sys.exit(1)
    """
    on_a_card(kernels, code, model)


def test_sizes_that_come_from_data_are_reported(gx, instant, tmp_path):
    graph = "g (float[4] x) => (float[1, ?] y) { at = NonZero(x)  y = Cast <to = 1> (at) }"
    process = gx.run("compile", saved(tmp_path, graph), "--target", "sm_90", env=instant)
    assert "depend on data" in process.stderr
    assert (tmp_path / "model.onnx.kernels").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "open size 'rows': give it a range"),
        (["--dim=rows=1", "--dim=row=1"], "open size 'row'"),
        (["--dim=rows=1", "--dim=rows=2"], "two ranges"),
        (["--dim=rows=9:2"], "cannot go from 9 to 2"),
        (["--dim=rows=1:2:0"], "LOW:HIGH"),
        (["--dim=rows=1:"], "LOW:HIGH"),
        (["--dim=rows=1", "--target=sm_90,"], "the target ''"),
        (["--dim=rows=1", "--target=sm_90:0"], "sm_90:0"),
        (["--dim=rows=1", "--target="], "name the targets"),
        (["--dim=rows=1", "--want=z"], "no output 'z'"),
        (["--dim=rows=1", "--context=9"], "without --decoder"),
        (["--dim=rows=1", "-o", "model.onnx"], "not a kernel file"),
    ],
)
def test_bad_requests_are_refused(gx, instant, monkeypatch, tmp_path, arguments, cause):
    before = saved(tmp_path, DENSE).read_bytes()
    monkeypatch.chdir(tmp_path)
    process = gx.run("compile", "model.onnx", "--target=sm_90", *arguments, status=2, env=instant)
    assert cause in process.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_size_that_the_model_refuses_is_named(gx, instant, tmp_path):
    graph = "g (float[n] x) => (float[?, 4] y) <int64[2] to = {-1, 4}> { y = Reshape(x, to) }"
    arguments = ["compile", saved(tmp_path, graph), "--target=sm_90", "--dim"]
    assert "with n=5" in gx.run(*arguments, "n=4:40", status=2, env=instant).stderr
    gx.run(*arguments, "n=4:40:4", env=instant)


# ---- On a real card ----


@pytest.fixture
def own_target(gx, require, nvrtc, tmp_path):
    require("cuda")
    gx.run("plan", DIGITS, "-b", "cuda", env={"GX_DUMP_KERNELS": str(tmp_path / "dump")})
    return next((tmp_path / "dump").iterdir()).name.split(".")[1].rstrip("a")


@pytest.mark.parametrize("sm_count", ["", ":16", ":400"])
def test_a_real_card_is_right_with_any_count_of_sms(gx, own_target, tmp_path, rng, sm_count):
    model = saved(tmp_path, DENSE)
    kernels = tmp_path / "model.kernels"
    sizes = "rows=1:2049:256"
    gx.run("compile", model, "--target", own_target + sm_count, "--dim", sizes, "-o", kernels)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GX_NVRTC", "absent")
        for rows in (1, 257, 2049):
            shapes = {"x": (rows, 64), "w": (64, 4096)}
            inputs = {name: rng.random(shape).astype(np.float16) for name, shape in shapes.items()}
            (actual,) = gx.exec(model, inputs, "-b", "cuda", "--no-fallback", "--kernels", kernels)
            assert_close(actual, ort_outputs(onnx.load(model), inputs)[0])


@pytest.mark.parametrize("sm_count", ["", ":400"])
def test_a_real_card_decodes_with_no_nvrtc(gx, own_target, no_nvrtc, tmp_path, sm_count):
    kernels, sizes = tmp_path / "decoder.kernels", ["--context", 24, "--chunk", 4]
    gx.run("compile", QWEN, "--target", own_target + sm_count, *sizes, "-o", kernels)
    arguments = ["generate", QWEN, "--tokens", "1,5,77,300,9", "-n", 6, "-b", "cuda", *sizes]
    report = gx.json(*arguments, "--kernels", kernels, env=no_nvrtc)
    assert report["tokens"] == [114, 74, 32, 341, 59, 324]  # ONNX Runtime's
