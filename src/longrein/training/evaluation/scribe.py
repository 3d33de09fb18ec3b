"""Show an evaluation's episodes to callbacks, and keep each one's record and media."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from longrein.acting.roster import Roster
from longrein.ledger.episode import OpenEpisode
from longrein.ledger.ledger import Ledger
from longrein.ledger.listener import Listener
from longrein.ledger.records import EpisodeRecord, Medium, Step
from longrein.training.evaluation.plan import Snapshot
from longrein.training.watcher import Watcher

Post = Callable[[int, Callable[[], Any]], Any]


class Scribe(Listener):
    """Listens to a ledger of its own. `post` is given an episode's serial and a job to run."""

    def __init__(self, snapshot: Snapshot, post: Post = lambda serial, job: job()) -> None:
        self._watcher = snapshot.watching and Watcher(*snapshot.watching, evaluation=True)
        self.wants_steps, self._post = bool(self._watcher), post
        self._media: dict[int, list[Medium]] = {}
        self.finished: dict[int, tuple[EpisodeRecord, list[Medium]]] = {}
        """By serial, until they are taken."""
        self.ledger = Ledger(
            Roster(snapshot.layout), self, limits=snapshot.limits, metrics=snapshot.metrics
        )

    def started(self, episode: OpenEpisode) -> None:
        if watcher := self._watcher:
            self._post(episode.serial, lambda: watcher.start(episode))

    def stepped(self, episode: OpenEpisode, steps: list[Step], early: dict[str, float]) -> None:
        if watcher := self._watcher:
            self._post(episode.serial, lambda: watcher.step(episode.serial, steps, early))

    def showed(self, episode: OpenEpisode, medium: Medium) -> None:
        self._media.setdefault(episode.serial, []).append(medium)

    def ended(self, episode: OpenEpisode, record: EpisodeRecord, steps: list[Step] | None) -> None:
        media = self._media.pop(record.serial, [])

        def finish() -> None:
            added = self._watcher.end(record) if self._watcher else []
            self.finished[record.serial] = (record, media + added)

        self._post(record.serial, finish)
