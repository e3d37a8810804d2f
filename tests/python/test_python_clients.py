"""Packages that we did not write, on graphexec with no change to their code."""

import importlib.util
import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, assert_close, side_packages

from models import reference

pytestmark = pytest.mark.long

STAND_IN = "import graphexec; graphexec.replace_onnxruntime()\n"
# No client may report its use, or install anything.
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0"}
# The real library must not have been loaded behind our back.
PROOF = "\nassert 'onnxruntime/capi' not in open('/proc/self/maps').read()"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

SPEAK = """
import sys, wave
from piper import PiperVoice, SynthesisConfig
voice = PiperVoice.load(sys.argv[1])
for name, config in (("plain", SynthesisConfig(noise_scale=0, noise_w_scale=0)), ("noisy", None)):
    with wave.open(f"{sys.argv[2]}-{name}.wav", "wb") as file:
        voice.synthesize_wav("Moving took one line. It was quick, too.", file, config)
"""
EMBED = """
import sys, numpy
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
name = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
model = TextEmbedding(name, specific_model_path=sys.argv[1])
texts = ["A cat sat.", "A kitten was sitting.", "Bond yields rose again on Friday.", "", "no " * 90]
numpy.save(sys.argv[2], list(model.embed(texts, batch_size=2)))
"""
OPTIMUM = """
import sys, numpy
from optimum.onnxruntime import ORTModelForFeatureExtraction, ORTModelForSeq2SeqLM
from transformers import AutoTokenizer
encoder, translator = sys.argv[1].split(":")
texts = ["translate English to German: The house is wonderful.", "translate English to French: Hi!"]
tokens = AutoTokenizer.from_pretrained(encoder)(texts, padding=True, return_tensors="pt")
found = {}
for is_bound in (False, True):
    model = ORTModelForFeatureExtraction.from_pretrained(
        encoder, subfolder="onnx", use_io_binding=is_bound)
    found[f"states_{is_bound}"] = model(**tokens).last_hidden_state.numpy()
tokenizer = AutoTokenizer.from_pretrained(translator)
model = ORTModelForSeq2SeqLM.from_pretrained(translator)
tokens = tokenizer(texts, padding=True, return_tensors="pt")
for beams in (1, 3):
    made = model.generate(**tokens, num_beams=beams, max_new_tokens=12)
    found[f"text_{beams}"] = tokenizer.batch_decode(made, skip_special_tokens=True)
numpy.savez(sys.argv[2], **found)
"""
EXPORT_T5 = """
import sys
from optimum.exporters.onnx import main_export
task = "text2text-generation-with-past"
main_export("google-t5/t5-small", sys.argv[1], task, do_validation=False)
"""
SENTENCES = """
import sys, numpy
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(sys.argv[1], backend="onnx", device="cpu")
texts = ["A cat sat.", "A kitten was sitting.", "Bond yields rose again on Friday.", "", "no " * 90]
numpy.save(sys.argv[2], model.encode(texts, batch_size=2, normalize_embeddings=True))
"""
# Random weights tell boxes apart once the norms have been fitted to the picture.
EXPORT_YOLO = """
import cv2, torch, ultralytics
torch.manual_seed(0)
model = ultralytics.YOLO("yolo11n.yaml")
for layer in model.model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.momentum = 1
picture = cv2.resize(cv2.imread(str(ultralytics.ASSETS / "bus.jpg")), (320, 320))
cv2.imwrite("picture.png", picture)
with torch.no_grad():
    model.model.train()(torch.from_numpy(picture).permute(2, 0, 1).flip(0)[None] / 255)
model.export(format="onnx", imgsz=320, simplify=False)
"""
DETECT = """
import sys, numpy, ultralytics
model = ultralytics.YOLO(sys.argv[1], task="detect")
(found,) = model("picture.png", conf=1e-6, max_det=8, device="cpu")
numpy.save(sys.argv[2], found.boxes.data.numpy())
"""
WHISPER_VAD = """
import sys, numpy
from faster_whisper import vad
audio = numpy.load(sys.argv[1])
spans = vad.get_speech_timestamps(audio, min_silence_duration_ms=700)
odds = vad.get_vad_model()(audio[: audio.size // 512 * 512])
numpy.savez(sys.argv[2], spans=[[span["start"], span["end"]] for span in spans], odds=odds)
"""
SILERO_VAD = """
import sys, numpy, silero_vad, torch
audio, model = torch.from_numpy(numpy.load(sys.argv[1])), silero_vad.load_silero_vad(onnx=True)
spans = silero_vad.get_speech_timestamps(audio, model, min_silence_duration_ms=700)
odds = model.audio_forward(audio, 16000)
numpy.savez(sys.argv[2], spans=[[span["start"], span["end"]] for span in spans], odds=odds)
"""
READ = """
import pathlib, sys, numpy, rapidocr
models = pathlib.Path(rapidocr.__file__).with_name("models")
steps = "Det", "Cls", "Rec"
paths = {f"{x}.model_path": str(next(models.glob(f"*_{x.lower()}_*"))) for x in steps}
found = rapidocr.RapidOCR(params=paths | {"Det.limit_side_len": 160})(sys.argv[1])
numpy.savez(sys.argv[2], texts=found.txts, scores=found.scores, boxes=found.boxes)
"""
IDENTIFY = """
import pathlib, sys, numpy, magika
names = ["README.md", "core/model.c", "scripts/layers.py", "pyproject.toml", "docs/plan.png"]
found = magika.Magika().identify_paths([pathlib.Path(sys.argv[1], name) for name in names])
numpy.savez(sys.argv[2], labels=[str(x.dl.label) for x in found], scores=[x.score for x in found])
"""


@pytest.fixture
def needs(lacking):
    def check(name):
        if not importlib.util.find_spec(name):
            lacking(name, "pip install -r tests/requirements-long.txt")

    return check


@pytest.fixture
def download(needs):
    needs("huggingface_hub")
    return importlib.import_module("huggingface_hub").hf_hub_download


@pytest.fixture
def python(graphexec, tmp_path):
    """Calls Python, which finds the packages in the folders `first` before its own."""

    def run(*arguments, first=()):
        path = os.pathsep.join([*map(str, first), os.environ["PYTHONPATH"]])
        variables = os.environ | QUIET | {"PYTHONPATH": path, "YOLO_CONFIG_DIR": str(tmp_path)}
        subprocess.run([sys.executable, *arguments], check=True, env=variables, cwd=tmp_path)

    return run


@pytest.fixture
def on_both(python, tmp_path):
    """Runs a program on ONNX Runtime and on graphexec, and gives the paths that it was to write."""

    def run(program, model, first=()):
        theirs, ours = tmp_path / "theirs", tmp_path / "ours"
        python("-c", program, model, theirs, first=first)
        python("-m", "graphexec", "-c", program + PROOF, model, ours, first=first)
        return theirs, ours

    return run


def assert_same_arrays(paths, **limits):
    theirs, ours = (np.load(f"{path}.npz") for path in paths)
    assert ours.files == theirs.files
    for name in theirs.files:
        assert_close(ours[name], theirs[name], **limits)
    return ours


@pytest.fixture
def minilm(download):
    files = ["onnx/model.onnx", "config.json", "special_tokens_map.json", "tokenizer_config.json"]
    *_, last = (download("Xenova/all-MiniLM-L6-v2", file) for file in [*files, "tokenizer.json"])
    return Path(last).parent


def samples(path):
    with wave.open(path) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768


def test_piper_speaks_as_it_does_on_onnx_runtime(needs, download, on_both):
    needs("piper")
    download("rhasspy/piper-voices", f"{PIPER_VOICE}.json")
    paths = on_both(SPEAK, download("rhasspy/piper-voices", PIPER_VOICE))
    theirs, ours = (samples(f"{path}-plain.wav") for path in paths)
    assert ours.size == theirs.size > 2 * 22050
    assert reference.relative_error(ours, theirs) < 1e-3
    # With noise, as it is normally used, the two draw different numbers.
    theirs, ours = (samples(f"{path}-noisy.wav") for path in paths)
    assert 0.6 < ours.size / theirs.size < 1.6
    assert 0.5 < ours.std() / theirs.std() < 2


def test_fastembed_makes_the_same_embeddings(needs, minilm, on_both):
    needs("fastembed")
    theirs, ours = (np.load(f"{path}.npy") for path in on_both(EMBED, minilm))
    assert ours.shape == (5, 384)
    assert_close(ours, theirs)
    assert ours[0] @ ours[1] > 0.5 > ours[0] @ ours[2]


def test_optimum_embeds_and_translates(lacking, minilm, python, on_both, tmp_path):
    first = [side_packages("optimum", lacking)]
    python("-c", EXPORT_T5, "t5", first=first)
    ours = assert_same_arrays(on_both(OPTIMUM, f"{minilm}:t5", first), atol=1e-4)
    assert ours["text_1"][0] == ours["text_3"][0] == "Das Haus ist wunderbar."


def test_sentence_transformers_needs_no_onnx_runtime(lacking, minilm, python, tmp_path):
    first, others = [side_packages("optimum", lacking)], tmp_path / "others"
    others.mkdir()
    for entry in Path(np.__file__).parents[1].iterdir():
        if not entry.name.startswith("onnxruntime"):
            (others / entry.name).symlink_to(entry)
    python("-c", SENTENCES, minilm, "theirs", first=first)
    python("-S", "-c", STAND_IN + SENTENCES + PROOF, minilm, "ours", first=[*first, others])
    theirs, ours = (np.load(tmp_path / f"{name}.npy") for name in ("theirs", "ours"))
    assert_close(ours, theirs)
    assert ours[0] @ ours[1] > 0.5 > ours[0] @ ours[2]


def test_ultralytics_finds_the_same_boxes(needs, python, on_both):
    needs("ultralytics")
    python("-c", EXPORT_YOLO)
    theirs, ours = (np.load(f"{path}.npy") for path in on_both(DETECT, "yolo11n.onnx"))
    assert ours.shape == (8, 6) and len(set(ours[:, 4])) == 8
    assert_close(ours[:, :4], theirs[:, :4], atol=0.1)
    assert_close(ours[:, 4:], theirs[:, 4:], rtol=1e-2, atol=0)


@pytest.fixture
def speech(needs, download, python, shared_folder, exclusively):
    """The same words twice, between silences, at 16 kHz."""
    needs("piper")
    path = shared_folder / "speech.npy"
    with exclusively("speech"):
        if not path.exists():
            download("rhasspy/piper-voices", f"{PIPER_VOICE}.json")
            python("-c", SPEAK, download("rhasspy/piper-voices", PIPER_VOICE), path)
            words = samples(f"{path}-plain.wav")
            words = np.interp(np.arange(0, words.size, 22050 / 16000), np.arange(words.size), words)
            np.save(path, np.tile(np.pad(words, 16000), 2).astype(np.float32))
    return path


@pytest.mark.parametrize(
    ("client", "program"),
    [("faster_whisper", WHISPER_VAD), ("silero_vad", SILERO_VAD)],
    ids=["faster_whisper", "silero_vad"],
)
def test_voice_detectors_hear_the_same_spans(needs, speech, on_both, client, program):
    needs(client)
    assert len(assert_same_arrays(on_both(program, speech), atol=1e-4)["spans"]) == 2


def test_rapidocr_reads_the_same_lines(needs, on_both, tmp_path):
    needs("rapidocr")
    from PIL import Image, ImageDraw

    lines, page = ["Moving took one line", "Invoice 4711"], Image.new("RGB", (448, 160), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(page).text((20, 20 + 64 * row), line, "black", font_size=36)
    page.save(tmp_path / "page.png")
    assert assert_same_arrays(on_both(READ, "page.png"), atol=1e-3)["texts"].tolist() == lines


def test_magika_names_the_same_types(needs, on_both):
    needs("magika")
    labels = assert_same_arrays(on_both(IDENTIFY, ROOT), atol=1e-4)["labels"]
    assert labels.tolist() == ["markdown", "c", "python", "toml", "png"]


def only_loopback():
    """Ray listens on every interface, so it gets a network of its own where that is allowed."""
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        return (
            prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []
        )
    except FileNotFoundError:
        return []


@pytest.mark.parametrize("fatal_row", [-1, 300], ids=["whole", "killed"])
def test_ray_on_two_nodes_gives_one_processs_results(graphexec, needs, tmp_path, rng, fatal_row):
    needs("ray")
    model, workers = ROOT / "models" / "digits" / "digits.onnx", tmp_path / "workers"
    workers.mkdir()
    images = rng.random((1000, 8, 8), np.float32)
    np.savez(tmp_path / "inputs.npz", image=images)
    cluster = [
        sys.executable,
        ROOT / "tests" / "python" / "ray_cluster.py",
        workers,
        str(fatal_row),
    ]
    # A node has three CPUs, and so room for one of these workers.
    arguments = [model, "inputs.npz", "outputs.npz", "--workers", "2", "--cpus", "2"]
    subprocess.run([*only_loopback(), *cluster, *arguments], check=True, cwd=tmp_path, timeout=900)

    digits, probabilities = graphexec.InferenceSession(model).run(None, {"image": images})
    outputs = np.load(tmp_path / "outputs.npz")
    assert_close(outputs["digit"], digits)
    assert_close(outputs["probabilities"], probabilities)
    assert len({path.stem for path in workers.glob("*.*")}) == 2
    assert (workers / "killed").exists() == (fatal_row >= 0)
