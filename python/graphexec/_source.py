"""Where a model came from, so that a pickle can take it to another machine."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from . import _native
from ._errors import FileError
from ._options import LoadSettings, RunSettings

Model = str | os.PathLike[str] | bytes | bytearray | memoryview
Stamp = tuple[int, int] | None


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Source:
    path: Path | None = None
    stamp: Stamp = None
    contents: bytes | None = None

    @classmethod
    def of(cls, model: Model) -> Source:
        if isinstance(model, bytes | bytearray | memoryview):
            return cls(contents=bytes(model))
        if not isinstance(model, str | os.PathLike):
            raise TypeError(f"a model is a path or bytes, not a {type(model).__name__}")
        path = Path(model).absolute()
        return cls(path, _stamp(path))

    def load(self, settings: LoadSettings, *run: RunSettings) -> _native.Model:
        """The GPU of `run`, if that is given, starts meanwhile."""
        if self.contents is not None and self.path and settings.data_folder is None:
            settings = settings._replace(data_folder=os.fsencode(self.path.parent))
        return _native.load(os.fsencode(self.path or ""), self.contents, settings, *run)

    def packed(self) -> tuple[str | None, bytes]:
        """The path, if any, and the model's bytes. External data stays where it is."""
        if self.contents is not None or self.path is None:
            return str(self.path) if self.path else None, self.contents or b""
        if _stamp(self.path) != self.stamp:
            raise FileError(f"{self.path} has changed since the session loaded it")
        return str(self.path), self.path.read_bytes()

    @classmethod
    def unpacked(cls, path: str | None, contents: bytes) -> Source:
        """Goes back to the file if this machine has the same one, to keep no second copy."""
        with contextlib.suppress(OSError):
            if path and Path(path).read_bytes() == contents:
                return cls.of(path)
        return cls(Path(path) if path else None, contents=contents)


class DataFile:
    """A file of external data. A pickle carries only its fingerprint."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.stamp = _stamp(self.path)

    @functools.cached_property
    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            while part := file.read(1 << 20):
                digest.update(part)
        if _stamp(self.path) != self.stamp:
            raise FileError(f"{self.path} has changed since the session loaded it")
        return digest.digest()

    def fingerprint(self) -> tuple[Stamp, bytes]:
        return self.stamp, self._digest

    def expect(self, stamp: Stamp, digest: bytes) -> None:
        """A copy on another machine has another time, and so is read."""
        if stamp != self.stamp and digest != self._digest:
            raise FileError(f"{self.path} differs from the data of the session that was pickled")
