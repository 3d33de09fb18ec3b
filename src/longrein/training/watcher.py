"""Show episodes to callbacks, and add what the callbacks leave on them to their records."""

from __future__ import annotations

from longrein.ledger.episode import OpenEpisode
from longrein.ledger.records import EpisodeRecord, Medium, Step
from longrein.training.callbacks import Hooks
from longrein.training.views import Episode, TrialView


class Watcher:
    """Call its methods in the ledger's order. They raise whatever a hook raises."""

    def __init__(self, hooks: Hooks, trial: TrialView, evaluation: bool = False) -> None:
        self._hooks, self._trial, self._evaluation = hooks, trial, evaluation
        self._views: dict[int, Episode] = {}

    def start(self, episode: OpenEpisode) -> None:
        view = self._views[episode.serial] = Episode(episode)
        view.evaluation = self._evaluation
        self._hooks.call("on_episode_start", episode=view, trial=self._trial)

    def step(self, serial: int, steps: list[Step], early: dict[str, float]) -> None:
        view = self._views[serial]
        view._show_step(steps, early)
        self._hooks.call("on_episode_step", episode=view, trial=self._trial)

    def so_far(self, record: EpisodeRecord) -> None:
        """Add the metrics that hooks have left on an episode that is still open."""
        self._views[record.serial]._add_metrics_to(record)

    def end(self, record: EpisodeRecord) -> list[Medium]:
        view = self._views.pop(record.serial)
        view._show_end(record)
        if record.status == "completed":
            self._hooks.call("on_episode_end", episode=view, trial=self._trial)
        view._add_metrics_to(record)
        return view._all_media()
