"""The source that is a recording: hands each policy one batch after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Annotated, TypeVar

import msgspec

if TYPE_CHECKING:
    from longrein.acting.step import Step
    from longrein.sources.collector import Collector

T = TypeVar("T")


class OfflineSettings(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """Learn from a recording, with no simulator."""

    path: str
    """A run that recorded, one of its trials, a recording's folder or one of its files."""
    epochs: Annotated[int, msgspec.Meta(ge=1, le=10**9)] | None = None
    """Passes over the recording. With neither this nor a `[stop]` rule, the run ends once the
    held-out loss levels off."""
    held_out: Annotated[float, msgspec.Meta(gt=0, le=0.5)] = 0.1
    """The share of the steps, up to one batch, that is judged by and never learned from."""


class Offline:
    """Policies go in step, however much of the recording each has. A timestep is a step of the one
    with the largest batch. Recorded episodes are not the policy's, so none is reported."""

    def attach(
        self, collector: Collector, streams: Mapping[str, Iterator[Step]], timesteps: int | None
    ) -> None:
        """The streams never end. Collecting does, at the trial's limit or at `timesteps`."""
        self._collector, self._streams, self._end = collector, streams, timesteps

    def collect(self) -> bool:
        collector, ledger = self._collector, self._collector.ledger
        if collector.held or collector.finished:
            return True
        books = {policy: ledger.books[policy] for policy in self._streams}
        largest = max(book.batch_size or 0 for book in books.values())
        room = collector.room
        if self._end is not None:
            room = min(room, self._end - ledger.timesteps)
        count = max(0, min(largest, room))
        for policy, book in books.items():
            for step in islice(self._streams[policy], count * (book.batch_size or 0) // largest):
                book.accepted += 1
                ledger.batch_due |= book.add(step)
        ledger.timesteps += count
        collector.advance()
        if count >= room:
            collector.finish()
        return collector.held or collector.finished

    def run(self, function: Callable[[], T]) -> T:
        return function()
