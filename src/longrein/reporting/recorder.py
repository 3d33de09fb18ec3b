"""Write episodes as Parquet: a row for each agent's step, and their records in the footer."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow.parquet as pq

from longrein import files
from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, Layout, Step
from longrein.reporting.chunks import Chunk, chunk_of
from longrein.reporting.journal import as_builtin, packed
from longrein.reporting.row_groups import Schema

VERSION = 1
VERSION_KEY, LAYOUT_KEY, EPISODES_KEY = "longrein.version", "longrein.layout", "longrein.episodes"
PARTS = "part-*.parquet"
GROUP_BYTES = 2**22
PART_BYTES = 2**25
_RECORD_BYTES = 200
_REPEATING = ["episode_id", "agent", "policy", "status", "serial", "life", "version"]
_encode = msgspec.json.Encoder(enc_hook=as_builtin).encode


def part_path(directory: Path, first_episode: int) -> Path:
    return directory / f"part-{first_episode:010d}.parquet"


class Recorder:
    """Writes a new recording from whole episodes. Use it as a context manager, or close it."""

    def __init__(self, directory: Path, layout: Layout) -> None:
        self._directory, self._layout = Path(directory), layout
        if any(self._directory.glob(PARTS)):
            raise StorageError(f"{directory} already holds a recording; choose another folder")
        self._part: Part | None = None
        self._episodes = 0

    def add(self, record: EpisodeRecord, steps: list[Step]) -> None:
        if self._part is None:
            path = part_path(self._directory, self._episodes)
            self._part = Part(path, self._layout, self._directory / ".part.tmp")
        most = max(1, GROUP_BYTES // (2 * len(steps[0].obs))) if steps else 1
        for start in range(0, len(steps) or 1, most):
            self._part.add(record, chunk_of(steps[start : start + most]))
        self._episodes += 1
        if self._part.bytes >= PART_BYTES:
            self.close()

    def close(self) -> None:
        self.__exit__(None)

    def __enter__(self) -> Recorder:
        return self

    def __exit__(self, *failure: Any) -> None:
        part, self._part = self._part, None
        if part:
            part.__exit__(*failure)


class Part:
    """One Parquet file, written at `draft` and moved to `path` when its `with` block succeeds."""

    def __init__(self, path: Path, layout: Layout, draft: Path) -> None:
        self.bytes = 0
        self._path, self._layout, self._draft = path, layout, draft
        self._schema = Schema(layout)
        self._records: list[EpisodeRecord] = []
        self._chunks: list[Chunk] = []
        self._index: list[bytes] = []
        self._current: EpisodeRecord | None = None
        self._current_rows = self._group_bytes = 0
        self._writer: Any = None

    def add(self, record: EpisodeRecord, chunk: Chunk) -> None:
        """Add an episode's steps, at once or by calls in a row with the same record."""
        if record is not self._current:
            self._end_episode()
            self._current = record
            self.bytes += _RECORD_BYTES
        if chunk.scalars:
            self._records.append(record)
            self._chunks.append(chunk)
            self._current_rows += chunk.steps
            self._group_bytes += chunk.size
            if self._group_bytes >= GROUP_BYTES:
                self._write_group()

    def __enter__(self) -> Part:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        try:
            if failure is None and self._current is not None:
                self._finish()
        finally:
            with suppress(OSError):
                if self._writer is not None:
                    self._writer.close()
            with suppress(OSError):
                self._draft.unlink()

    def _end_episode(self) -> None:
        if self._current is not None:
            entry = self._current_rows, packed(self._current, histograms=False)
            self._index.append(_encode(entry))
        self._current, self._current_rows = None, 0

    def _finish(self) -> None:
        self._end_episode()
        if self._chunks or self._writer is None:
            self._write_group()
        footer = {
            VERSION_KEY: str(VERSION).encode(),
            LAYOUT_KEY: msgspec.json.encode(self._layout),
            EPISODES_KEY: b"[" + b",".join(self._index) + b"]",
        }
        with files.storing(self._path):
            self._writer.add_key_value_metadata(footer)
            self._writer.close()
            files.sync(self._draft)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._draft.replace(self._path)
        files.sync(self._path.parent)

    def _write_group(self) -> None:
        table = self._schema.table(self._records, self._chunks)
        with files.storing(self._path):
            if self._writer is None:
                self._draft.parent.mkdir(parents=True, exist_ok=True)
                self._writer = pq.ParquetWriter(
                    self._draft,
                    table.schema,
                    compression="zstd",
                    use_dictionary=_REPEATING,
                    write_statistics=["serial"],
                    write_page_checksum=True,
                    store_schema=False,
                )
            self._writer.write_table(table)
        self.bytes += self._group_bytes
        self._records, self._chunks, self._group_bytes = [], [], 0
