"""Encoder-decoder models. The reference reads one source and its whole sequence, with no cache."""

import json
import shutil

import numpy as np
import pytest
from harness import ROOT
from test_decoder_inputs import save
from test_generate import joined

from models import reference

T5 = ROOT / "tests" / "decoders" / "t5-tiny-random"
SOURCES = [[5, 80, 31, 9, 44, 1], [7, 1], [60, 61, 62, 1]]


class Reference:
    def __init__(self, folder):
        is_built = (folder / "genai_config.json").exists()
        names = ("encoder", "decoder") if is_built else ("encoder_model", "decoder_model_merged")
        self.encoder, self.decoder = (
            reference.open_session(folder / f"{name}.onnx", threads=1) for name in names
        )

    def logits(self, source, tokens):
        """After each of the tokens."""
        source = np.asarray(source)[None]
        mask = np.ones(source.shape[:2], np.int64)
        inputs = [port.name for port in self.encoder.get_inputs()]
        encoded = self.encoder.run(None, dict(zip(inputs, [source, mask], strict=False)))
        feed = {
            port.name.replace("present", "past"): value
            for port, value in zip(self.encoder.get_outputs(), encoded, strict=True)
        }
        feed |= {"encoder_hidden_states": encoded[0], "encoder_attention_mask": mask}
        feed["use_cache_branch"] = np.array([False])
        ports = self.decoder.get_inputs()
        for port in ports:
            if port.name == "input_ids":
                feed[port.name] = np.array([tokens], port.type[len("tensor(") : -1])
            elif port.name not in feed:
                feed[port.name] = np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        return self.decoder.run(["logits"], {port.name: feed[port.name] for port in ports})[0][0]


def builders_layout(folder):
    """As the builder writes Whisper: the encoder makes the keys and values of cross-attention."""
    rng = np.random.default_rng(0)
    shapes = {"words": (40, 8), "wk": (8, 8), "wv": (8, 8), "head": (8, 40)}
    constants = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    constants["second"] = [1]
    encoder = """g (float[B,6,8] audio_features)
        => (float[B,1,6,8] present_key_cross_0, float[B,1,6,8] present_value_cross_0) {
        x = Unsqueeze(audio_features, second)
        present_key_cross_0 = MatMul(x, wk)  present_value_cross_0 = MatMul(x, wv) }"""
    decoder = """g (int32[B,S] input_ids, float[B,1,P,8] past_key_self_0,
        float[B,1,P,8] past_value_self_0, float[B,1,6,8] past_key_cross_0,
        float[B,1,6,8] past_value_cross_0)
        => (float[B,S,40] logits, float[B,1,T,8] present_key_self_0,
            float[B,1,T,8] present_value_self_0) {
        x = Gather(words, input_ids)
        a, present_key_self_0, present_value_self_0 = com.microsoft.MultiHeadAttention
            <num_heads = 1, unidirectional = 1>
            (x, x, x, "", "", "", past_key_self_0, past_value_self_0)
        c = com.microsoft.MultiHeadAttention <num_heads = 1>
            (a, past_key_cross_0, past_value_cross_0)
        y = Sin(c)  logits = MatMul(y, head) }"""
    save(folder / "encoder.onnx", encoder, constants)
    save(folder / "decoder.onnx", decoder, constants)
    parts = ("key", "value")
    inputs = {f"past_{part}_names": f"past_{part}_self_%d" for part in parts}
    inputs |= {f"cross_past_{part}_names": f"past_{part}_cross_%d" for part in parts}
    outputs = {f"present_{part}_names": f"present_{part}_self_%d" for part in parts}
    crosses = {f"cross_present_{part}_names": f"present_{part}_cross_%d" for part in parts}
    model = {
        "decoder": {"filename": "decoder.onnx", "inputs": inputs, "outputs": outputs},
        "encoder": {"filename": "encoder.onnx", "outputs": crosses},
    }
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    return folder


def assert_greedy(logits, tokens):
    """Only a tie within rounding may go the other way."""
    logits = logits[-len(tokens) :]
    assert (logits.max(-1) - logits[np.arange(len(tokens)), tokens]).max() < 1e-4


def test_sources_of_unequal_length_give_onnx_runtimes_logits(gx, backend, tmp_path):
    words = [word for source in SOURCES for word in ("--source", joined(source))]
    arguments = ["-n", 10, "--ignore-eos", "-o", tmp_path, "-b", backend, "--no-fallback"]
    report = gx.json("generate", T5, *words, *arguments)
    logits = np.load(tmp_path / "logits.npy")
    for row, tokens in enumerate(report["sequences"]):
        expected = Reference(T5).logits(SOURCES[row], [0, *tokens[:-1]])
        assert reference.relative_error(logits[:, row], expected) < 1e-4
    assert report["stages"] == 1


def test_a_step_runs_nothing_of_the_encoder(gx, nvrtc, tmp_path):
    np.save(tmp_path / "sound.npy", np.ones((1, 6, 8)))
    arguments = ["--source", tmp_path / "sound.npy", "--tokens", "1,2,3", "-b", "cuda"]
    report = gx.json("generate", builders_layout(tmp_path), *arguments, "--target", "sm_90")
    assert report["step"]["fallback_count"] == 0
    assert [step["kind"] for step in report["step"]["steps"]].count("matmul") == 1


@pytest.mark.parametrize("layout", ["optimum", "builder"])
def test_new_sources_rewinds_and_forks(graphexec, backend, tmp_path, rng, layout):
    folder = T5 if layout == "optimum" else builders_layout(tmp_path)
    sources = SOURCES if layout == "optimum" else rng.standard_normal((3, 6, 8), np.float32)
    model = Reference(folder)
    decoder = graphexec.Decoder(folder, providers=[backend], batch=2)

    def check(*heard):
        for row, tokens in enumerate(decoder.generate(6, ignore_end=True)):
            assert_greedy(model.logits(sources[heard[row]], decoder.tokens(row)[:-1]), tokens)

    for row, prompt in enumerate([[0, 3, 9], [0]]):
        decoder.set_source(sources[row], row)
        decoder.append(prompt, row)
    check(0, 1)
    decoder.rewind(4, 0)
    check(0, 1)
    decoder.set_source(sources[2], 1)
    assert decoder.tokens(1) == []
    decoder.append([0, 8], 1)
    check(0, 2)
    decoder.fork(1, 0)
    check(2, 2)


def test_the_folder_forces_tokens(gx, backend, tmp_path):
    folder = shutil.copytree(T5, tmp_path / "t5")
    forced = {"decoder_start_token_id": 0, "forced_decoder_ids": [[1, None], [2, 70], [5, 71]]}
    (folder / "generation_config.json").write_text(json.dumps(forced))
    arguments = ["--source", joined(SOURCES[0]), "-n", 9, "--ignore-eos", "-b", backend]
    tokens = gx.json("generate", folder, *arguments)["tokens"]
    expected = Reference(T5).logits(SOURCES[0], [0, *tokens[:-1]]).argmax(-1)
    expected[[1, 4]] = 70, 71
    assert tokens == expected.tolist()


def test_sources_that_do_not_fit_are_refused(graphexec, tmp_path):
    decoder = graphexec.Decoder(T5, providers=["cpu"], batch=2)
    assert decoder.source_shape == (-1,)
    cases = {"no token id": [1, -2], "has type float64": [1.5], r"takes \[\?\]": [[1], [2]]}
    for cause, source in (cases | {"is empty": np.zeros(0, int)}).items():
        with pytest.raises(graphexec.InvalidArgument, match=cause):
            decoder.set_source(source)
    decoder.set_source([100, 1])
    with pytest.raises(graphexec.InvalidArgument, match="sequence 1 has no source"):
        decoder.generate(1)
    decoder.set_source(SOURCES[1], 1)
    with pytest.raises(graphexec.Fault, match="100"):
        decoder.generate(1)
    decoder.set_source(SOURCES[0])
    tokens = decoder.generate(3, ignore_end=True)[0]
    assert_greedy(Reference(T5).logits(SOURCES[0], [0, *tokens[:-1]]), tokens)

    with pytest.raises(graphexec.Unsupported, match="it has an encoder"):
        graphexec.Decoder(T5, providers=["cpu"], kv_cache="paged")
    plain = graphexec.Decoder(T5.with_name("qwen3-int4-cpu"), providers=["cpu"])
    assert plain.source_shape is None
    with pytest.raises(graphexec.Unsupported, match="no encoder"):
        plain.set_source([1])
