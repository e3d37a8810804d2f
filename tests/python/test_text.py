"""graphexec.text, and the examples that use it."""

import asyncio
import importlib
import io
import json
import runpy
import shutil
import string
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT
from test_encoder_decoders import Reference, assert_greedy
from test_generate import generate, spelt_out_decoder
from test_python_clients import only_loopback

from models import encoder_decoders, published_decoders

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}{{ mark }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant{{ mark }}:{% endif %}"
)
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def text(graphexec, lacking):
    for name in ("transformers", "llguidance"):
        if not importlib.util.find_spec(name):
            lacking(name, "it is not installed")
    return importlib.import_module("graphexec.text")


@pytest.fixture
def tokenizer(text, tmp_path):
    """Of bytes and pairs of letters, beside a decoder with random weights and more logits."""
    import tokenizers
    import transformers

    pairs = [(first, second) for first in string.ascii_lowercase for second in "aeioulnrst"]
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()) + list(map("".join, pairs))
    own = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, pairs))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=own, eos_token="<end>")
    made.chat_template = TEMPLATE
    made.save_pretrained(spelt_out_decoder(tmp_path))
    return made


def run_example(monkeypatch, name, *arguments, stdin=""):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_chat_example_uses_the_folders_template(gx, tokenizer, tmp_path, monkeypatch, capsys):
    letters = [tokenizer.encode(letter)[0] for letter in string.ascii_letters]
    others = sorted(set(range(1024)) - set(letters))
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": others}))
    run_example(monkeypatch, "chat.py", tmp_path, "--max-tokens", 5, stdin="hello\nagain\n")
    history, expected = "", "> "
    for line in ("hello", "again"):
        history += f"user:{line}<end>assistant:"
        report = generate(gx, tmp_path, [tokenizer.encode(history)], "-n", 5, "-b", "cpu")
        answer = tokenizer.decode(report["tokens"])
        history += f"{answer}<end>"
        expected += f"{answer}\n> "
    assert capsys.readouterr().out == expected


def test_text_streams_in_whole_characters_up_to_the_tokenizers_end(text, tokenizer, tmp_path):
    model = text.TextModel(tmp_path / "model.onnx", providers=["cpu"])

    def dictate(sentence):
        tokens = iter(tokenizer.encode(sentence))
        return lambda _: np.arange(len(tokenizer)) == next(tokens)

    pieces = []
    messages = [{"role": "user", "content": "hi"}]
    options = {"template": {"mark": "!"}, "on_text": pieces.append}
    assert model.generate(messages, bias=dictate("né 語<end>more"), **options) == "né 語"
    assert pieces == ["n", "é", " ", "語"]
    assert tokenizer.decode(model.decoder.tokens()) == "user!:hi<end>assistant!:né 語<end>"
    assert model.generate("user", bias=dictate("1234"), on_text=lambda piece: piece != "2") == "12"
    assert tokenizer.decode(model.decoder.tokens()) == "user12"


def test_random_weights_fill_a_schema(graphexec, text, tokenizer, tmp_path):
    model = text.TextModel(tmp_path, providers=["cpu"])
    answers = {model.generate("Who?", schema=PERSON, temperature=1, seed=seed) for seed in range(8)}
    assert len(answers) == 8
    for person in map(json.loads, answers):
        assert list(person) == ["name", "age"]
        assert len(person["name"]) <= 12 and person["age"] in range(121)
    with pytest.raises(graphexec.InvalidArgument, match="before its JSON"):
        model.generate("Who?", 3, schema=PERSON)
    with pytest.raises(graphexec.InvalidArgument, match="cannot be followed"):
        model.generate("Who?", schema={"type": "persons"})
    with pytest.raises(graphexec.Unsupported, match="spectrogram"):
        model.transcribe(np.zeros(100))
    with pytest.raises(graphexec.InvalidModel, match="no tokenizer"):
        text.TextModel(spelt_out_decoder(tmp_path / "bare"), providers=["cpu"])


@pytest.mark.long
@pytest.mark.parametrize("name", ["whisper-tiny-builder", "whisper-tiny-optimum"])
def test_whisper_transcribes_speech(
    text, lacking, exclusively, tmp_path, monkeypatch, capsys, name
):
    import soundfile
    import soxr
    import transformers

    if not shutil.which("espeak-ng"):
        lacking("espeak-ng", "it is not installed")
    with exclusively("published-decoders"):
        folder = encoder_decoders.make(name)
    sentence = "Thank you very much for your help."
    speaker = ["espeak-ng", "-v", "en-us", "-s", "140"]
    subprocess.run([*speaker, "-w", tmp_path / "speech.wav", sentence], check=True)
    run_example(monkeypatch, "transcribe.py", folder, tmp_path / "speech.wav")
    assert capsys.readouterr().out == f"{sentence}\n"

    samples = soxr.resample(*soundfile.read(tmp_path / "speech.wav"), text.SAMPLE_RATE)
    model = text.TextModel(folder, ignore_settings=True)
    assert model.transcribe(samples, language="en") == sentence
    tokens = model.decoder.tokens()
    features = transformers.WhisperFeatureExtractor()(samples, sampling_rate=text.SAMPLE_RATE)
    assert tokens[:4] == [50258, 50259, 50359, 50363]
    assert_greedy(Reference(folder).logits(features.input_features[0], tokens[:-1]), tokens[4:])


@pytest.mark.long
def test_flan_t5_translates(text, exclusively):
    with exclusively("published-decoders"):
        folder = encoder_decoders.make("flan-t5-small-optimum")
    model = text.TextModel(folder)
    prompt = "translate English to German: The house is wonderful."
    assert model.generate(prompt).startswith("Das Haus ist ")
    tokens = model.decoder.tokens()
    assert_greedy(Reference(folder).logits(model.tokenizer.encode(prompt), tokens[:-1]), tokens[1:])


@pytest.mark.long
def test_smollm2_chats_and_fills_a_schema(text, exclusively):
    with exclusively("published-decoders"):
        model = text.TextModel(published_decoders.make("smollm2-fp32"))
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in model.generate(messages, 40)
    messages = [
        {"role": "user", "content": "Alice is 31 years old. Give her name and age as JSON."}
    ]
    assert json.loads(model.generate(messages, schema=PERSON)) == {"name": "Alice", "age": 31}


def test_a_scheduler_writes_what_a_text_model_does(graphexec, text, tokenizer, tmp_path):
    async def read(request):
        return [piece async for piece in request]

    letters = [id for id in range(len(tokenizer)) if tokenizer.decode(id).isalpha()]
    settings = {"temperature": 1, "seed": 3, "bias": dict.fromkeys(letters, 50)}
    messages = [{"role": "user", "content": "hello"}]
    model, served = text.TextModel(tmp_path), text.TextScheduler(tmp_path)
    whole = model.generate(messages, 20, **settings)
    stop, unfinished = whole[9:14], whole[-3:] + "?"
    plain = served.submit(messages, 20, stop_text=unfinished, **settings)
    stopped = served.submit(messages, 20, stop_text=[stop, "?"], **settings)
    person = served.submit(messages, 80, schema=PERSON, temperature=1, seed=3)
    short = served.submit(messages, 3, schema=PERSON)
    assert (plain.result(), plain.new_tokens, plain.is_complete) == (whole, 20, False)
    assert "".join(asyncio.run(read(stopped))) == stopped.result() == whole[: whole.index(stop)]
    assert stopped.is_complete
    assert person.result() == model.generate(messages, 80, schema=PERSON, temperature=1, seed=3)
    assert set(json.loads(person.text)) == {"name", "age"}
    with pytest.raises(graphexec.InvalidArgument, match="allow more tokens"):
        short.result()

    narrow = text.TextScheduler(tmp_path, context=plain.prompt_tokens + 20)
    full = narrow.submit(messages, stop_text=unfinished, **settings)
    with pytest.raises(graphexec.ContextFull):
        full.result()
    assert full.text == whole


@pytest.mark.long
def test_ray_serve_answers_the_openai_client(tokenizer, lacking, tmp_path):
    for name in ("ray", "starlette", "openai"):
        if not importlib.util.find_spec(name):
            lacking(name, "it is not installed")
    command = [sys.executable, ROOT / "tests" / "python" / "ray_chat.py", tmp_path]
    subprocess.run([*only_loopback(), *command], check=True, cwd=tmp_path, timeout=900)
