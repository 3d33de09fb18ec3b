"""The append-only file from which a trial's counters and tables can be rebuilt."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from longrein.errors import StorageError
from longrein.files import Appender
from longrein.ledger.records import EpisodeRecord, LifeRecord
from longrein.reporting.frames import frame, read_frames

VERSION = 1


class Ended(msgspec.Struct, tag=1, array_like=True):
    """A finished episode."""

    iteration: int
    time: float
    record: list[Any]
    """As `packed` gives it."""
    recorded: bool


class Reported(msgspec.Struct, tag=2, array_like=True):
    """An iteration's result."""

    time: float
    result: dict[str, Any]


class Shown(msgspec.Struct, tag=3, array_like=True):
    """The first `entries` episodes and results are in TensorBoard's files, up to this point."""

    entries: int
    file: str
    size: int


Entry = Ended | Reported | Shown

_MAGIC = b"longrein journal "
HEADER = frame(_MAGIC + str(VERSION).encode())
_ENTRIES = msgspec.msgpack.Decoder(Entry)


def read_journal(path: Path) -> Iterator[tuple[bytes, int]]:
    """The frames that follow a journal's header."""
    frames = read_frames(path)
    for header, _ in frames:
        if frame(header) != HEADER:
            found = header.removeprefix(_MAGIC)[:20].decode(errors="replace")
            raise StorageError(f"{path}: expected a journal of version {VERSION}, got {found!r}")
        yield from frames


class Journal:
    """Replay it to the end before adding to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = Appender(path)
        self._encode = msgspec.msgpack.Encoder(enc_hook=as_builtin).encode

    def last_shown(self) -> Shown:
        last = nothing = self._encode(Shown(0, "", 0))
        for payload, _ in read_journal(self.path):
            if payload.startswith(nothing[:2]):  # The array's length and its tag.
                last = payload
        return msgspec.msgpack.decode(last, type=Shown)

    def replay(self) -> Iterator[Entry]:
        end = 0
        for payload, offset in read_journal(self.path):
            end = offset
            yield _ENTRIES.decode(payload)
        self._file.cut(end)
        if not end:
            self._file.append(HEADER)

    def add(self, entry: Entry) -> None:
        self._file.append(frame(self._encode(entry)))

    def close(self) -> None:
        self._file.close()


def packed(r: EpisodeRecord, histograms: bool = True) -> list[Any]:
    """A record as it is stored: without its fields' names, which would treble its size."""
    lives = [
        (
            x.agent,
            x.policy,
            x.life,
            x.steps,
            x.reward,
            x.metrics,
            x.histograms if histograms else {},
        )
        for x in r.lives
    ]
    rest = r.training, r.timesteps, r.metrics, r.histograms if histograms else {}
    return [r.id, r.serial, r.status, r.length, r.reward, lives, *rest]


def unpacked(fields: list[Any]) -> EpisodeRecord:
    record = EpisodeRecord(*fields)
    record.lives = [LifeRecord(*life) for life in fields[5]]
    return record


def as_builtin(value: Any) -> Any:
    """What an encoder should store for a NumPy value, a path or anything else it does not know."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
