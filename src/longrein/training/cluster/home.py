"""What the driver does for one host: it keeps the trials' logs, and their copies of its files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from longrein import files
from longrein.acting.roster import Layout
from longrein.errors import StorageError
from longrein.reporting.board import EVENT_FILES
from longrein.reporting.log import TrialLog

CHUNK_BYTES = 2**23
_STAY_HOME = (
    *("journal", "recording", "media", "evaluation", f"{EVENT_FILES}*"),
    *("episodes.csv", "agents.csv", "progress.csv", "running.csv", "result.json", "params.json"),
)


class Counters(NamedTuple):
    episodes: int
    recent_reward: float | None
    recent_count: int


class Home:
    """Its methods are called over the host's line, one at a time. Names are relative to the run."""

    def __init__(
        self, run: Path, inputs: dict[str, list[Path]], layout: Callable[[], Layout | None]
    ) -> None:
        self._run, self._inputs, self.layout = run, inputs, layout
        self._logs: dict[str, TrialLog] = {}

    def open_log(self, trial: str, params: dict[str, Any]) -> None:
        self._logs[trial] = TrialLog(self._path(trial), params)

    def use_log(self, trial: str, name: str, arguments: Any) -> tuple[Any, Counters]:
        """Call a method or, with no arguments at all, read an attribute."""
        log = self._logs[trial]
        value = getattr(log, name) if arguments is None else getattr(log, name)(*arguments)
        return value, Counters(log.episodes, log.recent_reward, log.recent_count)

    def inputs(self) -> dict[str, list[str]]:
        return {name: [str(file) for file in found] for name, found in self._inputs.items()}

    def belongings(self, trial: str) -> dict[str, str]:
        """What a trial goes on from: its checkpoints, and whatever its callbacks have written."""
        found = files_under(self._path(trial), _STAY_HOME)
        return {file.relative_to(self._run).as_posix(): str(file) for file in found}

    def read(self, file: str, offset: int) -> bytes:
        with files.storing(Path(file), "read"), open(file, "rb") as source:
            source.seek(offset)
            return source.read(CHUNK_BYTES)

    def write(self, name: str, offset: int, data: bytes) -> None:
        """A file takes its place with its last chunk, which is any that is not full."""
        path = self._path(name)
        draft, whole = path.with_name(f".{path.name}.tmp"), len(data) < CHUNK_BYTES
        durable = whole and "checkpoints" in Path(name).parts
        with files.storing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("ab" if offset else "wb") as file:
                file.write(data)
            if durable:
                files.sync(draft)
            if whole:
                draft.replace(path)
        if durable:
            files.sync(path.parent)

    def remove(self, name: str) -> None:
        with files.storing(path := self._path(name), "remove"):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        with ExitStack() as closing:
            for log in self._logs.values():
                closing.callback(log.close)

    def _path(self, name: str) -> Path:
        path = Path(os.path.normpath(self._run / name))
        if not path.is_relative_to(self._run):
            raise StorageError(f"{name!r} is outside the run's folder")
        return path


def files_under(folder: Path, leaving: tuple[str, ...] = ()) -> Iterator[Path]:
    """All but drafts, and but what the patterns name at the top."""
    for entry in sorted(folder.glob("*")):
        if not any(fnmatch(entry.name, pattern) for pattern in (".*.tmp", *leaving)):
            if entry.is_file():
                yield entry
            elif not entry.is_symlink():
                yield from files_under(entry)
