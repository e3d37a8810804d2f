"""Tiny models of each architecture that onnxruntime-genai's builder takes, as it writes them."""

import argparse
import contextlib
import io
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# The builder takes any layer with this many outputs for the head.
VOCABULARY = 176
WINDOW = 8

SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
SIZES = SPECIAL_TOKENS | {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
NAMED_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
GEMMA4 = SLIDING | {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "out_hidden_size": 64}


def rope(**parameters: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | parameters}


def long_rope() -> dict[str, Any]:
    start = {"original_max_position_embeddings": 64}
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    return start | rope(rope_type="longrope", **start, type="longrope", **factors)


GEMMA3_SPELLING = rope(rope_theta=1e6) | {"rope_local_base_freq": 1e4}
GEMMA4_SPELLING = GEMMA4 | {"per_layer_config": None}
QWEN35 = DELTA | rope(mrope_section=[2, 1, 1], mrope_interleaved=True) | {"head_dim": 32}


@dataclass(frozen=True)
class Family:
    title: str
    architecture: str
    """The class in transformers."""
    settings: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] | None = None
    """Of the encoder that the builder leaves out, if the language model is part of a larger one."""
    spelling: dict[str, Any] = field(default_factory=dict)
    """Settings as the builder looks for them, where transformers has since renamed them."""


FAMILIES = {
    "ernie": Family("ERNIE 4.5", "Ernie4_5ForCausalLM"),
    "gemma": Family("Gemma", "GemmaForCausalLM"),
    "gemma2": Family("Gemma 2", "Gemma2ForCausalLM", SLIDING),
    "gemma3": Family("Gemma 3", "Gemma3ForCausalLM", SLIDING, spelling=GEMMA3_SPELLING),
    "gemma3vl": Family(
        "Gemma 3 with vision",
        "Gemma3ForConditionalGeneration",
        SLIDING,
        VISION | {"num_attention_heads": 2},
        GEMMA3_SPELLING,
    ),
    "gemma4": Family(
        "Gemma 4", "Gemma4UnifiedForConditionalGeneration", GEMMA4, {}, GEMMA4_SPELLING
    ),
    "gemma4moe": Family(
        "Gemma 4 with experts",
        "Gemma4ForConditionalGeneration",
        GEMMA4 | NAMED_EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
        {},
        GEMMA4_SPELLING,
    ),
    "gptoss": Family("gpt-oss", "GptOssForCausalLM", SLIDING | ROUTED | {"intermediate_size": 64}),
    "granite": Family("Granite", "GraniteForCausalLM", {"residual_multiplier": 0.5}),
    "granite4": Family(
        "Granite 4",
        "GraniteMoeHybridForCausalLM",
        {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "position_embedding_type": "rope",
        },
    ),
    "hunyuan": Family("Hunyuan", "HunYuanDenseV1ForCausalLM"),
    "lfm2": Family("LFM2", "Lfm2ForCausalLM", LFM2),
    "lfm2moe": Family(
        "LFM2 with experts", "Lfm2MoeForCausalLM", LFM2 | NAMED_EXPERTS | {"num_dense_layers": 1}
    ),
    "lfm2vl": Family(
        "LFM2-VL", "Lfm2VlForConditionalGeneration", LFM2, VISION | {"num_attention_heads": 2}
    ),
    "llama": Family("Llama", "LlamaForCausalLM"),
    "mistral": Family("Mistral", "MistralForCausalLM", {"sliding_window": WINDOW}),
    "mistral3": Family(
        "Mistral 3", "Mistral3ForConditionalGeneration", {}, VISION | {"num_attention_heads": 2}
    ),
    "nemotron": Family("Nemotron", "NemotronForCausalLM", {"head_dim": 32}),
    "olmo": Family("OLMo", "OlmoForCausalLM"),
    "phi": Family("Phi-2", "PhiForCausalLM", {"hidden_size": 128, "head_dim": 32}),
    "phi3": Family("Phi-3", "Phi3ForCausalLM", {"original_max_position_embeddings": 128}),
    "phi3long": Family("Phi-3 with Long RoPE", "Phi3ForCausalLM", long_rope()),
    "qwen2": Family("Qwen2", "Qwen2ForCausalLM"),
    "qwen25vl": Family(
        "Qwen2.5-VL",
        "Qwen2_5_VLForConditionalGeneration",
        rope(mrope_section=[2, 3, 3]),
        QWEN_VISION | {"num_heads": 2},
    ),
    "qwen3": Family("Qwen3", "Qwen3ForCausalLM"),
    "qwen3vl": Family(
        "Qwen3-VL",
        "Qwen3VLForConditionalGeneration",
        rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
        QWEN_VISION | {"num_heads": 2, "deepstack_visual_indexes": []},
    ),
    "qwen35": Family(
        "Qwen3.5", "Qwen3_5ForConditionalGeneration", QWEN35, QWEN_VISION | {"num_heads": 2}
    ),
    "qwen35moe": Family(
        "Qwen3.5 with experts",
        "Qwen3_5MoeForConditionalGeneration",
        QWEN35 | NAMED_EXPERTS | {"shared_expert_intermediate_size": 64},
        QWEN_VISION | {"num_heads": 2},
    ),
    "smollm3": Family("SmolLM3", "SmolLM3ForCausalLM"),
    "whisper": Family(
        "Whisper",
        "WhisperForConditionalGeneration",
        {
            "d_model": 64,
            "num_key_value_heads": 4,
            "encoder_layers": 2,
            "decoder_layers": 2,
            "encoder_attention_heads": 4,
            "decoder_attention_heads": 4,
            "encoder_ffn_dim": 128,
            "decoder_ffn_dim": 128,
            "max_target_positions": 128,
            "decoder_start_token_id": 1,
            "suppress_tokens": None,
            "begin_suppress_tokens": None,
        },
    ),
}


def _add_mxfp4_experts(file: Path) -> None:
    """The builder takes gpt-oss's experts only in the format of the published checkpoints."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(file)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, depth, columns = tensors[name].shape
        blocks = (experts, columns, depth // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
    save_file(tensors, file, {"format": "pt"})


def new_model(family: Family, sizes: dict[str, Any]) -> Any:
    """What neither the family nor `sizes` sets has the default of transformers."""
    import transformers

    kind = getattr(transformers, family.architecture)
    settings = sizes | family.settings
    if family.vision is not None:
        parts = {"text_config": settings, "vision_config": family.vision or None}
        settings = parts | SPECIAL_TOKENS
    return kind(kind.config_class(**settings))


def write_tokenizer(folder: Path) -> None:
    """Its words are numbers."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(id): id for id in range(VOCABULARY)}, "0")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    ).save_pretrained(folder)


def _write_checkpoint(name: str, folder: Path) -> None:
    """Saves a family's model with seeded random weights."""
    import torch

    torch.manual_seed(0)
    model = new_model(FAMILIES[name], SIZES)
    with torch.no_grad():
        # Weights as small as a new model's would leave the logits nearly deaf to its layers.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    if name == "gptoss":
        _add_mxfp4_experts(folder / "model.safetensors")
    write_tokenizer(folder)


def run(
    family: Family, source: Path, folder: Path, precision: str, provider: str, *options: str
) -> None:
    """Runs the builder on a checkpoint."""
    from onnxruntime_genai.models import builder

    arguments = (None, str(source), str(folder), precision, provider, str(source / "cache"))
    parsed = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
    parsed["hf_details"]["hf_config"].get_text_config().update(family.spelling)
    builder.create_model(*arguments, **parsed)


def build(name: str, folder: Path, precision: str, provider: str, *options: str) -> None:
    """Writes a family's tiny model. The tokenizer's files are not kept."""
    with tempfile.TemporaryDirectory() as source, contextlib.redirect_stdout(io.StringIO()):
        _write_checkpoint(name, Path(source))
        run(FAMILIES[name], Path(source), folder, precision, provider, *options)
    for file in folder.iterdir():
        if ".onnx" not in file.name and file.name != "genai_config.json":
            file.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("precision", choices=["fp32", "fp16", "int4"])
    parser.add_argument("provider", choices=["cpu", "cuda"])
    parser.add_argument("options", nargs="*", help="the builder's extra options, as KEY=VALUE")
    parser.add_argument("-o", "--output", type=Path, required=True)
    arguments = parser.parse_args()
    build(
        arguments.family,
        arguments.output,
        arguments.precision,
        arguments.provider,
        *arguments.options,
    )


if __name__ == "__main__":
    main()
