"""Times decoding in each format that `gx quantize` writes, beside int4, from one float16 model."""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from models import decoders, program, reference
from models.program import Failure, Program

from . import turns
from .decode import TIMED_TOKENS, TOLERANCE
from .decoder_case import DecoderCase

FORMATS = ("int4", "nf4", "fp4", "q4_k")
CHECKED_PROMPT, CHECKED_STEPS = 16, 2


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options = options
        self.scratch = scratch
        self.gx = Program(options.gx, options.timeout)
        self.case = DecoderCase(f"{options.model}-fp16", options.output, options.context)
        decoders.make(self.case.name, options.output)

    def generate(self, form: str, backend: str, prompt: int, count: int, *more: Any) -> Any:
        tokens = ["--tokens", ",".join(map(str, self.case.tokens(prompt))), "--ignore-eos"]
        length = ["-n", str(count), "--context", str(prompt + count)]
        placement = ["-b", backend, "--no-fallback"]
        return self.gx.json("generate", self.scratch / form, *tokens, *length, *placement, *more)

    def logits(self, form: str, backend: str) -> Any:
        folder = self.scratch / f"{form}-{backend}"
        forced = ",".join(map(str, range(CHECKED_STEPS)))
        self.generate(form, backend, CHECKED_PROMPT, CHECKED_STEPS, "--force", forced, "-o", folder)
        return np.load(folder / "logits.npy")

    def prepare(self, form: str) -> float:
        """Returns the error of the logits against the CPU's. ONNX Runtime cannot run Q4_K."""
        self.gx.json("quantize", self.case.folder, "-o", self.scratch / form, "--format", form)
        both = [self.logits(form, backend) for backend in (self.options.backend, "cpu")]
        return max(reference.relative_error(*step) for step in zip(*both, strict=True))

    def time(self, form: str) -> Any:
        options = self.options
        return self.generate(form, options.backend, options.context, TIMED_TOKENS, "--runs", "9")

    def run(self) -> bool:
        with ThreadPoolExecutor(len(self.options.formats)) as pool:
            errors = {form: pool.submit(self.prepare, form) for form in self.options.formats}
        turns.begin_timing()
        speeds: dict[str, float] = {}
        for form, pending in errors.items():
            try:
                if not (error := pending.result()) <= TOLERANCE:
                    raise Failure(f"the logits differ from the CPU's by {error:.1e}")
                report = self.time(form)
            except Failure as failure:
                print(f"{form}: {failure}", file=sys.stderr)
                continue
            speed = speeds[form] = report["tokens_per_s"]
            share = f" ({speed / speeds['int4']:.0%} of int4)" if "int4" in speeds else ""
            print(
                f"{form:5} {speed:6.0f} tokens/s{share}, prefill {report['prefill_ms']:.2f} ms,"
                f" {report['launches']} launches, logits within {error:.1e}",
                flush=True,
            )
        return len(speeds) == len(errors)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.formats", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="qwen3-0.6b", choices=decoders.ARCHITECTURES)
    add("--formats", nargs="+", default=FORMATS, choices=[*FORMATS, "int8"])
    add("--context", type=program.positive, default=512, metavar="N", help="the prompt's tokens")
    add("-b", "--backend", default="cuda")
    add("-o", "--output", type=Path, default=decoders.CACHE, metavar="DIR", help="keeps the model")
    program.add_arguments(parser, timeout=180)
    turns.begin_preparing()
    with tempfile.TemporaryDirectory(prefix="gx-formats-") as scratch:
        return int(not Comparison(parser.parse_args(), Path(scratch)).run())


if __name__ == "__main__":
    sys.exit(main())
