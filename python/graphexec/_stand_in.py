"""Standing in for ONNX Runtime under packages that import it themselves."""

import functools
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ._errors import Error

NAME = "onnxruntime"
# The release whose interface we are tested against. Clients compare it with the least they need.
VERSION = "1.32.0"
_DISTRIBUTIONS = (NAME, f"{NAME}-gpu")
_CAPI = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")
_OUR_TOOLS = str(Path(__file__).with_name("_onnxruntime_tools"))


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._texts = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    """Some clients ask for the installed version before they import, and install what is missing.

    A listing of all distributions, such as pip's, gets nothing from here.
    """

    def find_spec(self, *arguments: object, **keywords: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        name = (getattr(context, "name", None) or "").lower().replace("_", "-")
        if name in _DISTRIBUTIONS:
            yield _Distribution(name)


def _installed_folders() -> list[str]:
    found = PathFinder.find_spec(NAME)
    return list(found.submodule_search_locations or []) if found and found.origin else []


@functools.cache
def installed_extension() -> ModuleType | None:
    """The compiled half of an installed ONNX Runtime, which a few of its tools call."""
    folders = [os.path.join(folder, "capi") for folder in _installed_folders()]
    found = PathFinder.find_spec("onnxruntime_pybind11_state", folders)
    if not found or not found.loader:
        return None
    extension = importlib.util.module_from_spec(found)
    found.loader.exec_module(extension)
    return extension


def _make_module(package: ModuleType) -> ModuleType:
    """Its submodules, other than `capi`, are those of the installed package or else our own few."""
    spec = ModuleSpec(NAME, None, origin=package.__file__, is_package=True)
    spec.submodule_search_locations = _installed_folders() or [_OUR_TOOLS]
    module = importlib.util.module_from_spec(spec)
    vars(module).update(
        {name: getattr(package, name) for name in package.__all__},
        __file__=package.__file__,
        __version__=VERSION,
        get_version_string=lambda: VERSION,
    )
    return module


def replace_onnxruntime() -> None:
    """Makes `import onnxruntime` give graphexec in this process. Call it before that import."""
    package = sys.modules["graphexec"]
    if imported := sys.modules.get(NAME):
        if getattr(imported, "capi", None) is not package.capi:
            raise Error("onnxruntime is already imported: call replace_onnxruntime() before that")
        return
    sys.modules[NAME] = _make_module(package)
    sys.modules[f"{NAME}.capi"] = package.capi
    sys.modules.update({f"{NAME}.capi.{name}": getattr(package.capi, name) for name in _CAPI})
    sys.meta_path.insert(0, _Finder())
