"""Find a recording's files, and read their rows in blocks that hold whole episodes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, Layout
from longrein.reporting.columns import as_numpy, fill, numbers, validity
from longrein.reporting.journal import unpacked
from longrein.reporting.recorder import EPISODES_KEY, LAYOUT_KEY, PARTS, VERSION, VERSION_KEY
from longrein.reporting.row_groups import Schema
from longrein.reporting.tables import trial_folders, trial_index

_INDEX = msgspec.json.Decoder(list[msgspec.Raw])
_ENTRY = msgspec.json.Decoder(tuple[int, list[Any]])


def recording_files(path: Path) -> list[Path]:
    """The files of a run, a trial or a recording, in the order in which they were written."""
    if path.is_file():
        return [path]
    trials = [trial / "recording" for trial in trial_folders(path).values()]
    folders = [path, path / "recording", *trials]
    found = [file for folder in folders for file in sorted(folder.glob(PARTS))]
    if not found:
        cause = "was the run started with record = true?" if path.exists() else "it does not exist"
        raise StorageError(f"no recording in {path}: {cause}")
    return found


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is not a readable recording: {error}") from None


class RecordingFile:
    def __init__(self, path: Path) -> None:
        self.path, self.trial = path, trial_index(path.absolute().parent.parent)
        with _reading(path):
            self._metadata = pq.read_metadata(path)
            self._footer = {k.decode(): v for k, v in (self._metadata.metadata or {}).items()}
            version = self._footer.get(VERSION_KEY, b"none").decode()
            if version != str(VERSION):
                raise ValueError(f"expected format version {VERSION}, got {version[:20]}")
            self.layout = msgspec.json.decode(self._footer[LAYOUT_KEY], type=Layout)
        self.schema = Schema(self.layout)

    def index(self, last: int = 0) -> Iterator[tuple[EpisodeRecord, int]]:
        """Each episode's record, or only the `last` few, with its number of rows."""
        with _reading(self.path):
            for entry in _INDEX.decode(self._footer[EPISODES_KEY])[-last:]:
                rows, fields = _ENTRY.decode(entry)
                yield unpacked(fields), rows

    def find(self, serial: int) -> tuple[EpisodeRecord, int, int] | None:
        """An episode's record, its first row and its number of rows."""
        if b',%d,"' % serial not in self._footer.get(EPISODES_KEY, b""):  # Rules most files out.
            return None
        first = 0
        for record, rows in self.index():
            if record.serial == serial:
                return record, first, rows
            first += rows
        return None

    def episodes(self) -> Iterator[tuple[EpisodeRecord, Block, int, int]]:
        """Each episode's record, the block that holds it, and where its rows start and stop."""
        with _reading(self.path), self._open() as file:
            groups = iter(range(file.num_row_groups))
            block, start = Block(self, self._group(file, next(groups))), 0
            for record, rows in self.index():
                if start + rows > block.size:
                    tables = [block.table[start:]] if start < block.size else []
                    missing = start + rows - block.size
                    while missing > 0:
                        if (group := next(groups, None)) is None:
                            raise ValueError("it has fewer rows than its footer lists")
                        tables.append(self._group(file, group))
                        missing -= tables[-1].num_rows
                    block, start = Block(self, pa.concat_tables(tables)), 0
                yield record, block, start, start + rows
                start += rows

    def rows(self, start: int, count: int) -> Block:
        """Some of the file's rows, without reading the other row groups."""
        with _reading(self.path), self._open() as file:
            tables, first = [], 0
            for group in range(file.num_row_groups):
                size = self._metadata.row_group(group).num_rows
                if first < start + count and start < first + size:
                    table = self._group(file, group)
                    tables.append(table[max(0, start - first) : start + count - first])
                first += size
            return Block(self, pa.concat_tables(tables))

    def _open(self) -> Any:
        return pq.ParquetFile(
            self.path,
            metadata=self._metadata,
            read_dictionary=["agent", "policy"],
            page_checksum_verification=True,
        )

    def _group(self, file: Any, group: int) -> Any:
        unread = ("episode_id", "serial", "status")
        names = [name for name in file.schema_arrow.names if name not in unread]
        return file.read_row_group(group, columns=names, use_threads=False)


class Block:
    """Rows of one file. Each column becomes NumPy when it is first asked for."""

    def __init__(self, file: RecordingFile, table: Any) -> None:
        self.file, self.table, self.size = file, table, table.num_rows
        self._cache: dict[Any, Any] = {}

    def plain(self, column: str) -> NDArray[Any]:
        """A column of numbers, with NaN for null."""
        values: NDArray[Any] | None = self._cache.get(column)
        if values is None:
            array = self._array(column)
            values = as_numpy(array)
            values = (
                np.where(validity(array), values, np.nan) if array.null_count else values.copy()
            )
            self._cache[column] = values
        return values

    def present(self, column: str) -> NDArray[np.bool_]:
        if (column, bool) not in self._cache:
            known = column in self.table.column_names
            flags = validity(self._array(column)) if known else np.zeros(self.size, bool)
            self._cache[column, bool] = flags
        found: NDArray[np.bool_] = self._cache[column, bool]
        return found

    def values(self, column: str) -> list[Any]:
        """A flat column as Python values, with None for null."""
        if (column, list) not in self._cache:
            array = self._array(column)
            if array.null_count == self.size:
                values = [None] * self.size
            elif pa.types.is_dictionary(array.type):
                names = np.array(array.dictionary.to_pylist(), object)
                values = names[as_numpy(array.indices)].tolist()
            elif array.null_count or column == "info":
                values = array.to_pylist()
            else:
                values = as_numpy(array).tolist()
            self._cache[column, list] = values
        found: list[Any] = self._cache[column, list]
        return found

    def packed(self, column: str, policy: str) -> NDArray[Any]:
        """A policy's rows of a nested column, in its codec's dtype, with zeros for null."""
        table: NDArray[Any] | None = self._cache.get((column, policy))
        if table is None:
            codec, array = self.file.schema.codecs[column][policy], self._array(column)
            own = self.owned(policy)
            present = self.present(column)[own]
            table = np.zeros(np.count_nonzero(present), codec.dtype)
            if len(table):
                array = array if self.file.schema.shared[column] else array.field(policy)
                with _reading(self.file.path):
                    whole = len(table) == self.size
                    fill(codec.space, array if whole else array.take(numbers(own[present])), table)
            if len(table) < len(own):
                table, filled = np.zeros(len(own), codec.dtype), table
                table[present] = filled
            self._cache[column, policy] = table
        return table

    def owned(self, policy: str) -> NDArray[Any]:
        """Which rows are a policy's."""
        return self._owners.get(policy, np.zeros(0, int))

    @cached_property
    def ranks(self) -> NDArray[Any] | None:
        """Each row's place among its policy's rows. None if one policy has them all."""
        if len(self._owners) < 2:
            return None
        ranks = np.zeros(self.size, int)
        for rows in self._owners.values():
            ranks[rows] = np.arange(len(rows))
        return ranks

    @cached_property
    def _owners(self) -> dict[str, NDArray[Any]]:
        array = self._array("policy")
        codes, names = as_numpy(array.indices), array.dictionary.to_pylist()
        return {name: np.flatnonzero(codes == code) for code, name in enumerate(names)}

    def _array(self, column: str) -> Any:
        chunks = self.table[column]
        return chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
