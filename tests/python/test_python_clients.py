"""Packages that we did not write, on graphexec: piper-tts, fastembed and Ray."""

import importlib.util
import os
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, assert_close

from models import reference

pytestmark = pytest.mark.long

STAND_IN = "import graphexec; graphexec.replace_onnxruntime()\n"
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
def on_both(graphexec, tmp_path):
    """Runs a program on ONNX Runtime and on graphexec, and gives the paths that it was to write."""

    def run(program, model):
        paths = tmp_path / "theirs", tmp_path / "ours"
        for text, path in zip((program, STAND_IN + program + PROOF), paths, strict=True):
            quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
            subprocess.run([sys.executable, "-c", text, model, path], check=True, env=quiet)
        return paths

    return run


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


def test_fastembed_makes_the_same_embeddings(needs, download, on_both):
    needs("fastembed")
    files = ["onnx/model.onnx", "config.json", "special_tokens_map.json", "tokenizer_config.json"]
    *_, last = (download("Xenova/all-MiniLM-L6-v2", file) for file in [*files, "tokenizer.json"])
    theirs, ours = (np.load(f"{path}.npy") for path in on_both(EMBED, Path(last).parent))
    assert ours.shape == (5, 384)
    assert_close(ours, theirs)
    assert ours[0] @ ours[1] > 0.5 > ours[0] @ ours[2]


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
