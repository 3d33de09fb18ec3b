"""Checksummed frames, end to end in a file: the TFRecord format, which TensorBoard reads too."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from google_crc32c import value as crc32c

from longrein.errors import StorageError
from longrein.files import storing

_LENGTH, _CHECK = struct.Struct("<Q"), struct.Struct("<I")
_HEAD = _LENGTH.size + _CHECK.size


def frame(payload: bytes) -> bytes:
    return b"".join((_head(len(payload)), payload, _check(payload)))


def read_frames(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each payload, with the offset at which its frame ends.

    A last frame that a crash cut short is left out. Damage anywhere else is an error.
    """
    with storing(path, "read"), path.open("rb", buffering=2**20) as file:
        end = 0
        while len(head := file.read(_HEAD)) == _HEAD:
            (length,) = _LENGTH.unpack_from(head)
            if head == _head(length):
                payload = file.read(length)
                if file.read(_CHECK.size) == _check(payload):
                    end += _HEAD + length + _CHECK.size
                    yield payload, end
                    continue
            # A power cut can leave zeros where the last writes should be.
            if any(block.strip(b"\0") for block in iter(partial(file.read, 2**16), b"")):
                raise StorageError(f"{path} is damaged: the checksum at byte {end} does not match")
            return


@lru_cache(maxsize=1024)
def _head(length: int) -> bytes:
    packed = _LENGTH.pack(length)
    return packed + _check(packed)


def _check(data: bytes) -> bytes:
    crc = crc32c(data)
    return _CHECK.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
