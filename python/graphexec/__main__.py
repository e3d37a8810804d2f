"""usage: python -m graphexec [--profile PREFIX] (SCRIPT | -m MODULE | -c CODE) [ARGUMENT...]

Runs a program that was written for ONNX Runtime on graphexec, as it does the Python processes
that the program starts. With --profile, each session writes a trace to PREFIX_<time>.json.
"""

import os
import sys
from pathlib import Path

from ._profile import VARIABLE


def _interpreter_options() -> list[str]:
    """What stood between `python` and `-m graphexec`."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    last = module.removesuffix("graphexec") or options.pop()
    return options if last == "-m" else [*options, last.removesuffix("m")]


def main(arguments: list[str]) -> int:
    """Python itself runs the program, so that nothing else about it changes."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    if arguments[:1] == ["--profile"] and len(arguments) > 1:
        os.environ[VARIABLE] = os.path.abspath(arguments[1])
        arguments = arguments[2:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-m", "-c")):
        print(__doc__, end="", file=sys.stderr)
        return 2
    if sys.flags.ignore_environment or sys.flags.no_site:
        print("graphexec: under -E, -I or -S, call replace_onnxruntime() instead", file=sys.stderr)
        return 2
    package = Path(__file__).parent
    folders = [str(package / "_startup"), os.environ.get("PYTHONPATH", "")]
    if package.parent == Path.cwd():  # where only -m looks
        folders.append(str(package.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return os.execv(sys.executable, [sys.executable, *_interpreter_options(), *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
