"""What each key/value cache costs in memory and in perplexity, for a model's folder and a text."""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from . import program, table
from .layout import Array
from .program import Failure, Program

LAYOUTS = ["contiguous", "paged", "tiered", "tiered-int8", "tiered-int4", "basis"]
# A ring also holds a chunk of the prompt, which would dwarf a short text.
CHUNK, PAGE = 32, 16


@dataclass(frozen=True)
class Reading:
    cache_bytes: int
    log_odds: Array  # [scored tokens, vocabulary]

    def perplexity(self, tokens: list[int]) -> float:
        return float(np.exp(-self.log_odds[np.arange(len(tokens)), tokens].mean(dtype=np.float64)))

    def divergence(self, other: "Reading") -> float:
        """Kullback and Leibler's, for an average token."""
        terms = np.exp(self.log_odds) * (self.log_odds - other.log_odds)
        return float(terms.sum(dtype=np.float64)) / len(terms)


def _read(options: argparse.Namespace, layout: str, prompt: list[int], rest: list[int]) -> Reading:
    """Each scored token is a step of its own, so it sees the cache as a generated one would."""
    arguments = ["--tokens", ",".join(map(str, prompt)), "--force", ",".join(map(str, rest))]
    arguments += ["-n", str(len(rest)), "--context", str(len(prompt + rest)), "--ignore-eos"]
    arguments += ["--kv-cache", layout, "--kv-page", str(PAGE), "--chunk", str(CHUNK)]
    if layout.startswith("tiered"):
        arguments += ["--kv-hot", str(len(prompt) // 4)]
    if options.backend:
        arguments += ["-b", options.backend]
    with tempfile.TemporaryDirectory(prefix="gx-logits-") as folder:
        gx = Program(options.gx, options.timeout)
        report = gx.json("generate", options.model, *arguments, "-o", folder)
        logits = np.load(Path(folder) / "logits.npy")[:, 0]
    logits -= logits.max(-1, keepdims=True)
    return Reading(report["cache_bytes"], logits - np.log(np.exp(logits).sum(-1, keepdims=True)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m models.perplexity", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a folder with a tokenizer.json")
    add("text", type=Path)
    add("--start", default="", metavar="WORDS", help="with which the passage begins")
    add("--length", type=program.positive, default=1024, help="tokens; the second half is scored")
    add("-b", "--backend")
    program.add_arguments(parser, timeout=3600)
    return parser


def main() -> int:
    options = _parser().parse_args()
    text = " ".join(options.text.read_text().split())
    tokenizer = Tokenizer.from_file(str(options.model / "tokenizer.json"))
    passage = text[text.find(options.start) :] if options.start in text else ""
    tokens = tokenizer.encode(passage).ids[: options.length]
    if len(tokens) < max(options.length, 8):
        print("the text has no such passage, or it is too short", file=sys.stderr)
        return 2
    prompt, rest = tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]
    exact, rows = None, []
    for layout in LAYOUTS:
        try:
            reading = _read(options, layout, prompt, rest)
        except Failure as failure:
            print(f"{layout}: {failure}", file=sys.stderr)
            if not exact:
                return 1
            continue
        exact = exact or reading
        perplexity = reading.perplexity(rest)
        change = perplexity / exact.perplexity(rest) - 1
        figures = [f"{reading.cache_bytes / len(tokens):,.0f}", f"{perplexity:.3f}"]
        rows.append([layout, *figures, f"{change:+.2%}", f"{exact.divergence(reading):.1e}"])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(table.render(["cache", "bytes a token", "perplexity", "change", "divergence"], rows))
    return int(len(rows) < len(LAYOUTS))


if __name__ == "__main__":
    sys.exit(main())
