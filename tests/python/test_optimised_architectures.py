"""Tiny models of real architectures, after ONNX Runtime's optimiser for each. It has no CPU kernels
for much of what that writes, so the expected outputs are its own for the model as exported."""

import copy
import functools

import numpy as np
import pytest
from harness import ort_outputs

from models import graphs

pytestmark = pytest.mark.long

HEADS, WIDTH, WORDS = 2, 32, 50
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": HEADS, "hidden_size": WIDTH}
TEXT_MODELS = {
    "bert": ("BertModel", {"intermediate_size": 64}),
    "clip": ("CLIPTextModel", {"intermediate_size": 64}),
    "gpt2": ("GPT2Model", {"use_cache": False}),
    "t5": ("T5EncoderModel", {"d_kv": WIDTH // HEADS, "d_ff": 64}),
}
IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
WRITTEN = {
    "bert": {"Attention", "BiasGelu", "EmbedLayerNormalization"},
    "clip": {"QuickGelu", "SkipLayerNormalization"},
    "gpt2": {"GemmFastGelu", "SkipLayerNormalization"},
    "t5": {"SkipSimplifiedLayerNormalization"},
    "unet": {"BiasAdd", "BiasSplitGelu", "GroupNorm", "MultiHeadAttention", "SkipGroupNorm"},
    "vae": {"GroupNorm", "NhwcConv", "SkipGroupNorm"},
}


def text_network(rng, name, sizes):
    import transformers

    kind = getattr(transformers, name)
    config = kind.config_class(vocab_size=WORDS, attn_implementation="eager", **LAYERS, **sizes)
    mask = np.int64(np.arange(20) < [[20], [15]])
    feed = {"input_ids": rng.integers(3, WORDS, mask.shape), "attention_mask": mask}
    axes = {name: {0: "batch", 1: "length"} for name in feed}
    return kind(config), lambda module, **feed: module(**feed)[:1], feed, axes


def unet(rng):
    import diffusers

    module = diffusers.UNet2DConditionModel(
        block_out_channels=(WIDTH, WIDTH),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=HEADS,
        norm_num_groups=8,
    )
    module.set_default_attn_processor()
    shapes = {"sample": (2, 4, 8, 8), "timestep": (2,), "encoder_hidden_states": (2, 5, 16)}
    feed = {name: np.float32(rng.standard_normal(shape)) for name, shape in shapes.items()}
    axes = {name: {0: "batch"} for name in feed} | {"sample": IMAGE_AXES}
    return module, lambda module, **feed: module(**feed)[:1], feed, axes


def vae(rng):
    import diffusers

    module = diffusers.AutoencoderKL(
        block_out_channels=(WIDTH, WIDTH),
        down_block_types=2 * ("DownEncoderBlock2D",),
        up_block_types=2 * ("UpDecoderBlock2D",),
        norm_num_groups=8,
    )
    feed = {"z": np.float32(rng.standard_normal((2, 4, 6, 6)))}
    return module, lambda module, z: module.decode(z)[:1], feed, {"z": IMAGE_AXES}


@functools.cache
def optimised(kind):
    """The optimiser's model, a feed, and the expected outputs."""
    import torch
    from onnxruntime.transformers import fusion_options, optimizer

    from models import export

    torch.manual_seed(0)
    rng, is_text = np.random.default_rng(0), kind in TEXT_MODELS
    module, call, feed, axes = (
        text_network(rng, *TEXT_MODELS[kind]) if is_text else {"unet": unet, "vae": vae}[kind](rng)
    )
    for parameter in module.parameters():  # biases start as zeros, which would hide faults
        parameter.data += 0.1 * torch.randn_like(parameter)
    model = export.export(export.Network(module, call, ["y"], [feed], axes), "torchscript", False)
    expected = ort_outputs(model, feed)
    options = fusion_options.FusionOptions(kind)
    options.enable_gemm_fast_gelu = True
    sizes = {"num_heads": HEADS, "hidden_size": WIDTH} if is_text else {}
    result = optimizer.optimize_by_fusion(model, kind, optimization_options=options, **sizes)
    result.topological_sort()
    return result, feed, expected


@pytest.mark.parametrize("kind", WRITTEN)
def test_what_the_optimiser_writes_gives_the_same_outputs(gx, backend, kind):
    result, feed, expected = optimised(kind)
    assert WRITTEN[kind] <= set(graphs.operators(result.model))
    gx.matches(result.model, feed, backend, expected=expected, rtol=1e-3, atol=3e-4)


def test_a_unet_that_it_converts_to_half_precision(gx, backend):
    result, feed, expected = copy.deepcopy(optimised("unet"))
    result.convert_float_to_float16(keep_io_types=True)
    gx.matches(result.model, feed, backend, expected=expected, rtol=2e-2, atol=5e-2)


def test_bert_in_packing_mode(gx, backend):
    from onnxruntime.transformers import convert_to_packing_mode, onnx_model

    result, feed, (expected,) = copy.deepcopy(optimised("bert"))
    packed = onnx_model.OnnxModel(result.model)
    convert_to_packing_mode.PackingMode(packed).convert()
    assert {"RemovePadding", "PackedAttention"} <= set(graphs.operators(packed.model))
    expected *= feed["attention_mask"][..., None]
    gx.matches(packed.model, feed, backend, expected=[expected], rtol=1e-3, atol=3e-4)
