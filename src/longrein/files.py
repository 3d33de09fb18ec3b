"""Write files so that a failure spoils nothing that was there, and says what went wrong."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from longrein.errors import StorageError


def storage_error(verb: str, path: Path, error: OSError) -> StorageError:
    return StorageError(f"cannot {verb} {path}: {error.strerror or error}")


@contextmanager
def storing(path: Path, verb: str = "write") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise storage_error(verb, path, error) from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole."""
    draft = path.with_name(f".{path.name}.tmp")
    with storing(path):
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


class Appender:
    """An open file that grows by whole pieces, or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with storing(path):
            self._file = path.open("ab", buffering=0)
            self.size = self._file.seek(0, os.SEEK_END)

    def append(self, data: bytes) -> None:
        try:
            written = self._file.write(data)
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            with suppress(StorageError):
                self.cut(self.size)
            raise storage_error("write", self.path, error) from None
        self.size += written

    def cut(self, size: int) -> None:
        with storing(self.path):
            self._file.truncate(size)
        self.size = size

    def close(self) -> None:
        self._file.close()


def append(path: Path, data: bytes) -> int:
    """Add all of `data` to a file, or none of it, and return the file's size."""
    file = Appender(path)
    try:
        file.append(data)
    finally:
        file.close()
    return file.size


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    folder = path.is_dir()
    if folder and os.name == "nt":
        return
    with storing(path):
        descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
