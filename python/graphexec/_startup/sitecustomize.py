"""Python imports this as it starts, in each process under `python -m graphexec`."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder


def _run_the_hidden_one() -> None:
    """The environment may have a module of this name too."""
    own = os.path.dirname(__file__)
    found = PathFinder.find_spec(__name__, [folder for folder in sys.path if folder != own])
    if found and found.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(found)
        found.loader.exec_module(sys.modules[__name__])


try:
    _run_the_hidden_one()
finally:
    # The program may start a Python of another environment, which is left as it is.
    if importlib.util.find_spec("graphexec"):
        importlib.import_module("graphexec").replace_onnxruntime()
