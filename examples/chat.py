"""Chats with a language model, streaming its answers.

Usage: python examples/chat.py FOLDER [--library build/libgraphexec.so]

FOLDER holds the model and its tokenizer.json. Text is the job of Hugging Face's `tokenizers`
(pip install tokenizers); graphexec sees only token ids. The prompt is in the ChatML form that Qwen
and SmolLM use.
"""

import argparse
import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, byref, c_bool, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Error(ctypes.Structure):
    _fields_ = (("status", c_int), ("message", ctypes.c_char * 1020))


class Token(ctypes.Structure):
    _fields_ = (("sequence", c_size_t), ("id", c_int64), ("is_end", c_bool))


OnToken = ctypes.CFUNCTYPE(c_bool, c_void_p, POINTER(Token))


class Generation(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("max_tokens", c_size_t),
        ("temperature", c_double),
        ("top_k", c_size_t),
        ("top_p", c_double),
        ("seed", c_uint64),
        ("ignores_end", c_bool),
        ("wants_logits", c_bool),
        ("on_token", OnToken),
        ("context", c_void_p),
    )


class Decoder:
    def __init__(self, library: str, folder: Path) -> None:
        self.library = ctypes.CDLL(library)
        self.handle = c_void_p()
        self.call("open", bytes(folder), None, byref(self.handle))

    def call(self, name: str, *arguments: object) -> None:
        error = Error()
        if getattr(self.library, f"gx_decoder_{name}")(*arguments, byref(error)):
            sys.exit(error.message.decode(errors="replace"))

    def reply(self, ids: list[int], most: int, heat: float, show: Callable[[int], None]) -> None:
        def on_token(_context: int, token: "ctypes._Pointer[Token]") -> bool:
            if not token.contents.is_end:
                show(token.contents.id)
            return True

        array = (c_int64 * len(ids))(*ids)
        self.call("append", self.handle, c_size_t(0), array, c_size_t(len(ids)))
        size = ctypes.sizeof(Generation)
        generation = Generation(size, most, heat, top_k=50, on_token=OnToken(on_token))
        self.call("generate", self.handle, byref(generation))

    def close(self) -> None:
        self.library.gx_decoder_close(self.handle)


def stream_reply(decoder: Decoder, tokenizer: Tokenizer, line: str, most: int, heat: float) -> None:
    stream = DecodeStream(skip_special_tokens=True)
    prompt = f"\n<|im_start|>user\n{line}<|im_end|>\n<|im_start|>assistant\n"
    decoder.reply(
        tokenizer.encode(prompt, add_special_tokens=False).ids,
        most,
        heat,
        lambda token: print(stream.step(tokenizer, token) or "", end="", flush=True),
    )
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description="Chats with a language model.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--library", default="build/libgraphexec.so")
    parser.add_argument("--max-tokens", type=int, default=512, help="in each answer")
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    decoder = Decoder(options.library, options.folder)
    print("> ", end="", flush=True)
    for line in sys.stdin:
        stream_reply(decoder, tokenizer, line.strip(), options.max_tokens, options.temperature)
        print("> ", end="", flush=True)
    decoder.close()


if __name__ == "__main__":
    main()
