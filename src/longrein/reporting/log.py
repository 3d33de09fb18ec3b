"""A trial's log: the journal first, and from it the counters, the tables and TensorBoard."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from longrein import files
from longrein.errors import CallRefused, StorageError
from longrein.ledger.records import EpisodeRecord, Layout, Medium, Step
from longrein.reporting.board import EVENT_FILES, Board
from longrein.reporting.journal import Ended, Journal, Reported, Shown, as_builtin, packed, unpacked
from longrein.reporting.media import file_name, write_medium
from longrein.reporting.reducing import Figures, Keys, Tally, mean
from longrein.reporting.sheets import Sheets, write_running
from longrein.reporting.step_journal import StepJournal

RECENT_EPISODES = 20
FLUSH_SECONDS = 0.25
_WAITING_MEDIA_BYTES = 2**26
_REBUILD_BATCH = 5000


class TrialLog:
    """Writes everything in a trial's folder but checkpoints and evaluations. Thread-safe.

    A folder that holds a journal is repaired and continued. Calls write the journal themselves,
    and leave the other files to a thread. When that thread meets a failure it keeps its rows, and
    the next `write_result`, `sync` or `close` tries again and raises.
    """

    def __init__(self, directory: Path, params: dict[str, Any]) -> None:
        self.directory = directory
        self.iteration = self.timesteps = self.next_serial = self.next_life = 0
        self.seconds = 0.0
        self.has_unreported = False
        self.last_result: dict[str, Any] | None = None
        """The latest value of every key. A row that was made up after a crash lacks some."""
        self._statuses = dict.fromkeys(("completed", "abandoned", "interrupted", "empty"), 0)
        self._recent: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._keys, self._tally = Keys(), Tally()
        self._tags = Keys()  # For what is not journalled, so that a replay gives the same keys.
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        self._waiting: deque[Callable[[], None]] = deque()
        self._media_bytes = self._entries = self._written = 0
        self._closed = threading.Event()

        folder = directory / "journal"
        if (directory / "episodes.csv").exists() and not (folder / "episodes").exists():
            raise StorageError(f"{folder / 'episodes'} is missing, so the trial cannot go on")
        with files.storing(folder):
            (folder / "tables").mkdir(parents=True, exist_ok=True)
        self._journal = Journal(folder / "episodes")
        self._steps = StepJournal(folder, directory / "recording")
        try:
            self._board = Board(directory, params)
            self._sheets = Sheets(folder / "tables")
            self._replay()
            self.set_params(params)
        except BaseException:
            self._journal.close()
            raise
        finally:
            shutil.rmtree(folder / "tables", ignore_errors=True)
        threading.Thread(target=self._flush_often, name="longrein-log", daemon=True).start()

    @property
    def episodes(self) -> int:
        return self._statuses["completed"]

    @property
    def recent_reward(self) -> float | None:
        return mean(tuple(self._recent))

    @property
    def recent_count(self) -> int:
        return len(self._recent)

    def set_layout(self, layout: Layout) -> None:
        with self._lock:
            if layout != self._steps.layout:
                self._steps.seal()
                self._steps.layout = layout

    def set_params(self, params: dict[str, Any]) -> None:
        text = msgspec.json.format(msgspec.json.encode(params, enc_hook=as_builtin))
        with self._flushing, files.replacing(self.directory / "params.json") as file:
            file.write(text + b"\n")

    def spill(self, serial: int, steps: list[Step]) -> None:
        """Take some of the steps of a recorded episode that is still open."""
        with self._lock:
            self._steps.spill(serial, steps)

    def episode(self, record: EpisodeRecord, steps: list[Step] | None) -> None:
        """Take a finished episode, with the rest of its steps if it is recorded.

        Once this returns, the episode survives a killed process. If it raises, nothing changed.
        """
        with self._lock:
            entry = Ended(self.iteration + 1, time.time(), packed(record), steps is not None)
            if steps is None:
                self._steps.discard(record.serial)
                self._journal.add(entry)
            else:
                self._steps.add(record.serial, entry.record, steps)
                try:
                    self._journal.add(entry)
                except StorageError:
                    self._steps.retract()
                    raise
                self._steps.confirm(record.serial)
            self._waiting.append(self._count(record, entry))

    def media(self, serial: int, episode_id: str, medium: Medium, timesteps: int) -> None:
        medium = msgspec.structs.replace(medium, array=np.array(medium.array))
        folder = self.directory / "media" / f"{serial}-{file_name(episode_id)}"
        with self._lock:
            shown = medium.agent is None or self._tags.admits(medium.agent)
            tag = self._tags.of("media", medium.name, medium.agent) if shown else None
            self._waiting.append(partial(self._show_medium, folder, medium, tag, timesteps))
            self._media_bytes += medium.array.nbytes
        if self._media_bytes > _WAITING_MEDIA_BYTES:
            self._flush()

    def running(self, records: list[EpisodeRecord]) -> None:
        """Show the episodes that have been open for long, in place of those shown before."""
        with self._lock:
            episodes = [Figures(record, self._tags) for record in records]
            self._waiting.append(partial(write_running, self.directory, records))
            self._waiting.append(partial(self._board.running, episodes))

    def end_iteration(self) -> dict[str, Any]:
        """Close the iteration, and return the statistics of the episodes that ended in it."""
        with self._lock:
            self.iteration += 1
            self.has_unreported = False
            return {
                "training_iteration": self.iteration,
                "episodes_total": self.episodes,
                **{f"episodes_{status}": count for status, count in self._statuses.items()},
                "episode_reward_recent": self.recent_reward,
                **self._tally.take(),
            }

    def write_result(self, result: dict[str, Any]) -> None:
        """Log what `end_iteration` returned, with whatever has been added to it."""
        entry = Reported(time.time(), msgspec.to_builtins(result, enc_hook=as_builtin))
        with self._lock:
            self._check_counters(entry.result)
            self._journal.add(entry)
            self._note_result(entry.result)
            self._waiting.append(partial(self._show_result, entry))
        self._flush()

    def sync(self) -> None:
        """Bring every file up to date, and wait until the journal and recording are on disk."""
        with self._lock:
            self._steps.seal()
        files.sync(self._journal.path)
        files.sync(self._journal.path.parent)
        self._flush(at_any_cost=True)
        self._steps.convert()

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        try:
            self.running([])
            self.sync()
        finally:
            with self._flushing, self._lock:
                self._journal.close()

    def _count(self, record: EpisodeRecord, entry: Ended) -> Callable[[], None]:
        """Bring the counters up to date, and return the call that shows the episode."""
        self._statuses[record.status] += 1
        self.has_unreported = True
        self.timesteps = max(self.timesteps, record.timesteps)
        self.next_serial = max(self.next_serial, record.serial + 1)
        for life in record.lives:
            if life.life >= self.next_life:
                self.next_life = life.life + 1
        figures = None
        if record.status == "completed":
            self._recent.append(record.reward)
            figures = Figures(record, self._keys)
            self._tally.add(figures)
        return partial(
            self._show_episode, record, entry.iteration, entry.time, figures, self.episodes
        )

    def _check_counters(self, result: dict[str, Any]) -> None:
        """Users' callbacks can change a result, and a replay relies on these keys."""
        iteration, steps = result.get("training_iteration"), result.get("timesteps_total", 0)
        sound = {
            "training_iteration": type(iteration) is int
            and self._written < iteration <= self.iteration,
            "timesteps_total": type(steps) is int and 0 <= steps < 2**63,
            "time_total_s": type(result.get("time_total_s", 0)) in (int, float),
        }
        for key, is_sound in sound.items():
            if not is_sound:
                raise CallRefused(f"result {key!r} cannot be changed, got {result.get(key)!r}")

    def _note_result(self, result: dict[str, Any]) -> None:
        self.last_result = (self.last_result or {}) | result
        self._written = result["training_iteration"]
        self.timesteps = max(self.timesteps, result.get("timesteps_total", 0))
        self.seconds = max(self.seconds, result.get("time_total_s", 0.0))

    def _show_episode(
        self,
        record: EpisodeRecord,
        iteration: int,
        when: float,
        figures: Figures | None,
        number: int,
    ) -> None:
        self._entries += 1
        self._sheets.episode(record, iteration)
        if figures and self._entries > self._shown.entries:
            self._board.episode(figures, number, when)

    def _show_result(self, entry: Reported) -> None:
        self._entries += 1
        self._sheets.result(entry.result)
        if self._entries > self._shown.entries:
            self._board.result(entry.result, entry.time)

    def _show_medium(self, folder: Path, medium: Medium, tag: str | None, step: int) -> None:
        picture = write_medium(folder, medium).picture
        if picture and tag:
            self._board.picture(tag, picture, step)
        with self._lock:
            self._media_bytes -= medium.array.nbytes

    def _flush_often(self) -> None:
        while not self._closed.wait(FLUSH_SECONDS):
            with suppress(StorageError):
                self._flush(unless_closed=True)

    def _flush(self, at_any_cost: bool = False, unless_closed: bool = False) -> None:
        with self._flushing:
            if unless_closed and self._closed.is_set():
                return
            for _ in range(len(self._waiting)):
                self._waiting[0]()
                self._waiting.popleft()
            self._sheets.flush(at_any_cost)
            if size := self._board.flush():
                with self._lock:
                    self._journal.add(Shown(self._entries, self._board.path.name, size))

    def _replay(self) -> None:
        """Rebuild the counters and tables, and add to TensorBoard what it never got."""
        self._shown = self._journal.last_shown()
        self._cut_events()
        unwritten: dict[int, dict[str, Any]] = {}
        recorded = 0

        def close_iterations(last: int) -> None:
            while self.iteration < last:
                progress = {"timesteps_total": self.timesteps, "time_total_s": self.seconds}
                result = self.end_iteration() | progress
                unwritten[self.iteration] = result

        for entry in self._journal.replay():
            if isinstance(entry, Ended):
                close_iterations(entry.iteration - 1)
                recorded += entry.recorded
                self._count(unpacked(entry.record), entry)()
            elif isinstance(entry, Reported):
                close_iterations(entry.result["training_iteration"])
                unwritten.pop(entry.result["training_iteration"], None)
                self._note_result(entry.result)
                self._show_result(entry)
            if self._entries % _REBUILD_BATCH == 0:
                self._sheets.flush(at_any_cost=False)
        self._sheets.flush(at_any_cost=True)
        self._sheets.move(self.directory)
        write_running(self.directory, [])
        self._steps.recover(recorded)
        for iteration, result in unwritten.items():
            if iteration > self._written:
                self.write_result(result | {"time_total_s": self.seconds})
        self._flush()

    def _cut_events(self) -> None:
        """Drop the events that the journal does not vouch for, since they will be written again."""
        with files.storing(self.directory):
            for path in self.directory.glob(f"{EVENT_FILES}*.longrein"):
                if path.name > self._shown.file:
                    path.unlink()
                elif path.name == self._shown.file and path.stat().st_size > self._shown.size:
                    os.truncate(path, self._shown.size)
