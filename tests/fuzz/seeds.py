"""Writes a target's first inputs: python -m tests.fuzz.seeds TARGET FOLDER."""

import hashlib
import io
import json
import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper

DECODERS = Path(__file__).resolve().parents[1] / "decoders"


def npy():
    numbers = np.arange(6).reshape(2, 3)
    types = ["?", "i1", ">u2", "<i8", "f2", ">f4", "f8", ">c8", "c16", "U3", ">U2", "S2"]
    for index, dtype in enumerate(types):
        array = numbers.astype(dtype, order="CF"[index % 2])
        file = io.BytesIO()
        np.lib.format.write_array(file, array, version=(1 + index % 3, 0))
        yield file.getvalue()
    arrays = [numbers, numbers.astype("f2"), np.array(["a", "bc"], object)]
    values = [numpy_helper.from_array(array) for array in arrays]
    values += [numpy_helper.from_list(arrays[:1] * 2), numpy_helper.from_optional(numbers)]
    values += [numpy_helper.from_dict({1: numbers})]
    yield from (value.SerializeToString() for value in values)


def config():
    genai = json.loads((DECODERS / "qwen3-int4-cpu" / "genai_config.json").read_text())
    hub = {"num_attention_heads": 4, "hidden_size": 256, "num_key_value_heads": 2}
    hub |= {"max_position_embeddings": 64, "head_dim": 64, "eos_token_id": 2}
    gpt = {"n_head": 2, "n_embd": 128, "n_positions": 64}
    generation = {"eos_token_id": [1, 2]}
    for files in [genai], [None, hub, generation], [None, gpt]:
        text = "\f".join(json.dumps(file) if file else "" for file in files)
        yield text.encode()
        yield text.replace(",", ",\r\n").encode("utf-8-sig")
        yield text.replace('input_ids",', '\\u00e8\\t\\ud83d\\ude42",').encode()


def kernel_cache():
    yield from (b"code", bytes(range(256)), b"0" * 32 + b".kernel")


def model():
    from . import model_seeds

    return model_seeds.collect()


def main(target, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for seed in {"npy": npy, "config": config, "kernel_cache": kernel_cache, "model": model}[
        target
    ]():
        (Path(folder) / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    main(*sys.argv[1:])
