"""Compares backends with the oracle on random graphs: python -m tests.python.random_graphs."""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

from .trial import Case, Trial

BATCH = 200
# Small graphs would seldom take the kernels for large work, so some batches ask for those.
CUDA_CONFIGS = ["", "persistent_gemm", "flash_attention", "persistent_gemm #3", "#1"]


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backends", nargs="+", default=["webgpu"])
    parser.add_argument("--modes", nargs="+", default=["eager", "capture"])
    parser.add_argument("--precisions", nargs="+", default=["model"])
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--shrink", type=int, default=3, help="how many failures to shrink")
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    parser.add_argument("-o", "--output", type=Path, default=Path("build/random_graphs"))
    parser.add_argument("--gx", type=Path, default=os.environ.get("GX", "build/gx"))
    return parser.parse_args(words)


def ways_to_run(options):
    """The options of `gx test` for each combination that was asked for."""
    combinations = itertools.product(options.backends, options.modes, options.precisions)
    return [
        ["-b", backend, "--no-fallback", "--poison", "--mode", mode]
        + ["--precision", precision] * (precision != "model")
        for backend, mode, precision in combinations
    ]


def run_batch(trial, seeds, ways):
    """Yields each case that fails, with the first way in which it does and the reason."""
    cases = [Case.of_seed(seed) for seed in seeds]
    with tempfile.TemporaryDirectory() as scratch:
        trial.write_all(cases, Path(scratch))
        for way in ways:
            reasons = trial.failures(cases, Path(scratch), way)
            yield from ((case, way, reasons[case.name]) for case in cases if case.name in reasons)
            cases = [case for case in cases if case.name not in reasons]


def main(words):
    options = parse(words)
    seeds = range(options.seed, options.seed + options.count)
    failed = 0
    for start in range(0, len(seeds), BATCH):
        config = CUDA_CONFIGS[seeds[start] // BATCH % len(CUDA_CONFIGS)]
        trial = Trial(options.gx.resolve(), options.jobs, config)
        setting = f"GX_CUDA_CONFIG='{config}' and " * ("cuda" in options.backends)
        for case, way, reason in run_batch(trial, seeds[start:][:BATCH], ways_to_run(options)):
            print(f"{case.name} fails with {setting}{' '.join(way)}: {reason}", flush=True)
            failed += 1
            if failed <= options.shrink:
                smallest = trial.shrink(case, way, options.output / case.name)
                operators = " ".join(node.op_type for node in smallest.model().graph.node)
                print(f"  shrunk to {operators} in {options.output / case.name}", flush=True)
        print(f"{min(start + BATCH, len(seeds))} graphs, {failed} failed", flush=True)
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
