"""A decoder's step, whose attention kernel also normalises, rotates and appends."""

from dataclasses import replace

import numpy as np
import pytest

from models import decoders, reference
from models.reference import whole_sequence_logits

QWEN = decoders.ARCHITECTURES["qwen3-tiny"]
SHAPES = {
    "two-in-a-group": QWEN,
    "ragged-heads": replace(QWEN, heads=3, cache_heads=1, head_size=80),
    "wide-heads": replace(QWEN, heads=2, cache_heads=2, head_size=128),
    "many-in-a-group": replace(QWEN, family="llama", heads=14, cache_heads=1, head_size=16),
}


def joined(tokens):
    return ",".join(map(str, tokens))


def check_steps(gx, device, folder, sizes, form, lengths, batch, *more):
    decoders.write_folder(folder, sizes, decoders.FORMS[form])
    random = np.random.default_rng(0)
    prompts = [random.integers(sizes.vocabulary, size=length).tolist() for length in lengths]
    words = [word for prompt in prompts for word in ("--tokens", joined(prompt))]
    arguments = ["--batch", batch, "-n", 6, "--ignore-eos", "-o", folder, "--no-fallback"]
    report = gx.json("generate", folder, *words, *arguments, *more, "-b", device)
    logits = np.load(folder / "logits.npy")
    for row in {*range(len(prompts)), batch - 1}:
        tokens = prompts[row % len(prompts)] + report["sequences"][row][:-1]
        expected = whole_sequence_logits(folder / decoders.REFERENCE_FILE, sizes, tokens)[-6:]
        errors = map(reference.relative_error, logits[:, row], expected)
        assert max(errors) < (1e-4 if form == "fp32" else 5e-3)


@pytest.mark.parametrize("shape", list(SHAPES)[1:])
def test_steps_match_onnx_runtime(gx, device, tmp_path, shape):
    check_steps(gx, device, tmp_path / "model", SHAPES[shape], "fp16", [14, 3], 2)


def test_webgpu_joins_the_keys_of_several_workgroups(gx, webgpu_as_on_a_gpu, tmp_path):
    sizes = replace(QWEN, layers=1)
    check_steps(gx, webgpu_as_on_a_gpu, tmp_path / "model", sizes, "fp16", [140], 1)


@pytest.mark.parametrize("form", ["fp16", "fp32"])
@pytest.mark.parametrize(("lengths", "batch"), [([125], 1), ([1010], 1), ([509, 126, 2], 40)])
def test_the_newest_key_may_lie_in_any_tile(gx, gpu, tmp_path, form, lengths, batch):
    check_steps(gx, gpu, tmp_path / "model", QWEN, form, lengths, batch)


@pytest.mark.parametrize("page", [64, 24])
def test_paged_prompts_and_a_large_batch_of_unlike_lengths(gx, require, tmp_path, page):
    """Prompts take flash attention, and steps stream each sequence from its own first key."""
    sizes = replace(SHAPES["wide-heads"], heads=8, layers=2)
    more = ["--kv-cache", "paged", "--kv-page", page, "--chunk", 600, "--poison"]
    check_steps(gx, require("cuda"), tmp_path / "model", sizes, "fp16", [900, 126, 1], 140, *more)


@pytest.mark.parametrize(
    ("shape", "form", "target"),
    [
        ("two-in-a-group", "int4", "sm_90"),
        ("many-in-a-group", "fp16", "sm_80"),
        ("ragged-heads", "fp16", "sm_90"),
    ],
)
def test_a_layer_is_five_launches_on_cuda(gx, nvrtc, tmp_path, shape, form, target):
    sizes = SHAPES[shape]
    folder = decoders.write_folder(tmp_path / "model", sizes, decoders.FORMS[form])
    step = gx.json("generate", folder, "--tokens", "1,2,3", "-b", "cuda", "--target", target)[
        "step"
    ]
    layer = ["matmul", "attention", "matmul", "matmul", "matmul"]
    assert [launch["kind"] for launch in step["steps"][1:-3]] == layer * sizes.layers
    # The tied table is kept once.
    assert step["weight_bytes"] <= (folder / "model.onnx.data").stat().st_size


def test_a_prompt_gets_logits_for_its_last_token_only(gx, tmp_path):
    """All 500 tokens' logits would take 131 MB."""
    sizes = replace(QWEN, layers=1, vocabulary=65536)
    folder = decoders.write_folder(tmp_path / "model", sizes, decoders.FORMS["int4fp32"])
    arguments = ["--tokens", joined(range(500)), "-n", 1, "--profile", "-b", "cpu"]
    prefill = gx.json("generate", folder, *arguments)["prefill"]
    assert "/lm_head/MatMul_Q4" in [node for launch in prefill["steps"] for node in launch["nodes"]]
    assert prefill["working_bytes"] < 10e6
