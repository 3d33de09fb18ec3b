"""Keeps recorded steps safe from a crash until they are in Parquet, and no longer.

Finished episodes go to a segment, `steps-N`, where N counts the recorded episodes before it. A
segment becomes one Parquet file of the same number, so converting it twice does no harm. The early
steps of a long episode wait in `open-SERIAL`, so that its rows end up side by side.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import Any

import msgspec

from longrein.errors import StorageError
from longrein.files import Appender, append, storing
from longrein.ledger.records import Layout, Step
from longrein.reporting.chunks import Chunk, chunk_of
from longrein.reporting.frames import frame, read_frames
from longrein.reporting.journal import HEADER, as_builtin, read_journal, unpacked

SEGMENT_BYTES = 2**25

# One for all trials, so that a large population needs no more memory than one conversion does.
_CONVERTER = ThreadPoolExecutor(1, "longrein-recorder")
_encode = msgspec.msgpack.Encoder(enc_hook=as_builtin).encode
_EPISODES = msgspec.msgpack.Decoder(tuple[list[Any], bool, Chunk])


class StepJournal:
    """`convert` may be called from any thread; the other methods, from one at a time."""

    def __init__(self, directory: Path, recording: Path) -> None:
        self.layout: Layout | None = None
        self._directory, self._recording = directory, recording
        self._episodes = 0
        self._segment: Appender | None = None
        self._first = self._bytes = self._size_before = 0
        self._spilled: dict[int, int] = {}
        self._sealed: list[tuple[Path, int]] = []
        self._converting = Lock()

    def recover(self, episodes: int) -> None:
        """Finish what an earlier process left, given how many recorded episodes it confirmed."""
        self._episodes = episodes
        for path in sorted(self._directory.glob("steps-*")):
            self._sealed.append((path, max(0, episodes - _number(path))))
        self.convert()
        with storing(self._directory):
            for path in self._directory.glob("open-*"):
                path.unlink()

    def spill(self, serial: int, steps: list[Step]) -> None:
        self._spilled[serial] = append(self._spill_path(serial), frame(_encode(chunk_of(steps))))

    def discard(self, serial: int) -> None:
        if self._spilled.pop(serial, None):
            with storing(self._directory):
                self._spill_path(serial).unlink()

    def add(self, serial: int, record: list[Any], steps: list[Step]) -> None:
        """Take a packed record and its last steps. Follow this with `confirm` or `retract`."""
        data = frame(_encode((record, serial in self._spilled, chunk_of(steps))))
        if self._segment is None:
            self._segment = Appender(self._directory / f"steps-{self._episodes:010d}")
            self._first, self._bytes = self._episodes, 0
        self._size_before = self._segment.size
        if not self._size_before:
            assert self.layout is not None
            data = HEADER + frame(_encode(self.layout)) + data
        self._segment.append(data)

    def retract(self) -> None:
        if self._segment:
            self._segment.cut(self._size_before)

    def confirm(self, serial: int) -> None:
        assert self._segment is not None
        self._episodes += 1
        self._bytes += self._segment.size - self._size_before + self._spilled.pop(serial, 0)
        if self._bytes >= SEGMENT_BYTES:
            self.seal()
            # A segment that fails stays sealed, and the next `convert` raises its error.
            with suppress(RuntimeError):  # The interpreter is shutting down.
                _CONVERTER.submit(self.convert)

    def seal(self) -> None:
        """Make every episode so far ready for `convert`."""
        if self._segment:
            self._segment.close()
            self._sealed.append((self._segment.path, self._episodes - self._first))
            self._segment = None

    def convert(self) -> None:
        with self._converting:
            while self._sealed:
                self._convert(*self._sealed[0])
                del self._sealed[0]

    def _convert(self, segment: Path, episodes: int) -> None:
        from longrein.reporting.recorder import Part, part_path

        spills = []
        payloads: Iterator[bytes] = (payload for payload, _ in read_journal(segment))
        if episodes and (first := next(payloads, None)):
            layout = msgspec.msgpack.decode(first, type=Layout)
            path = part_path(self._recording, _number(segment))
            with Part(path, layout, self._directory / "part.tmp") as part:
                for payload in islice(payloads, episodes):
                    fields, spilled, last = _EPISODES.decode(payload)
                    record = unpacked(fields)
                    if spilled:
                        spills.append(self._spill_path(record.serial))
                        for chunk, _ in read_frames(spills[-1]):
                            part.add(record, msgspec.msgpack.decode(chunk, type=Chunk))
                    part.add(record, last)
        del payloads  # Closes the segment, which Windows needs before it can be deleted.
        with storing(segment):
            for path in segment, *spills:
                path.unlink()

    def _spill_path(self, serial: int) -> Path:
        return self._directory / f"open-{serial}"


def _number(segment: Path) -> int:
    number = segment.name.removeprefix("steps-")
    if not number.isdigit():
        raise StorageError(f"{segment} does not belong in a journal's folder")
    return int(number)
