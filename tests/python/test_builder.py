"""The families of onnxruntime-genai's builder, through the decoder, against ONNX Runtime.

The long tests run the builder itself. `python -m models.builder` wrote the stored folders.
"""

import functools
import json
import re
import shutil

import numpy as np
import onnx
import pytest
from built_models import Reference, drop_attribute, from_cutlass_order
from harness import ROOT
from layers import normal

from models import builder, reference, skeletons

STORED = ROOT / "tests" / "decoders" / "built"

# In float32 for CUDA the builder writes graphs that are not valid ONNX.
FORMS = ["fp32-cpu", "int4-cpu", "fp16-cuda", "int4-cuda"]

# One is past the window from the start, and the other crosses it while it generates. No router
# nearly ties on these, where rounding to float16 could choose another expert than the reference.
PROMPTS = [list(range(34, 154, 6)), [1, 77, 31, 9, 100]]
NEW_TOKENS = 6


def exact_copy(folder, target):
    """Without `accuracy_level`, under which runtimes may round activations, each its own way."""
    shutil.copytree(folder, target)
    for path in target.glob("*.onnx"):
        model = onnx.load(path, load_external_data=False)
        drop_attribute(model, "accuracy_level")
        onnx.save(model, path)
    return target


def assert_agrees(graphexec, folder, backend, scratch):
    options = graphexec.SessionOptions()
    options.no_fallback = True
    decoder = graphexec.Decoder(
        exact_copy(folder, scratch / "exact"), options, [backend], batch=2, context=32
    )
    sources = [decoder.source_shape and normal(80, 3000, seed=seed) for seed in (0, 1)]
    for sequence, prompt in enumerate(PROMPTS):
        if decoder.source_shape:
            decoder.set_source(sources[sequence], sequence)
        decoder.append(prompt, sequence)
    made = []
    decoder.generate(NEW_TOKENS, temperature=0, ignore_end=True, logits=True, on_token=made.append)

    config = json.loads((folder / "genai_config.json").read_text())
    expected = Reference(folder, config["model"]["decoder"]["head_size"])
    is_half = folder.name.endswith("cuda")
    for sequence, source in enumerate(sources):
        rows = [token.logits for token in made if token.sequence == sequence]
        wanted = expected.logits(decoder.tokens(sequence)[:-1], source)[-NEW_TOKENS:]
        error = reference.relative_error(np.array(rows), wanted)
        assert error < (reference.FLOAT16_TOLERANCE if is_half else reference.FLOAT32_TOLERANCE)


@pytest.mark.parametrize(
    "name", ["gemma4moe-int4-cuda", "gptoss-int4-cpu", "lfm2-int4-cpu", "qwen35moe-int4-cpu"]
)
def test_one_of_each_kind(graphexec, quick_backend, name, tmp_path):
    assert_agrees(graphexec, STORED / name, quick_backend, tmp_path)


def test_whisper(graphexec, tmp_path):
    """Its 3,000 frames are too many for the oracle and for a software adapter to be quick."""
    assert_agrees(graphexec, STORED / "whisper-int4-cuda", "cpu", tmp_path)


def test_a_published_graph_opens_with_the_weights_drawn_for_it(graphexec, tmp_path):
    decoder = graphexec.Decoder(skeletons.make("whisper-small-short", tmp_path), providers=["cpu"])
    assert decoder.source_shape == (80, 3000)


def test_the_manual_lists_the_families():
    page = (ROOT / "docs" / "families.md").read_text()
    listed = re.findall(r"^\| ([^|]+) \| `(\w+)` \|", page, re.M)
    assert sorted(listed) == sorted((own.title, name) for name, own in builder.FAMILIES.items())


@pytest.fixture(scope="module")
def built(lacking, tmp_path_factory):
    try:
        import onnxruntime_genai  # noqa: F401
    except ImportError:
        lacking("onnxruntime_genai", "pip install -r tests/requirements-long.txt")

    @functools.cache
    def build(family, form, *options):
        folder = tmp_path_factory.mktemp("built") / f"{family}-{form}"
        builder.build(family, folder, *form.split("-"), *options)
        return folder

    return build


# A software adapter takes seconds to compile each model, so there the forms take turns.
CASES = [
    (backend, family, form)
    for turn, family in enumerate(builder.FAMILIES)
    for form in FORMS
    for backend in ("cpu_ref", "cpu", "webgpu", "cuda")
    if backend != "webgpu" or form == FORMS[turn % len(FORMS)]
]


@pytest.mark.long
@pytest.mark.parametrize(("name", "family", "form"), CASES)
def test_every_family(graphexec, built, require, name, family, form, tmp_path):
    backend = require(name)
    assert_agrees(graphexec, built(family, form), backend, tmp_path)


@pytest.mark.long
def test_the_reference_undoes_the_builders_prepacking(built):
    def experts(*options):
        model = onnx.load(built("gptoss", "int4-cuda", *options) / "model.onnx")
        node = next(node for node in model.graph.node if node.op_type == "QMoE")
        tensor = next(own for own in model.graph.initializer if own.name == node.input[2])
        return onnx.numpy_helper.to_array(tensor)

    raw = experts("qmoe_weights_prepacked=0")
    np.testing.assert_array_equal(from_cutlass_order(experts()).ravel(), raw.ravel())
