"""CSV files whose columns may appear late, and whose text stays text in a spreadsheet."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from longrein.files import append, replacing

_NEEDS_CARE = re.compile(r"""^[=+\-@\t' ]|[",\r\n]""").search
_FORMULA = re.compile(r"(?!-\d+\Z)(?: *[=+\-@\t\r\n]|')").match
_BLOCK = 2**20
_PATIENCE = 20  # Widening a large file may take one part in this many of the time.


def cell(value: Any) -> str:
    """Text that a spreadsheet would run, or that starts with an apostrophe, gets an apostrophe."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    if not _NEEDS_CARE(value):
        return value
    guard = "'" if _FORMULA(value) else ""
    return '"' + guard + value.replace('"', '""') + '"'


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], columns: Iterable[str] = ()) -> None:
    """Replace a file with these rows, under `columns` and then every other key that they have."""
    rows = list(rows)
    names = list(dict.fromkeys([*columns, *(key for row in rows for key in row)]))
    with replacing(path) as file:
        file.write(_line(names))
        file.writelines(_line([row.get(name) for name in names]) for row in rows)


class CsvTable:
    """Appends rows to a new file, which is a whole rectangle under one header at every moment.

    A late column means copying the file. When that is costly and happens often, rows wait until
    the copy is worth its while, so that its share of the time stays constant.
    """

    def __init__(self, path: Path, columns: Iterable[str]) -> None:
        self.path = path
        self._columns = {name: place for place, name in enumerate(columns)}
        self._fixed = self._width = len(self._columns)
        self._rows: list[tuple[str, int]] = []
        self._widen_after = 0.0
        with replacing(path) as file:
            self._size = file.write(_line(self._columns))

    def add(self, start: str, rest: Mapping[str, Any], prefix: str = "") -> None:
        """`start` is the first columns' cells, joined. `rest` goes under `prefix` + its keys."""
        columns, fixed = self._columns, self._fixed
        if rest:
            places = [columns.setdefault(prefix + key, len(columns)) for key in rest]
            cells = [""] * (len(columns) - fixed)
            for place, value in zip(places, rest.values()):
                cells[place - fixed] = cell(value)
            self._rows.append((f"{start},{','.join(cells)}", len(columns)))
        else:
            self._rows.append((start, fixed))

    def flush(self, at_any_cost: bool) -> None:
        width = len(self._columns)
        if width > self._width:
            if not at_any_cost and self._size > _BLOCK and time.monotonic() < self._widen_after:
                return
            self._widen()
        if self._rows:
            text = "".join([f"{row}{',' * (width - cells)}\n" for row, cells in self._rows])
            self._size = append(self.path, _encoded(text))
            self._rows.clear()

    def _widen(self) -> None:
        started = time.thread_time()
        ending = b"," * (len(self._columns) - self._width) + b"\n"
        with replacing(self.path) as new, self.path.open("rb") as old:
            new.write(_line(self._columns))
            old.seek(len(_line(list(self._columns)[: self._width])))
            quoted = False
            for block in iter(partial(old.read, _BLOCK), b""):
                # Quotes split a block into parts that lie outside and inside cells by turns.
                parts = block.split(b'"')
                parts[quoted::2] = [part.replace(b"\n", ending) for part in parts[quoted::2]]
                quoted ^= len(parts) % 2 == 0
                new.write(b'"'.join(parts))
        self._width = len(self._columns)
        self._widen_after = time.monotonic() + _PATIENCE * (time.thread_time() - started)


def _line(values: Iterable[Any]) -> bytes:
    return _encoded(",".join(map(cell, values)) + "\n")


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
