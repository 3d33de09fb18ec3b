"""How well a trial has done since it was last compared."""

from __future__ import annotations

import difflib
import threading
from typing import Any, NamedTuple

from longrein.ledger.records import EpisodeRecord
from longrein.reporting.reducing import mean, summarise


class Standing(NamedTuple):
    score: float | None
    episodes: int
    missing: str | None = None
    """Set when the metric is none of the keys seen so far, with the nearest that is."""


class Score:
    """A statistic of episodes weighs each episode the same. Any other key is averaged over rows."""

    def __init__(self, metric: str) -> None:
        self._metric, self._lock = metric, threading.Lock()
        self._records: list[EpisodeRecord] = []
        self._values: list[float] = []
        self._keys: set[str] = set()
        self._first_serial = 0

    def add_episode(self, record: EpisodeRecord) -> None:
        if record.status == "completed" and record.training and record.serial >= self._first_serial:
            with self._lock:
                self._records.append(record)

    def add_row(self, row: dict[str, Any]) -> None:
        self._keys.update(row)
        if isinstance(value := row.get(self._metric), int | float):
            self._values.append(value)

    def standing(self) -> Standing:
        with self._lock:
            records = list(self._records)
        statistics = summarise(records)
        statistics["episode_reward_recent"] = mean([record.reward for record in records[-20:]])
        if isinstance(score := statistics.get(self._metric), int | float):
            return Standing(score, len(records))
        if self._metric not in self._keys:
            near = difflib.get_close_matches(self._metric, self._keys, 1)
            return Standing(None, len(records), f"did you mean {near[0]}?" if near else "")
        from_episodes = self._metric.startswith(_FROM_EPISODES)
        return Standing(None if from_episodes else mean(self._values), len(records))

    def restart(self, first_serial: int = 0) -> None:
        """Begin a new interval. Episodes before `first_serial` were begun by other weights."""
        with self._lock:
            self._records, self._values = [], []
            self._first_serial = max(self._first_serial, first_serial)


_FROM_EPISODES = ("episode_reward_", "episode_len_", "policy_reward_", "agent_reward_")
