"""Chats with a language model, streaming its answers.

Usage: python examples/chat.py FOLDER

FOLDER holds the model and its tokenizer.json. Text is the job of Hugging Face's `tokenizers`
(pip install tokenizers); graphexec sees only token ids. The prompt is in the ChatML form that Qwen
and SmolLM use.
"""

import argparse
import sys
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import graphexec


def reply(
    decoder: graphexec.Decoder, tokenizer: Tokenizer, line: str, options: argparse.Namespace
) -> None:
    """The conversation so far stays in the decoder's cache, so only the new turn is read."""
    stream = DecodeStream(skip_special_tokens=True)

    def show(token: graphexec.Token) -> None:
        print(stream.step(tokenizer, token.id) or "", end="", flush=True)

    earlier = "\n" if decoder.tokens() else ""
    turn = f"{earlier}<|im_start|>user\n{line}<|im_end|>\n<|im_start|>assistant\n"
    decoder.append(tokenizer.encode(turn, add_special_tokens=False).ids)
    decoder.generate(options.max_tokens, temperature=options.temperature, on_token=show)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description="Chats with a language model.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-tokens", type=int, default=512, help="in each answer")
    parser.add_argument("--temperature", type=float, help="by default, the folder's")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    decoder = graphexec.Decoder(options.folder)
    print("> ", end="", flush=True)
    for line in sys.stdin:
        reply(decoder, tokenizer, line.strip(), options)
        print("> ", end="", flush=True)


if __name__ == "__main__":
    main()
