"""Pass what the ledger says to callbacks, then to the log and to the trial's score."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from longrein.ledger.episode import OpenEpisode
from longrein.ledger.listener import Listener
from longrein.ledger.records import EpisodeRecord, Medium, Step
from longrein.reporting.log import TrialLog
from longrein.training.checking.symptoms import Symptoms
from longrein.training.desk import Desk
from longrein.training.watcher import Watcher


class Reporter(Listener):
    def __init__(
        self,
        log: TrialLog,
        desk: Desk,
        watcher: Watcher | None,
        on_logged: Callable[[EpisodeRecord], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.log, self.desk, self._watcher = log, desk, watcher
        self._on_logged, self._on_error = on_logged, on_error
        self.wants_steps = watcher is not None
        self.symptoms: Symptoms | None = None

    def started(self, episode: OpenEpisode) -> None:
        if self._watcher:
            self.desk.post(self._watch, Watcher.start, episode)

    def stepped(self, episode: OpenEpisode, steps: list[Step], early: dict[str, float]) -> None:
        self.desk.post(self._watch, Watcher.step, episode.serial, steps, early)

    def spilled(self, episode: OpenEpisode, steps: list[Step]) -> None:
        self.desk.post(self.log.spill, episode.serial, steps)

    def showed(self, episode: OpenEpisode, medium: Medium) -> None:
        self.desk.post(self.log.media, episode.serial, episode.id, medium, episode.ledger.timesteps)

    def ended(self, episode: OpenEpisode, record: EpisodeRecord, steps: list[Step] | None) -> None:
        if self.symptoms:
            self.symptoms.see_episode(record, episode.terminated)
        self.desk.post(self._log_episode, record, steps)

    def running(self, records: list[EpisodeRecord]) -> None:
        self.desk.post(self._log_running, records)

    def _log_episode(self, record: EpisodeRecord, steps: list[Step] | None) -> None:
        for medium in self._watch(Watcher.end, record) or ():
            self.log.media(record.serial, record.id, medium, record.timesteps)
        self.log.episode(record, steps)
        self._on_logged(record)

    def _log_running(self, records: list[EpisodeRecord]) -> None:
        for record in records:
            self._watch(Watcher.so_far, record)
        self.log.running(records)

    def _watch(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A hook that raises stops the run and the other hooks, but episodes are still logged."""
        try:
            return method(self._watcher, *arguments) if self._watcher else None
        except Exception as error:
            self._watcher = None
            self._on_error(error)
            return None
