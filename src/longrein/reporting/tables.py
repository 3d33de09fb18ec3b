"""A run's results as Arrow tables, which pandas, Polars and DuckDB take as they are."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv

from longrein.errors import StorageError
from longrein.files import storing
from longrein.reporting.columns import numbers

_TEXT = dict.fromkeys(("episode_id", "agent", "policy", "status", "case", "statistic"), pa.string())


class Run:
    """Each table is read when it is first used, and holds every trial's rows."""

    def __init__(self, path: Path, trials: dict[int, Path]) -> None:
        self.path, self.trials = path, trials

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}: results, episodes, agents, lineage)"

    @cached_property
    def results(self) -> Any:
        """A row for each iteration."""
        return self._stacked("progress.csv")

    @cached_property
    def episodes(self) -> Any:
        return self._stacked("episodes.csv")

    @cached_property
    def agents(self) -> Any:
        """A row for each life of each agent."""
        return self._stacked("agents.csv")

    @cached_property
    def lineage(self) -> Any:
        """A row each time one trial copied another. Nested values become columns like new/KEY."""
        rows = [_flat(line) for line in read_json_lines(self.path / "lineage.jsonl")]
        names = dict.fromkeys(name for row in rows for name in row)
        return pa.table({name: _column([row.get(name) for row in rows]) for name in names})

    def _stacked(self, name: str) -> Any:
        tables = []
        for index, folder in self.trials.items():
            table = read_csv(folder / name)
            if "trial" in table.column_names:
                table = table.rename_columns({"trial": "trial #2"})
            tables.append(table.add_column(0, "trial", numbers(np.full(table.num_rows, index))))
        return pa.concat_tables(_agreeing(tables), promote_options="permissive")


def load_run(path: str | os.PathLike[str]) -> Run:
    """A run's tables, or a single trial's. The run may still be going on."""
    folder = Path(path)
    trials = trial_folders(folder)
    if not trials and (folder / "episodes.csv").is_file():
        trials = {trial_index(folder.resolve()) or 0: folder}
    if not trials:
        raise StorageError(f"{folder} is not a run's folder: it has no trial_0")
    return Run(folder, trials)


def trial_folders(run: Path) -> dict[int, Path]:
    """A run's trials by index, in order."""
    found = ((trial_index(path), path) for path in run.glob("trial_*"))
    return dict(sorted((index, path) for index, path in found if index is not None))


def trial_index(folder: Path) -> int | None:
    match = re.fullmatch(r"trial_(\d+)", folder.name)
    return int(match[1]) if match else None


def read_csv(path: Path, keep: Callable[[str], bool] = lambda _: True) -> Any:
    """The whole rows of one of our CSV files, without the apostrophes that guard its text."""
    data = _whole_lines(path, quoting=True)
    if not data:
        return pa.table({})
    try:
        header = next(csv.reader(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")))
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=2**24),
            pyarrow.csv.ParseOptions(newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=_TEXT,
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                include_columns=[name for name in header if keep(name.removeprefix("'"))],
            ),
        )
    except (pa.ArrowException, csv.Error, ValueError) as error:
        raise StorageError(f"{path} is damaged: {error}") from None
    names = [name.removeprefix("'") for name in table.column_names]
    return pa.Table.from_arrays(list(map(_unguarded, table.columns)), names)


def read_json_lines(path: Path) -> list[Any]:
    try:
        return msgspec.json.Decoder().decode_lines(_whole_lines(path, quoting=False))
    except msgspec.DecodeError as error:
        raise StorageError(f"{path} is damaged: {error}") from None


def _whole_lines(path: Path, quoting: bool) -> bytes:
    """Leaves out a last row that is still being written. A file that is not there yet is empty."""
    with storing(path, "read"):
        data = path.read_bytes() if path.exists() else b""
    end = data.rfind(b"\n")
    if quoting and b'"' in data and data.count(b'"', 0, end) % 2:
        while True:  # That newline is inside a cell.
            inner, end = end, data.rfind(b"\n", 0, end)
            if data.count(b'"', end + 1, inner) % 2:
                break
    return data[: end + 1]


def _unguarded(column: Any) -> Any:
    if column.type != pa.string():
        return column
    from pyarrow.compute import replace_substring_regex

    return replace_substring_regex(column, "^'", "", max_replacements=1)


def _agreeing(tables: list[Any]) -> Iterable[Any]:
    """Where trials hold different kinds of value under one key, all of them become text."""
    kinds: dict[str, set[Any]] = {}
    for field in (field for table in tables for field in table.schema if field.type != pa.null()):
        kinds.setdefault(field.name, set()).add(
            pa.float64() if field.type == pa.int64() else field.type
        )
    for table in tables:
        fields = [
            field.with_type(pa.string()) if len(kinds.get(field.name, ())) > 1 else field
            for field in table.schema
        ]
        yield table if fields == list(table.schema) else table.cast(pa.schema(fields))


def _flat(line: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in line.items():
        nested = isinstance(value, dict)
        row |= {f"{key}/{name}": part for name, part in value.items()} if nested else {key: value}
    return row


def _column(values: list[Any]) -> Any:
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if v is None else msgspec.json.encode(v).decode() for v in values])
