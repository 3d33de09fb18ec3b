"""Keep a node's copy of its trials' folders and the driver's alike."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from longrein import files, loading
from longrein.training.cluster.home import CHUNK_BYTES, files_under
from longrein.training.cluster.line import Line
from longrein.training.run_folder import trial_path

_PATIENCE = 10  # Looking for changes may take one part in this many of the time.
_FREE_SECONDS = 0.002


class Mirror:
    """Fetches what the trials start from. From then on, files go only from here to the driver."""

    def __init__(self, line: Line, folder: Path, trials: Iterable[int]) -> None:
        self._line, self.run = line, folder / "run"
        self._due = 0.0
        for trial in (trial_path(self.run, index) for index in trials):
            trial.mkdir(parents=True)
            for name, file in line.ask("belongings", trial.name).result().items():
                self._fetch(file, self.run / name)
        self._sent = self._survey()
        for number, (name, found) in enumerate(line.ask("inputs").result().items()):
            copies = [
                folder / f"input_{number}" / f"part-{n:010d}.parquet" for n in range(len(found))
            ]
            for file, copy in zip(found, copies):
                self._fetch(file, copy)
            loading.COPIES[name] = copies[0] if len(copies) == 1 else copies[0].parent

    def send(self, at_any_cost: bool = False) -> None:
        """Removals and then changes, in the order in which they were made, as a save does them."""
        if time.monotonic() < self._due and not at_any_cost:
            return
        began, found = time.thread_time(), self._survey()
        self._due = time.monotonic() + _PATIENCE * (time.thread_time() - began - _FREE_SECONDS)
        for name in sorted(self._sent.keys() - found.keys()):
            self._line.ask("remove", name).result()
            del self._sent[name]
        for name in sorted(
            (n for n in found if found[n] != self._sent.get(n)), key=found.__getitem__
        ):
            with suppress(FileNotFoundError), (self.run / name).open("rb") as file:
                data = None
                while data is None or len(data) == CHUNK_BYTES:
                    offset, data = file.tell(), file.read(CHUNK_BYTES)
                    self._line.ask("write", name, offset, data).result()
                self._sent[name] = found[name]

    def _survey(self) -> dict[str, tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = {}
        for file in files_under(self.run):
            with suppress(FileNotFoundError):
                state, name = file.stat(), file.relative_to(self.run).as_posix()
                found[name] = (state.st_mtime_ns, state.st_size, state.st_ino)
        return found

    def _fetch(self, file: str, copy: Path) -> None:
        with files.storing(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            with copy.open("wb") as written:
                while written.write(self._line.ask("read", file, written.tell()).result()):
                    pass
