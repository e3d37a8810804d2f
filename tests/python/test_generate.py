"""gx generate. The reference reads a whole sequence at once, with no cache."""

import json
import shutil

import numpy as np
import onnx
import pytest
from harness import ROOT
from onnx import numpy_helper

from models import published_decoders, reference

QWEN = ROOT / "tests" / "decoders" / "qwen3-int4-cpu"
QWEN_HALF = QWEN.with_name("qwen3-int4-cuda")
PROMPTS = [[1, 5, 77, 30, 9, 41, 8, 3, 60], [4], [7, 7, 12]]
VOCABULARY, WIDTH = 1024, 8

# One layer as Hugging Face's exporters spell it. The merged form has no causal mask in its branch
# with a past, as that was traced with one token.
LAYER = """
    e = Gather(words, input_ids)  p = Gather(places, position_ids)  x = Add(e, p)
    h = Unsqueeze(x, one)  k = MatMul(h, wk)  v = MatMul(h, wv)  {append}
    kt = Transpose <perm = [0, 1, 3, 2]> (keys)  s = MatMul(h, kt)
    shape = Shape(s)  total = Gather(shape, last)  new = Gather(shape, second_last)
    past = Sub(total, new)  columns = Range(zero, total, step)  rows = Range(past, total, step)
    column = Unsqueeze(rows, one)  causal = {causal}
    given = Cast <to = 9> (attention_mask)  given4 = Unsqueeze(given, one_two)
    seen = And(causal, given4)  masked = Where(seen, s, lowest)  w = Softmax(masked)
    mixed = MatMul(w, values)  a = Squeeze(mixed, one)  y = Add(a, x)  scores = MatMul(y, head)
"""
APPEND = "keys = Concat <axis = 2> (past_k, k)  values = Concat <axis = 2> (past_v, v)"
CAUSAL = "LessOrEqual(columns, column)"


def spelt_out_decoder(folder, merged=False, head_size=WIDTH):
    results = "(scores, keys, values)"
    body = LAYER.format(append=APPEND, causal=CAUSAL) + (
        "logits = Identity(scores)  present_k = Identity(keys)  present_v = Identity(values)"
    )
    if merged:
        later = LAYER.format(append=APPEND, causal="GreaterOrEqual(columns, zero)")
        first = LAYER.format(append="keys = Identity(k)  values = Identity(v)", causal=CAUSAL)
        body = (
            "logits, present_k, present_v = If (use_cache_branch) <"
            f"then_branch = t () => {results} {{ {later} }},"
            f"else_branch = e () => {results} {{ {first} }}>"
        )
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 17]> g (int64[B,S] input_ids, '
        "int64[B,T] attention_mask, int64[B,S] position_ids, "
        f"float[B,1,P,{head_size}] past_k, float[B,1,P,{head_size}] past_v"
        f"{', bool[1] use_cache_branch' if merged else ''}) => (float[B,S,{VOCABULARY}] logits, "
        f"float[B,1,T,D] present_k, float[B,1,T,D] present_v) {{ {body} }}"
    )
    rng = np.random.default_rng(0)
    shapes = {"words": (VOCABULARY, WIDTH), "places": (600, WIDTH), "head": (WIDTH, VOCABULARY)}
    shapes |= {"wk": (WIDTH, WIDTH), "wv": (WIDTH, WIDTH)}
    constants = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    constants |= {"one": [1], "one_two": [1, 2], "last": 3, "second_last": 2, "zero": 0, "step": 1}
    constants["lowest"] = np.finfo(np.float32).min
    for name, array in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    return folder


def whole_sequence_feed(model, tokens):
    feed = {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(len(tokens))[None],
        "use_cache_branch": np.array([False]),
    }
    for port in model.graph.input:
        tensor = port.type.tensor_type
        if port.name.startswith("past"):
            shape = (1, tensor.shape.dim[1].dim_value, 0, tensor.shape.dim[3].dim_value or 64)
            feed[port.name] = np.zeros(
                shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            )
    return {port.name: feed[port.name] for port in model.graph.input}


def reference_logits(folder, tokens):
    model = onnx.load(folder / "model.onnx")
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0  # level 4 would round ONNX Runtime's activations to 8 bits
    session = reference.open_session(model.SerializeToString())
    return session.run(["logits"], whole_sequence_feed(model, tokens))[0][0]


def joined(tokens):
    return ",".join(map(str, tokens))


def generate(gx, folder, prompts, *arguments, **options):
    words = [word for prompt in prompts for word in ("--tokens", joined(prompt))]
    return gx.json("generate", folder, *words, *arguments, **options)


@pytest.fixture(params=["builder", "spelt-out", "merged"])
def decoder(request, tmp_path):
    if request.param == "builder":
        return QWEN
    return spelt_out_decoder(tmp_path / "decoder", merged=request.param == "merged")


@pytest.mark.parametrize("batch", [1, 3])
def test_64_greedy_tokens_match_onnx_runtime(gx, backend, decoder, tmp_path, batch):
    arguments = ["-n", 64, "--ignore-eos", "--chunk", 3, "-o", tmp_path, "-b", backend]
    report = generate(gx, decoder, PROMPTS[:batch], *arguments, "--no-fallback")
    logits = np.load(tmp_path / "logits.npy")
    assert report["tokens"] == report["sequences"][0]
    assert min(report["prefill_ms"], report["tokens_per_s"]) > 0
    for row, tokens in enumerate(report["sequences"]):
        expected = reference_logits(decoder, PROMPTS[row] + tokens[:-1])[-64:]
        assert reference.relative_error(logits[:, row], expected) < 1e-4
        assert tokens == logits[:, row].argmax(-1).tolist()


@pytest.mark.long
@pytest.mark.parametrize("name", published_decoders.NAMES)
def test_published_weights_give_onnx_runtimes_tokens(gx, backend, exclusively, name):
    from tokenizers import Tokenizer

    with exclusively("published-decoders"):
        folder = published_decoders.make(name)
    text = "The lighthouse keeper opened the door and saw"
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    arguments = ["-n", 64, "--ignore-eos", "-b", backend, "--no-fallback"]
    tokens = generate(gx, folder, [prompt], *arguments)["tokens"]
    logits = reference_logits(folder, prompt + tokens[:-1])[-64:]
    # Only a tie within rounding may go the other way.
    shortfalls = logits.max(-1) - logits[np.arange(64), tokens]
    assert (shortfalls <= 1e-5 * np.abs(logits).max(-1)).all()
    print(f"{(shortfalls == 0).sum()} of 64 tokens are equal")


def test_float16_steps_match_the_oracle_on_forced_tokens(gx, backend, tmp_path):
    """ONNX Runtime refuses this file, whose attention nodes hold norms."""
    forced = list(range(100, 111))
    arguments = ["-n", 12, "--force", joined(forced), "-o", tmp_path, "-b", backend]
    report = generate(gx, QWEN_HALF, PROMPTS[:1], *arguments, "--no-fallback")
    path = QWEN_HALF / "model.onnx"
    feed = whole_sequence_feed(onnx.load(path), PROMPTS[0] + forced)
    expected = gx.exec(path, feed, "--oracle")[0][0, -12:]
    logits = np.load(tmp_path / "logits.npy")[:, 0]
    assert reference.relative_error(logits, expected.astype(np.float32)) < 1e-2
    assert report["stages"] == 1 or backend == "cpu_ref"


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.5), (8, 0.7), (5000, 1)])
def test_sampling_follows_the_odds(gx, backend, tmp_path, top_k, top_p):
    folder, draws, temperature = spelt_out_decoder(tmp_path), 500, 0.4
    settings = ["--temperature", temperature, "--top-k", top_k, "--top-p", top_p, "--seed", 0]
    report = generate(gx, folder, [[4]], "-n", 1, "--batch", draws, *settings, "-b", backend)
    scores = reference_logits(folder, [4])[-1].astype(np.float64) / temperature
    order = np.argsort(-scores)[: top_k or None]
    odds = np.exp(scores[order]) / np.exp(scores[order]).sum()
    odds[np.cumsum(odds) - odds >= top_p] = 0
    counts = np.bincount(np.ravel(report["sequences"]), minlength=VOCABULARY)[order]
    assert counts[odds > 0].sum() == draws
    assert (counts > 0).sum() > 1
    # A true sample's distribution function strays this far once in 10,000 times.
    assert np.abs(np.cumsum(counts / draws - odds / odds.sum())).max() < 0.1


def test_the_seed_alone_fixes_a_sample(gx, backend, tmp_path):
    def sample(prompt, count, seed):
        arguments = ["-n", count, "--top-k", 4, "--seed", seed, "-b", backend]
        return generate(gx, tmp_path, [prompt], *arguments)["tokens"]

    spelt_out_decoder(tmp_path)
    whole = sample([4], 280, 1)
    assert sample([4, *whole[:250]], 30, 1) == whole[250:]
    assert sample([4], 30, 2) != whole[:30]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json", "genai_config.json"])
def test_each_sequence_stops_at_its_own_end(gx, tmp_path, file):
    spelt_out_decoder(tmp_path / "onnx")
    endless = generate(gx, tmp_path, PROMPTS, "-n", 10, "-b", "cpu_ref")["sequences"]
    ends = [endless[0][1], endless[1][6]]
    config = {"note": 'a "}, [', "inner": {"eos_token_id": 0}, "eos_token_id": ends}
    (tmp_path / file).write_text(json.dumps({"model": config} if "genai" in file else config))
    spellings = ("", "/onnx/model.onnx", "/onnx/", "/onnx/./model.onnx")
    for path in (f"{tmp_path}{ending}" for ending in spellings):
        ended = generate(gx, path, PROMPTS, "-n", 10, "-b", "cpu_ref")["sequences"]
        for tokens, whole in zip(ended, endless, strict=True):
            stop = next((index for index, token in enumerate(whole) if token in ends), 9)
            assert tokens == whole[: stop + 1]


def test_a_full_context_keeps_what_was_generated(gx):
    report = generate(gx, QWEN, [[1, 5, 9]], "--context", 8, "-b", "cpu_ref", status=1)
    assert report["context_full"]
    assert len(report["tokens"]) == 5


def test_a_token_beyond_the_vocabulary_fails_the_run(gx, backend):
    report = generate(gx, QWEN, [[1, 5]], "--force", "3,3,3,3,700", "-b", backend, status=1)
    assert "700" in report["error"]
    assert "embed_tokens" in report["error"]


def test_a_fault_in_a_later_step_ends_the_stream_just_there(gx, backend, tmp_path):
    """The model has positions for 600 tokens, and no configuration that says so."""
    arguments = [spelt_out_decoder(tmp_path), "--tokens", joined([4] * 590), "-b", backend]
    sound = gx.json("generate", *arguments, "-n", 11, "-o", tmp_path)["tokens"]
    result = gx.run("generate", *arguments, "-n", 20, status=1)
    assert result.stdout == joined(sound) + "\n"
    assert "600" in result.stderr


def test_what_cannot_decode_is_refused(gx, tmp_path):
    broken = shutil.copytree(QWEN, tmp_path / "broken")
    (broken / "genai_config.json").write_text('{"model": {"decoder": ')
    cases = {
        "past_key_values": [ROOT / "models" / "digits" / "digits.onnx", "--tokens", "1"],
        "no model.onnx": [tmp_path, "--tokens", "1"],
        "truncated": [broken, "--tokens", "1"],
        "config.json": [spelt_out_decoder(tmp_path / "open", head_size="D"), "--tokens", "1"],
        "--tokens": [QWEN],
        "'-2'": [QWEN, "--tokens", "1,-2"],
        "do not fit": [QWEN, "--tokens", "1,2,3", "--context", 2],
        "top-p": [QWEN, "--tokens", "1", "--top-p", 2],
    }
    for cause, arguments in cases.items():
        assert cause in gx.run("generate", *arguments, "-b", "cpu_ref", status=2).stderr


@pytest.mark.parametrize("merged", [False, True])
def test_spelt_out_attention_appends_to_its_own_caches(gx, nvrtc, tmp_path, merged):
    """The file leaves the size of a head open, as some exporters do."""
    folder = spelt_out_decoder(tmp_path, merged, head_size="D")
    (folder / "config.json").write_text(json.dumps({"head_dim": WIDTH}))
    step = generate(gx, folder, PROMPTS[:1], "-b", "cuda", "--target", "sm_90")["step"]
    kinds = [launch["kind"] for launch in step["steps"]]
    assert kinds[-5:-2] == ["matmul", "attention", "matmul"]


def test_a_profile_times_the_prompts_own_launches(gx):
    report = generate(gx, QWEN, PROMPTS[:1], "-n", 2, "-b", "cpu", "--profile")
    assert all(step["microseconds"] is not None for step in report["prefill"]["steps"])


def test_a_model_may_ask_for_its_places_and_how_many_logits_to_keep(gx, backend, tmp_path):
    plain = spelt_out_decoder(tmp_path / "plain")
    model = onnx.load(plain / "model.onnx")
    newer = onnx.parser.parse_graph("""g (int64[S] cache_position, int64 num_logits_to_keep) => () {
        rows = Identity(cache_position)
        back = Neg(num_logits_to_keep)  first = Reshape(back, one)
        end = Constant<value_ints = [1000]>()  logits = Slice(scores, first, end, one)
    }""")
    kept = [node for node in model.graph.node if node.output[0] not in ("rows", "logits")]
    model.graph.ClearField("node")
    model.graph.node.extend([*kept, *newer.node])
    model.graph.input.extend(newer.input)
    onnx.save(model, tmp_path / "model.onnx")
    prompt = PROMPTS[0]
    words = ["-n", 8, "--chunk", 4, "-b", backend, "-o", tmp_path]
    tokens = generate(gx, tmp_path / "model.onnx", [prompt], *words)["tokens"]
    expected = reference_logits(plain, prompt + tokens[:-1])[-8:]
    assert reference.relative_error(np.load(tmp_path / "logits.npy")[:, 0], expected) < 1e-4
