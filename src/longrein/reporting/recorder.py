"""Write episodes as Parquet: a row for each agent's step, and their records in the footer."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from longrein.errors import StorageError
from longrein.ledger.records import EpisodeRecord, Layout, Roster, Step
from longrein.reporting import files
from longrein.reporting.columns import NESTED, codecs_of, is_shared, labels, nested, numbers, texts
from longrein.reporting.journal import as_builtin, packed
from longrein.reporting.step_rows import FIELDS, as_rows

VERSION = 1
VERSION_KEY, LAYOUT_KEY, EPISODES_KEY = "longrein.version", "longrein.layout", "longrein.episodes"
PARTS = "part-*.parquet"
GROUP_BYTES = 2**22
PART_BYTES = 2**25
_ROW_BYTES, _RECORD_BYTES = 100, 200
_INFO = FIELDS.index("info")
_REPEATING = ["episode_id", "agent", "policy", "status", "serial", "life", "version"]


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
        self._part.add(record, as_rows(steps))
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
        self._codecs = {name: codecs_of(role) for name, role in Roster(layout).roles.items()}
        roles = list(self._codecs.values())
        used = [column for column in NESTED if any(column in role for role in roles)]
        self._shared = {column: is_shared(column, roles) for column in used}
        self._row_bytes = _ROW_BYTES + max(
            sum(codec.dtype.itemsize for codec in role.values()) for role in roles
        )
        self._rows: list[Any] = []
        self._runs: list[tuple[EpisodeRecord, int]] = []
        self._index: list[bytes] = []
        self._current: EpisodeRecord | None = None
        self._current_rows = self._group_bytes = 0
        self._writer: Any = None

    def add(self, record: EpisodeRecord, rows: list[Any]) -> None:
        """Add an episode's rows, at once or by calls in a row with the same record."""
        if record is not self._current:
            self._end_episode()
            self._current = record
            self.bytes += _RECORD_BYTES
        most = max(1, GROUP_BYTES // self._row_bytes) * len(FIELDS)
        for start in range(0, len(rows), most):
            chunk = rows[start : start + most] if len(rows) > most else rows
            count = len(chunk) // len(FIELDS)
            infos = sum(map(len, filter(None, chunk[_INFO :: len(FIELDS)])))
            self._rows += chunk
            self._runs.append((record, count))
            self._current_rows += count
            self._group_bytes += count * self._row_bytes + infos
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
            self._index.append(msgspec.json.encode(entry, enc_hook=as_builtin))
        self._current, self._current_rows = None, 0

    def _finish(self) -> None:
        self._end_episode()
        if self._rows or self._writer is None:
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
        table = self._table()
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
                    memory_pool=pa.system_memory_pool(),
                )
            self._writer.write_table(table)
        self.bytes += self._group_bytes
        self._rows, self._runs, self._group_bytes = [], [], 0

    def _table(self) -> Any:
        rows, counts = self._rows, np.array([count for _, count in self._runs], int)

        def field(name: str) -> list[Any]:
            return rows[FIELDS.index(name) :: len(FIELDS)]

        def episode_labels(values: list[str]) -> Any:
            names, codes = _coded(values)
            return labels(names, np.repeat(codes, counts))

        records = [record for record, _ in self._runs]
        policies, policy_codes = _coded(field("policy"))
        if unknown := set(policies) - self._codecs.keys():
            raise StorageError(f"cannot record policies {sorted(unknown)}: the layout lacks them")
        owners = {name: np.flatnonzero(policy_codes == code) for code, name in enumerate(policies)}
        spaces = {name: self._nested(name, field(NESTED[name]), owners) for name in self._shared}
        columns = {
            "episode_id": episode_labels([record.id for record in records]),
            "agent": labels(*_coded(field("agent"))),
            "policy": labels(policies, policy_codes),
            "t": _plain(field("t"), np.int64),
            "obs": spaces.pop("obs"),
            "action": spaces.pop("action"),
            "reward": _plain(field("reward"), np.float64),
            "next_obs": spaces.pop("next_obs"),
            "terminated": _plain(field("terminated"), np.bool_),
            "truncated": _plain(field("truncated"), np.bool_),
            "info": texts(field("info")),
            **{name: _optional(field(name)) for name in ("logp", "time", "elapsed")},
            **spaces,
            **{name: _plain(field(name), np.int64) for name in ("life", "index", "version")},
            "serial": numbers(np.repeat(np.array([r.serial for r in records], np.int64), counts)),
            "status": episode_labels([record.status for record in records]),
        }
        return pa.Table.from_arrays(list(columns.values()), list(columns))

    def _nested(self, column: str, values: list[Any], owners: dict[str, NDArray[Any]]) -> Any:
        """Policies' rows differ in size, so each policy's are converted apart, then interleaved."""
        present = None if all(values) else np.array([value is not None for value in values], bool)
        pieces = {}
        for policy, codecs in self._codecs.items():
            if codec := codecs.get(column):
                places = owners.get(policy, np.zeros(0, int))
                if present is not None:
                    places = places[present[places]]
                own = values if len(places) == len(values) else [values[i] for i in places.tolist()]
                table = np.frombuffer(b"".join(own), codec.dtype)
                pieces[policy] = nested(codec.space, table), places
        if self._shared[column]:
            return _interleaved(list(pieces.values()), len(values))
        fields = [_interleaved([piece], len(values)) for piece in pieces.values()]
        absent = None if present is None else numbers(~present)
        return pa.StructArray.from_arrays(fields, list(pieces), mask=absent)


def _interleaved(pieces: list[tuple[Any, NDArray[Any]]], length: int) -> Any:
    """Put each array's values at its places, and null everywhere else."""
    for array, places in pieces:
        if len(places) == length:
            return array
    places = np.concatenate([places for _, places in pieces])
    if not len(places):
        return pa.nulls(length, pieces[0][0].type)
    sources = np.full(length, -1)
    sources[places] = np.arange(len(places))
    return pa.concat_arrays([array for array, _ in pieces]).take(numbers(sources, sources >= 0))


def _coded(values: list[str]) -> tuple[list[str], NDArray[Any]]:
    if values and values.count(values[0]) == len(values):
        return values[:1], np.zeros(len(values), np.int32)
    codes = {name: code for code, name in enumerate(dict.fromkeys(values))}
    return list(codes), np.fromiter(map(codes.__getitem__, values), np.int32, len(values))


def _plain(values: list[Any], dtype: Any) -> Any:
    return numbers(np.fromiter(values, dtype, len(values)))


def _optional(values: list[float | None]) -> Any:
    if not values or (values[0] is None and values.count(None) == len(values)):
        return pa.nulls(len(values), pa.float64())
    array = np.fromiter(values, np.float64, len(values))
    return numbers(array, ~np.isnan(array))
