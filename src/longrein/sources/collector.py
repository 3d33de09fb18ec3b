"""What a source talks to: policies that answer requests, and the ledger that hears of it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from longrein.acting.step import Step, by_policy
from longrein.ledger.episode import OpenEpisode
from longrein.ledger.ledger import Ledger

if TYPE_CHECKING:
    from longrein.acting.actor import Actor

Asking = tuple[OpenEpisode, list[Step]]


class Collector:
    """Plays with fixed weights, for ever. A trial's collector adds batches and stop rules.

    Only the source's thread may use it.
    """

    def __init__(
        self, name: str, ledger: Ledger, actors: Mapping[str, Actor], greedy: bool = False
    ) -> None:
        self.name, self.ledger, self.actors, self.greedy = name, ledger, actors, greedy
        self.held = False
        """The learner is as far behind as it may be, so training requests must wait."""
        self.room = sys.maxsize
        """How many more requests it may take."""
        self.finished = False
        self.sync_steps = 256
        """How many steps a local client may take between two round trips."""
        self._only = next(iter(actors.values())) if len(actors) == 1 else None

    def answer(self, requests: Sequence[Asking]) -> None:
        """Choose the actions, in one forward pass for each policy, and enter the steps."""
        if len(requests) == 1:
            steps = requests[0][1]
        else:
            steps = [step for _, asked in requests for step in asked]
        if self._only and steps:
            self._only.choose(steps, self.greedy)
        else:
            for policy, team in by_policy(steps).items():
                self.actors[policy].choose(team, self.greedy)
        for episode, asked in requests:
            episode.acted(asked)
        self.advance()

    def holds(self, episode: OpenEpisode) -> bool:
        """Whether this episode's requests must wait."""
        return self.held and episode.training

    def advance(self) -> None:
        """Called after events that may have filled a batch or met a stop rule."""

    def tick(self) -> None:
        """Called a few times a second, for whatever depends on the clock."""

    def settled(self) -> Future[Any] | None:
        """Done once all that has happened so far is stored. None if it already is."""
        return None

    def finish(self) -> None:
        """Take nothing more."""
        self.room, self.held, self.finished = 0, False, True
        self.ledger.interrupt()

    def spectator(self) -> Collector:
        """The same policies, playing episodes that count for nothing."""
        ledger = Ledger(self.ledger.roster, limits=self.ledger.limits)
        return Collector(self.name, ledger, self.actors, self.greedy)
