"""Chats with a language model, streaming its answers.

Usage: python examples/chat.py FOLDER

FOLDER holds the model, and its tokenizer with a chat template. It needs graphexec's extra `text`.
"""

import argparse
import sys
from pathlib import Path

from graphexec.text import TextModel


def show(text: str) -> None:
    print(text, end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Chats with a language model.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-tokens", type=int, default=512, help="in each answer")
    parser.add_argument("--temperature", type=float, help="by default, the folder's")
    options = parser.parse_args()
    model = TextModel(options.folder)
    messages = []
    show("> ")
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer = model.generate(
            messages, options.max_tokens, temperature=options.temperature, on_text=show
        )
        messages.append({"role": "assistant", "content": answer})
        show("\n> ")


if __name__ == "__main__":
    main()
