"""Running many cases in one process, so that a failure stops no other."""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

import torch

BEGAN = time.perf_counter()


def note(text):
    print(f"{time.perf_counter() - BEGAN:5.1f} s  {text}", flush=True)


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--library", type=Path, default=Path("build/libgraphexec.so"))
    parser.add_argument("--small", action="store_true", help="rehearse on the CPU, at small sizes")
    parser.add_argument("-k", default="", help="only the cases whose names contain this")
    parser.add_argument("--resume", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.library = options.library.resolve()
    options.device = "cpu" if options.small else "cuda"
    return options


def wait():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def context_is_broken():
    try:
        wait()
    except RuntimeError:
        return True
    return False


def describe(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).parent == Path(__file__).parent][-1]
    said = " ".join(str(error).split())
    return f"line {own.lineno}, `{own.line}`: {type(error).__name__} {said[:400]}"


def chosen(cases, options):
    """The numbers and names of the cases that this process is to run."""
    return [(n, name) for n, name in enumerate(cases) if n >= options.resume and options.k in name]


def run_cases(cases, options):
    """`cases` maps names to functions, which may return a remark. Gives the exit status."""
    failures = 0
    for number, name in chosen(cases, options):
        try:
            remark = cases[name]()
            wait()
            note(f"passed {name}: {remark}" if remark else f"passed {name}")
        except Exception as error:
            failures += 1
            note(f"FAILED {name}: {describe(error)}")
            if context_is_broken():
                # Only a new process can use the GPU after a bad access.
                os.execv(sys.executable, [*sys.orig_argv, "--resume", str(number + 1)])
    count = len(chosen(cases, options))
    note(f"{count - failures} of {count} cases passed")
    return int(failures > 0 or options.resume > 0)
