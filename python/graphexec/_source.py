"""Where a model came from, so that a pickle can take it to another machine."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from . import _native
from ._errors import FileError
from ._options import LoadSettings

Model = str | os.PathLike[str] | bytes | bytearray | memoryview


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Source:
    path: Path | None = None
    stamp: tuple[int, int] | None = None
    contents: bytes | None = None

    @classmethod
    def of(cls, model: Model) -> Source:
        if isinstance(model, bytes | bytearray | memoryview):
            return cls(contents=bytes(model))
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not a {type(model).__name__}")
        path = Path(model).absolute()
        return cls(path, _stamp(path))

    def load(self, settings: LoadSettings) -> _native.Model:
        if self.contents is None:
            return _native.load_file(os.fsencode(self.path or ""), settings)
        if self.path and settings.data_folder is None:
            settings = settings._replace(data_folder=os.fsencode(self.path.parent))
        return _native.load_bytes(self.contents, settings)

    def packed(self) -> Source:
        """With the file's contents. External data stays where it is."""
        if self.contents is not None or self.path is None:
            return self
        if _stamp(self.path) != self.stamp:
            raise FileError(f"{self.path} has changed since the session loaded it")
        return replace(self, contents=self.path.read_bytes())

    def unpacked(self) -> Source:
        """Goes back to the file if this machine has the same one, to keep no second copy."""
        try:
            if self.path and self.path.read_bytes() == self.contents:
                return Source.of(self.path)
        except OSError:
            pass
        return self
