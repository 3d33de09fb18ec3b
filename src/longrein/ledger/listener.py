"""Who hears from the ledger."""

from __future__ import annotations

from typing import TYPE_CHECKING

from longrein.ledger.records import EpisodeRecord, Medium, Step

if TYPE_CHECKING:
    from longrein.ledger.episode import OpenEpisode


class Listener:
    """Ignores everything. Its methods are called in order, on the thread that drives the ledger."""

    wants_steps = False
    """Whether to call `stepped`, which takes some bookkeeping."""

    def started(self, episode: OpenEpisode) -> None:
        """An episode has opened."""

    def stepped(self, episode: OpenEpisode, steps: list[Step], early: dict[str, float]) -> None:
        """All steps of one request are ready. `early` has new rewards that belong to no step."""

    def spilled(self, episode: OpenEpisode, steps: list[Step]) -> None:
        """A long recorded episode hands over its ready steps so far."""

    def showed(self, episode: OpenEpisode, medium: Medium) -> None:
        """A medium was logged."""

    def ended(self, episode: OpenEpisode, record: EpisodeRecord, steps: list[Step] | None) -> None:
        """An episode is over. If it is recorded, `steps` has those that were not spilled."""
