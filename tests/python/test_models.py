"""Whole networks against ONNX Runtime.

tests/models holds real files with their large tensors stripped; these tests refill them. The
long tests take the published weights.
"""

import subprocess
import sys

import pytest
from harness import ROOT, TEST_MODELS

from models import catalog, compare, layout, program

NAMES = sorted(folder.name for folder in TEST_MODELS.iterdir())
TINY = [name for name in NAMES if "-tiny-" in name]
PUBLISHED = [name for name, entry in catalog.CATALOG.items() if entry.has_weights]


def assert_matches(gx, folder, setting):
    runner = program.Program([str(gx)], timeout=1800)
    assert compare.compare(runner, [folder], [setting], jobs=1)


@pytest.mark.parametrize("name", NAMES)
def test_network_matches_onnx_runtime(gx, backend, network, name):
    if name not in TINY and gx.sanitized:
        pytest.skip("takes minutes under the sanitizers, and the tiny networks run the same code")
    assert_matches(gx, network(name), compare.Setting(backend, no_fallback=True))


@pytest.mark.parametrize("mode", ["eager", "capture"])
@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("fp16")])
def test_float32_network_runs_in_fp16(gx, require, network, name, mode):
    setting = compare.Setting(require("cuda"), mode, "fp16", no_fallback=True)
    assert_matches(gx, network(name), setting)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", NAMES)
def test_network_compiles_for_cuda(gx, nvrtc, network, name, target):
    if name not in TINY and gx.sanitized:
        pytest.skip("the tiny networks run the same code under the sanitizers")
    for data_set in layout.data_sets(network(name)):
        for precision in ["model"] if name.endswith("fp16") else ["model", "fp16"]:
            options = ["-b", "cuda", "--target", target, "--precision", precision]
            plan = gx.json("plan", *program.model_arguments(data_set), *options)
            assert {node["backend"] for node in plan["nodes"]} - {"folded"} == {"cuda"}


def test_bundled_classifier_reads_its_sample(gx, backend):
    digits = ROOT / "models" / "digits"
    image = f"image={digits / 'sample.npy'}"
    digit, probabilities = gx.exec(digits / "digits.onnx", {}, "-i", image, "-b", backend)
    assert digit.tolist() == [2]
    assert probabilities[0, 2] > 0.9


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_model_matches_onnx_runtime(gx, backend, name, published):
    setting = compare.Setting(backend, heavy_on_device=backend == "cuda")
    assert_matches(gx, published(name), setting)


@pytest.mark.long
@pytest.mark.parametrize("name", ["minilm", "resnet18", "piper"])
def test_published_model_matches_under_default_limits(gx, require, published, monkeypatch, name):
    monkeypatch.setenv("GX_WEBGPU_LIMITS", "default")
    assert_matches(gx, published(name), compare.Setting(require("webgpu"), heavy_on_device=True))


@pytest.fixture(scope="session")
def published(exclusively):
    def make(name):
        with exclusively(name):
            subprocess.run([sys.executable, "-m", "models", name, "--keep"], cwd=ROOT, check=True)
        return catalog.CACHE / catalog.resolve(catalog.Request(name)).folder_name

    return make
