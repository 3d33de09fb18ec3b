"""The one place where events become steps and episodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from longrein.acting.limits import Limits
from longrein.acting.roster import Roster
from longrein.acting.values import MetricNames
from longrein.ledger.books import Book
from longrein.ledger.episode import OpenEpisode
from longrein.ledger.listener import Listener

Reducer = Literal["mean", "sum", "min", "max", "last", "hist"]


class MetricsSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The `[metrics]` table."""

    from_info: list[str] | dict[str, Reducer] = []
    """Keys of `info` to log as metrics: a list, averaged over each episode, or a table of key to
    reducer. A dot reaches into a nested dict."""


class Ledger:
    """A trial's open episodes, counters and books. Not thread-safe: one source drives it."""

    def __init__(
        self,
        roster: Roster,
        listener: Listener | None = None,
        books: Mapping[str, Book] | None = None,
        *,
        limits: Limits | None = None,
        metrics: MetricsSettings | None = None,
        record_every: int = 0,
    ) -> None:
        self.roster, self.listener = roster, listener or Listener()
        self.books = {name: Book() for name in roster.roles} | dict(books or {})
        self.limits = limits or Limits()
        self.metric_names = MetricNames(self.limits)
        keys = metrics.from_info if metrics else []
        self.from_info = keys if isinstance(keys, dict) else dict.fromkeys(keys, "mean")
        self.record_every = record_every
        self.open: dict[int, OpenEpisode] = {}
        self.timesteps = self.completed = self.next_serial = self.next_life = 0
        self.batch_due = False
        """Set when a book has a full batch; whoever takes the batches clears it."""

    def start(
        self,
        episode_id: str | None = None,
        training: bool = True,
        *,
        env: Any = None,
        case: Any = None,
    ) -> OpenEpisode:
        serial, self.next_serial = self.next_serial, self.next_serial + 1
        recorded = bool(self.record_every) and serial % self.record_every == 0
        episode = OpenEpisode(self, episode_id or str(serial), serial, training, recorded)
        episode.env, episode.case = env, case
        self.open[serial] = episode
        self.listener.started(episode)
        return episode

    def interrupt(self) -> None:
        for episode in list(self.open.values()):
            episode.cut_short("interrupted")

    def balance(self) -> dict[str, int]:
        """The books as result keys. Each is counted, none derived, so that they can be checked."""
        books = self.books.values()
        unready = sum(episode.unready_steps() for episode in self.open.values())
        return {
            "steps_accepted": sum(book.accepted for book in books),
            "steps_trained": sum(book.trained for book in books),
            "steps_waiting": sum(len(book.ready) for book in books) + unready,
            "steps_untrained": sum(book.untrained for book in books),
            "steps_dropped": sum(book.dropped for book in books),
        }
